// Lays out the globals that each rank keeps from step to step, for all of a module's programs.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// One rank's. It holds the globals that the main program uses there.
struct Store {
  /// Nothing if the program needs a copy of its own: the rank lacks the global, or all of it.
  std::optional<pipe::Address> find(pipe::UseOp use, bool forOwner) const {
    auto found = addresses.find(use.getGlobalAttr());
    if (found == addresses.end() || (!forOwner && found->second.frame != GPIPE_WEIGHT_FRAME))
      return std::nullopt;
    return found->second;
  }

  /// The size of each frame, as far as a program needs it.
  std::array<int64_t, GPIPE_STORE_FRAMES> bytesFor(bool owner) const {
    return owner ? bytes : decltype(bytes){bytes[GPIPE_WEIGHT_FRAME]};
  }

  pipe::ProgramOp owner;
  llvm::DenseMap<mlir::Attribute, pipe::Address> addresses;
  std::array<int64_t, GPIPE_STORE_FRAMES> bytes{};
};

/// By rank.
std::vector<Store> layOutStores(mlir::ModuleOp module, const mlir::SymbolTable &symbols);

} // namespace gpipe
