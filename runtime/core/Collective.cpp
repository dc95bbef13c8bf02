#include "core/Collective.h"

#include "core/CollectiveQueue.h"
#include "core/Program.h"

namespace gpipe::runtime {

static Call callFor(gpipe_collective_kind kind, const gpipe_part &part, char *const *frames,
                    const GroupPositions &positions) {
  std::byte *whole = locate(part.buffer, frames).data();
  std::span<std::byte> own = locate(part.buffer, frames, positions);
  DataType type = dataTypeOf(part.type);
  size_t count = own.size() / sizeOf(type);
  if (kind == GPIPE_ALL_REDUCE)
    return Call::allReduce(whole, whole, count, type);
  return kind == GPIPE_ALL_GATHER ? Call::allGather(own.data(), whole, count, type)
                                  : Call::reduceScatter(whole, own.data(), count, type);
}

Collective::Collective(const gpipe_collective &table, char *const *frames, const gpipe_mesh &mesh,
                       int rank, size_t ticket)
    : group(firstLike(mesh, table.group)), ticket(ticket),
      accumulators(locate(table.accumulators, frames)), packed(locate(table.packed, frames)) {
  for (const gpipe_part &part : items(table.parts))
    calls.push_back(callFor(table.kind, part, frames, positionsOf(mesh, rank)));
}

void Collective::start(Device &device) const {
  if (!packed.empty())
    device.convert(packed.data(), GPIPE_BF16, accumulators.data(), GPIPE_F32,
                   accumulators.size() / sizeof(float));
  device.post(ticket, group, calls);
}

void Collective::finish(Device &device) const {
  device.wait(ticket);
  if (!packed.empty())
    device.convert(accumulators.data(), GPIPE_F32, packed.data(), GPIPE_BF16,
                   accumulators.size() / sizeof(float));
}

} // namespace gpipe::runtime
