// Builds what takes a tensor from one distribution to another.

#pragma once

#include "Splitting/Distribution.h"
#include "nn/Builder.h"

namespace gpipe {

/// How a rank holds a tensor, and whether that divides its packed rows.
struct Held {
  Distribution distribution;
  bool dividesRows = false;
};

/// In elements that cross a link, or their equivalent in copies.
double costOfResharding(int64_t elements, Distribution from, Distribution to, const RankAxis &axis);

/// What an element of a kernel's result costs beside one that crosses a link.
inline constexpr double kKernelCost = 1.0 / 32;

class Resharder {
public:
  Resharder(nn::Builder &b, RankAxis axis) : b(b), axis(axis) {}

  /// `local` is what the rank has of a tensor with the shape of `tensor`.
  mlir::Value reshard(mlir::Value local, mlir::Value tensor, Held from, Held to);

  mlir::Value allReduce(mlir::Value local, nn::Reduction reduction = nn::Reduction::Sum);

  /// The rank's position on the axis, as a scalar.
  mlir::Value position(mlir::Type element);

  /// For each element of a rank's part, its position in the split.
  mlir::Value positionsIn(mlir::Value part, Distribution split, mlir::Type element);

  /// A rank's part, with `filler` in its padding.
  mlir::Value fillPadding(mlir::Value part, Distribution split, double filler = 0);

  nn::Builder &b;
  const RankAxis axis;

private:
  mlir::Value collective(nn::CollectiveKind kind, mlir::Value input, nn::Joins joins);
  /// Between a tensor and its form as [outer, ranks, part].
  mlir::Value toParts(mlir::Value tensor, Distribution split, int64_t outer);
  mlir::Value fromParts(mlir::Value parts, Distribution split, int64_t elements);
  mlir::Value exchange(mlir::Value local, Held from, Held to);

  mlir::Value ownPosition;
};

} // namespace gpipe
