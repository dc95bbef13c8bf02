// Writes a schedule into a program, as one list of runs a rank.

#include "gpipe/Passes.h"
#include "gpipe/Schedule/Schedule.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "gpipe/Passes.h.inc"

namespace {

struct Schedule : impl::SchedulePassBase<Schedule> {
  using Base::Base;

  LogicalResult addRanks(pipe::ProgramOp program) {
    if (program.getOps<pipe::StageOp>().empty())
      return program.emitOpError("has no stages; run --pipe-partition first");
    pipe::ProgramIndex index(program);
    if (!index.ranks.empty())
      return program.emitOpError("is scheduled already");
    program.setBatch(batch > 0 ? batch.getValue() : program.getMicroBatchSize());
    program.setSchedule(schedule.getValue());
    std::optional<RankOrders> orders = buildSchedule(
        schedule.getValue(), program.getRanks().value_or(0), program.getMicroBatches());
    if (!orders)
      return emitError(program.getLoc()) << "unknown schedule '" << schedule << "'";

    ImplicitLocOpBuilder builder(program.getLoc(), &getContext());
    for (int rank = 0; rank < std::ssize(*orders); ++rank) {
      builder.setInsertionPointToEnd(program.getBody());
      auto actions = builder.create<pipe::RankOp>(rank, nullptr, nullptr, nullptr);
      builder.createBlock(&actions.getBodyRegion());
      for (StageRun run : (*orders)[rank])
        if (auto kind = static_cast<pipe::StageKind>(run.kind); index.stage(rank, kind))
          builder.create<pipe::RunOp>(kind, run.microBatch);
    }
    return success();
  }

  void runOnOperation() override {
    if (failed(addRanks(getOperation())))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
