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

/// As much as fits lies in frames of kept values, where those are yet to be written
/// or have been read for the last time.
class FragmentScratch {
public:
  FragmentScratch(pipe::FragmentOp fragment, const mlir::SymbolTable &routines)
      : fragment(fragment), moments(fragment, routines) {}

  void add(mlir::OpResult buffer);

  /// Lays out a frame that is first touched by `writer` and last by `reader`, and puts what it can
  /// of their scratch there.
  static void share(int64_t frame, llvm::ArrayRef<KeptValue> values, FragmentScratch &writer,
                    FragmentScratch &reader);

  /// Puts the rest in a frame of its own, and gives that frame's size.
  int64_t placeRest(int64_t frame) const;

private:
  int64_t lastReadOfOperand(mlir::Value outer) const;
  void fill(int64_t frame, const std::vector<Lifetime> &owners);

  pipe::FragmentOp fragment;
  Moments moments;
  /// Those without an address yet.
  std::vector<mlir::OpResult> buffers;
  std::vector<Lifetime> lifetimes;
};

} // namespace gpipe
