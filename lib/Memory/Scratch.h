// Places the buffers that never leave a fragment.

#pragma once

#include "Memory/Moments.h"
#include "Support/Offsets.h"

namespace gpipe {

/// A value that a fragment keeps for later ones of its chunk: its buffer, and its name outside.
struct KeptValue {
  mlir::OpResult buffer;
  mlir::Value outer;
};

/// One fragment's. As much as fits lies in frames of kept values, where those are yet to be written
/// or have been read for the last time.
class Scratch {
public:
  Scratch(pipe::FragmentOp fragment, const mlir::SymbolTable &routines, int64_t ownFrame)
      : fragment(fragment), moments(fragment, routines), ownFrame(ownFrame) {}

  void add(mlir::OpResult buffer);

  /// Lays out a frame that is first touched by `writer` and last by `reader`, and puts what it can
  /// of their scratch there.
  static void share(int64_t frame, llvm::ArrayRef<KeptValue> values, Scratch &writer,
                    Scratch &reader);

  /// Puts the rest in the fragment's own frame, and gives that frame's number and size.
  std::pair<int64_t, int64_t> finish() const;

private:
  int64_t lastReadOfOperand(mlir::Value outer) const;
  void fill(int64_t frame, const std::vector<Lifetime> &owners);

  pipe::FragmentOp fragment;
  Moments moments;
  int64_t ownFrame;
  /// Those without an address yet.
  std::vector<mlir::OpResult> buffers;
  std::vector<Lifetime> lifetimes;
};

} // namespace gpipe
