#include "data/Tokens.h"

#include <algorithm>
#include <cstring>

namespace gpipe::runtime {

/// A mask may have any type.
static bool isZero(ElementType type, std::span<const std::byte> elements, size_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, &elements[index * type.bytes], type.bytes);
  uint64_t sign = type.isFloat() ? uint64_t{1} << (8 * type.bytes - 1) : 0;
  return (bits & ~sign) == 0;
}

void ignoreHiddenTokens(Column &mask, size_t first, std::span<std::byte> labels) {
  size_t count = labels.size() / sizeof(kIgnoredLabel);
  mask.visit(first, count, [&](std::span<const std::byte> shown) {
    for (size_t token = 0; token < count; ++token)
      if (isZero(mask.type.element, shown, token))
        std::memcpy(&labels[token * sizeof(kIgnoredLabel)], &kIgnoredLabel, sizeof(kIgnoredLabel));
  });
}

void deriveRow(const gpipe_port &port, Column *mask, int64_t first, int64_t length, std::byte *to) {
  std::vector<int64_t> values(length, 1);
  if (port.fallback == GPIPE_POSITIONS) {
    int64_t start = 0;
    if (mask)
      mask->visit(first, length, [&](std::span<const std::byte> shown) {
        while (start < length && isZero(mask->type.element, shown, start))
          ++start;
      });
    for (int64_t token = 0; token < length; ++token)
      values[token] = std::max<int64_t>(token - start, 0);
  }
  ElementType element = typeOf(port.tensor).element;
  if (std::vector<double> reals(values.begin(), values.end()); element.isFloat())
    convertInto({'f', sizeof(double)}, std::as_bytes(std::span(reals)), element, to);
  else
    convertInto({'i', sizeof(int64_t)}, std::as_bytes(std::span(values)), element, to);
}

std::string tokensDescribedBy(const gpipe_port &port, const ArrayFile &file) {
  std::string_view name = port.tensor.name;
  if (port.tensor.shape.count != 2)
    return "";
  std::string tokens = name == names::kMask || port.fallback == GPIPE_POSITIONS ? kTokensArray
                       : name == concat(names::kDecoder, names::kMask)
                           ? concat(names::kDecoder, names::kTokens)
                           : "";
  return file.contains(tokens) ? tokens : "";
}

/// Only the cross-entropies have a label that is known to count for nothing.
static bool wouldCount(const gpipe_port &port) {
  return port.tensor.name == names::kLabels && port.classes == 0;
}

const char *whyNotPadded(const gpipe_port &port, const gpipe_pipeline &pipeline) {
  if (wouldCount(port))
    return "the loss has no label that it ignores";
  // Under the loss of a causal model, no later token counts.
  bool hidesPadding = std::ranges::any_of(items(pipeline.inputs), [](const gpipe_port &other) {
    return other.tensor.name == names::kMask || other.fallback == GPIPE_TOKENS;
  });
  return hidesPadding ? nullptr : "the model takes no 'attention_mask'";
}

TokenPadding::TokenPadding(const ArrayFile &file, const gpipe_pipeline &pipeline) {
  auto inputs = items(pipeline.inputs);
  auto mask = std::ranges::find_if(inputs, [](const gpipe_port &port) {
    return port.tensor.name == std::string_view(kMaskArray) && port.batch_axis == 0 &&
           port.tensor.shape.count == 2;
  });
  const char *name = file.contains(kMaskArray) ? kMaskArray : kTokensArray;
  if (mask == inputs.end() || !file.contains(name))
    return;
  std::vector<int64_t> shape = file.typeOf(name).shape;
  if (shape.size() == 2 && shape[1] > 0 && shape[1] < mask->tensor.shape.items[1]) {
    stored = shape[1];
    compiled = mask->tensor.shape.items[1];
  }
}

bool TokenPadding::pads(const gpipe_port &port) const {
  return stored < compiled && !wouldCount(port) && port.batch_axis == 0 &&
         port.tensor.shape.count >= 2 && port.tensor.shape.items[1] == compiled;
}

int64_t TokenPadding::lengthInData(const gpipe_port &port) const {
  return pads(port) ? stored : port.tensor.shape.items[1];
}

bool TokenPadding::extends(const gpipe_port &port, const ArrayType &array) const {
  return pads(port) && array.shape.size() >= 2 && array.shape[1] == stored;
}

void TokenPadding::fill(const gpipe_port &port, std::span<std::byte> rest) {
  std::ranges::fill(rest, std::byte{0});
  if (port.classes > 0)
    for (size_t at = 0; at < rest.size(); at += sizeof(kIgnoredLabel))
      std::memcpy(&rest[at], &kIgnoredLabel, sizeof(kIgnoredLabel));
}

} // namespace gpipe::runtime
