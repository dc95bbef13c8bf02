#include "Schedule/Timeline.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace gpipe {

PipelineCosts costsOf(pipe::ProgramOp program) {
  PipelineCosts costs;
  costs.durations.resize(program.getRanksOfChunks().size());
  costs.updates.resize(program.getRanks().value_or(0));
  for (auto fragment : program.getOps<pipe::FragmentOp>()) {
    RunKind kind = runKindOf(fragment.getKind());
    int chunk = fragment.getChunkNumber();
    (kind == RunKind::Update ? costs.updates[chunk]
                             : costs.durations[chunk][static_cast<size_t>(kind)]) =
        std::max(0.0, fragment.getCostUs());

    llvm::SetVector<Operation *> sources;
    for (Value input : fragment.getInputs())
      sources.insert(input.getDefiningOp());
    for (Operation *source : sources) {
      auto transfer = dyn_cast<pipe::TransferOp>(source);
      auto producer = transfer ? transfer.getProducer() : cast<pipe::FragmentOp>(source);
      FloatAttr latency = transfer ? transfer.getCostUsAttr() : nullptr;
      costs.dependencies.push_back({producer.getChunkNumber(), runKindOf(producer.getKind()), chunk,
                                    kind, latency ? std::max(0.0, latency.getValueAsDouble()) : 0});
    }
  }
  return costs;
}

Schedule scheduleOf(pipe::ProgramOp program) {
  Schedule schedule{program.getRanksOfChunks()};
  schedule.orders.resize(program.getRanks().value_or(0));
  for (auto rank : program.getOps<pipe::RankOp>())
    for (auto run : rank.getOps<pipe::RunOp>()) {
      schedule.orders[rank.getRank()].push_back(
          {runKindOf(run.getKind()), run.getMicroBatch(), run.getChunkNumber()});
      schedule.splitsBackward |= run.getKind() == pipe::FragmentKind::WeightGradient;
    }
  return schedule;
}

} // namespace gpipe
