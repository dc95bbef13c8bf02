// Moves a planned program's launches into fragments, and joins those by transfers.

#include "Cost/Devices/Cluster.h"
#include "Passes.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/MapVector.h"

#include <map>
#include <set>

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_PARTITIONPASS
#include "gpipe/Passes.h.inc"

namespace {

using pipe::FragmentKind;
using pipe::LaunchOp;

/// A fragment while its inputs and results are still being found. Those are values of the flat
/// program.
struct Draft {
  FragmentKind kind;
  int rank, chunk;
  std::unique_ptr<Block> body = std::make_unique<Block>();
  IRMapping local;
  SmallVector<Value> inputs;
  /// Each result, and the ranks that read it.
  llvm::MapVector<Value, std::set<int>> results;
};

class Partitioner {
public:
  Partitioner(pipe::ProgramOp program, int ranks)
      : program(program), placement(program.getRanksOfChunks()) {
    for (int chunk : llvm::seq<int>(placement.size()))
      addDraft(FragmentKind::Forward, placement[chunk], chunk);
    for (int chunk : llvm::reverse(llvm::seq<int>(placement.size())))
      for (FragmentKind kind :
           {FragmentKind::Recompute, FragmentKind::Backward, FragmentKind::WeightGradient})
        addDraft(kind, placement[chunk], chunk);
    for (int rank = 0; rank < ranks; ++rank)
      addDraft(FragmentKind::Update, rank, rank);
    if (ArrayAttr rows = program.getLinksAttr())
      for (auto link : rows.getAsRange<pipe::LinkAttr>())
        links[{link.getSource(), link.getTarget()}] = {link.getLatencyUs().getValueAsDouble(),
                                                       link.getBytesPerUs().getValueAsDouble()};
  }

  LogicalResult run() {
    auto flat = llvm::to_vector(llvm::make_pointer_range(*program.getBody()));
    for (Operation *op : flat)
      if (failed(checkOrder(op)))
        return failure();
    for (Operation *op : flat)
      if (Draft *draft = homeOf(op))
        place(op, *draft);
    for (auto launch : program.getOps<LaunchOp>())
      if (launch.getWrites())
        for (int rank : holdersOfWeights(launch))
          place(launch, draftOf(FragmentKind::Update, rank));

    auto builder = OpBuilder::atBlockEnd(program.getBody());
    for (Draft &draft : drafts)
      if (!draft.body->empty())
        finish(builder, draft);
    for (Operation *op : llvm::reverse(flat))
      op->erase();
    return success();
  }

private:
  /// Drafts are in the order in which a micro-batch passes through them.
  void addDraft(FragmentKind kind, int rank, int chunk) {
    draftNumbers[{kind, chunk}] = drafts.size();
    drafts.push_back({kind, rank, chunk});
  }

  /// For an update, `chunk` is the rank.
  Draft &draftOf(FragmentKind kind, int chunk) { return drafts[draftNumbers.at({kind, chunk})]; }

  Draft &draftOf(FragmentKind kind, const Draft &neighbour) {
    return draftOf(kind, kind == FragmentKind::Update ? neighbour.rank : neighbour.chunk);
  }

  /// Null for an op that is repeated wherever it is needed.
  Draft *homeOf(Operation *op) {
    if (auto output = dyn_cast<pipe::OutputOp>(op)) {
      Draft *producer = homeOf(output.getValue().getDefiningOp());
      return &draftOf(pipe::fragmentKindOf(output.getPhase()),
                      producer ? *producer : drafts[placement.size() - 1]);
    }
    if (auto restore = dyn_cast<pipe::RestoreOp>(op))
      return homeOf(restore.getAgain().getDefiningOp());
    auto launch = dyn_cast<LaunchOp>(op);
    std::optional<int> rank = launch ? launch.getRank() : std::nullopt;
    if (!rank)
      return nullptr;
    int chunk = launch.getChunk().value_or(*rank);
    if (chunk >= std::ssize(placement) || placement[chunk] != *rank)
      return nullptr;
    return &draftOf(launch.getFragmentKind(), drafts[chunk]);
  }

  LogicalResult checkOrder(Operation *op) {
    Draft *home = homeOf(op);
    auto launch = dyn_cast<LaunchOp>(op);
    if (launch && !home && launch.getRank())
      return op->emitOpError(
          "is on a rank that the program does not have, or in another rank's chunk");
    if (launch && launch.getRecomputes())
      return op->emitOpError("recomputes results; run --pipe-recompute first");
    for (Value operand : op->getOperands()) {
      Draft *producer = homeOf(operand.getDefiningOp());
      if (producer && !home && !launch)
        return op->emitOpError("reads a launch with a rank, but has none itself");
      if (producer && !home && launch.getPhase() != nn::Phase::Update)
        return op->emitOpError("needs a rank, since it reads a launch that has one");
      if (producer && home && producer > home)
        return op->emitOpError() << "on rank " << home->rank << " reads from rank "
                                 << producer->rank << ", which runs later";
    }
    return success();
  }

  std::set<int> holdersOfWeights(LaunchOp update) {
    std::set<int> holders;
    SmallVector<Value> weights = llvm::filter_to_vector(
        update.getInputs(), [](Value x) { return x.getDefiningOp<pipe::UseOp>() != nullptr; });
    while (!weights.empty())
      for (Operation *user : weights.pop_back_val().getUsers())
        if (Draft *draft = homeOf(user))
          holders.insert(draft->rank);
        else if (cast<LaunchOp>(user).getPhase() != nn::Phase::Update) // It gathers the weight.
          llvm::append_range(weights, user->getResults());
    // A buffer may be written and never read.
    return holders.empty() ? std::set{0} : holders;
  }

  void place(Operation *op, Draft &draft) {
    for (Value operand : op->getOperands()) {
      if (draft.local.contains(operand))
        continue;
      if (Draft *producer = homeOf(operand.getDefiningOp())) {
        producer->results[operand].insert(draft.rank);
        draft.inputs.push_back(operand);
        draft.local.map(operand, draft.body->addArgument(operand.getType(), program.getLoc()));
      } else {
        place(operand.getDefiningOp(), draft);
      }
    }
    draft.body->push_back(op->clone(draft.local));
    if (auto launch = dyn_cast<LaunchOp>(draft.body->back())) {
      if (DenseF64ArrayAttr costs = launch.getCostsByRankAttr(); costs && draft.rank < costs.size())
        launch.setCostUs(APFloat(costs[draft.rank]));
      launch.removeCostsByRankAttr();
      launch.removeRankAttr();
      launch.removeChunkAttr();
      if (launch.getPhase() != nn::Phase::Forward) // A recomputation stays marked as one.
        launch.removeFragmentAttr();
      launch.removeOriginsAttr();
    }
  }

  void finish(OpBuilder &builder, Draft &draft) {
    SmallVector<Value> yielded;
    for (auto &[value, readers] : draft.results)
      yielded.push_back(draft.local.lookup(value));
    auto inputs = llvm::map_to_vector(draft.inputs,
                                      [&](Value input) { return onRank.at({input, draft.rank}); });
    IntegerAttr chunk =
        draft.chunk == draft.rank ? nullptr : builder.getI32IntegerAttr(draft.chunk);
    auto fragment = builder.create<pipe::FragmentOp>(
        program.getLoc(), ValueRange(yielded).getTypes(), draft.kind, draft.rank, inputs, chunk);
    fragment.getBodyRegion().push_back(draft.body.release());
    OpBuilder::atBlockEnd(fragment.getBody()).create<pipe::YieldOp>(program.getLoc(), yielded);

    // One transfer to each rank for a micro-batch's values, and one for the accumulators.
    std::map<std::pair<bool, int>, SmallVector<Value>> groups;
    for (auto [entry, result] : llvm::zip(draft.results, fragment.getResults())) {
      onRank[{entry.first, draft.rank}] = result;
      for (int reader : entry.second)
        if (reader != draft.rank)
          groups[{pipe::isAccumulated(result), reader}].push_back(entry.first);
    }
    for (auto &[key, values] : groups) {
      auto sent = llvm::map_to_vector(values, [&](Value x) { return onRank.at({x, draft.rank}); });
      auto transfer =
          builder.create<pipe::TransferOp>(program.getLoc(), ValueRange(sent).getTypes(),
                                           transfers++, key.second, sent, FloatAttr());
      if (auto link = links.find({draft.rank, key.second}); link != links.end())
        transfer.setCostUs(
            APFloat(link->second.transferUs(static_cast<double>(transfer.getBytes()))));
      for (auto [value, received] : llvm::zip(values, transfer.getResults()))
        onRank[{value, key.second}] = received;
    }
  }

  pipe::ProgramOp program;
  std::vector<int> placement;
  int transfers = 0;
  std::vector<Draft> drafts;
  DenseMap<std::pair<FragmentKind, int>, size_t> draftNumbers;
  DenseMap<std::pair<int, int>, Link> links;
  DenseMap<std::pair<Value, int>, Value> onRank;
};

struct PartitionPass : impl::PartitionPassBase<PartitionPass> {
  void runOnOperation() override {
    pipe::ProgramOp program = getOperation();
    int ranks = program.getStageCount();
    if (ranks == 0 || !program.getOps<pipe::FragmentOp>().empty()) {
      program.emitOpError(ranks == 0 ? "has no ranks; run --pipe-plan first"
                                     : "is partitioned already");
      return signalPassFailure();
    }
    if (failed(Partitioner(program, ranks).run()))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
