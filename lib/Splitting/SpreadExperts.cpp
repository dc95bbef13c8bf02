// Expert parallelism, after Lepikhin et al., "GShard" (2020), but without a capacity.

#include "Batching/BatchStrides.h"
#include "Batching/Rebatch.h"
#include "PassErrors.h"
#include "Passes.h"
#include "Splitting/ExpertShares.h"
#include "Support/Errors.h"
#include "nn/Loops.h"
#include "nn/Numbers.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
#define GEN_PASS_DEF_SPREADEXPERTSPASS
#include "gpipe/Passes.h.inc"

namespace {

bool isBackward(Operation *op) { return phaseOf(op) != Phase::Forward; }

int64_t expertsOf(Operation *routed) {
  return shapeOf(isa<RoutedOuterOp>(routed) ? routed->getResult(0) : routed->getOperand(1)).front();
}

/// The GEMMs that one tensor of experts routes. Every tensor here has its rows first.
class ExpertLayer {
public:
  ExpertLayer(ArrayRef<Operation *> gemms, int64_t ranks, ExpertShares &shares, int64_t &loops)
      : gemms(gemms.begin(), gemms.end()), shares(shares), loops(loops), ranks(ranks),
        rows(sizeOf(gemms.front()->getOperand(2))), experts(expertsOf(gemms.front())),
        b(gemms.front()) {
    // Room for a rank that gets a quarter more than the mean. Larger GEMMs gain no more speed.
    constexpr int64_t kMostRows = 16384;
    chunk = static_cast<int64_t>(
        llvm::alignTo(std::min(rows + rows / 4, kMostRows) + 4 * ranks, kRowQuantum));
  }

  void run() {
    sortRows(gemms.front()->getOperand(2));
    // The last first, so that each still finds the earlier ones' ops.
    std::vector<Stretch> stretches = findStretches();
    for (const Stretch &stretch : llvm::reverse(stretches))
      buildLoop(stretch);
  }

private:
  /// GEMMs of one pass, and the ops that follow from them row by row.
  using Stretch = llvm::SetVector<Operation *>;

  /// How many first axes hold the rows.
  std::optional<int64_t> axesOfRows(Value tensor) const {
    for (int64_t count = 1; count <= rankOf(tensor); ++count)
      if (product(shapeOf(tensor).take_front(count)) == rows)
        return count;
    return std::nullopt;
  }

  Shape shapeOfChunk(Value tensor) const {
    Shape shape(shapeOf(tensor));
    std::fill_n(shape.begin(), axesOfRows(tensor).value(), 1);
    shape.front() = chunk;
    return shape;
  }

  bool keepsRows(Operation *op) const {
    if (isa<ReshapeOp>(op) || isElementwise(op))
      return true;
    if (!isa<RemapsAxes>(op) || isa<LoopEdge>(op) || isLibraryCall(op) || op->getNumResults() != 1)
      return false;
    std::optional<int64_t> count = axesOfRows(op->getResult(0));
    return count && llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
             return axesOfRows(operand.get()) == count &&
                    llvm::all_of(llvm::seq(*count), [&](int64_t axis) {
                      return shapeOf(operand.get())[axis] == 1 ||
                             axisInResult(operand, axis) == axis;
                    });
           });
  }

  /// A stretch ends where a GEMM needs what another gave, through an op that mixes rows.
  std::vector<Stretch> findStretches() {
    std::vector<Stretch> stretches;
    DenseSet<Operation *> later;
    size_t left = gemms.size();
    constexpr int kMostTrailingOps = 64;
    int trailing = 0;
    for (Operation *op = gemms.front(); op && trailing < kMostTrailingOps; op = op->getNextNode()) {
      auto reads = [&](const auto &set) {
        return llvm::any_of(op->getOperands(),
                            [&](Value x) { return set.contains(x.getDefiningOp()); });
      };
      trailing += left == 0;
      if (gemms.contains(op)) {
        --left;
        if (stretches.empty() || reads(later) ||
            isBackward(op) != isBackward(stretches.back().front())) {
          stretches.emplace_back();
          later.clear();
        }
        stretches.back().insert(op);
        if (!isBackward(op))
          recomputable.insert(op);
        continue;
      }
      Stretch &open = stretches.back();
      bool readsSum =
          llvm::any_of(op->getOperands(), [](Value x) { return x.getDefiningOp<RoutedOuterOp>(); });
      bool follows = !readsSum && !reads(later) && (reads(open) || reads(recomputable)) &&
                     op->getNumResults() == 1 && keepsRows(op);
      if (follows && reads(open) && isBackward(op) == isBackward(open.front()))
        open.insert(op);
      else if (reads(open) || reads(later))
        later.insert(op);
      if (follows && isCheapToRepeat(op))
        recomputable.insert(op);
    }
    return stretches;
  }

  /// Whether it needs nothing but what a loop can compute again, and what all rows share.
  bool isCheapToRepeat(Operation *op) const {
    return llvm::all_of(op->getOperands(), [&](Value x) {
      return recomputable.contains(x.getDefiningOp()) || isShared(x);
    });
  }

  bool isShared(Value value) const {
    auto broadcast = value.getDefiningOp<BroadcastOp>();
    std::optional<int64_t> count = axesOfRows(value);
    if (uniformValue(value) || (broadcast && sizeOf(broadcast.getInput()) == 1))
      return true;
    return broadcast && count && product(shapeOf(broadcast.getInput()).take_front(*count)) == 1;
  }

  void sortRows(Value routes) {
    Value isValid = b.binary(BinaryKind::And, b.compare(Predicate::Ge, routes, 0),
                             b.compare(Predicate::Lt, routes, static_cast<double>(experts)));
    Value keys = b.keepIf(isValid, b.add(routes, 1));
    order = b.sort(keys, rows);
    places = b.sort(order, rows);
    sortedKeys = b.gather(keys, order, 0);
  }

  /// A row that was repeated for each of its token's experts is looked up in the token's.
  Value inOrder(Value value) {
    int64_t width = sizeOf(value) / rows;
    if (auto broadcast = value.getDefiningOp<BroadcastOp>()) {
      Value source = broadcast.getInput();
      auto [own, all] = llvm::mismatch(shapeOf(source), shapeOf(value));
      int64_t axis = own - shapeOf(source).begin();
      if (axis < rankOf(value) && innerSize(value, axis) == width &&
          sizeOf(source) * *all == sizeOf(value))
        return b.gather(b.reshape(source, {rows / *all, width}),
                        b.div(order, b.fullLike(order, static_cast<double>(*all))), 0);
    }
    return b.gather(b.reshape(value, {rows, width}), order, 0);
  }

  /// All steps come first, so that they part no two kernels that could be one.
  Value step(function_ref<Value()> makeSorted) {
    OpBuilder::InsertionGuard guard(b.builder);
    if (firstInBody)
      b.builder.setInsertionPoint(firstInBody);
    Value sorted = makeSorted();
    Shape shape(shapeOf(sorted));
    shape.front() = chunk;
    return b.make<StepOp>(typeOf(sorted).clone(shape), sorted, loop);
  }

  /// As a matrix.
  Value chunkOf(Value value) {
    if (Value known = chunks.lookup(value))
      return known;
    Operation *op = value.getDefiningOp();
    Shape matrix{chunk, sizeOf(value) / rows};
    Value result;
    if (auto constant = dyn_cast<ConstantOp>(op); constant && uniformValue(value))
      result = b.constant(
          cast<DenseElementsAttr>(constant.getValue()).resizeSplat(typeOf(value).clone(matrix)));
    else if (isShared(value) && sizeOf(op->getOperand(0)) == 1)
      result = b.broadcast(b.reshape(op->getOperand(0), {1, 1}), matrix);
    else if (isShared(value))
      result = b.broadcast(op->getOperand(0), shapeOfChunk(value));
    else if (present->contains(op) || (isBackward(present->front()) && recomputable.contains(op)) ||
             (isa<ReshapeOp, BroadcastOp>(op) && keepsRows(op)))
      result = repeat(op);
    else
      result = step([&] { return inOrder(value); });
    return chunks[value] = b.reshape(result, matrix);
  }

  Value repeat(Operation *op) {
    if (isa<ReshapeOp>(op))
      return chunkOf(op->getOperand(0));
    if (auto gemm = dyn_cast<RoutedMatmulOp>(op))
      return b.routedMatmul(chunkOf(gemm.getLhs()), shares.of(gemm.getRhs()), ownExperts);
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) { return chunkOf(x); });
    if (isElementwise(op))
      return b.reapply(op, operands);
    for (auto [own, whole] : llvm::zip_equal(operands, op->getOperands()))
      own = b.reshape(own, shapeOfChunk(whole));
    Operation *copy = b.builder.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(typeOf(op->getResult(0)).clone(shapeOfChunk(op->getResult(0))));
    b.tag(copy);
    return copy->getResult(0);
  }

  /// An op stays with the rank that has the row, unless a GEMM needs it or it shrinks the traffic.
  Stretch withoutTail(const Stretch &stretch) const {
    DenseSet<Operation *> needed;
    for (Operation *op : llvm::reverse(stretch))
      if (isRouted(op) || needed.contains(op))
        for (Value operand : op->getOperands())
          needed.insert(operand.getDefiningOp());
    Stretch kept;
    for (Operation *op : stretch)
      if (isRouted(op) || needed.contains(op) ||
          (!isa<BroadcastOp>(op) && llvm::all_of(op->getOperands(), [&](Value x) {
            return kept.contains(x.getDefiningOp()) || isShared(x);
          })))
        kept.insert(op);
    return kept;
  }

  void buildLoop(const Stretch &all) {
    Stretch stretch = withoutTail(all);
    present = &stretch;
    chunks.clear();
    firstInBody = nullptr;
    b.builder.setInsertionPointToEnd(stretch.front()->getBlock());
    b.location = stretch.front()->getLoc();
    b.phase = isBackward(stretch.front()) ? Phase::InputGradient : Phase::Forward;
    b.origin = originOf(stretch.front());
    int64_t own = experts / ranks;
    loop = LoopAttr::get(b.builder.getContext(), loops++, rows, chunk, false, 0, own);

    Value keys = step([&] { return sortedKeys; }), numbers = b.add(keys, -1);
    firstInBody = keys.getDefiningOp()->getNextNode();
    Value count = b.fullLike(keys, static_cast<double>(own));
    ownExperts = b.select(b.compare(Predicate::Gt, keys, 0),
                          b.sub(numbers, b.mul(b.div(numbers, count), count)), numbers);

    SmallVector<std::pair<Value, Value>> results;
    for (Operation *op : stretch) {
      b.location = op->getLoc();
      Value whole = op->getResult(0);
      if (auto outer = dyn_cast<RoutedOuterOp>(op)) {
        Value lhs = chunkOf(outer.getLhs());
        Value sum = b.routedOuter(lhs, chunkOf(outer.getRhs()), ownExperts, own);
        shares.noteGradient(whole, b.make<TotalOp>(sum.getType(), sum, loop));
        continue;
      }
      // Only those that other ops read will stay.
      Value part = chunkOf(whole);
      Value stack = b.make<StackOp>(typeOf(part).clone({rows, shapeOf(part).back()}), part, loop);
      results.emplace_back(whole, b.reshape(b.gather(stack, places, 0), shapeOf(whole)));
    }
    for (auto [whole, result] : results)
      whole.replaceAllUsesWith(result);
  }

  llvm::SetVector<Operation *> gemms;
  ExpertShares &shares;
  int64_t &loops;
  int64_t ranks, rows, experts, chunk;
  nn::Builder b;
  /// The forward GEMMs, and what follows from those alone.
  DenseSet<Operation *> recomputable;
  /// The rows by their experts, each row's place among those, and their experts plus one.
  Value order, places, sortedKeys;

  // Of the loop that is being built.
  const Stretch *present = nullptr;
  LoopAttr loop;
  Value ownExperts;
  Operation *firstInBody = nullptr;
  DenseMap<Value, Value> chunks;
};

void spreadExperts(ModelOp model, int64_t ranks) {
  Block &block = *model.getBody();
  Loops existing(block);
  llvm::MapVector<std::tuple<Value, int64_t, int64_t>, SmallVector<Operation *>> layers;
  for (Operation &op : block) {
    if (!isRouted(&op))
      continue;
    if (existing.of(&op))
      throw Error("--expert-parallel cannot take ", describe(&op), ", which is inside a loop");
    Value routes = op.getOperand(2);
    while (auto reshape = routes.getDefiningOp<ReshapeOp>())
      routes = reshape.getInput();
    layers[{routes, sizeOf(routes), expertsOf(&op)}].push_back(&op);
  }
  if (layers.empty())
    throw Error("--expert-parallel finds no mixture of experts in the model");
  ExpertShares shares(ranks);
  int64_t loops = unusedLoopNumber(block);
  for (const auto &gemms : llvm::make_second_range(layers))
    ExpertLayer(gemms, ranks, shares, loops).run();
  shares.finish(block);
}

struct SpreadExperts : impl::SpreadExpertsPassBase<SpreadExperts> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(diagnoseErrors(getOperation(), [&] { spreadExperts(getOperation(), ranks); })))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
