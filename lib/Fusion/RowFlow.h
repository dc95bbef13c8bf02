// How the live rows of packed tensors pass through one routine.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// Element `i` of a buffer is in row `i / stride % capacity`, and `extent` counts the live rows.
struct BufferRows {
  int extent;
  int64_t capacity, stride;
};

/// For each buffer of a launch: its inputs, and then its results.
using RowsOfBuffers = llvm::SmallVector<std::optional<BufferRows>>;

struct RowFlow {
  /// `Uncut` if it may as well run on all rows, whatever they hold.
  pipe::Cut cut = pipe::Cut::Uncut;
  /// Whether it reads nothing but the live rows into any live result.
  bool isSound = true;
};

/// Fills in the rows of the results. The inputs that have rows must have those of `along`.
RowFlow followRows(pipe::KernelOp kernel, const BufferRows &along, RowsOfBuffers &rows);
RowFlow followRows(pipe::GemmAttr gemm, const BufferRows &along, RowsOfBuffers &rows);
RowFlow followRows(pipe::ConvolutionAttr convolution, const BufferRows &along, RowsOfBuffers &rows);
RowFlow followRows(pipe::CollectiveCallAttr collective, const BufferRows &along,
                   RowsOfBuffers &rows);
RowFlow followRows(pipe::RowPassAttr pass, const BufferRows &along, RowsOfBuffers &rows);
RowFlow followRows(pipe::LookupAttr lookup, const BufferRows &along, RowsOfBuffers &rows);

} // namespace gpipe
