#include "Splitting/Resharder.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
namespace {

/// With more pieces than this, a copy that makes one of them is faster than a call for each.
constexpr int64_t kMostPieces = 8;

/// Stands for a collective's latency. It only settles ties, so that no choice depends on devices.
constexpr double kCallCost = 64;

int64_t piecesOf(int64_t elements, Distribution split) {
  int64_t outer = elements / split.period();
  return outer <= kMostPieces ? outer : 1;
}

bool areDisjoint(Distribution x, Distribution y) {
  return x.unit % y.period() == 0 || y.unit % x.period() == 0;
}

} // namespace

double costOfResharding(int64_t elements, Distribution from, Distribution to,
                        const RankAxis &axis) {
  auto size = static_cast<double>(elements), ranks = static_cast<double>(axis.ranks);
  double sent = size * (ranks - 1) / ranks, copied = kKernelCost * size;
  auto reordering = [&](Distribution split) {
    return axis.pads(split) || piecesOf(elements, split) * split.period() < elements ? 2 * copied
                                                                                     : 0;
  };
  if (from == to)
    return 0;
  // A sum that takes in such a term travels in 32 bits, where a GEMM's result alone may take 16.
  if (to.isPartial)
    return copied + sent / 2 + (from.isSplit() ? reordering(from) : 0);
  if (from.isWhole())
    return copied / ranks + reordering(to);
  if (from.isPartial)
    return kCallCost + (to.isSplit() ? sent + reordering(to) : 2 * sent);
  if (to.isSplit() && areDisjoint(from, to))
    return kCallCost + (sent + 4 * copied) / ranks;
  return kCallCost + sent + reordering(from) +
         costOfResharding(elements, Distribution::whole(), to, axis);
}

Value Resharder::collective(CollectiveKind kind, Value input, Joins joins) {
  return b.collective(
      CollectiveAttr::get(input.getContext(), kind, axis.group, axis.ranks, Reduction::Sum, joins),
      input);
}

Value Resharder::allReduce(Value local, Reduction reduction) {
  return b.collective(CollectiveAttr::get(local.getContext(), CollectiveKind::AllReduce, axis.group,
                                          axis.ranks, reduction, Joins::None),
                      local);
}

Value Resharder::toParts(Value tensor, Distribution split, int64_t pieces) {
  int64_t outer = sizeOf(tensor) / split.period(), count = axis.countOf(split);
  if (axis.pads(split))
    tensor = b.pad(b.reshape(tensor, {outer, split.size, split.unit}), 1, 0,
                   count * axis.ranks - split.size);
  Value parts = b.reshape(tensor, {outer, axis.ranks, count * split.unit});
  return pieces == outer
             ? parts
             : b.reshape(b.moveAxis(parts, 1, 0), {1, axis.ranks, outer * count * split.unit});
}

Value Resharder::fromParts(Value parts, Distribution split, int64_t elements) {
  int64_t outer = elements / split.period(), count = axis.countOf(split);
  if (shapeOf(parts).front() != outer)
    parts = b.moveAxis(b.reshape(parts, {axis.ranks, outer, count * split.unit}), 0, 1);
  if (!axis.pads(split))
    return parts;
  return b.slice(b.reshape(parts, {outer, axis.ranks * count, split.unit}), 1, 0, split.size);
}

Value Resharder::exchange(Value local, Held from, Held to) {
  // Each split, within a part of the other.
  auto within = [&](Distribution split, Distribution other) {
    return split.unit > other.unit ? split.scaled(axis.countOf(other), other.size) : split;
  };
  Distribution source = from.distribution, target = to.distribution;
  Value parts =
      collective(CollectiveKind::AllToAll, toParts(local, within(target, source), 1),
                 to.dividesRows ? Joins::Input : (from.dividesRows ? Joins::Result : Joins::None));
  return fromParts(parts, within(source, target),
                   shapeOf(parts).back() / axis.countOf(source) * source.size);
}

Value Resharder::reshard(Value local, Value tensor, Held from, Held to) {
  using enum CollectiveKind;
  Distribution source = from.distribution, target = to.distribution;
  int64_t elements = sizeOf(tensor);
  if (source == target)
    return local;
  if (source.isSplit() && target.isSplit() && !areDisjoint(source, target))
    return reshard(reshard(local, tensor, from, {}), tensor, {}, to);
  Value result;
  if (source.isSplit() && target.isSplit()) {
    result = exchange(local, from, to);
  } else if (target.isSplit()) {
    result = collective(source.isPartial ? ReduceScatter : TakePart,
                        toParts(local, target, piecesOf(elements, target)),
                        to.dividesRows ? Joins::Input : Joins::None);
  } else if (source.isSplit()) {
    int64_t pieces = piecesOf(elements, source);
    result = fromParts(collective(target.isPartial ? PadPart : AllGather,
                                  b.reshape(local, {pieces, 1, sizeOf(local) / pieces}),
                                  from.dividesRows ? Joins::Result : Joins::None),
                       source, elements);
  } else if (source.isPartial) {
    result = allReduce(local);
  } else {
    result = b.keepIf(b.compare(Predicate::Eq, position(b.builder.getI32Type()), 0), local);
  }
  return b.reshape(result, axis.localShape(tensor, target));
}

Value Resharder::position(Type element) {
  // Any stage may need it, so it belongs to no node.
  llvm::SaveAndRestore location(b.location, b.builder.getUnknownLoc());
  if (!ownPosition)
    ownPosition = b.reshape(collective(CollectiveKind::TakePart,
                                       b.positions({1, axis.ranks, 1}, 1, b.builder.getI32Type()),
                                       Joins::None),
                            {});
  return b.cast(ownPosition, element);
}

Value Resharder::positionsIn(Value part, Distribution split, Type element) {
  int64_t count = axis.countOf(split);
  Value own = b.add(b.positions({1, count, 1}, 1, element),
                    b.mul(position(element), static_cast<double>(count)));
  return b.reshape(b.broadcast(own, {sizeOf(part) / count / split.unit, count, split.unit}),
                   shapeOf(part));
}

Value Resharder::fillPadding(Value part, Distribution split, double filler) {
  if (!axis.pads(split))
    return part;
  Value isReal = b.compare(Predicate::Lt, positionsIn(part, split, b.builder.getI32Type()),
                           static_cast<double>(split.size));
  return b.select(isReal, part, b.fullLike(part, filler));
}

} // namespace gpipe
