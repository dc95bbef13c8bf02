// How a kernel's space is spread over a grid. It follows from the kernel alone, so that sums have
// one order on every GPU and in every plan.

#pragma once

#include "Routines/RowPasses.h"
#include "gpipe/contract.h"

namespace gpipe {

inline constexpr int64_t kBlockThreads = cuda::kBlockThreads;

/// An item is a row, or `width` neighbouring rows; without rows, it is `width` elements.
struct Mapping {
  explicit Mapping(pipe::KernelOp kernel);

  /// Whether a load or a store can move `width` elements at once.
  bool isPackable(pipe::AccessAttr access) const;

  int64_t tiles() const { return llvm::divideCeilSigned(items, itemsInBlock()); }
  int64_t itemsInBlock() const { return threads / rowThreads; }
  int64_t blocks() const { return tiles() * parts; }
  /// What the runtime's `Scratch` must hold.
  int64_t counters() const { return parts > 1 ? tiles() : 0; }
  int64_t partials() const { return counters() * parts * reductions * itemsInBlock() * width; }

  llvm::SmallVector<RowPass, 4> passes;
  /// Whether neighbouring threads walk along one row, instead of each taking the next item.
  bool alongRow;
  /// A thread takes `width` neighbouring points on this axis at a time.
  size_t packedAxis;
  int64_t width = 1;
  int64_t items = 1, threads = kBlockThreads;
  /// The threads of a block, and the blocks, that share an item.
  int64_t rowThreads = 1, parts = 1;
  int64_t reductions;
  /// With partial sums, an item is a part of one of their rows. It takes every `sumRows`th row of
  /// the space, and keeps its sums in registers.
  int64_t sumRows;
  /// Without rows, an item may be the same `width` columns of so many neighbouring rows, for which
  /// it loads once what only the columns have.
  int64_t repeats = 1;

private:
  void spreadAlongRow(int64_t rowLength);
  void spreadAcrossRows(int64_t rowLength);
  void spreadOverSums(int64_t columns);

  llvm::ArrayRef<int64_t> space;
};

/// The type of the buffer that a load or a store moves an element of.
mlir::Type storedElementOf(mlir::Operation *access);

} // namespace gpipe
