// A node that involves sizes which depend on the data.

#pragma once

#include "Import/Bounded/Sizes.h"

namespace gpipe {

struct BoundedNode {
  AxisSizes sizesOf(size_t input) const {
    node.input(input);
    return Sizes::of(node.anyInput(input));
  }
  /// Cuts or pads an input to other sizes.
  void resize(size_t input, llvm::ArrayRef<AxisSize> own);
  void replace(size_t input, mlir::Value tensor) { node.editInput(input).tensor = tensor; }
  /// For an axis whose size the caller sees to.
  void ignore(size_t input, int64_t axis);
  void give(mlir::Value tensor, llvm::ArrayRef<AxisSize> own, size_t output = 0);

  /// Runs the ordinary handler on the whole tensors, and returns its first output.
  mlir::Value runPlain();
  /// Likewise, and finds the outputs' sizes by the dimension rules. Throws unless each position of
  /// a bounded axis is computed alone.
  void runAndFollow();

  Node &node;
  const Handler &handler;
  Sizes &sizes;
  nn::Builder &b;
};

/// By op, for those that mix or move positions along a bounded axis, or take a shape.
using BoundedHandlers = std::map<std::string, std::function<void(BoundedNode &)>>;

void addBoundedShapeHandlers(BoundedHandlers &table);
void addBoundedMathHandlers(BoundedHandlers &table);
void addBoundedIndexingHandlers(BoundedHandlers &table);

} // namespace gpipe
