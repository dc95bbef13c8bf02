#include "Frontend/Picks.h"

#include "Import/Ops/Compositions.h"
#include "Views/Layout.h"
#include "Views/Terms.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// The one axis on which a point's coordinate is not simply its own position.
std::optional<int64_t> pickedAxisOf(FlatIndexOp index) {
  ArrayRef<int64_t> shape = shapeOf(index);
  if (shape.size() != index.getShape().size() || shape.size() > Affine::kMostVariables / 2)
    return std::nullopt;
  Terms terms(~0U);
  Point point;
  for (int64_t size : shape)
    point.push_back(terms.along(terms.addVariable(size).value()));
  std::optional<int64_t> picked;
  for (auto [axis, coordinate] : llvm::enumerate(index.getCoordinates())) {
    if (shape[axis] == index.getShape()[axis] &&
        terms.at(coordinate, point) == terms.index(elementOf(index), point[axis]))
      continue;
    if (picked || shape[axis] != 1)
      return std::nullopt;
    picked = axis;
  }
  return picked;
}

Value operandOf(Value value, UnaryKind kind) {
  auto unary = value ? value.getDefiningOp<UnaryOp>() : nullptr;
  return unary && unary.getKind() == kind ? unary.getInput() : Value();
}

/// What `difference` takes from a tensor along a whole axis, without that axis's broadcast.
Value subtractedFromRows(Value difference) {
  BinaryOp sub = asBinary(difference, BinaryKind::Sub);
  auto broadcast = sub ? sub.getRhs().getDefiningOp<BroadcastOp>() : nullptr;
  return broadcast ? broadcast.getInput() : Value();
}

/// The logits, if `rows` are their log-softmax along the last axis.
Value logitsBeneath(nn::Builder &b, Value rows) {
  Value tensor = viewedTensor(rows), total = operandOf(subtractedFromRows(tensor), UnaryKind::Log);
  auto sum = total ? total.getDefiningOp<ReduceOp>() : nullptr;
  if (!sum || sum.getKind() != Reduction::Sum || !hasLayout(rows))
    return {};
  Value logits = tensor.getDefiningOp()->getOperand(0);
  int64_t classes = shapeOf(rows).back();
  auto axis = llvm::mismatch(shapeOf(sum), shapeOf(logits)).first - shapeOf(sum).begin();
  auto runs = layoutOf(rows).splitInto({sizeOf(rows) / classes, classes});
  if (operandOf(sum.getInput(), UnaryKind::Exp) != logits ||
      sizeOf(sum) * classes != sizeOf(logits) || !runs || shapeOf(logits)[axis] != classes ||
      runs->back() != Runs{{classes, innerSize(logits, axis)}})
    return {};
  // What keeps the exponentials in range changes no probability.
  if (Value shift = subtractedFromRows(logits); shift && shapeOf(shift)[axis] == 1)
    logits = logits.getDefiningOp()->getOperand(0);
  return b.viewLike(rows, logits);
}

void rewritePick(GatherOp gather, FlatIndexOp index) {
  constexpr int64_t kLongestRow = int64_t{1} << 31U;
  Value table = gather.getTable();
  int64_t axis = isFloat(table) && rankOf(table) == 1 ? pickedAxisOf(index).value_or(-1) : -1;
  int64_t classes = axis >= 0 ? index.getShape()[axis] : 0, last = rankOf(index) - 1;
  if (classes < 2 || classes >= kLongestRow || isSource(viewedTensor(table).getDefiningOp()))
    return;
  nn::Builder b(gather);
  Value rows = b.moveAxis(b.reshape(table, index.getShape()), axis, last),
        logits = logitsBeneath(b, rows);
  if (!logits && axis != last)
    return;
  // This still counts a negative label from the end, and reports one that is out of range.
  Value labels = b.gather(b.positions(classes, 0, elementOf(index)),
                          b.moveAxis(index.getCoordinates()[axis], axis, last), 0);
  Type type = typeOf(table).clone(shapeOf(labels));
  Value picked = logits ? b.unary(UnaryKind::Neg,
                                  b.create<CrossEntropyOp>(type, type, logits, labels).getLoss())
                        : b.reduceRows(Reduction::Sum, b.keepIf(b.oneHot(labels, classes), rows));
  gather.replaceAllUsesWith(b.reshape(picked, shapeOf(gather)));
}

} // namespace

void rewritePicks(ModelOp model) {
  for (auto gather : llvm::to_vector(model.getOps<GatherOp>()))
    if (auto index = gather.getIndices().getDefiningOp<FlatIndexOp>())
      rewritePick(gather, index);
}

} // namespace gpipe
