// The times within one run of a fragment, in which its buffers' lifetimes are counted.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

class Moments {
public:
  Moments(pipe::FragmentOp fragment, const mlir::SymbolTable &routines) : routines(&routines) {
    for (mlir::Operation &op : *fragment.getBody())
      // The kernels of a fused launch run at once.
      if (auto launch = mlir::dyn_cast<pipe::LaunchOp>(op); launch && launch.getJoins())
        positions.try_emplace(&op, positions.lookup(op.getPrevNode()));
      else
        positions.try_emplace(&op, positions.size());
  }

  int64_t written(mlir::OpResult buffer) const { return positions.at(buffer.getOwner()); }

  /// For an argument of the fragment, or a result of one of its ops. It is -1 without a reader.
  int64_t lastRead(mlir::Value buffer) const {
    int64_t last = -1;
    for (mlir::Operation *user : buffer.getUsers())
      last = std::max(last, positions.at(endOf(user)));
    return last;
  }

private:
  /// The op until which `reader` may read its operands.
  mlir::Operation *endOf(mlir::Operation *reader) const {
    auto launch = mlir::dyn_cast<pipe::LaunchOp>(reader);
    return launch && pipe::isAsynchronous(launch, *routines) ? pipe::firstReaderOf(launch) : reader;
  }

  const mlir::SymbolTable *routines;
  llvm::DenseMap<mlir::Operation *, int64_t> positions;
};

} // namespace gpipe
