// Adds posts and waits to the ranks' lists of runs.

#include "gpipe/Cost/Roofline.h"
#include "gpipe/Passes.h"
#include "gpipe/Schedule/Schedule.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_ORDERTRANSFERSPASS
#include "gpipe/Passes.h.inc"

namespace {

using pipe::RunOp;
using pipe::StageOp;
using pipe::TransferOp;
using Timeline = std::vector<std::vector<double>>;

RunKind kindOf(StageOp stage) { return static_cast<RunKind>(stage.getKind()); }

std::optional<Timeline> predictTimeline(pipe::ProgramOp program, pipe::ProgramIndex &index,
                                        const Roofline &device) {
  RankOrders orders;
  for (pipe::RankOp rank : index.ranks) {
    auto &order = orders.emplace_back();
    for (auto run : rank.getOps<RunOp>())
      order.push_back({static_cast<RunKind>(run.getKind()), run.getMicroBatch()});
  }
  PipelineTimes times{.durations = {orders.size(), std::array<double, 3>{}}};
  // Never zero, so that a consumer always ends after its producer.
  for (auto stage : program.getOps<StageOp>())
    times.durations[stage.getRank()][static_cast<size_t>(kindOf(stage))] =
        std::max(stage.getCostUs(), device.launchTime);
  for (TransferOp transfer : index.transfers) {
    double latency = device.transferTime(static_cast<double>(transfer.getBytes()));
    for (Operation *user : transfer->getUsers())
      times.dependencies.push_back({transfer.getSource(), kindOf(transfer.getProducer()),
                                    transfer.getTarget(), kindOf(cast<StageOp>(user)), latency});
  }
  return simulate(orders, times);
}

/// One micro-batch's use of a transfer. Sorting these gives the global order.
struct Message {
  double ready;
  int transfer, microBatch;

  auto operator<=>(const Message &) const = default;
};

/// The messages that each rank sends or receives, in the global order.
std::vector<std::vector<Message>> listMessages(pipe::ProgramOp program, pipe::ProgramIndex &index,
                                               const Timeline &ends) {
  std::vector<std::vector<Message>> messages(ends.size());
  for (TransferOp transfer : index.transfers) {
    int source = transfer.getSource();
    for (auto [run, end] : llvm::zip(index.ranks[source].getOps<RunOp>(), ends[source])) {
      if (run.getKind() != transfer.getProducer().getKind() ||
          (transfer.isPerStep() && run.getMicroBatch() != program.getMicroBatches() - 1))
        continue;
      for (int rank : {source, transfer.getTarget()})
        messages[rank].push_back({end, transfer.getId(), run.getMicroBatch()});
    }
  }
  for (std::vector<Message> &list : messages)
    llvm::sort(list);
  return messages;
}

/// A receive is posted before the run during which its data is due, and waited for before its first
/// reader. A send is waited for after the next run, which it overlaps.
void insertActions(pipe::RankOp rank, pipe::ProgramIndex &index, ArrayRef<double> ends,
                   ArrayRef<Message> messages) {
  ImplicitLocOpBuilder builder(rank.getLoc(), rank.getContext());
  std::vector<Message> open;
  auto postUntil = [&](double time) {
    for (; !messages.empty() && messages.front().ready < time; messages = messages.drop_front()) {
      builder.create<pipe::PostOp>(messages.front().transfer, messages.front().microBatch);
      open.push_back(messages.front());
    }
  };
  auto waitIf = [&](auto isDue) {
    std::erase_if(open, [&](const Message &message) {
      if (!isDue(message, index.transfers[message.transfer]))
        return false;
      builder.create<pipe::WaitOp>(message.transfer, message.microBatch);
      return true;
    });
  };

  double earlierEnd = 0, previousEnd = 0;
  for (auto [run, end] : llvm::zip(llvm::to_vector(rank.getOps<RunOp>()), ends)) {
    builder.setInsertionPoint(run);
    postUntil(end);
    StageOp stage = index.stage(rank.getRank(), run.getKind());
    waitIf([&, microBatch = run.getMicroBatch()](const Message &message, TransferOp transfer) {
      if (transfer.getSource() == rank.getRank())
        return message.ready <= earlierEnd;
      return message.microBatch == microBatch && llvm::is_contained(transfer->getUsers(), stage);
    });
    earlierEnd = std::exchange(previousEnd, end);
  }
  builder.setInsertionPointToEnd(rank.getBody());
  postUntil(std::numeric_limits<double>::infinity());
  waitIf([](const Message &, TransferOp) { return true; });
}

LogicalResult orderTransfers(pipe::ProgramOp program) {
  pipe::ProgramIndex index(program);
  std::optional<Roofline> device = Roofline::nominal(program.getDevice().value_or(""));
  if (index.ranks.empty() || !device)
    return program.emitOpError(
        "has no schedule or no device; run --pipe-plan and --pipe-schedule first");
  if (program.getStepUs())
    return program.emitOpError("has its transfers ordered already");
  std::optional<Timeline> ends = predictTimeline(program, index, *device);
  if (!ends)
    return program.emitOpError("has a schedule in which ranks wait for each other for ever");

  std::vector<std::vector<Message>> messages = listMessages(program, index, *ends);
  double step = 0;
  for (auto [rank, rankEnds, rankMessages] : llvm::zip(index.ranks, *ends, messages)) {
    insertActions(rank, index, rankEnds, rankMessages);
    step = std::max(step, rankEnds.empty() ? 0 : rankEnds.back());
  }
  program.setStepUs(APFloat(step));
  return success();
}

struct OrderTransfers : impl::OrderTransfersPassBase<OrderTransfers> {
  void runOnOperation() override {
    if (failed(orderTransfers(getOperation())))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
