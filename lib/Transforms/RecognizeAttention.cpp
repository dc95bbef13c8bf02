// Works back from the GEMM with the values, through the softmax, to that of queries and keys.

#include "Passes.h"
#include "Transforms/AttentionMasks.h"
#include "Views/Layout.h"
#include "Views/Transposes.h"
#include "nn/Numbers.h"

#include <cmath>

#include <map>

using namespace mlir;

namespace gpipe {

#define GEN_PASS_DEF_RECOGNIZEATTENTIONPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// More ops than any exporter puts between the scores and the softmax.
constexpr size_t kLongestChain = 12;
/// Between [samples, heads, positions, depth] and [samples, positions, heads, depth].
constexpr std::array<int64_t, 4> kSwapHeads{0, 2, 1, 3};

/// The factor that `op` multiplies its operand `number` by, if that is all it does.
std::optional<double> factorOf(Operation *op, unsigned number) {
  auto binary = dyn_cast<BinaryOp>(op);
  std::optional<double> other = binary ? uniformValue(op->getOperand(1 - number)) : std::nullopt;
  if (!other || !std::isfinite(*other) || *other <= 0)
    return std::nullopt;
  if (binary.getKind() == BinaryKind::Div && number == 0)
    return 1 / *other;
  return binary.getKind() == BinaryKind::Mul ? other : std::nullopt;
}

bool keepsMatrices(Operation *op) {
  return isa_and_present<ReshapeOp>(op) && rankOf(op->getOperand(0)) >= 2 &&
         shapeOf(op->getOperand(0)).take_back(2) == shapeOf(op->getResult(0)).take_back(2);
}

bool isTanh(Operation *op) {
  auto unary = dyn_cast<UnaryOp>(op);
  return unary && unary.getKind() == UnaryKind::Tanh;
}

/// Whether the owner of `scores` only regroups, scales, caps or masks them.
bool passesScores(OpOperand &scores) {
  Operation *op = scores.getOwner();
  unsigned number = scores.getOperandNumber();
  if (isa<SelectOp>(op))
    return number > 0 && uniformValue(op->getOperand(3 - number)).value_or(0) <= kHiding;
  auto binary = dyn_cast<BinaryOp>(op);
  return keepsMatrices(op) || isTanh(op) || factorOf(op, number) ||
         (binary && binary.getKind() == BinaryKind::Add);
}

/// Finds the GEMM that `scores` stem from, and appends the operands that carry it there.
MatmulOp traceScores(Value scores, SmallVector<OpOperand *> &chain, size_t depth = 0) {
  if (!scores.hasOneUse() || depth > kLongestChain)
    return {};
  if (auto gemm = scores.getDefiningOp<MatmulOp>())
    return gemm;
  for (OpOperand &operand : scores.getDefiningOp()->getOpOperands())
    if (passesScores(operand))
      if (MatmulOp gemm = traceScores(operand.get(), chain, depth + 1)) {
        chain.push_back(&operand);
        return gemm;
      }
  return {};
}

/// Drops constant factors from beneath the views that lead to `value`, and gathers them in `scale`.
Value unscale(nn::Builder &b, Value value, double &scale) {
  Operation *op = viewedTensor(value).getDefiningOp();
  for (OpOperand &operand : op->getOpOperands())
    if (std::optional<double> factor = factorOf(op, operand.getOperandNumber())) {
      scale *= *factor;
      return b.viewLike(value, unscale(b, operand.get(), scale));
    }
  return value;
}

/// The weights of attention as a product: of a softmax, perhaps of dropout's mask, and of a number.
struct Weights {
  /// Returns whether `value` is such a product, which nothing else reads.
  bool multiplyBy(Value value, size_t depth = 0) {
    if (std::optional<double> uniform = uniformValue(value)) {
      factor *= *uniform;
      return true;
    }
    Operation *op = value.getDefiningOp();
    if (!value.hasOneUse() || depth > kLongestChain)
      return false;
    auto by = [&](unsigned operand) { return multiplyBy(op->getOperand(operand), depth + 1); };
    if (auto own = dyn_cast<SoftmaxOp>(op))
      return !std::exchange(softmax, own);
    if (auto own = dyn_cast<CompareOp>(op))
      return !std::exchange(kept, own) && own.getPredicate() == Predicate::Ge &&
             own.getLhs().getDefiningOp<RandomOp>() && uniformValue(own.getRhs());
    if (auto select = dyn_cast<SelectOp>(op))
      return uniformValue(select.getOnFalse()) == 0 && by(0) && by(1);
    if (keepsMatrices(op) || (isa<CastOp>(op) && elementOf(op->getOperand(0)).isInteger(1)))
      return by(0);
    if (std::optional<double> own = factorOf(op, 0)) {
      factor *= *own;
      return by(0);
    }
    auto binary = dyn_cast<BinaryOp>(op);
    return binary && binary.getKind() == BinaryKind::Mul && by(0) && by(1);
  }

  /// Whether the runtime can draw the same mask, if there is one: its counters must run through
  /// whole matrices, and start anew for each pair of keys.
  bool isFusable() {
    if (!kept)
      return factor == 1;
    Value counter = random().getCounter();
    int64_t each = sizeOf(viewedTensor(counter)), matrix = product(shapeOf(softmax).take_back(2));
    auto readsKeys = [&](Value key, int64_t which) {
      return viewedTensor(key) == keys() && hasLayout(key) &&
             layoutOf(key) == Layout(which, {{sizeOf(key) / each, 2}, {each, 0}});
    };
    return viewedTensor(counter).getDefiningOp<IotaOp>() && each % matrix == 0 &&
           hasLayout(counter) && sizeOf(keys()) * each == 2 * sizeOf(counter) &&
           layoutOf(counter) == Layout(0, {{sizeOf(counter) / each, 0}, {each, 1}}) &&
           readsKeys(random().getFirstKey(), 0) && readsKeys(random().getSecondKey(), 1);
  }

  /// These are null without dropout.
  Value keys() { return kept ? viewedTensor(random().getFirstKey()) : nullptr; }
  DropoutAttr dropout(mlir::Builder &b) {
    if (!kept)
      return {};
    return DropoutAttr::get(b.getContext(),
                            2 * product(shapeOf(softmax).drop_back(2)) / sizeOf(keys()),
                            random().getStreamAttr().getInt(),
                            static_cast<int64_t>(uniformValue(kept.getRhs()).value()),
                            b.getF32FloatAttr(static_cast<float>(factor)));
  }

  RandomOp random() { return kept.getLhs().getDefiningOp<RandomOp>(); }

  SoftmaxOp softmax;
  CompareOp kept;
  double factor = 1;
};

/// Keys or values whose heads are not repeated: a view of `source` in which those of `runs` lie.
struct SharedHeads {
  Value source;
  Runs runs;
  int64_t repeats = 1;

  /// `heads` is [samples, heads, positions, depth].
  static SharedHeads find(Value heads) {
    SmallVector<Operation *> views;
    for (Operation *op = heads.getDefiningOp(); isView(op);
         op = op->getOperand(0).getDefiningOp()) {
      views.push_back(op);
      if (isa<BroadcastOp>(op))
        return repeatedBy(views);
    }
    return {};
  }

  Value build(nn::Builder &b, ArrayRef<int64_t> shape) const {
    Shape order = axisRange(0, std::ssize(runs));
    llvm::sort(order, [&](int64_t x, int64_t y) { return runs[x].stride > runs[y].stride; });
    Value stored =
        b.reshape(source, llvm::map_to_vector(order, [&](int64_t x) { return runs[x].size; }));
    return b.reshape(b.transpose(stored, invertPermutation(order)), shape);
  }

private:
  /// `views` end in the broadcast.
  static SharedHeads repeatedBy(ArrayRef<Operation *> views) {
    Value source = views.back()->getOperand(0);
    std::optional<Layout> layout = Layout::contiguous(sizeOf(source));
    for (Operation *view : llvm::reverse(views))
      layout = layout && !isa<SliceOp>(view) ? applyView(view, *layout) : std::nullopt;
    auto axes = layout ? layout->splitInto(shapeOf(views.front()->getResult(0))) : std::nullopt;
    if (!axes || (*axes)[1].empty() || (*axes)[1].back().stride != 0)
      return {};
    int64_t repeats = (*axes)[1].pop_back_val().size;
    Runs runs = Layout::join(0, *axes).runs;
    if (llvm::any_of(runs, [](Run run) { return run.stride == 0; }))
      return {};
    return {source, runs, repeats};
  }
};

/// By the shape of the scores.
using MaskFinders = std::map<Shape, MaskFinder>;

class AttentionBuilder {
public:
  AttentionBuilder(MatmulOp weighted, Weights weights, MatmulOp gemm)
      : b(weighted), weighted(weighted), weights(weights), gemm(gemm),
        scoresShape(shapeOf(weights.softmax)) {}

  /// Notes what `chain` does to the scores. Fails if it caps them twice, or after a mask.
  bool follow(ArrayRef<OpOperand *> chain) {
    SmallVector<Location> locations{gemm.getLoc()};
    for (OpOperand *scores : chain) {
      Operation *op = scores->getOwner();
      unsigned number = scores->getOperandNumber();
      locations.push_back(op->getLoc());
      if (std::optional<double> factor = factorOf(op, number)) {
        (cap ? *cap : scale) *= *factor;
        if (!steps.empty())
          steps.push_back({*factor});
      } else if (isTanh(op)) {
        if (std::exchange(cap, 1) || !steps.empty())
          return false;
      } else if (!isa<ReshapeOp>(op)) {
        auto select = dyn_cast<SelectOp>(op);
        steps.push_back(
            select ? MaskStep{1, op->getOperand(3 - number), select.getCondition(), number == 1}
                   : MaskStep{1, op->getOperand(1 - number)});
        if (rankOf(scores->get()) >= std::ssize(scoresShape))
          scoresShape = Shape(shapeOf(scores->get()));
      }
    }
    locations.append({weights.softmax.getLoc(), weighted.getLoc()});
    b.location = b.builder.getFusedLoc(locations);
    return true;
  }

  /// The heads of the op's query, key and value still come before their positions.
  AttentionOp replace(MaskFinders &finders, const std::function<bool(Value)> &trains) {
    Shape shape = groupIntoHeads();
    int64_t samples = shape[0], heads = shape[1], queries = shape[2], keys = shape[3];
    auto asHeads = [&](Value matrices) {
      ArrayRef<int64_t> own = shapeOf(matrices).take_back(2);
      return b.reshape(matrices, {samples, heads, own[0], own[1]});
    };
    Value query = asHeads(unscale(b, gemm.getLhs(), scale));
    Value key = asHeads(b.swapLastAxes(unscale(b, gemm.getRhs(), scale)));
    Value value = asHeads(weighted.getRhs());
    shareHeads(key, value);

    std::optional<MaskParts> found =
        finders.try_emplace(shape, shape, trains).first->second.find(b, steps);
    if (!found)
      return {};
    const MaskParts &parts = *found;
    auto real = [&](double x) { // The product of finite factors may not be finite.
      constexpr double kLargest = std::numeric_limits<float>::max();
      return b.builder.getF32FloatAttr(static_cast<float>(std::clamp(x, -kLargest, kLargest)));
    };
    auto scores = ScoresAttr::get(b.builder.getContext(), samples, queries, keys, real(scale),
                                  parts.behind, parts.ahead, cap ? real(*cap) : nullptr,
                                  weights.softmax.getSafe() && !parts.isNeverBlind, parts.leaks,
                                  parts.fills, parts.isRelative, weights.dropout(b.builder));
    Type element = elementOf(query);
    auto attention = b.create<AttentionOp>(
        RankedTensorType::get({samples, queries, heads, shapeOf(value)[3]}, element),
        RankedTensorType::get({2, samples, heads, queries}, element), query, key, value, parts.bias,
        parts.mask, parts.segments, weights.keys(), Value(), Value(), scores);
    weighted.replaceAllUsesWith(
        b.reshape(b.transpose(attention.getResult(), kSwapHeads), shapeOf(weighted)));
    return attention;
  }

private:
  /// As [samples, heads, queries, keys]. Where the shape leaves it open, the samples are the
  /// batch's.
  Shape groupIntoHeads() {
    ArrayRef<int64_t> groups = ArrayRef(scoresShape).drop_back(2);
    int64_t all = nn::product(groups), samples = groups.size() > 1 ? all / groups.back() : all;
    int64_t batch = weighted->getParentOfType<ModelOp>().getMicroBatchSizeAttr().getInt();
    if (groups.size() == 1 ? all % batch == 0 : groups.size() > 2 && groups.front() == batch)
      samples = batch;
    return {samples, all / samples, scoresShape[groups.size()], scoresShape.back()};
  }

  void shareHeads(Value &key, Value &value) {
    SharedHeads keys = SharedHeads::find(key), values = SharedHeads::find(value);
    if (keys.repeats == 1 || keys.repeats != values.repeats)
      return;
    for (auto [tensor, shared] : {std::pair{&key, &keys}, std::pair{&value, &values}}) {
      Shape shape(shapeOf(*tensor));
      shape[1] /= shared->repeats;
      *tensor = shared->build(b, shape);
    }
  }

  nn::Builder b;
  MatmulOp weighted;
  Weights weights;
  MatmulOp gemm;
  /// With as many axes as any mask sees.
  Shape scoresShape;
  double scale = 1;
  std::optional<double> cap;
  SmallVector<MaskStep> steps;
};

/// Exporters transpose keys through reshapes, and back. This skips views that add up to nothing.
Value skipIdleViews(nn::Builder &b, Value value) {
  SmallVector<Operation *> views;
  Value simplest = value;
  for (Operation *op = value.getDefiningOp(); isa<ReshapeOp, TransposeOp>(op);
       op = op->getOperand(0).getDefiningOp()) {
    views.push_back(op);
    std::optional<Layout> layout = Layout::contiguous(sizeOf(value));
    for (Operation *view : llvm::reverse(views))
      layout = layout ? applyView(view, *layout) : std::nullopt;
    if (layout == Layout::contiguous(sizeOf(value)))
      simplest = op->getOperand(0);
  }
  return b.reshape(simplest, shapeOf(value));
}

/// Gives `attention` its operands with positions before heads, as projections make them. A rotary
/// embedding between the two then needs no transpose.
void putPositionsFirst(ArrayRef<AttentionOp> attentions, Block &body) {
  auto rewriteHeads = [&](auto rewrite) {
    for (AttentionOp attention : attentions) {
      nn::Builder b(attention);
      for (OpOperand &operand : attention->getOpOperands().take_front(3))
        operand.set(rewrite(b, operand.get()));
    }
    eraseDeadOps(body);
  };
  rewriteHeads(skipIdleViews);
  rewriteHeads([](nn::Builder &b, Value heads) { return transposeAtLeaves(b, heads, kSwapHeads); });
}

/// Some models raise masked scores to the lowest float. That matters only to a blind query.
void dropFloorsOfScores(Block &body) {
  for (auto softmax : body.getOps<SoftmaxOp>())
    if (auto floor = viewedTensor(softmax.getInput()).getDefiningOp<BinaryOp>();
        floor && floor.getKind() == BinaryKind::Max && readersOf(floor).size() == 1)
      for (unsigned side : {0, 1})
        if (uniformValue(floor->getOperand(side)).value_or(0) <= kHiding)
          floor.replaceAllUsesWith(floor->getOperand(1 - side));
  eraseDeadOps(body);
}

struct RecognizeAttention : impl::RecognizeAttentionPassBase<RecognizeAttention> {
  static AttentionOp recognize(MatmulOp weighted, MaskFinders &finders,
                               const std::function<bool(Value)> &trains) {
    Weights weights;
    if (!weights.multiplyBy(weighted.getLhs()) || !weights.softmax || !weights.isFusable())
      return {};
    SmallVector<OpOperand *> chain;
    MatmulOp gemm = traceScores(weights.softmax.getInput(), chain);
    AttentionBuilder builder(weighted, weights, gemm);
    return gemm && builder.follow(chain) ? builder.replace(finders, trains) : nullptr;
  }

  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    if (getOperation().getSymName() == StringRef(names::kGenerate)) // It has no padding.
      dropFloorsOfScores(body);
    // What is made later follows from the attentions before it, or from a loop, and may train.
    DenseSet<Value> fixed;
    for (Operation &op : body) {
      auto weight = dyn_cast<WeightOp>(op);
      auto isFixed = [&](Value x) { return !isFloat(x) || fixed.contains(x); };
      if (weight ? weight.getRole() != WeightRole::Trained
                 : !isa<CarryOp>(op) && llvm::all_of(op.getOperands(), isFixed))
        fixed.insert_range(op.getResults());
    }
    auto trains = [&](Value x) { return isFloat(x) && !fixed.contains(x); };

    SmallVector<AttentionOp> attentions;
    MaskFinders finders;
    for (MatmulOp weighted : llvm::to_vector(body.getOps<MatmulOp>()))
      if (AttentionOp attention = recognize(weighted, finders, trains))
        attentions.push_back(attention);
    putPositionsFirst(attentions, body);
  }
};

} // namespace
} // namespace gpipe
