#include "Schedule/Timeline.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace gpipe {

PipelineCosts costsOf(pipe::ProgramOp program) {
  PipelineCosts costs;
  costs.durations.resize(program.getRanksOfChunks().size());
  costs.updates.resize(program.getStageCount());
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

pipe::ScheduleAttr asAttribute(mlir::MLIRContext *context, llvm::StringRef name,
                               const Schedule &schedule) {
  std::vector<pipe::ScheduledRun> runs;
  for (auto [rank, order] : llvm::enumerate(schedule.orders))
    for (auto [kind, microBatch, chunk] : order)
      runs.push_back({static_cast<int>(rank), fragmentKindOf(kind), chunk, microBatch});
  return pipe::ScheduleAttr::get(context, name, runs);
}

Schedule plannedScheduleOf(pipe::ProgramOp program) {
  Schedule schedule{program.getRanksOfChunks()};
  schedule.orders.resize(program.getStageCount());
  llvm::ArrayRef<pipe::ScheduledRun> runs = program.getScheduleAttr().getRuns();
  for (auto [rank, kind, chunk, microBatch] : runs) {
    schedule.orders[rank].push_back({runKindOf(kind), microBatch, chunk});
    schedule.splitsBackward |= kind == pipe::FragmentKind::WeightGradient;
  }
  return schedule;
}

Schedule scheduleOf(pipe::ProgramOp program) {
  Schedule schedule{program.getRanksOfChunks()};
  schedule.orders.resize(program.getStageCount());
  for (auto rank : program.getOps<pipe::RankOp>())
    for (auto run : rank.getOps<pipe::RunOp>()) {
      schedule.orders[rank.getRank()].push_back(
          {runKindOf(run.getKind()), run.getMicroBatch(), run.getChunkNumber()});
      schedule.splitsBackward |= run.getKind() == pipe::FragmentKind::WeightGradient;
    }
  return schedule;
}

} // namespace gpipe
