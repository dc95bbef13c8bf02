#include "generation/Step.h"

#include <cstring>

namespace gpipe::runtime {

/// Rows beyond the live ones get zeros: no slot, and the first token, position and row.
template <typename T>
static void fillRows(const std::vector<T> &live, const gpipe_port &port, std::byte *tensor) {
  std::byte *end = std::ranges::copy(std::as_bytes(std::span(live)), tensor).out;
  std::fill(end, tensor + typeOf(port.tensor).byteCount(), std::byte{0});
}

Extents GenerationStep::extents(const gpipe_generation &sizes) const {
  if (!sizes.skips_rows)
    return {};
  Extents all(kEncoderExtent + 1);
  all[rowsExtent(kAllRows)] = extentFor(std::ssize(tokens), sizes.rows, kGenerationLadder);
  all[rowsExtent(kSampledRows)] = extentFor(std::ssize(sources), sizes.slots, kGenerationLadder);
  all[kEncoderExtent] = encodedSlot != 0;
  return all;
}

void GenerationStep::read(const gpipe_pipeline &pipeline, int input, std::byte *tensor) const {
  const gpipe_port &port = pipeline.inputs.items[input];
  std::string_view name = port.tensor.name;
  if (port.source == GPIPE_DATA) {
    if (encoderInputs)
      std::ranges::copy(encoderInputs->at(input), tensor);
    else if (port.tensor.kind != 'f') // A lookup may not be among the launches that are left out.
      fillRows<std::byte>({}, port, tensor);
  } else if (name == names::kPageTable) {
    for (const auto &[slot, own] : pages)
      std::memcpy(tensor + (slot - 1) * port.tensor.shape.items[1] * sizeof(int32_t), own->data(),
                  own->size() * sizeof(int32_t));
  } else if (name == names::kEncodedSlot) {
    std::memcpy(tensor, &encodedSlot, sizeof encodedSlot);
  } else if (name.starts_with(names::kRowDraws)) {
    fillRows(draws, port, tensor);
  } else if (name.starts_with(names::kRowSources)) {
    fillRows(sources, port, tensor);
  } else if (name.starts_with(names::kRowTokens)) {
    fillRows(tokens, port, tensor);
  } else if (name.starts_with(names::kRowSlots)) {
    fillRows(slots, port, tensor);
  } else if (name == concat(names::kRowPositions, kAllRows)) {
    fillRows(positions, port, tensor);
  } else {
    std::vector<int64_t> sampled;
    sampled.reserve(sources.size());
    for (int64_t source : sources)
      sampled.push_back(positions[source]);
    fillRows(sampled, port, tensor);
  }
}

} // namespace gpipe::runtime
