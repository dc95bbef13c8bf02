#include "core/Collective.h"

#include "core/Program.h"

namespace gpipe::runtime {

static Call callFor(gpipe_collective_kind kind, const gpipe_part &part, char *const *frames,
                    int position) {
  std::byte *whole = locate(part.buffer, frames, 0).data();
  std::span<std::byte> own = locate(part.buffer, frames, position);
  DataType narrow = part.type == GPIPE_BF16 ? DataType::BF16 : DataType::F16;
  DataType type = part.type == GPIPE_F32 ? DataType::F32 : narrow;
  size_t count = own.size() / (part.type == GPIPE_F32 ? sizeof(float) : sizeof(uint16_t));
  if (kind == GPIPE_ALL_REDUCE)
    return Call::allReduce(whole, whole, count, type);
  return kind == GPIPE_ALL_GATHER ? Call::allGather(own.data(), whole, count, type)
                                  : Call::reduceScatter(whole, own.data(), count, type);
}

Collective::Collective(const gpipe_collective &table, char *const *frames, int position,
                       size_t ticket)
    : axis(table.axis), ticket(ticket), accumulators(locate(table.accumulators, frames, position)),
      packed(locate(table.packed, frames, position)) {
  for (const gpipe_part &part : items(table.parts))
    calls.push_back(callFor(table.kind, part, frames, position));
}

void Collective::start(Device &device) const {
  if (!packed.empty())
    device.convert(packed.data(), GPIPE_BF16, accumulators.data(), GPIPE_F32,
                   accumulators.size() / sizeof(float));
  device.post(ticket, axis, calls);
}

void Collective::finish(Device &device) const {
  device.wait(ticket);
  if (!packed.empty())
    device.convert(accumulators.data(), GPIPE_F32, packed.data(), GPIPE_BF16,
                   accumulators.size() / sizeof(float));
}

} // namespace gpipe::runtime
