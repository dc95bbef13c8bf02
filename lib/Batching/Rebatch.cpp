// What the two ways to change a batch's size share.

#include "Batching/Rebatch.h"

#include "Import/Node.h"

using namespace mlir;

namespace gpipe {

std::string describe(Operation *op) {
  if (auto output = dyn_cast<nn::OutputOp>(op))
    return "output " + quote(output.getName());
  SmallVector<StringRef> names = nn::nodeNames(op->getLoc());
  return names.empty() ? "an unnamed node" : "node " + quote(names.front());
}

nn::Builder builderAfter(Operation *op) {
  nn::Builder b(op);
  b.builder.setInsertionPointAfter(op);
  b.inspect = [](Operation *created) {
    for (Value result : created->getResults())
      checkedShape(nn::Shape(nn::shapeOf(result)));
  };
  return b;
}

Operation *repeatOp(nn::Builder &b, Operation *op, ValueRange operands,
                    function_ref<nn::Shape(OpResult)> shapeFor) {
  Operation *copy = b.builder.clone(*op);
  copy->setOperands(operands);
  for (auto [original, result] : llvm::zip_equal(op->getResults(), copy->getResults()))
    result.setType(nn::typeOf(original).clone(shapeFor(original)));
  b.tag(copy);
  return copy;
}

} // namespace gpipe
