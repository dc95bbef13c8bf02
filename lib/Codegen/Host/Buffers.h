// Spells in C where an allocated program's buffers are.

#pragma once

#include "pipe/Pipe.h"

#include <string>

namespace gpipe {

/// An expression in a fragment's function, over `frame` and `context`.
std::string cAddress(mlir::Value buffer);

/// A `gpipe_buffer`.
std::string describeBuffer(mlir::Value buffer);
/// With a `bound`, only the live rows travel.
std::string describeTransferred(mlir::Value buffer, pipe::BoundAttr bound);

/// A `gpipe_collective`.
std::string describeCollective(pipe::CollectiveOp collective);

} // namespace gpipe
