// Fully sharded data parallelism, after Rajbhandari et al., "ZeRO" (2020).

#include "Passes.h"
#include "nn/Builder.h"
#include "nn/Collectives.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
#define GEN_PASS_DEF_SHARDWEIGHTSPASS
#include "gpipe/Passes.h.inc"

namespace {

/// How many of the data group's `ranks` have the same part of a weight.
int64_t copiesAmong(WeightOp weight, int64_t ranks) {
  ShareAttr experts = shareOf(weight, Group::Expert);
  return experts ? ranks / experts.getRanks() : ranks;
}

class WeightSharder {
public:
  WeightSharder(WeightOp weight, int64_t ranks)
      : weight(weight), ranks(ranks), elements(sizeOf(weight)),
        count(llvm::divideCeilSigned(elements, ranks)) {}

  void run() {
    nn::Builder b(weight);
    shard = createShare(
        b.builder, weight, count,
        ShareAttr::get(weight.getContext(), 1, elements, count, 0, copiesOf(weight), ranks));
    for (Operation *user : llvm::to_vector(weight->getUsers()))
      if (auto descend = dyn_cast<DescendOp>(user))
        descend->setOperands({shard, shardOfGradient(descend.getGradient())});
    b.location = b.builder.getUnknownLoc();
    Value all = b.collective(CollectiveKind::AllGather, copiesOf(weight), ranks,
                             b.reshape(shard, {1, 1, count}));
    setStorage(all.getDefiningOp(), storageOf(weight));
    weight.replaceAllUsesWith(
        b.reshape(b.slice(b.reshape(all, ranks * count), 0, 0, elements), shapeOf(weight)));
  }

private:
  /// Autodiff has added up the accumulators, and multiplied that by a scalar.
  Value shardOfGradient(Value gradient) {
    Operation *op = gradient.getDefiningOp();
    nn::Builder b(op);
    if (isElementwise(op))
      return b.reapply(
          op, llvm::map_to_vector(op->getOperands(), [&](Value x) { return shardOfGradient(x); }));
    auto whole = dyn_cast<AccumulateOp>(op);
    if (!whole)
      return b.broadcast(b.reshape(viewedTensor(gradient), 1), count);
    Value terms =
        b.reshape(b.pad(b.reshape(whole.getInput(), elements), 0, 0, ranks * count - elements),
                  {1, ranks, count});
    Value own = b.reshape(
        b.collective(CollectiveKind::ReduceScatter, copiesOf(weight), ranks, terms), count);
    auto sum = b.create<AccumulateOp>(own.getType(), own, whole.getGradientOfAttr());
    kHolding.set(sum, kHolding.of(shard));
    return sum;
  }

  WeightOp weight, shard;
  int64_t ranks, elements, count;
};

struct ShardWeights : impl::ShardWeightsPassBase<ShardWeights> {
  using Base::Base;

  void runOnOperation() override {
    llvm::StringSet<> buffers;
    getOperation().walk([&](AssignOp assign) {
      for (Value buffer : assign.getWeights())
        buffers.insert(buffer.getDefiningOp<WeightOp>().getName());
    });
    // A vector is too small a part of any model to be worth a collective of its own.
    auto isLarge = [&](WeightOp weight) {
      ArrayRef<int64_t> whole = wholeShapeOf(weight, shapeOf(weight));
      bool isBytes = storageOf(weight).isInteger(8);
      return (isFloat(weight) || isBytes) && sizeOf(weight) >= ranks &&
             !buffers.contains(weight.getName()) &&
             llvm::count_if(whole, [](int64_t size) { return size > 1; }) > 1;
    };
    for (auto model : getOperation().getOps<ModelOp>()) {
      for (WeightOp weight : llvm::to_vector(model.getOps<WeightOp>()))
        if (int64_t own = copiesAmong(weight, ranks); own > 1 && isLarge(weight))
          WeightSharder(weight, own).run();
      eraseDeadOps(*model.getBody());
    }
  }
};

} // namespace
} // namespace gpipe
