// Copies forward launches whose results the plan recomputes to where the backward pass needs them.

#include "Passes.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_RECOMPUTEPASS
#include "gpipe/Passes.h.inc"

namespace {

using pipe::FragmentKind;
using pipe::LaunchOp;

std::optional<int> chunkOf(LaunchOp launch) {
  return launch.getChunk() ? launch.getChunk() : launch.getRank();
}

class Recomputer {
public:
  explicit Recomputer(pipe::ProgramOp program)
      : builder(program),
        sparesLast(program.getPlanOrDefault().getRecompute() == pipe::Recompute::ExceptLast),
        host(sparesLast || program.getPlanOrDefault().getRecompute() == pipe::Recompute::Always
                 ? FragmentKind::Recompute
                 : FragmentKind::Backward) {
    for (auto launch : program.getOps<LaunchOp>()) {
      positions.try_emplace(launch, positions.size());
      if (DenseI32ArrayAttr recomputes = launch.getRecomputesAttr())
        for (int result : recomputes.asArrayRef())
          recomputed.insert(launch.getResult(result));
      launch.removeRecomputesAttr();
    }
  }

  void serve(LaunchOp reader) {
    builder.setInsertionPoint(reader);
    for (LaunchOp original : findMissing(reader)) {
      auto copy = cast<LaunchOp>(builder.clone(*original, copies));
      copy.setFragment(host);
      // Its other results, and all that other chunks made, are still the originals.
      for (auto [operand, source] : llvm::zip(copy->getOpOperands(), original.getInputs()))
        if (!isRecomputedFor(source, reader))
          operand.set(source);
    }
    for (OpOperand &operand : reader->getOpOperands())
      if (isRecomputedFor(operand.get(), reader))
        operand.set(standInFor(operand.get()));
  }

private:
  bool isRecomputedFor(Value value, LaunchOp reader) const {
    return recomputed.contains(value) &&
           chunkOf(value.getDefiningOp<LaunchOp>()) == chunkOf(reader);
  }

  /// The launches that must run again before `reader`, in their first order.
  SmallVector<LaunchOp> findMissing(LaunchOp reader) {
    SmallVector<LaunchOp> missing, pending{reader};
    while (!pending.empty())
      for (Value input : pending.pop_back_val().getInputs())
        if (isRecomputedFor(input, reader) && copied.insert(input.getDefiningOp()).second) {
          missing.push_back(input.getDefiningOp<LaunchOp>());
          pending.push_back(missing.back());
        }
    llvm::sort(missing, [&](LaunchOp a, LaunchOp b) { return positions[a] < positions[b]; });
    return missing;
  }

  Value standInFor(Value original) {
    Value again = copies.lookup(original);
    if (!sparesLast)
      return again;
    Value &restore = restores[original];
    if (!restore)
      restore = builder.create<pipe::RestoreOp>(again.getLoc(), again, original);
    return restore;
  }

  OpBuilder builder;
  bool sparesLast;
  FragmentKind host;
  DenseMap<Operation *, size_t> positions;
  DenseSet<Value> recomputed;
  DenseSet<Operation *> copied;
  IRMapping copies;
  DenseMap<Value, Value> restores;
};

struct RecomputePass : impl::RecomputePassBase<RecomputePass> {
  void runOnOperation() override {
    Recomputer recomputer(getOperation());
    for (LaunchOp launch : llvm::to_vector(getOperation().getOps<LaunchOp>()))
      if (pipe::fragmentKindOf(launch.getPhase()) == FragmentKind::Backward)
        recomputer.serve(launch);
  }
};

} // namespace
} // namespace gpipe
