// The sliding window of ONNX's convolutions and pools.

#pragma once

#include "Import/Node.h"

namespace gpipe {

/// The spatial sizes of an image whose channels come last.
inline llvm::ArrayRef<int64_t> spaceOf(mlir::Value image) {
  return nn::shapeOf(image).drop_front().drop_back();
}

/// The type of an image with the samples of `like`.
mlir::RankedTensorType imageType(mlir::Value like, llvm::ArrayRef<int64_t> space, int64_t channels);

/// The attributes that convolutions and pools share, with an entry for each spatial axis.
struct Window {
  Window(Node &node, llvm::ArrayRef<int64_t> space, nn::Shape windowSize);

  /// An attribute whose default is also its least value.
  static nn::Shape list(Node &node, const char *name, size_t length, int64_t least);

  bool keepsSize() const { return autoPad.starts_with("SAME"); }
  int64_t extent(size_t axis) const { return (size[axis] - 1) * dilations[axis] + 1; }
  void sharePadding(size_t axis, int64_t total);

  /// Applies `auto_pad`, and returns the number of windows along each axis.
  nn::Shape slideOver(llvm::ArrayRef<int64_t> space, bool roundUp = false);

  nn::WindowAttr attribute(mlir::MLIRContext *context, llvm::ArrayRef<int64_t> padding) const {
    return nn::WindowAttr::get(context, size, strides, dilations, padding);
  }

  nn::Shape size, strides, dilations, before, after;
  std::string autoPad;
};

} // namespace gpipe
