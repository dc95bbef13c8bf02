// How the ranks of one axis hold a tensor.

#pragma once

#include "nn/NN.h"

#include <compare>

namespace gpipe {

/// Every rank has all of a tensor, or a term of a sum that gives it, or a part of it.
///
/// For parts, the tensor is taken as [any, size, unit], and each rank has an equal range of the
/// middle axis. Like the stride of a batch, that survives any reshape. If the ranks do not divide
/// `size`, the last ones have padding, whose values are arbitrary.
struct Distribution {
  static Distribution whole() { return {}; }
  static Distribution partial() { return {.isPartial = true}; }

  auto operator<=>(const Distribution &) const = default;
  bool isSplit() const { return size > 0; }
  bool isWhole() const { return !isSplit() && !isPartial; }
  int64_t period() const { return unit * size; }
  /// The same positions, in a tensor where each is `to` elements for `from` here.
  Distribution scaled(int64_t to, int64_t from) const { return {unit / from * to, size}; }

  int64_t unit = 0, size = 0;
  bool isPartial = false;
};

/// The one axis of `tensor` that a split lies in, if there is one.
std::optional<int64_t> axisOf(mlir::Value tensor, Distribution split);

/// `tensor`'s shape, with `count` of the split's positions.
nn::Shape shapeWith(mlir::Value tensor, Distribution split, int64_t count);

/// The ranks among which a pass divides a model.
struct RankAxis {
  /// An even split has one form, whose size is the ranks.
  Distribution split(int64_t unit, int64_t size) const {
    return size % ranks == 0 ? Distribution{unit * (size / ranks), ranks}
                             : Distribution{unit, size};
  }
  Distribution along(mlir::Value tensor, int64_t axis) const {
    return split(nn::innerSize(tensor, axis), nn::shapeOf(tensor)[axis]);
  }

  bool pads(Distribution held) const { return held.size % ranks != 0; }
  /// Each rank's positions.
  int64_t countOf(Distribution split) const { return llvm::divideCeilSigned(split.size, ranks); }
  double shareOf(Distribution held) const {
    return held.isSplit() ? static_cast<double>(countOf(held)) / static_cast<double>(held.size) : 1;
  }
  nn::Shape localShape(mlir::Value tensor, Distribution held) const {
    return held.isSplit() ? shapeWith(tensor, held, countOf(held)) : nn::Shape(nn::shapeOf(tensor));
  }

  nn::Group group;
  int64_t ranks;
};

} // namespace gpipe
