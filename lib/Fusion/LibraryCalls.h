// Describes `nn` ops as calls into the runtime's libraries.

#pragma once

#include "pipe/LibraryCalls.h"

namespace gpipe {

struct DescribedCall {
  pipe::LibraryCall parameters;
  int64_t flops = 0;
};

/// Whether the library can read an operand as it lies. A matrix may be strided or transposed, and
/// the heads of an attention strided; anything else must be contiguous.
bool isReadableByLibrary(mlir::OpOperand &operand);

/// Whether the library can add the op's result to its output buffer, instead of overwriting it.
bool canAccumulateInPlace(mlir::Operation *op);

/// The call's buffers are the tensors that the op's operands view, and then its results.
DescribedCall describeLibraryCall(mlir::Operation *op, bool accumulates);

} // namespace gpipe
