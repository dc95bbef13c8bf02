// A matrix as small integers, with a scale and a zero point for each group along its rows.

#pragma once

#include "formats/Array.h"

#include <array>
#include <optional>

namespace gpipe {

/// The permutation that transposes a matrix.
inline constexpr std::array<int64_t, 2> kSwap{1, 0};

/// What a plan needs to know of one.
struct Encoding {
  int bits = 4;
  int64_t group = 1;
  /// Whether the groups run down the weight's columns, so that its transpose is held.
  bool isTransposed = false;
  ElementType scales{'B', 2};
  /// Without them, each is half the codes' range.
  std::optional<ElementType> zeroPoints;

  /// That of `--quantize`, for a matrix that is held with rows of this length, if they allow one.
  static std::optional<Encoding> choose(int bits, int64_t length, bool isTransposed);
};

/// An element is (code - zero point) * scale. Experts' matrices lie one below another.
struct QuantizedMatrix {
  Encoding encoding;
  int64_t rows = 0, columns = 0;
  /// One for each element.
  std::vector<uint8_t> codes;
  /// One for each group.
  std::vector<float> scales, zeroPoints;

  /// Throws on an element that is not finite.
  static QuantizedMatrix round(const Array &weight, const Encoding &encoding);

  /// In float32 and in the weight's own order.
  Bytes values() const;
  /// One of the tensors of `PartName`, of `typeOfPart`.
  Bytes part(const std::string &name) const;
};

ArrayType typeOfPart(const std::string &name, const Encoding &encoding, const ArrayType &weight);

std::vector<float> floatsOf(const Array &array);

} // namespace gpipe
