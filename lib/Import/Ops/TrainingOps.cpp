// ONNX ops that have a training mode: dropout and batch normalisation.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;
using nn::shapeOf;
using nn::sizeOf;

Value dropout(Node &node) {
  Value x = node.input(0);
  double ratio = 0;
  if (node.hasInput(2) && node.knownScalar(2) != 0)
    ratio = node.hasInput(1) ? node.knownScalar(1) : 0.5;
  if (std::isnan(ratio) || ratio < 0 || ratio > 1)
    throw Error("its ratio is ", ratio, ", and must be from 0 to 1");
  if (ratio == 0 || sizeOf(x) == 0) {
    if (node.outputs.size() > 1)
      node.outputs[1].tensor = node.b.full(shapeOf(x), node.b.builder.getI1Type(), 1);
    return x;
  }
  auto op = node.b.create<nn::DropoutOp>(node.floatInput(0), APFloat(ratio), node.has("seed"),
                                         IntegerAttr());
  if (node.outputs.size() > 1)
    node.outputs[1].tensor = op.getMask();
  return op.getResult();
}

/// The tensor whose mean over all axes but axis 1 is `value`, or null.
Value averagedTensor(Value value) {
  while (isa<nn::ReshapeOp, nn::BroadcastOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  nn::BinaryOp quotient = asBinary(value, BinaryKind::Div);
  auto sum = quotient ? quotient.getLhs().getDefiningOp<nn::ReduceOp>() : nullptr;
  if (!sum || sum.getKind() != nn::Reduction::Sum || nn::rankOf(sum) < 2)
    return {};
  int64_t channels = shapeOf(sum.getInput())[1], terms = sizeOf(sum.getInput()) / sizeOf(sum);
  bool isMean = nn::uniformValue(quotient.getRhs()) == static_cast<float>(terms);
  return isMean && shapeOf(sum)[1] == channels && sizeOf(sum) == channels ? sum.getInput()
                                                                          : Value();
}

/// PyTorch's newer exporter spells out the statistics of a layer that keeps no running ones.
bool areOwnStatistics(Value x, Value mean, Value variance) {
  nn::BinaryOp square = asBinary(averagedTensor(variance), BinaryKind::Mul);
  if (averagedTensor(mean) != x || !square || square.getLhs() != square.getRhs())
    return false;
  nn::BinaryOp centred = asBinary(square.getLhs(), BinaryKind::Sub);
  return centred && centred.getLhs() == x && averagedTensor(centred.getRhs()) == x &&
         centred.getRhs().getDefiningOp()->getOperand(0) == nn::viewedTensor(centred.getRhs());
}

Value batchNorm(Node &node) {
  nn::Builder &b = node.b;
  node.inputOfRank(0, 2);
  Value x = node.floatInput(0);
  int64_t channels = shapeOf(x)[1];
  Value mean = b.reshape(node.floatInput(3), channels);
  Value variance = b.reshape(node.floatInput(4), channels);
  float epsilon = node.real("epsilon", 1e-5F), momentum = node.real("momentum", 0.9F);

  auto createNorm = [&](ValueRange running) {
    return b.create<nn::BatchNormOp>(x.getType(), running.take_front(2).getTypes(), x, running,
                                     APFloat(epsilon), APFloat(momentum), IntegerAttr());
  };
  Value normalized;
  // Before opset 14, asking for the statistics is what selects training mode.
  if (node.integer("training_mode", node.hasFurtherOutputs()) != 0) {
    if (sizeOf(x) == 0)
      throw Error("it cannot take statistics of an empty input");
    SmallVector<Value> running{mean, variance};
    if (node.hasInput(5))
      running.push_back(b.reshape(node.floatInput(5), {}));
    Operation *op = createNorm(running);
    for (auto [output, result] : llvm::zip(node.outputs, op->getResults()))
      output.tensor = result;
    normalized = op->getResult(0);
  } else if (areOwnStatistics(x, mean, variance)) {
    normalized = createNorm({})->getResult(0);
  } else {
    normalized = b.normalizeChannels(x, mean, variance, epsilon);
  }
  return scaleAndShiftChannels(node, normalized);
}

} // namespace

void addTrainingHandlers(HandlerTable &table) {
  table.add("Dropout", 7, dropout, "The ratio and the mode must be known at compile time");
  table.add("BatchNormalization", 7, batchNorm, "No saved mean or variance");
  table.add("gpipe.BatchNormalization", 1, batchNorm);
}

} // namespace gpipe
