#include "core/Gradients.h"

namespace gpipe::runtime {

void Gradients::clear() {
  std::vector<std::span<std::byte>> gaps;
  std::byte *next = accumulators.data();
  for (auto [first, bytes] : started) {
    gaps.emplace_back(next, first);
    next = first + bytes;
  }
  gaps.emplace_back(next, accumulators.data() + accumulators.size());
  device.zeroAll(gaps);
}

void Gradients::leaveOneCopy() {
  auto zero = [&](std::byte *first, std::byte *end) { device.zero(first, end - first); };
  for (const gpipe_collective &collective : items(tables.collectives)) {
    if (collective.kind == GPIPE_ALL_GATHER)
      continue;
    std::span<std::byte> packed = locate(collective.packed, frames);
    std::byte *widened = locate(collective.accumulators, frames).data();
    auto inAccumulators = [&](std::byte *place) {
      return packed.empty() ? place : widened + 2 * (place - packed.data());
    };
    for (const gpipe_part &part : items(collective.parts)) {
      std::byte *start = locate(part.buffer, frames).data();
      std::span<std::byte> own = locate(part.buffer, frames, positions);
      std::byte *ownEnd = own.data() + own.size();
      if (collective.kind == GPIPE_REDUCE_SCATTER) {
        zero(inAccumulators(start), inAccumulators(own.data()));
        zero(inAccumulators(ownEnd),
             inAccumulators(start + own.size() * sizeOfGroup(mesh, collective.group)));
      } else if (positions[collective.group] != 0) {
        zero(inAccumulators(start), inAccumulators(start + own.size()));
      }
    }
  }
}

void Gradients::park() {
  auto keep = [&](std::span<std::byte> memory) {
    if (!memory.empty())
      parked.emplace_back(memory.data(), Bytes::make(memory.size(), [&](std::byte *host) {
                            device.copyNow({host, memory.data(), memory.size()});
                          }));
  };
  parked.clear();
  keep(accumulators);
  // Those of a tied weight's other stages have been received elsewhere.
  for (const gpipe_gradient &gradient : items(tables.gradients))
    for (const gpipe_buffer &term : items(gradient.accumulators))
      if (term.frame != GPIPE_ACCUMULATOR_FRAME)
        keep(locate(term, frames, positions));
}

void Gradients::unpark() {
  for (const auto &[place, bytes] : std::exchange(parked, {}))
    device.copyNow({place, bytes.span.data(), bytes.size()});
}

Bytes Gradients::fetch(std::string_view weight, size_t first, size_t end) {
  return Bytes::make(end - first, [&](std::byte *bytes) {
    std::span total(reinterpret_cast<float *>(bytes), (end - first) / sizeof(float));
    std::ranges::fill(total, 0);
    std::vector<float> term(total.size());
    std::span all = items(tables.gradients);
    auto gradient = std::ranges::find(all, weight, &gpipe_gradient::weight);
    for (const gpipe_buffer &buffer : items(gradient->accumulators)) {
      if (!term.empty())
        device.copyNow(
            {term.data(), locate(buffer, frames, positions).data() + first, end - first});
      std::ranges::transform(total, term, total.begin(), std::plus());
    }
  });
}

} // namespace gpipe::runtime
