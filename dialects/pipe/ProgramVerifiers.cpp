// Verifies that values stay on their ranks, and that actions name things that exist.

#include "pipe/Pipe.h"

using namespace mlir;

namespace gpipe::pipe {

LogicalResult GlobalOp::verify() {
  nn::Shape sorted(getPermutation().value_or(ArrayRef<int64_t>()));
  llvm::sort(sorted);
  if (getPermutation() && sorted != nn::axisRange(0, std::ssize(wholeShapeOf(*this))))
    return emitOpError("must name each axis once");
  int64_t elements = 0;
  for (nn::PartAttr part : partsOf(*this))
    elements += nn::product(part.getShape());
  if (elements != cast<ShapedType>(getType()).getNumElements())
    return emitOpError("must have as many elements as its parts");
  return success();
}

LogicalResult UseOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto global = symbols.lookupNearestSymbolFrom<GlobalOp>(*this, getGlobalAttr());
  if (!global || global.getType() != getType())
    return emitOpError() << "names " << getGlobalAttr() << ", which is no global of its type";
  return success();
}

static int ranksIn(Operation *op, nn::Group group) {
  return op->getParentOfType<ProgramOp>().getRanksIn(group);
}

LogicalResult RankOp::verify() {
  if (getStoreBytes() && getStoreBytes()->size() != GPIPE_STORE_FRAMES)
    return emitOpError() << "needs a size for each of the store's " << int{GPIPE_STORE_FRAMES}
                         << " frames";
  return success();
}

LogicalResult OutputOp::verify() {
  if (llvm::any_of(getShape(), [](int64_t size) { return size < 0; }) ||
      nn::product(getShape()) != nn::sizeOf(getValue()))
    return emitOpError("has a shape that does not cover its buffer");
  if (std::optional<uint64_t> axis = getBatchAxis(); axis && *axis >= getShape().size())
    return emitOpError("has a batch axis outside its shape");
  return success();
}

LogicalResult FragmentOp::verifyRegions() {
  Block *body = getBody();
  if (body->empty() || !isa<YieldOp>(body->back()))
    return emitOpError("must end in pipe.yield");
  if (!llvm::equal(body->getArgumentTypes(), getInputs().getTypes()) ||
      !llvm::equal(body->back().getOperandTypes(), getResultTypes()))
    return emitOpError("has a body whose arguments or yield do not match its type");
  for (auto [number, input] : llvm::enumerate(getInputs())) {
    if (!isa_and_present<FragmentOp, TransferOp>(input.getDefiningOp()))
      return emitOpError() << "has input " << number << ", which no fragment or transfer makes";
    if (homeRank(input) != getRank())
      return emitOpError() << "on rank " << getRank() << " has input " << number << " from rank "
                           << homeRank(input) << " without a transfer";
  }
  return success();
}

LogicalResult TransferOp::verify() {
  if (getInputs().empty() || !getProducer() ||
      llvm::any_of(getInputs(), [&](Value x) { return x.getDefiningOp() != getProducer(); }))
    return emitOpError("must carry results of one fragment");
  if (!llvm::all_of((*this)->getUsers(), llvm::IsaPred<FragmentOp>))
    return emitOpError("must be read by fragments alone");
  if (getSource() == getTarget())
    return emitOpError("must change ranks");
  if (llvm::any_of(getInputs(), [&](Value x) { return isAccumulated(x) != isPerStep(); }))
    return emitOpError("mixes accumulators with values of one micro-batch");
  return success();
}

LogicalResult ShardOp::verify() {
  Value whole = getWhole(), shard = getResult();
  bool isGlobal = whole.getDefiningOp<UseOp>() != nullptr;
  if (!isGlobal && !(whole.getDefiningOp<LaunchOp>() && isAccumulated(whole)))
    return emitOpError("must take a global, or an accumulator that its own fragment adds to");
  if (getAlone() && !(isGlobal && whole.hasOneUse()))
    return emitOpError("can be alone only as the one reader of a global");
  int shards = ranksIn(*this, getGroup());
  if (nn::elementOf(shard) != nn::elementOf(whole) ||
      nn::sizeOf(shard) * shards < nn::sizeOf(whole))
    return emitOpError() << "does not cover its tensor with " << shards << " shards";
  return success();
}

LogicalResult CollectiveOp::verify() {
  using nn::CollectiveKind;
  if (getBuffers().empty() || ranksIn(*this, getGroup()) < 2)
    return emitOpError("needs buffers, and a group of several ranks");
  if (getKind() > CollectiveKind::AllGather)
    return emitOpError("can only reduce or gather");
  for (Value buffer : getBuffers()) {
    if (!isa_and_present<LaunchOp, ShardOp>(buffer.getDefiningOp()))
      return emitOpError("must take results or shards of its own fragment");
    auto shard = buffer.getDefiningOp<ShardOp>();
    if (getKind() == CollectiveKind::AllReduce
            ? shard != nullptr
            : !shard || shard.getAlone() || shard.getGroup() != getGroup())
      return emitOpError(getKind() == CollectiveKind::AllReduce
                             ? "must take whole buffers"
                             : "must take shards of buffers that the rank holds whole");
    if (isAccumulated(buffer) != isBucket())
      return emitOpError("mixes accumulators with other buffers");
  }
  if (getPacked() && !isBucket())
    return emitOpError("can round only accumulators");
  return success();
}

static LogicalResult verifyActions(RankOp rank, const ProgramIndex &index, int microBatches) {
  auto takesPartIn = [&](int id) {
    if (static_cast<size_t>(id) >= index.transfers.size())
      return false;
    TransferOp transfer = index.transfers[id];
    return transfer.getSource() == rank.getRank() || transfer.getTarget() == rank.getRank();
  };
  auto hasCollective = [&](int id) {
    return id < std::ssize(index.collectives) &&
           cast<FragmentOp>(index.collectives[id]->getParentOp()).getRank() == rank.getRank();
  };
  for (Operation &action : *rank.getBody()) {
    if (isa<PauseOp>(action))
      continue;
    if (isa<StartOp, FinishOp>(action)) {
      auto start = dyn_cast<StartOp>(action);
      if (!hasCollective(start ? start.getCollective() : cast<FinishOp>(action).getCollective()))
        return action.emitOpError() << "names no collective of rank " << rank.getRank();
      continue;
    }
    int microBatch = 0;
    bool known = false;
    if (auto run = dyn_cast<RunOp>(action)) {
      microBatch = run.getMicroBatch();
      known = index.fragment(run) != nullptr;
      if (auto first = dyn_cast_if_present<RunOp>(run->getPrevNode());
          run.getPaired() && (!first || first.getPaired()))
        return action.emitOpError("must follow a run that is in no other pair");
    } else if (auto post = dyn_cast<PostOp>(action)) {
      microBatch = post.getMicroBatch();
      known = takesPartIn(post.getTransfer());
    } else if (auto wait = dyn_cast<WaitOp>(action)) {
      microBatch = wait.getMicroBatch();
      known = takesPartIn(wait.getTransfer());
    }
    if (!known)
      return action.emitOpError() << "names no fragment or transfer of rank " << rank.getRank();
    if (microBatch >= microBatches)
      return action.emitOpError() << "names micro-batch " << microBatch << " of " << microBatches;
  }
  return success();
}

LogicalResult ProgramOp::verifyRegions() {
  if (getMicroBatchSizeAttr().getInt() < 1)
    return emitOpError("needs a positive micro-batch size");

  ProgramIndex index(*this);
  int ranks = getStageCount();
  std::vector<int> placement = getRanksOfChunks();
  if (llvm::any_of(placement, [&](int rank) { return rank < 0 || rank >= ranks; }))
    return emitOpError("places a chunk on a rank that it does not have");
  if (getDevices() && std::ssize(*getDevices()) != ranks)
    return emitOpError("needs one device for each rank");
  if (PredictionAttr prediction = getPredictionAttr();
      prediction && prediction.getCollectiveUs().size() != ranks)
    return emitOpError("needs a predicted time of collectives for each rank");
  for (const ScheduledRun &run :
       getSchedule() ? getSchedule()->getRuns() : ArrayRef<ScheduledRun>())
    if (run.rank >= ranks || run.microBatch < 0 || run.chunk < 0 ||
        (run.kind == FragmentKind::Update
             ? run.chunk != run.rank
             : run.chunk >= std::ssize(placement) || placement[run.chunk] != run.rank))
      return emitOpError() << "schedules chunk " << run.chunk << " on rank " << run.rank
                           << ", which does not have it";
  for (auto fragment : getOps<FragmentOp>()) {
    if (fragment.getRank() >= ranks)
      return fragment.emitOpError() << "is on rank " << fragment.getRank() << " of " << ranks;
    int chunk = fragment.getChunkNumber();
    if (fragment.getKind() == FragmentKind::Update
            ? chunk != fragment.getRank()
            : chunk >= std::ssize(placement) || placement[chunk] != fragment.getRank())
      return fragment.emitOpError() << "has chunk " << chunk << ", which is not its rank's";
    if (index.fragment(fragment.getRank(), fragment.getKind(), chunk) != fragment)
      return fragment.emitOpError("is not the only fragment of its kind on its rank");
  }
  for (auto [number, transfer] : llvm::enumerate(index.transfers))
    if (static_cast<size_t>(transfer.getId()) != number || transfer.getTarget() >= ranks)
      return transfer.emitOpError() << "must have number " << number << " and a target that exists";
  for (auto [number, collective] : llvm::enumerate(index.collectives))
    if (static_cast<size_t>(collective.getId()) != number)
      return collective.emitOpError() << "must have number " << number;
  if (!index.ranks.empty() && index.ranks.size() != static_cast<size_t>(ranks))
    return emitOpError() << "has " << ranks << " ranks, but actions for " << index.ranks.size();
  for (auto [number, rank] : llvm::enumerate(index.ranks)) {
    if (static_cast<size_t>(rank.getRank()) != number)
      return rank.emitOpError() << "must have number " << number;
    if (failed(verifyActions(rank, index, getMicroBatches())))
      return failure();
  }
  return success();
}

} // namespace gpipe::pipe
