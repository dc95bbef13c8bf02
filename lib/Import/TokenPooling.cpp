#include "Import/TokenPooling.h"

using namespace mlir;

namespace gpipe {

using namespace nn;

bool hasTokens(Value output, Value mask) {
  return isFloat(output) && rankOf(output) == 3 &&
         (!mask || shapeOf(mask) == shapeOf(output).drop_back());
}

Value poolTokens(nn::Builder &b, StringRef kind, Value output, Value mask) {
  ArrayRef<int64_t> shape = shapeOf(output);
  Shape perToken{shape[0], shape[1], 1};
  Value taken = mask ? b.reshape(b.compare(Predicate::Ne, mask, 0), perToken)
                     : b.full(perToken, b.builder.getI1Type(), 1);
  if (kind != "mean") {
    Value positions = b.positions(perToken, 1, b.builder.getI64Type());
    Value beyond = b.fullLike(positions, kind == "cls" ? static_cast<double>(shape[1]) : -1);
    Value chosen = b.reduce(kind == "cls" ? Reduction::Min : Reduction::Max,
                            b.select(taken, positions, beyond), 1);
    taken = b.compare(Predicate::Eq, positions, chosen);
  }
  Value count = b.reduce(Reduction::Sum, b.cast(taken, elementOf(output)), 1);
  Value total = b.reduce(Reduction::Sum, b.keepIf(taken, output), 1);
  return b.reshape(b.div(total, b.binary(BinaryKind::Max, count, b.fullLike(count, 1))),
                   {shape[0], shape[2]});
}

} // namespace gpipe
