// Expressions in `nn` ops that the handlers of several families share.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

class Node;

mlir::Value dropAxis(nn::Builder &b, mlir::Value x, int64_t axis);
mlir::Value insertAxis(nn::Builder &b, mlir::Value x, int64_t axis);

/// ONNX puts channels before space, and `nn` after. `--nn-sink-transposes` cancels the pairs.
mlir::Value channelsLast(nn::Builder &b, mlir::Value image);
mlir::Value channelsFirst(nn::Builder &b, mlir::Value image);

/// How a norm ends: its inputs 1 and 2 hold a scale and a shift for each channel.
mlir::Value scaleAndShiftChannels(Node &node, mlir::Value image);

/// The op of that kind which defines `value`, or null. `value` may be null too.
nn::BinaryOp asBinary(mlir::Value value, nn::BinaryKind kind);

/// A constant of `rank` axes that holds `values` along `axis`, and broadcasts along the others.
mlir::Value realsAlong(nn::Builder &b, llvm::ArrayRef<float> values, int64_t axis, int64_t rank);

/// Pads with the scalar `fill`.
mlir::Value padWith(nn::Builder &b, mlir::Value x, int64_t axis, int64_t before, int64_t after,
                    mlir::Value fill);

/// Moves the elements on by `distance`, or back if that is negative, and brings in `fill`.
mlir::Value shiftAlong(nn::Builder &b, mlir::Value x, int64_t axis, int64_t distance,
                       mlir::Value fill);
/// A scan that doubles the span of each partial result in turn, in a logarithmic number of kernels.
mlir::Value scanByShifts(nn::Builder &b, nn::BinaryKind kind, mlir::Value x, int64_t axis,
                         bool reverse, mlir::Value neutral);

/// Whether `0 <= index < size`.
mlir::Value isWithin(nn::Builder &b, mlir::Value index, int64_t size);
/// What is left of an integer after a division that truncates.
mlir::Value remainderOf(nn::Builder &b, mlir::Value x, int64_t divisor);
/// Folds an index into `[0, size)` as between two mirrors, which stand on the end elements or,
/// with `repeatsEnds`, just outside them.
mlir::Value reflectIndex(nn::Builder &b, mlir::Value index, int64_t size, bool repeatsEnds);

/// Like `Builder::reduce`. The gradient is right where a factor is zero, too.
mlir::Value multiplyAlong(nn::Builder &b, mlir::Value x, llvm::ArrayRef<int64_t> axes);
/// The position of the first, or last, extreme. The axis stays, with size 1.
mlir::Value positionOfExtreme(nn::Builder &b, nn::Reduction kind, mlir::Value x, int64_t axis,
                              bool last = false);
/// The p-norm of the elements that `sum` adds up. A norm of zero has a gradient of zero.
mlir::Value lpNorm(nn::Builder &b, mlir::Value x, int64_t p,
                   llvm::function_ref<mlir::Value(mlir::Value)> sum);
/// `Builder::matmul`, for integers too.
mlir::Value multiplyMatrices(nn::Builder &b, mlir::Value lhs, mlir::Value rhs);

/// Integers, widened to what lookups take.
mlir::Value asIndices(nn::Builder &b, mlir::Value x);
/// For each element of `indices`, its own coordinates, but with its value on `axis`.
llvm::SmallVector<mlir::Value> coordinatesAlong(nn::Builder &b, mlir::Value indices, int64_t axis);
/// The row-major index of a point of `shape`, for a lookup in `table`. It stays an `nn.flat_index`
/// unless that lookup folds.
mlir::Value flatIndex(nn::Builder &b, llvm::ArrayRef<mlir::Value> coordinates,
                      llvm::ArrayRef<int64_t> shape, mlir::Value table);
/// What `nn.flat_index` computes.
mlir::Value expandFlatIndex(nn::Builder &b, llvm::ArrayRef<mlir::Value> coordinates,
                            llvm::ArrayRef<int64_t> shape);
/// One coordinate of points that lie along the last axis, as it was before they were joined.
mlir::Value columnOf(nn::Builder &b, mlir::Value points, int64_t column);

/// Looks up `table` by one coordinate for each of its leading axes, as one flat lookup.
mlir::Value gatherPoints(nn::Builder &b, mlir::Value table,
                         llvm::ArrayRef<mlir::Value> coordinates);

} // namespace gpipe
