// Adds posts and waits to the ranks' lists of runs.

#include "PassErrors.h"
#include "Passes.h"
#include "Schedule/OrderCollectives.h"
#include "Schedule/Timeline.h"
#include "Schedule/Transfers.h"

#include "formats/Error.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_ORDERTRANSFERSPASS
#include "gpipe/Passes.h.inc"

namespace {

Route::Fragment nameOf(pipe::FragmentOp fragment) {
  return {runKindOf(fragment.getKind()), fragment.getChunkNumber()};
}

template <typename Users>
std::vector<Route::Fragment> fragmentsAmong(Users users) {
  std::vector<Route::Fragment> fragments;
  SmallPtrSet<Operation *, 4> seen;
  for (Operation *user : users)
    if (auto fragment = dyn_cast<pipe::FragmentOp>(user); fragment && seen.insert(user).second)
      fragments.push_back(nameOf(fragment));
  return fragments;
}

Route routeOf(pipe::TransferOp transfer) {
  FloatAttr latency = transfer.getCostUsAttr();
  Route route{nameOf(transfer.getProducer()), transfer.getTarget(), transfer.isPerStep(),
              latency ? latency.getValueAsDouble() : 0, fragmentsAmong(transfer->getUsers())};
  for (Value sent : transfer.getInputs())
    route.keepers.push_back(fragmentsAmong(sent.getUsers()));
  return route;
}

/// When each launch of a fragment ends, if the fragment waits for the other ranks of its stage.
using LaunchEnds = DenseMap<Operation *, std::vector<double>>;

LaunchEnds findLaunchEnds(pipe::ProgramOp program) {
  LaunchEnds all;
  if (program.getRanksIn(nn::Group::Stage) == 1)
    return all;
  SymbolTable routines(program->getParentOp());
  for (auto fragment : program.getOps<pipe::FragmentOp>()) {
    if (fragment.getKind() == pipe::FragmentKind::Update ||
        !pipe::waitsForOthers(fragment, routines))
      continue;
    std::vector<double> &ends = all[fragment];
    for (auto launch : fragment.getOps<pipe::LaunchOp>()) {
      if (!launch.getJoins())
        ends.push_back(ends.empty() ? 0 : ends.back());
      ends.back() += launch.getCostUsAttr() ? launch.getCostUsAttr().getValueAsDouble() : 0;
    }
  }
  return all;
}

/// A run's collectives queue behind the transfers that are posted. So such a run posts each when
/// its peer should, and not before it starts.
void insertActions(pipe::RankOp rank, ArrayRef<TransferAction> actions,
                   const pipe::ProgramIndex &index, const LaunchEnds &launchEnds) {
  ImplicitLocOpBuilder builder(rank.getLoc(), rank.getContext());
  SmallVector<pipe::RunOp> runs(rank.getOps<pipe::RunOp>());
  SmallVector<std::pair<pipe::PostOp, pipe::RunOp>> deferred;
  for (auto [verb, transfer, microBatch, before, delay] : actions) {
    if (before < runs.size())
      builder.setInsertionPoint(runs[before]);
    else
      builder.setInsertionPointToEnd(rank.getBody());
    if (verb == TransferAction::Wait) {
      builder.create<pipe::WaitOp>(transfer, microBatch);
      continue;
    }
    auto post = builder.create<pipe::PostOp>(transfer, microBatch);
    auto ends = delay > 0 ? launchEnds.find(index.fragment(runs[before])) : launchEnds.end();
    if (ends == launchEnds.end())
      continue;
    post.setAfter(static_cast<int>(llvm::upper_bound(ArrayRef(ends->second).drop_back(), delay) -
                                   ends->second.data()));
    deferred.emplace_back(post, runs[before]);
  }
  for (auto [post, run] : deferred)
    post->moveBefore(run);
}

void addPostsAndWaits(pipe::ProgramOp program) {
  pipe::ProgramIndex index(program);
  if (index.ranks.empty())
    throw Error("the program has no schedule; run --pipe-plan and --pipe-schedule first");
  if (program.getTransfersOrdered())
    throw Error("the program has its transfers ordered already");

  Schedule schedule = scheduleOf(program);
  PipelineCosts costs = costsOf(program);
  std::vector<Route> routes;
  llvm::transform(index.transfers, std::back_inserter(routes), routeOf);
  std::vector<std::vector<TransferAction>> actions = orderTransfers(schedule, costs, routes);
  LaunchEnds launchEnds = findLaunchEnds(program);
  for (pipe::RankOp rank : index.ranks) {
    std::vector<TransferAction> &own = actions[rank.getRank()];
    bool isReplicated = program.getRanksIn(nn::Group::Stage) > 1;
    if (isReplicated) // Accumulators travel once they are reduced.
      std::erase_if(own, [&](TransferAction action) { return routes[action.route].isPerStep; });
    insertActions(rank, own, index, launchEnds);
    if (isReplicated)
      orderCollectives(rank, index);
  }
  program.setTransfersOrdered(true);
}

struct OrderTransfers : impl::OrderTransfersPassBase<OrderTransfers> {
  void runOnOperation() override {
    if (failed(diagnoseErrors(getOperation(), [&] { addPostsAndWaits(getOperation()); })))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
