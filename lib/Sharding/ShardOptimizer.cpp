// Shrinks the update of each large weight to one replica's shard. Shards are padded with zeros,
// which every optimizer leaves at zero.

#include "Passes.h"
#include "Sharding/UpdateKernels.h"
#include "nn/Collectives.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/EquivalenceClasses.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_SHARDOPTIMIZERPASS
#include "gpipe/Passes.h.inc"

namespace {

using pipe::FragmentOp;
using pipe::LaunchOp;

bool isTensor(Value value) { return nn::sizeOf(value) > 1; }

/// The launches of a fragment that tensors join, group by group: each updates one weight.
SmallVector<SmallVector<LaunchOp>> findUpdates(FragmentOp fragment) {
  llvm::EquivalenceClasses<Operation *> classes;
  for (auto launch : fragment.getOps<LaunchOp>()) {
    classes.insert(launch);
    for (Value tensor : llvm::make_filter_range(launch.getInputs(), isTensor)) {
      classes.unionSets(launch, *tensor.user_begin());
      if (auto producer = tensor.getDefiningOp<LaunchOp>())
        classes.unionSets(launch, producer);
    }
  }
  llvm::MapVector<Operation *, SmallVector<LaunchOp>> groups;
  for (auto launch : fragment.getOps<LaunchOp>())
    groups[classes.getLeaderValue(launch)].push_back(launch);
  return llvm::to_vector(llvm::make_second_range(groups));
}

/// One that the tensor axis adds to as well is reduced in a single collective, and stays whole.
bool isGradient(Value value) {
  OpResult sum = pipe::definitionOf(pipe::sentAs(value));
  auto launch = sum.getDefiningOp<LaunchOp>();
  return pipe::isAccumulated(sum) && launch.getGradientOf() &&
         nn::holdsCopies(pipe::contributorsTo(launch));
}

/// Gives a fragment's or a transfer's result another type, on every rank that it reaches.
void retype(Value result, Type type) {
  result.setType(type);
  for (OpOperand &use : result.getUses())
    if (auto fragment = dyn_cast<FragmentOp>(use.getOwner()))
      fragment.getBody()->getArgument(use.getOperandNumber()).setType(type);
    else
      retype(use.getOwner()->getResult(use.getOperandNumber()), type);
}

class Sharder {
public:
  Sharder(pipe::ProgramOp program, SymbolTable &routines, llvm::SetVector<Operation *> &replaced)
      : program(program), routines(routines), replaced(replaced),
        builder(program.getLoc(), program.getContext()) {}

  void run() {
    SmallVector<SmallVector<LaunchOp>> updates;
    for (auto fragment : program.getOps<FragmentOp>())
      if (fragment.getKind() == pipe::FragmentKind::Update)
        updates.append(findUpdates(fragment));
      else
        for (auto weight : fragment.getOps<pipe::UseOp>())
          readInPasses.insert({fragment.getRank(), weight.getGlobalAttr()});
    // All before any, since the ranks that share a weight also share its gradients.
    llvm::erase_if(updates, [&](ArrayRef<LaunchOp> update) { return !canShard(update); });
    for (ArrayRef<LaunchOp> update : updates)
      shardUpdate(update);
    pipe::numberCollectives(program);
  }

private:
  pipe::KernelOp kernelOf(LaunchOp launch) const {
    return routines.lookup<pipe::KernelOp>(launch.getRoutine());
  }

  /// The last launch assigns the weight.
  static int64_t elementsOf(ArrayRef<LaunchOp> update) {
    for (Value input : update.back()->getOperands())
      if (input.getDefiningOp<pipe::UseOp>())
        return nn::sizeOf(input);
    return 0;
  }

  nn::Group copiesOf(ArrayRef<LaunchOp> update) const {
    for (Value input : update.back()->getOperands())
      if (auto use = input.getDefiningOp<pipe::UseOp>())
        return nn::copiesOf(use.lookUp(routines));
    return nn::Group::Data;
  }

  bool canShard(ArrayRef<LaunchOp> update) {
    int64_t elements = elementsOf(update), replicas = program.getRanksIn(copiesOf(update));
    return replicas > 1 && elements >= kShardRow * replicas &&
           llvm::all_of(update, [&](LaunchOp launch) {
             pipe::KernelOp kernel = kernelOf(launch);
             UpdateForm form = kernel ? formOfUpdate(kernel, elements) : UpdateForm::Other;
             return form != UpdateForm::Other &&
                    llvm::all_of(llvm::make_filter_range(launch.getInputs(), isTensor),
                                 [&](Value x) {
                                   return x.getDefiningOp<LaunchOp>() ||
                                          (form == UpdateForm::Elementwise &&
                                           (x.getDefiningOp<pipe::UseOp>() || isGradient(x)));
                                 });
           });
  }

  void shardUpdate(ArrayRef<LaunchOp> update) {
    int64_t elements = elementsOf(update);
    group = copiesOf(update);
    int64_t size = shardElementsOf(elements, program.getRanksIn(group));
    DenseSet<Value> reduced;
    for (LaunchOp launch : update) {
      UpdateForm form = formOfUpdate(kernelOf(launch), elements);
      SmallVector<Value> partialSums;
      for (Value input : llvm::filter_to_vector(launch.getInputs(), isTensor))
        if (auto weight = input.getDefiningOp<pipe::UseOp>())
          shardWeight(weight, size);
        else if (isa<BlockArgument>(input))
          shardGradient(input, size);
      // A shard may have only one row, so these are told by where they come from.
      for (Value input : launch.getInputs())
        if (form == UpdateForm::Total && rowSums.contains(input) && reduced.insert(input).second)
          partialSums.push_back(input);
      if (!partialSums.empty()) {
        builder.setInsertionPoint(launch);
        builder.create<pipe::CollectiveOp>(Type(), 0, nn::CollectiveKind::AllReduce, group,
                                           partialSums);
      }
      shrink(launch, form, elements, size);
    }
  }

  void shrink(LaunchOp launch, UpdateForm form, int64_t elements, int64_t size) {
    pipe::KernelOp whole = kernelOf(launch), &kernel = shrunk[{whole, size}];
    if (!kernel) {
      kernel = shrinkToShard(whole, form, size);
      kernel.setSymName((whole.getSymName() + "_shard").str());
      routines.insert(kernel, std::next(whole->getIterator()));
      replaced.insert(whole);
    }
    launch.setRoutine(kernel.getSymName());
    for (auto [result, buffer] :
         llvm::zip(launch.getResults(),
                   kernel.getBody()->getArguments().take_back(launch.getNumResults()))) {
      if (!isTensor(result))
        continue;
      if (nn::sizeOf(result) != elements)
        rowSums.insert(result);
      result.setType(nn::typeOf(result).clone(cast<MemRefType>(buffer.getType()).getShape()));
    }
    if (FloatAttr cost = launch.getCostUsAttr())
      launch.setCostUs(APFloat(cost.getValueAsDouble() * double(size) / double(elements)));
  }

  void shardWeight(pipe::UseOp weight, int64_t size) {
    int rank = weight->getParentOfType<FragmentOp>().getRank();
    bool isAlone = !readInPasses.contains({rank, weight.getGlobalAttr()});
    builder.setInsertionPointAfter(weight);
    auto shard =
        builder.create<pipe::ShardOp>(nn::typeOf(weight).clone({size}), weight, group, isAlone);
    weight.getResult().replaceAllUsesExcept(shard, shard);
  }

  /// The fragment that adds it up hands on only the shard.
  void shardGradient(Value gradient, int64_t size) {
    Value sum = pipe::definitionOf(pipe::sentAs(gradient));
    if (pipe::shardTakenFrom(sum))
      return;
    auto fragment = cast<FragmentOp>(sum.getDefiningOp()->getParentOp());
    Operation *yield = fragment.getBody()->getTerminator();
    builder.setInsertionPoint(yield);
    Value shard = builder.create<pipe::ShardOp>(nn::typeOf(sum).clone({size}), sum, group,
                                                /*alone=*/false);
    for (OpOperand &yielded : yield->getOpOperands())
      if (yielded.get() == sum) {
        yielded.set(shard);
        retype(fragment.getResult(yielded.getOperandNumber()), shard.getType());
      }
  }

  pipe::ProgramOp program;
  SymbolTable &routines;
  llvm::SetVector<Operation *> &replaced;
  ImplicitLocOpBuilder builder;
  /// By rank, the weights that it must hold whole.
  DenseSet<std::pair<int, Attribute>> readInPasses;
  /// The ranks that divide the present update.
  nn::Group group = nn::Group::Data;
  DenseSet<Value> rowSums;
  DenseMap<std::pair<Operation *, int64_t>, pipe::KernelOp> shrunk;
};

struct ShardOptimizer : impl::ShardOptimizerPassBase<ShardOptimizer> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto programs = llvm::filter_to_vector(module.getOps<pipe::ProgramOp>(), [](pipe::ProgramOp x) {
      return x.getPlanOrDefault().getShardsOptimizer() && x.getRanksIn(nn::Group::Data) > 1;
    });
    if (programs.empty())
      return markAllAnalysesPreserved();

    SymbolTable routines(module);
    llvm::SetVector<Operation *> replaced;
    for (pipe::ProgramOp program : programs) {
      if (program.getOps<FragmentOp>().empty()) {
        program.emitOpError("has no fragments; run --pipe-partition first");
        return signalPassFailure();
      }
      Sharder(program, routines, replaced).run();
    }

    DenseSet<Operation *> launched;
    module.walk([&](LaunchOp launch) { launched.insert(routines.lookup(launch.getRoutine())); });
    for (Operation *kernel : replaced)
      if (!launched.contains(kernel))
        routines.erase(kernel);
  }
};

} // namespace
} // namespace gpipe
