// How a tensor depends on where in the batch its samples are.
//
// Exporters spell `x[arange(len(x)), i]`, and with it attention masks, as one flat lookup along the
// batch. That keeps the samples apart if each sample's indices lie in its own block of entries. Any
// other use of a sample's position gives another answer when the batch is split.

#pragma once

#include "Batching/BatchStrides.h"
#include "Import/KnownValues.h"

namespace gpipe {

/// The elements of sample `s` are `s * step`, plus what that sample would have at any position.
struct SampleOffset {
  int64_t step = 0;
  /// Whether `element / step % batch` is `s`, whatever the data.
  bool isOwnBlock = false;
};

/// A gather or a scatter along the batch, whose indices move by a block for each sample.
struct BlockLookup {
  int64_t indexStride;
  SampleOffset offset;
};

class SampleOffsets {
public:
  /// `strides` has the tensors that follow from the samples, and may grow.
  SampleOffsets(const BatchStrides &strides, int64_t batch, KnownValues &known)
      : strides(strides), batch(batch), known(known) {}

  /// Nothing if the position matters in another way. Ask for tensors with samples in their order.
  std::optional<SampleOffset> of(mlir::Value tensor, int64_t stride, int depth = 0);

  /// `op` as such a lookup, if the batch has `stride` in its result.
  std::optional<BlockLookup> asBlockLookup(mlir::Operation *op, int64_t stride, int depth = 0);

  /// `strideInOperand`, for those lookups too.
  std::optional<int64_t> strideIn(mlir::OpOperand &operand, int64_t stride, int depth = 0);

  /// The strides that the batch could have in `tensor`.
  llvm::SmallVector<int64_t> possibleStrides(mlir::Value tensor) const;

private:
  std::optional<SampleOffset> fromOperands(mlir::Operation *op, int64_t stride, int depth);
  std::optional<SampleOffset> fromElements(mlir::Value tensor, int64_t stride);

  const BatchStrides &strides;
  int64_t batch;
  KnownValues &known;
  llvm::DenseMap<std::pair<mlir::Value, int64_t>, std::optional<SampleOffset>> offsets;
};

} // namespace gpipe
