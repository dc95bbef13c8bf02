// Works back from the GEMM with the values, through the softmax, to that of queries and keys.

#include "Passes.h"
#include "Transforms/Bounds.h"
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

/// A score with this added has a weight of exactly zero.
constexpr double kMasked = -1e9;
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

/// Whether the owner of `scores` only regroups, scales or masks them.
bool passesScores(OpOperand &scores) {
  Operation *op = scores.getOwner();
  unsigned number = scores.getOperandNumber();
  if (isa<SelectOp>(op))
    return number > 0 && uniformValue(op->getOperand(3 - number)).value_or(0) <= kMasked;
  auto binary = dyn_cast<BinaryOp>(op);
  return keepsMatrices(op) || factorOf(op, number) ||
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

Value unbroadcast(nn::Builder &b, Value value) {
  if (std::optional<double> uniform = uniformValue(value))
    return b.full(Shape(rankOf(value), 1), elementOf(value), *uniform);
  auto broadcast = value.getDefiningOp<BroadcastOp>();
  return broadcast ? unbroadcast(b, broadcast.getInput()) : value;
}

/// Whether `mask` is 0 on and below the diagonal of each matrix, and masks all above it.
bool isCausal(Value mask, int64_t queries, int64_t keys) {
  ArrayRef<int64_t> shape = shapeOf(mask);
  if (queries != keys || shape.take_back(2) != ArrayRef{queries, keys})
    return false;
  auto over = [&](int64_t row, int64_t first, int64_t last) {
    Box box;
    for (int64_t size : shape.drop_back(2))
      box.push_back({0, size - 1});
    box.append({{row, row}, {first, last}});
    return boundsOver(mask, box).value_or(Range<double>{-INFINITY, INFINITY});
  };
  return llvm::all_of(llvm::seq(queries), [&](int64_t row) {
    return over(row, 0, row).isExactly(0) &&
           (row == keys - 1 || over(row, row + 1, keys - 1).high <= kMasked);
  });
}

/// The ops, values and numbers that make up a mask. Each layer builds its own from the same ones.
using MaskRecipe = std::vector<const void *>;

/// What `isCausal` said of each mask and lengths, since it is slow.
struct CausalMasks {
  std::map<std::tuple<MaskRecipe, int64_t, int64_t>, bool> verdicts;
  bool printsScans;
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

class AttentionBuilder {
public:
  AttentionBuilder(MatmulOp weighted, SoftmaxOp softmax, MatmulOp gemm)
      : b(weighted), weighted(weighted), softmax(softmax), gemm(gemm),
        scoresShape(shapeOf(softmax)) {}

  /// Applies to the scale and the masks what `chain` does to the scores. Fails if its masks group
  /// the matrices in different ways.
  bool follow(ArrayRef<OpOperand *> chain) {
    SmallVector<Location> locations{gemm.getLoc()};
    for (OpOperand *scores : chain) {
      Operation *op = scores->getOwner();
      unsigned number = scores->getOperandNumber();
      locations.push_back(op->getLoc());
      if (isa<ReshapeOp>(op))
        continue;
      if (std::optional<double> factor = factorOf(op, number)) {
        scale *= *factor;
        if (!masks.empty())
          recipe.push_back(b.builder.getF64FloatAttr(*factor).getAsOpaquePointer());
        for (Value &mask : masks)
          mask = b.mul(mask, *factor);
        continue;
      }
      if (!masks.empty() && shapeOf(scores->get()) != ArrayRef(scoresShape))
        return false;
      scoresShape = Shape(shapeOf(scores->get()));
      addMask(op, number);
    }
    locations.append({softmax.getLoc(), weighted.getLoc()});
    b.location = b.builder.getFusedLoc(locations);
    return true;
  }

  /// The heads of the op's query, key and value still come before their positions.
  AttentionOp replace(CausalMasks &causalMasks) {
    ArrayRef<int64_t> groups = ArrayRef(scoresShape).drop_back(2);
    int64_t heads = groups.size() > 1 ? groups.back() : 1, samples = nn::product(groups) / heads;
    auto asHeads = [&](Value matrices) {
      ArrayRef<int64_t> shape = shapeOf(matrices).take_back(2);
      return b.reshape(matrices, {samples, heads, shape[0], shape[1]});
    };
    Value query = asHeads(unscale(b, gemm.getLhs(), scale));
    Value key = asHeads(b.swapLastAxes(unscale(b, gemm.getRhs(), scale)));
    Value value = asHeads(weighted.getRhs());
    shareHeads(key, value);

    int64_t queries = shapeOf(query)[2], keys = shapeOf(key)[2];
    // Beside another mask, which may hide all that a row can see, a finite one is not quite causal.
    bool causal = false;
    if (masks.size() == 1) {
      auto [verdict, isNew] = causalMasks.verdicts.try_emplace({recipe, queries, keys});
      if (isNew && causalMasks.printsScans)
        emitRemark(softmax.getLoc(), "scans its mask");
      causal = verdict->second = isNew ? isCausal(masks.front(), queries, keys) : verdict->second;
    }
    Value bias;
    if (!causal && !masks.empty())
      bias = b.transpose(asHeads(b.broadcast(totalMask(), scoresShape)), kSwapHeads);

    // The product of finite factors may not be finite.
    constexpr double kLargest = std::numeric_limits<float>::max();
    Type element = elementOf(query);
    auto attention = b.create<AttentionOp>(
        RankedTensorType::get({samples, queries, heads, shapeOf(value)[3]}, element),
        RankedTensorType::get({2, samples, heads, queries}, element), query, key, value, bias,
        APFloat(static_cast<float>(std::clamp(scale, -kLargest, kLargest))), causal,
        softmax.getSafe() && !causal);
    weighted.replaceAllUsesWith(
        b.reshape(b.transpose(attention.getResult(), kSwapHeads), shapeOf(weighted)));
    return attention;
  }

private:
  void addToRecipe(Value part) {
    while (auto broadcast = part.getDefiningOp<BroadcastOp>())
      part = broadcast.getInput();
    std::optional<double> uniform = uniformValue(part);
    recipe.push_back(uniform ? b.builder.getF64FloatAttr(*uniform).getAsOpaquePointer()
                             : part.getAsOpaquePointer());
  }

  void addMask(Operation *op, unsigned scores) {
    recipe.push_back(op->getName().getAsOpaquePointer());
    for (OpOperand &operand : op->getOpOperands())
      if (operand.getOperandNumber() == scores)
        recipe.push_back(nullptr);
      else
        addToRecipe(operand.get());
    auto select = dyn_cast<SelectOp>(op);
    Value other = unbroadcast(b, op->getOperand((select ? 3 : 1) - scores));
    if (!select)
      return masks.push_back(other);
    Value kept = masks.empty() ? b.fullLike(other, 0) : totalMask();
    Value condition = unbroadcast(b, select.getCondition());
    masks = {scores == 1 ? b.select(condition, kept, other) : b.select(condition, other, kept)};
  }

  Value totalMask() {
    Value total = masks.front();
    for (Value mask : llvm::drop_begin(masks))
      total = b.add(total, mask);
    return total;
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
  SoftmaxOp softmax;
  MatmulOp gemm;
  /// As the masks see them.
  Shape scoresShape;
  double scale = 1;
  /// These add up to the bias. None is broadcast.
  SmallVector<Value> masks;
  MaskRecipe recipe;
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

struct RecognizeAttention : impl::RecognizeAttentionPassBase<RecognizeAttention> {
  using Base::Base;

  static AttentionOp recognize(MatmulOp weighted, const DenseSet<Operation *> &training,
                               CausalMasks &causalMasks) {
    Value weights = weighted.getLhs();
    while (weights.hasOneUse() && keepsMatrices(weights.getDefiningOp()))
      weights = weights.getDefiningOp()->getOperand(0);
    auto softmax = weights.getDefiningOp<SoftmaxOp>();
    SmallVector<OpOperand *> chain;
    MatmulOp gemm =
        softmax && weights.hasOneUse() ? traceScores(softmax.getInput(), chain) : nullptr;
    if (!gemm)
      return {};
    for (OpOperand *scores : chain)
      for (OpOperand &operand : scores->getOwner()->getOpOperands())
        if (&operand != scores && training.contains(operand.get().getDefiningOp()))
          return {};
    AttentionBuilder builder(weighted, softmax, gemm);
    return builder.follow(chain) ? builder.replace(causalMasks) : nullptr;
  }

  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    DenseSet<Operation *> training;
    for (Operation &op : body) {
      auto weight = dyn_cast<WeightOp>(op);
      bool follows = llvm::any_of(op.getOperands(), [&](Value x) {
        return isFloat(x) && training.contains(x.getDefiningOp());
      });
      if (follows || (weight && weight.getRole() == WeightRole::Trained &&
                      getOperation().getSymName() == StringRef(names::kTrain)))
        training.insert(&op);
    }
    // Last to first, so that each is judged by ops that `training` knows.
    SmallVector<AttentionOp> attentions;
    CausalMasks causalMasks{.printsScans = printScans};
    SmallVector<MatmulOp> gemms(body.getOps<MatmulOp>());
    for (MatmulOp weighted : llvm::reverse(gemms))
      if (AttentionOp attention = recognize(weighted, training, causalMasks))
        attentions.push_back(attention);
    putPositionsFirst(attentions, body);
  }
};

} // namespace
} // namespace gpipe
