#include "Import/StoredMasks.h"

#include "Import/Types.h"

using namespace mlir;

namespace gpipe {

std::optional<StoredBand> StoredBand::find(const Array &array) {
  int64_t side = array.type.shape.back(), width = array.type.element.bytes;
  StringRef all = array.bytes.text();
  auto at = [&](int64_t row, int64_t column, int64_t count = 1) {
    return all.substr((row * side + column) * width, count * width);
  };
  auto diagonal = [&](int64_t distance) {
    return distance < 0 ? at(-distance, 0) : at(0, distance);
  };
  auto scalar = [&](StringRef bytes) {
    return Array{{array.type.element}, Bytes::make(bytes.size(), [&](std::byte *to) {
                   std::memcpy(to, bytes.data(), bytes.size());
                 })};
  };

  StringRef outside = diagonal(side - 1);
  int64_t last = side - 1;
  while (last > -side && diagonal(last) == outside)
    --last;
  int64_t first = last;
  while (first - 1 > -side && diagonal(first - 1) == diagonal(last))
    --first;
  if (last == -side ||
      llvm::any_of(llvm::seq(1 - side, first), [&](int64_t x) { return diagonal(x) != outside; }))
    return std::nullopt;
  for (int64_t row = 1; row * side * width < std::ssize(all); ++row)
    if (row < side ? at(row, 1, side - 1) != at(row - 1, 0, side - 1)
                   : at(row, 0, side) != at(row - side, 0, side))
      return std::nullopt;
  return StoredBand{array.type.shape, first, last, scalar(diagonal(last)), scalar(outside)};
}

Value StoredBand::build(nn::Builder &b) const {
  Type wide = b.builder.getI64Type();
  int64_t side = shape.back();
  Value distance = b.sub(b.positions({1, side}, 1, wide), b.positions({side, 1}, 0, wide));
  Value isInside = b.binary(nn::BinaryKind::And,
                            b.compare(nn::Predicate::Ge, distance, static_cast<double>(first)),
                            b.compare(nn::Predicate::Le, distance, static_cast<double>(last)));
  auto value = [&](const Array &scalar) {
    return b.constant(toConstant(b.builder.getContext(), scalar));
  };
  return b.broadcast(b.select(isInside, value(inside), value(outside)), shape);
}

} // namespace gpipe
