#include "Splitting/SplitRows.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
namespace {

Value normalizeRows(Resharder &ranks, NormalizeOp op, Distribution split, Value x) {
  nn::Builder &b = ranks.b;
  auto meanOf = [&](Value terms) {
    return b.mul(ranks.allReduce(b.reduceRows(Reduction::Sum, terms)),
                 1 / static_cast<double>(shapeOf(op.getInput()).back()));
  };
  Value centred = ranks.fillPadding(b.sub(x, meanOf(ranks.fillPadding(x, split))), split);
  Value deviation = b.unary(
      UnaryKind::Sqrt, b.add(meanOf(b.mul(centred, centred)), op.getEpsilon().convertToFloat()));
  return ranks.fillPadding(b.mul(centred, b.div(1, deviation)), split);
}

/// A row's loss is the term of the rank that has its label. Its gradient needs no further
/// collective.
Value crossEntropyOfRows(Resharder &ranks, Distribution split, Value logits, Value labels,
                         bool trains) {
  nn::Builder &b = ranks.b;
  logits = ranks.fillPadding(logits, split, -std::numeric_limits<double>::infinity());
  Value x = trains ? b.create<DetachOp>(logits, Value()).getResult() : logits;
  int64_t classes = shapeOf(x).back();
  Value own = b.sub(labels, b.mul(ranks.position(elementOf(labels)), static_cast<double>(classes)));
  Value isOwn = b.binary(BinaryKind::And, b.compare(Predicate::Ge, own, 0),
                         b.compare(Predicate::Lt, own, static_cast<double>(classes)));
  Value largest = ranks.allReduce(b.reduceRows(Reduction::Max, x), Reduction::Max);
  Value labelled = b.reduceRows(Reduction::Sum, b.keepIf(b.oneHot(own, classes), x));
  Value total =
      ranks.allReduce(b.reduceRows(Reduction::Sum, b.unary(UnaryKind::Exp, b.sub(x, largest))));
  Value logSumExp = b.add(b.unary(UnaryKind::Log, total), largest);
  Value loss = b.keepIf(isOwn, b.sub(logSumExp, labelled));
  if (!trains)
    return loss;
  // This has the loss's gradient. Nothing reads its value.
  Value counted = b.keepIf(b.compare(Predicate::Ge, labels, 0), logits);
  Value probabilities = b.unary(UnaryKind::Exp, b.sub(counted, logSumExp));
  Value proxy =
      b.reduceRows(Reduction::Sum, b.sub(probabilities, b.keepIf(b.oneHot(own, classes), counted)));
  return b.create<DetachOp>(loss, proxy);
}

Value extremeOfRows(Resharder &ranks, ReduceOp op, Distribution split, Value x) {
  double most =
      isFloat(x) ? std::numeric_limits<double>::infinity() : std::numeric_limits<int32_t>::max();
  x = ranks.fillPadding(x, split, op.getKind() == Reduction::Max ? -most : most);
  return ranks.allReduce(ranks.b.make<ReduceOp>(op.getType(), op.getKind(), x), op.getKind());
}

/// Another rank's index goes to its place in that rank's part, so that no one entry gets them all.
Value lookUpOwnEntries(Resharder &ranks, GatherOp op, Value table, Value indices) {
  nn::Builder &b = ranks.b;
  int64_t axis = op.getAxisAttr().getInt();
  indices = checkedIndices(b, op, indices);
  Value entries = b.fullLike(indices, static_cast<double>(shapeOf(table)[axis])),
        owner = b.div(indices, entries);
  return keepOwnEntries(b, op, b.gather(table, b.sub(indices, b.mul(owner, entries)), axis),
                        b.compare(Predicate::Eq, owner, ranks.position(elementOf(owner))));
}

} // namespace

Value checkedIndices(nn::Builder &b, GatherOp lookup, Value indices) {
  return b.gather(b.positions(shapeOf(lookup.getTable())[lookup.getAxis()], 0, elementOf(indices)),
                  indices, 0);
}

Value keepOwnEntries(nn::Builder &b, GatherOp lookup, Value entries, Value isOwn) {
  Shape aligned(shapeOf(isOwn));
  aligned.resize(rankOf(entries) - lookup.getAxis(), 1);
  return b.keepIf(b.reshape(isOwn, aligned), entries);
}

Value buildAcrossRanks(Resharder &ranks, Operation *op, const Strategy &strategy,
                       ValueRange operands, bool trains) {
  Distribution split = strategy.operands.front();
  if (auto normalize = dyn_cast<NormalizeOp>(op))
    return normalizeRows(ranks, normalize, split, operands[0]);
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return extremeOfRows(ranks, reduce, split, operands[0]);
  if (auto lookup = dyn_cast<GatherOp>(op))
    return lookUpOwnEntries(ranks, lookup, operands[0], operands[1]);
  return crossEntropyOfRows(ranks, split, operands[0], operands[1], trains);
}

} // namespace gpipe
