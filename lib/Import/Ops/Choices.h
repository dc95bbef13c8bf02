// Reads and writes at the few positions that a sort has chosen along a short axis. Comparing with
// every position then costs little, and keeps each token to itself, which packing needs.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// Whether every index is known to be from 0 up to `size`.
bool isKnownBelow(mlir::Value indices, int64_t size);

/// ONNX's GatherElements, for any indices.
mlir::Value takeAlong(nn::Builder &b, mlir::Value table, mlir::Value indices, int64_t axis);

/// ONNX's ScatterElements, where the last update wins unless it `adds`. Null for other indices.
mlir::Value putAtChoices(nn::Builder &b, mlir::Value table, mlir::Value indices,
                         mlir::Value updates, int64_t axis, bool adds);

} // namespace gpipe
