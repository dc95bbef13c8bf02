// Replaces each model by a program that launches its clusters.

#include "Fusion/KernelBuilder.h"
#include "Fusion/LegalizeViews.h"
#include "Fusion/LibraryCalls.h"
#include "Fusion/LoopBuilder.h"
#include "Passes.h"
#include "nn/Loops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_FUSEPASS
#include "gpipe/Passes.h.inc"

namespace {

/// Keeps one global for each form in which a tensor is stored, whichever models read it.
class GlobalTable {
public:
  explicit GlobalTable(Operation *before) : builder(before) {}

  /// A weight that training does not reach is frozen there alone, so that model has the last word.
  pipe::GlobalOp intern(nn::WeightOp weight) {
    bool isState = !nn::isInWeightsFile(weight.getRole());
    RankedTensorType type = nn::storedTypeOf(weight);
    Attribute held = nn::kParts.isOn(weight) ? Attribute(nn::kParts.of(weight))
                                             : Attribute(nn::kHolding.of(weight));
    pipe::GlobalOp &global =
        globals[{weight.getNameAttr(), weight.getPermutationAttr(), held, type, isState}];
    if (!global)
      global = builder.create<pipe::GlobalOp>(
          weight.getLoc(), ("global_" + Twine(globals.size() - 1)).str(), weight.getRole(),
          weight.getName(), weight.getPermutationAttr(), type);
    if (weight->getParentOfType<nn::ModelOp>().getSymName() == StringRef(names::kTrain))
      global.setRole(weight.getRole());
    nn::kHolding.copy(weight, global);
    nn::kParts.copy(weight, global);
    return global;
  }

private:
  OpBuilder builder;
  DenseMap<std::tuple<Attribute, Attribute, Attribute, Type, int>, pipe::GlobalOp> globals;
};

/// Covers the views that the cluster reads through, so that the plan can place their nodes too. A
/// view that many layers share counts for the first.
Location locationOf(const OpCluster &cluster, DenseSet<Operation *> &placedViews) {
  SmallVector<Location> locations;
  for (Operation *op : cluster.ops) {
    for (Value operand : op->getOperands())
      for (Operation *view = operand.getDefiningOp(); nn::isView(view);
           view = view->getOperand(0).getDefiningOp())
        if (placedViews.insert(view).second && view->getLoc() != op->getLoc())
          locations.push_back(view->getLoc());
    locations.push_back(op->getLoc());
  }
  return FusedLoc::get(cluster.ops.front()->getContext(), locations);
}

DenseI64ArrayAttr originsOf(const OpCluster &cluster) {
  SmallVector<int64_t> origins;
  for (Operation *op : cluster.ops)
    if (std::optional<int64_t> origin = nn::originOf(op);
        origin && !llvm::is_contained(origins, *origin))
      origins.push_back(*origin);
  return origins.empty() ? nullptr
                         : DenseI64ArrayAttr::get(cluster.ops.front()->getContext(), origins);
}

class ProgramBuilder {
public:
  ProgramBuilder(nn::ModelOp model, RoutineTable &routines, GlobalTable &globals)
      : builder(model), routines(routines), globals(globals) {
    builder.setInsertionPointAfter(model);
    auto program = builder.create<pipe::ProgramOp>(model.getLoc(), model.getSymName(),
                                                   static_cast<int64_t>(model.getMicroBatchSize()));
    builder.setInsertionPointToEnd(program.getBody());
    if (ArrayAttr packings = nn::kPackings.of(model))
      nn::kPackings.set(program, packings);
    if (nn::GenerationAttr generation = nn::kGeneration.of(model))
      nn::kGeneration.set(program, generation);
  }

  void addAll(ArrayRef<OpCluster> clusters, const nn::Loops &loops) {
    while (!clusters.empty()) {
      nn::LoopAttr loop = loops.of(clusters.front().ops.back());
      ArrayRef<OpCluster> own =
          !loop ? clusters.take_front() : clusters.take_while([&](const OpCluster &x) {
            return loops.of(x.ops.back()) == loop;
          });
      clusters = clusters.drop_front(own.size());
      if (!loop) {
        add(own.front());
        continue;
      }
      OpCluster all{{}, Space(1)};
      for (const OpCluster &cluster : own)
        all.ops.append(cluster.ops);
      launch(all, buildLoop(own, loop, routines));
    }
  }

private:
  void add(const OpCluster &cluster) {
    Operation *last = cluster.ops.back();
    if (auto output = dyn_cast<nn::OutputOp>(last)) {
      builder.create<pipe::OutputOp>(
          locationOf(cluster, placedViews), nn::phaseOf(output), output.getName(),
          bufferOf(nn::viewedTensor(output.getValue())), nn::shapeOf(output.getValue()),
          output.getBatchAxisAttr(), output.getDeclaredAttr());
      return;
    }
    // A loop may have taken over an accumulation.
    if (last->getNumResults() == 0 || !buffers.contains(last->getResult(0)))
      launch(cluster, buildRoutine(cluster));
  }

  void launch(const OpCluster &cluster, BuiltRoutine built) {
    SmallVector<Value> results = built.results;
    pipe::LaunchOp launch =
        routines.launch(builder, locationOf(cluster, placedViews), nn::phaseOf(cluster.ops.back()),
                        std::move(built), [&](Value tensor) { return bufferOf(tensor); });
    launch.setOriginsAttr(originsOf(cluster));
    buffers.map(results, launch.getResults());
  }

  Value bufferOf(Value tensor) {
    if (buffers.contains(tensor))
      return buffers.lookup(tensor);
    if (auto weight = tensor.getDefiningOp<nn::WeightOp>()) {
      pipe::GlobalOp global = globals.intern(weight);
      buffers.map(tensor, builder.create<pipe::UseOp>(weight.getLoc(), global.getType(),
                                                      global.getSymName()));
    } else {
      Operation *source = builder.clone(*tensor.getDefiningOp(), buffers);
      source->getResult(0).setType(nn::storedTypeOf(tensor));
      nn::setStorage(source, builder.getF32Type()); // Its type says that now.
    }
    return buffers.lookup(tensor);
  }

  OpBuilder builder;
  RoutineTable &routines;
  GlobalTable &globals;
  IRMapping buffers;
  DenseSet<Operation *> placedViews;
};

LogicalResult checkReadyToFuse(nn::ModelOp model) {
  for (Operation &op : *model.getBody()) {
    if (nn::isSource(&op) || nn::isView(&op))
      continue;
    if (nn::dependsOnMode(&op))
      return op.emitOpError("cannot be fused; run --nn-lower-modes first");
    if (isa<nn::DescendOp>(op))
      return op.emitOpError("cannot be fused; run --nn-apply-optimizer first");
    if (!nn::isFusable(&op) && !nn::isLibraryCall(&op) && !isa<nn::OutputOp, nn::LoopEdge>(op))
      return op.emitOpError("cannot be fused; run --nn-decompose first");
    if (auto attention = dyn_cast<nn::CachedAttentionOp>(op); attention && !attention.getCache())
      return op.emitOpError("cannot be fused; run --nn-add-caches first");
    if (!hasLegalOperands(&op))
      return op.emitOpError("cannot read its operands; run --nn-legalize-views first");
  }
  return success();
}

struct Fuse : impl::FusePassBase<Fuse> {
  using Base::Base;

  void runOnOperation() override {
    auto models = llvm::to_vector(getOperation().getOps<nn::ModelOp>());
    if (!llvm::all_of(models, [](nn::ModelOp model) { return succeeded(checkReadyToFuse(model)); }))
      return signalPassFailure();
    if (models.empty())
      return;
    RoutineTable routines(getOperation());
    GlobalTable globals(models.front());
    for (nn::ModelOp model : models) {
      nn::eraseDeadOps(*model.getBody());
      std::vector<OpCluster> clusters = findClusters(model, perNode);
      ProgramBuilder(model, routines, globals).addAll(clusters, nn::Loops(*model.getBody()));
    }
    for (nn::ModelOp model : models)
      model.erase();
  }
};

} // namespace
} // namespace gpipe
