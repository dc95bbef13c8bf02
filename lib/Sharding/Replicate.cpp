// Packs each fragment's accumulators into buckets, and adds the collectives that keep replicas
// equal.

#include "Passes.h"
#include "Sharding/Buckets.h"
#include "Support/Offsets.h"

#include "mlir/IR/Builders.h"

#include <map>

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_REPLICATEPASS
#include "gpipe/Passes.h.inc"

namespace {

using nn::CollectiveKind;
using pipe::LaunchOp;

struct Bucket {
  SmallVector<Value> buffers;
  int64_t bytes = 0;

  void add(Value buffer) {
    buffers.push_back(buffer);
    bytes += alignBuffer(pipe::heldBytes(buffer));
  }
};

/// Adds the collective where `builder` stands, and empties the bucket.
void close(Bucket &bucket, ImplicitLocOpBuilder &builder, CollectiveKind kind, bool rounds,
           nn::Group group) {
  if (bucket.buffers.empty())
    return;
  Type packed;
  if (rounds)
    packed = RankedTensorType::get({bucket.bytes / int64_t{sizeof(float)}}, builder.getBF16Type());
  auto collective = builder.create<pipe::CollectiveOp>(packed, 0, kind, group, bucket.buffers);
  for (Value buffer : bucket.buffers)
    if (auto shard = buffer.getDefiningOp<pipe::ShardOp>(); shard && collective.isBucket())
      shard->moveBefore(collective);
  builder.setInsertionPointAfter(collective);
  bucket = {};
}

void reduceAccumulators(pipe::FragmentOp fragment, bool roundsGradients, int64_t bucketBytes) {
  auto program = cast<pipe::ProgramOp>(fragment->getParentOp());
  auto launches = llvm::filter_to_vector(fragment.getOps<LaunchOp>(), [&](LaunchOp launch) {
    return launch.getAccumulates() && nn::sizeOf(launch.getResults().back()) > 0 &&
           program.getRanksIn(pipe::contributorsTo(launch)) > 1;
  });
  if (bucketBytes <= 0) {
    int64_t total = 0;
    for (LaunchOp launch : launches)
      total += pipe::heldBytes(launch.getResults().back());
    bucketBytes = fullBucketBytes(total, program.getRanksIn(nn::Group::Data));
  }

  ImplicitLocOpBuilder builder(fragment.getLoc(), fragment.getContext());
  // The open ones, by how they travel: the kind, whether rounded, and among whom.
  std::map<std::tuple<CollectiveKind, bool, nn::Group>, Bucket> buckets;
  for (LaunchOp launch : launches) {
    Value accumulator = launch.getResults().back();
    pipe::ShardOp shard = pipe::shardTakenFrom(accumulator);
    CollectiveKind kind = shard ? CollectiveKind::ReduceScatter : CollectiveKind::AllReduce;
    bool rounds = roundsGradients && launch.getGradientOf();
    nn::Group group = pipe::contributorsTo(launch);
    Bucket &bucket = buckets[{kind, rounds, group}];
    bucket.add(shard ? shard.getResult() : accumulator);
    if (bucket.bytes < bucketBytes)
      continue;
    builder.setInsertionPointAfter(pipe::fusedWith(launch).back());
    close(bucket, builder, kind, rounds, group);
  }
  builder.setInsertionPoint(fragment.getBody()->getTerminator());
  for (auto &[way, bucket] : buckets)
    close(bucket, builder, std::get<0>(way), std::get<1>(way), std::get<2>(way));
}

/// In the order in which the passes first read them.
void gatherWeights(pipe::FragmentOp update, nn::Group group) {
  DenseMap<Attribute, size_t> order;
  for (auto fragment : update->getBlock()->getOps<pipe::FragmentOp>())
    if (fragment.getRank() == update.getRank())
      fragment.walk([&](LaunchOp launch) {
        for (Value input : launch.getInputs())
          if (auto use = input.getDefiningOp<pipe::UseOp>())
            order.try_emplace(use.getGlobalAttr(), order.size());
      });
  auto shards = llvm::filter_to_vector(update.getOps<pipe::ShardOp>(), [&](pipe::ShardOp x) {
    return !x.getAlone() && x.getGroup() == group;
  });
  std::ranges::stable_sort(shards, {}, [&](pipe::ShardOp x) {
    return order.lookup(x.getWhole().getDefiningOp<pipe::UseOp>().getGlobalAttr());
  });
  Bucket all, bucket;
  llvm::for_each(shards, [&](Value shard) { all.add(shard); });
  auto builder = ImplicitLocOpBuilder::atBlockTerminator(update.getLoc(), update.getBody());
  for (pipe::ShardOp shard : shards) {
    bucket.add(shard);
    if (shard == shards.back() || bucket.bytes >= std::max(all.bytes / kGathers, kLeastBucketBytes))
      close(bucket, builder, CollectiveKind::AllGather, /*rounds=*/false, group);
  }
}

struct Replicate : impl::ReplicatePassBase<Replicate> {
  using Base::Base;

  void runOnOperation() override {
    pipe::ProgramOp program = getOperation();
    if (program.getRanksIn(nn::Group::Stage) == 1)
      return markAllAnalysesPreserved();
    pipe::ProgramIndex index(program);
    bool isFlat = program.getOps<pipe::FragmentOp>().empty();
    if (isFlat ||
        llvm::any_of(index.collectives, [](pipe::CollectiveOp x) { return x.isBucket(); })) {
      program.emitOpError(isFlat ? "has no fragments; run --pipe-partition first"
                                 : "is replicated already");
      return signalPassFailure();
    }
    for (auto fragment : program.getOps<pipe::FragmentOp>())
      if (fragment.getKind() == pipe::FragmentKind::Update)
        for (nn::Group group : {nn::Group::Data, nn::Group::ExpertData})
          gatherWeights(fragment, group);
      else
        reduceAccumulators(fragment, program.getPlanOrDefault().getReducesInBf16(), bucketBytes);
    pipe::numberCollectives(program);
  }
};

} // namespace
} // namespace gpipe
