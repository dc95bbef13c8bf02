// Replaces each model by a program that launches its clusters.

#include "Fusion/KernelBuilder.h"
#include "Fusion/LegalizeViews.h"
#include "Fusion/LibraryCalls.h"
#include "Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_FUSEPASS
#include "gpipe/Passes.h.inc"

namespace {

/// Keeps one copy of each distinct routine, at the top of the module.
class RoutineTable {
public:
  explicit RoutineTable(ModuleOp module) : builder(OpBuilder::atBlockBegin(module.getBody())) {}

  StringAttr intern(OwningOpRef<Operation *> routine, FunctionType buffers) {
    std::string text;
    llvm::raw_string_ostream stream(text);
    routine->print(stream, OpPrintingFlags().useLocalScope().assumeVerified());
    stream << buffers;
    auto [entry, isNew] = names.try_emplace(text);
    if (isNew) {
      StringRef stem = SymbolTable::getSymbolName(*routine);
      entry->second = builder.getStringAttr(stem + "_" + Twine(names.size() - 1));
      SymbolTable::setSymbolName(*routine, entry->second);
      builder.insert(routine.release());
    }
    return entry->second;
  }

private:
  OpBuilder builder;
  llvm::StringMap<StringAttr> names;
};

/// Keeps one global for each form in which a tensor is stored, whichever models read it.
class GlobalTable {
public:
  explicit GlobalTable(Operation *before) : builder(before) {}

  /// A weight that training does not reach is frozen there alone, so that model has the last word.
  pipe::GlobalOp intern(nn::WeightOp weight) {
    bool isState = weight.getRole() == nn::WeightRole::OptimizerState;
    RankedTensorType type = nn::storedTypeOf(weight);
    pipe::GlobalOp &global =
        globals[{weight.getNameAttr(), weight.getPermutationAttr(), type, isState}];
    if (!global)
      global = builder.create<pipe::GlobalOp>(
          weight.getLoc(), ("global_" + Twine(globals.size() - 1)).str(), weight.getRole(),
          weight.getName(), weight.getPermutationAttr(), type);
    if (weight->getParentOfType<nn::ModelOp>().getSymName() == StringRef(names::kTrain))
      global.setRole(weight.getRole());
    return global;
  }

private:
  OpBuilder builder;
  DenseMap<std::tuple<Attribute, Attribute, Type, int>, pipe::GlobalOp> globals;
};

int64_t bytesMoved(Value value) { return nn::sizeOf(value) * nn::bytesOf(nn::storageOf(value)); }

BuiltRoutine buildLibraryCall(const OpCluster &cluster) {
  Operation *op = cluster.ops.front();
  DescribedCall call = describeLibraryCall(op, /*accumulates=*/cluster.ops.size() > 1);
  BuiltRoutine built;
  built.results = cluster.ops.back()->getResults();
  for (Value operand : op->getOperands())
    built.inputs.push_back(nn::viewedTensor(operand));

  int64_t bytes = 0;
  for (Value result : built.results)
    bytes += bytesMoved(result) * (cluster.ops.size() > 1 ? 2 : 1);
  for (Value operand : op->getOperands())
    bytes += std::min(bytesMoved(operand), bytesMoved(nn::viewedTensor(operand)));
  // A lookup touches only the entries that it names.
  if (isa<nn::GatherOp, nn::ScatterAddOp>(op))
    bytes = 2 * bytesMoved(isa<nn::GatherOp>(op) ? op->getResult(0) : op->getOperand(0));

  OpBuilder builder(op->getContext());
  built.routine =
      builder
          .create<pipe::LibraryOp>(
              builder.getUnknownLoc(), pipe::nameOf(pipe::functionOf(call.parameters)),
              std::visit([](Attribute x) { return x; }, call.parameters), call.flops, bytes)
          .getOperation();
  return built;
}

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
  }

  void add(const OpCluster &cluster) {
    Operation *last = cluster.ops.back();
    if (auto output = dyn_cast<nn::OutputOp>(last)) {
      builder.create<pipe::OutputOp>(
          locationOf(cluster, placedViews), nn::phaseOf(output), output.getName(),
          bufferOf(nn::viewedTensor(output.getValue())), nn::shapeOf(output.getValue()),
          output.getBatchAxisAttr(), output.getDeclaredAttr());
      return;
    }
    BuiltRoutine built =
        nn::isLibraryCall(cluster.ops.front()) ? buildLibraryCall(cluster) : buildKernel(cluster);
    auto inputs = llvm::map_to_vector(built.inputs, [&](Value tensor) { return bufferOf(tensor); });
    auto results =
        llvm::map_to_vector(built.results, [](Value x) -> Type { return nn::storedTypeOf(x); });
    SmallVector<int> writes;
    if (auto kernel = dyn_cast<pipe::KernelOp>(*built.routine))
      writes = llvm::filter_to_vector(llvm::seq<int>(inputs.size()),
                                      [&](int input) { return pipe::writesBuffer(kernel, input); });
    StringAttr routine = routines.intern(
        std::move(built.routine), builder.getFunctionType(ValueRange(inputs).getTypes(), results));
    auto launch = builder.create<pipe::LaunchOp>(locationOf(cluster, placedViews), results,
                                                 nn::phaseOf(last), routine, inputs,
                                                 isa<nn::AccumulateOp>(last), originsOf(cluster));
    if (auto accumulate = dyn_cast<nn::AccumulateOp>(last))
      launch.setGradientOfAttr(accumulate.getGradientOfAttr());
    if (!writes.empty())
      launch.setWrites(writes);
    buffers.map(built.results, launch.getResults());
  }

private:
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
    if (!nn::isFusable(&op) && !nn::isLibraryCall(&op) && !isa<nn::OutputOp>(op))
      return op.emitOpError("cannot be fused; run --nn-decompose first");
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
      ProgramBuilder program(model, routines, globals);
      for (const OpCluster &cluster : findClusters(model, perNode))
        program.add(cluster);
    }
    for (nn::ModelOp model : models)
      model.erase();
  }
};

} // namespace
} // namespace gpipe
