#include "Splitting/Halos.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
namespace {

WindowAttr windowOf(Operation *op) {
  return TypeSwitch<Operation *, WindowAttr>(op)
      .Case<ConvOp, ConvInputGradOp, PoolOp>([](auto own) { return own.getWindow(); })
      .Default(WindowAttr());
}

/// What a rank reads along the split axis.
struct Halo {
  Halo(Operation *op, int64_t along, int64_t ranks)
      : isTransposed(isa<ConvInputGradOp>(op)), stride(windowOf(op).getStrides()[along - 1]),
        padding(windowOf(op).getPadding()[along - 1]),
        reach((windowOf(op).getSize()[along - 1] - 1) * windowOf(op).getDilations()[along - 1]),
        read(llvm::divideCeilSigned(shapeOf(op->getOperand(0))[along], ranks)),
        written(llvm::divideCeilSigned(shapeOf(op->getResult(0))[along], ranks)) {
    if (isTransposed) {
      drift = written - read * stride;
      before = std::max<int64_t>(reach - padding, 0) / stride;
      after = llvm::divideCeilSigned(padding, stride);
      return;
    }
    drift = written * stride - read;
    before = padding - std::min<int64_t>((ranks - 1) * drift, 0);
    after =
        std::max<int64_t>(std::max<int64_t>((ranks - 1) * drift, 0) - padding + length() - read, 0);
  }

  bool isPossible() const {
    return std::max(before, after) <= read && (!isTransposed || drift == 0);
  }
  /// That of the windows of a rank's results.
  int64_t length() const { return (written - 1) * stride + reach + 1; }

  bool isTransposed;
  int64_t stride, padding, reach;
  /// A rank's own positions of the operand and of the result.
  int64_t read, written;
  /// How much later each rank's windows start in its part than those of the rank before.
  int64_t drift = 0;
  int64_t before = 0, after = 0;
};

Value withHalo(Resharder &ranks, Value part, int64_t along, const Halo &halo) {
  nn::Builder &b = ranks.b;
  auto edge = [&](CollectiveKind kind, int64_t start, int64_t size) {
    return b.collective(kind, ranks.axis.group, ranks.axis.ranks,
                        b.slice(part, along, start, size));
  };
  SmallVector<Value> pieces;
  if (halo.before > 0)
    pieces.push_back(edge(CollectiveKind::ToNext, halo.read - halo.before, halo.before));
  pieces.push_back(part);
  if (halo.after > 0)
    pieces.push_back(edge(CollectiveKind::ToPrevious, 0, halo.after));
  return b.concat(pieces, along);
}

/// The positions that the rank's windows cover.
Value coveredBy(Resharder &ranks, Operation *op, Value extended, int64_t along, const Halo &halo) {
  nn::Builder &b = ranks.b;
  Type element = b.builder.getI64Type();
  auto from = [&](ArrayRef<int64_t> shape, int64_t axis, int64_t perRank, int64_t first) {
    return b.add(b.positions(shape, axis, element),
                 b.add(b.mul(ranks.position(element), static_cast<double>(perRank)),
                       static_cast<double>(first)));
  };
  int64_t start = halo.before - halo.padding;
  Value covered = halo.drift == 0
                      ? b.slice(extended, along, start, halo.length())
                      : b.gather(extended, from(halo.length(), 0, halo.drift, start), along);
  auto pool = dyn_cast<PoolOp>(op);
  if (!pool || pool.getKind() == Reduction::Sum)
    return covered;
  // Beyond the image there are zeros, which a maximum must skip.
  Shape column(rankOf(covered), 1);
  column[along] = halo.length();
  Value position = from(column, along, halo.written * halo.stride, -halo.padding);
  Value isInside = b.binary(
      BinaryKind::And, b.compare(Predicate::Ge, position, 0),
      b.compare(Predicate::Lt, position, static_cast<double>(shapeOf(pool.getInput())[along])));
  return b.select(isInside, covered, b.fullLike(covered, -std::numeric_limits<double>::infinity()));
}

} // namespace

std::optional<Strategy> splitWindow(Operation *op, int slot, int64_t along, const RankAxis &axis) {
  Value image = op->getOperand(0), result = op->getResult(0);
  if (!windowOf(op) || slot > 0 || along == 0 || along + 1 == rankOf(result) ||
      std::min(shapeOf(image)[along], shapeOf(result)[along]) < axis.ranks ||
      !Halo(op, along, axis.ranks).isPossible())
    return std::nullopt;
  Strategy strategy(op);
  strategy.operands.front() = axis.along(image, along);
  strategy.result = axis.along(result, along);
  strategy.method = Strategy::Method::Halo;
  return strategy;
}

int64_t haloElements(Operation *op, const Strategy &strategy, const RankAxis &axis) {
  Value image = op->getOperand(0);
  int64_t along = axisOf(image, strategy.operands.front()).value();
  Halo halo(op, along, axis.ranks);
  return sizeOf(image) / shapeOf(image)[along] * (halo.before + halo.after);
}

Value buildWindow(Resharder &ranks, Operation *op, const Strategy &strategy,
                  SmallVector<Value> operands) {
  int64_t along = axisOf(op->getResult(0), strategy.result).value();
  Halo halo(op, along, ranks.axis.ranks);
  Value extended = withHalo(ranks, operands.front(), along, halo);
  operands.front() = halo.isTransposed ? extended : coveredBy(ranks, op, extended, along, halo);
  Shape shape = ranks.axis.localShape(op->getResult(0), strategy.result);
  int64_t start = halo.isTransposed ? halo.before * halo.stride + halo.padding : 0;
  if (halo.isTransposed)
    shape[along] = std::max((shapeOf(extended)[along] - 1) * halo.stride + halo.reach + 1,
                            start + halo.written);
  WindowAttr window = windowOf(op);
  Shape padding(window.getPadding());
  padding[along - 1] = 0;
  Operation *copy = ranks.b.builder.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(typeOf(op->getResult(0)).clone(shape));
  TypeSwitch<Operation *>(copy).Case<ConvOp, ConvInputGradOp, PoolOp>([&](auto own) {
    own.setWindowAttr(WindowAttr::get(op->getContext(), window.getSize(), window.getStrides(),
                                      window.getDilations(), padding));
  });
  return ranks.b.slice(copy->getResult(0), along, start, halo.written);
}

} // namespace gpipe
