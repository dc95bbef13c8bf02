// What is known at compile time of the short lists in which a graph computes its shapes.

#pragma once

#include "nn/NN.h"

#include <cmath>

namespace gpipe {

struct Interval {
  bool isPoint() const { return least == most; }

  double least = -INFINITY, most = INFINITY;
  /// The size that the element is a copy of, if it is one.
  mlir::Value size;
};

class Intervals {
public:
  using List = llvm::SmallVector<Interval, 4>;

  void noteSize(mlir::Value size, int64_t bound) {
    known[size] = {{0, static_cast<double>(bound), size}};
  }
  bool hasSizes() const { return !known.empty(); }

  static bool isList(mlir::Value tensor);
  /// For each element of a list.
  List of(mlir::Value list, int depth = 0);

private:
  List compute(mlir::Operation *op, int depth);

  llvm::DenseMap<mlir::Value, List> known;
};

} // namespace gpipe
