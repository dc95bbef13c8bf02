#include "Import/DeclaredTypes.h"

#include "Onnx/GpipeDomain.h"
#include "Onnx/GraphIndex.h"

using namespace mlir;

namespace gpipe {
namespace {

constexpr ElementType kDouble{'f', 8}, kUnsigned64{'u', 8};

bool onlyMoves(const onnx::NodeProto &node) {
  return node.domain() == kGpipeDomain ||
         isOneOf(&node, {"Identity", "Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze",
                         "Transpose", "Expand", "Tile", "Slice", "Split", "Concat", "Gather",
                         "GatherElements", "GatherND", "Where"});
}

bool isCast(const onnx::NodeProto &node) { return isOneOf(&node, {"Cast", "CastLike"}); }

std::string precisionOf(const GraphValue &value) {
  if (!value.element || value.element->bytes > 2)
    return "f32";
  return value.element->kind == 'B' ? "bf16" : "f16";
}

} // namespace

bool DeclaredTypes::varies(Value tensor) const {
  // Folding makes constants unseen, and may give them an erased value's address.
  return tensor && !tensor.getDefiningOp<nn::ConstantOp>() && varying.contains(tensor);
}

bool DeclaredTypes::holdsVaryingDoubles(const GraphValue &value) const {
  return value.element == kDouble && varies(value.tensor);
}

void DeclaredTypes::noteOp(Operation *op) {
  auto weight = dyn_cast<nn::WeightOp>(op);
  bool follows = isa<nn::InputOp>(op) || (weight && weight.getRole() == nn::WeightRole::Trained) ||
                 llvm::any_of(op->getOperands(), [&](Value x) { return varies(x); });
  for (Value result : op->getResults())
    if (follows)
      varying.insert(result);
    else
      varying.erase(result);
  // A GEMM with nothing to sum stays float32 in every precision.
  if (!nn::isContraction(op) || !nn::isFloat(op->getResult(0)) ||
      (isa<nn::MatmulOp>(op) && nn::shapeOf(op->getOperand(0)).back() == 1))
    return;
  hasGemm = true;
  hasLayer |= llvm::any_of(
      op->getOperands(), [](Value x) { return nn::viewedTensor(x).getDefiningOp<nn::WeightOp>(); });
}

void DeclaredTypes::noteNode(const onnx::NodeProto &node, StringRef name,
                             ArrayRef<GraphValue> inputs, MutableArrayRef<GraphValue> outputs) {
  if (std::exchange(hasGemm, false))
    gemmPrecisions.insert(precisionOf(outputs.front()));
  if (std::exchange(hasLayer, false))
    layerPrecisions.insert(precisionOf(outputs.front()));

  Value result = outputs.front().tensor;
  bool isExact = onlyMoves(node) || (isCast(node) && result && nn::isFloat(result));
  if (float64.empty() && !isExact &&
      llvm::any_of(inputs, [&](const GraphValue &x) { return holdsVaryingDoubles(x); }))
    float64 = "node " + quote(name);
  noteUnsigned(node, inputs, outputs);
}

/// Sums, products and bits of a uint64 come out right in an int64, but its order does not.
void DeclaredTypes::noteUnsigned(const onnx::NodeProto &node, ArrayRef<GraphValue> inputs,
                                 MutableArrayRef<GraphValue> outputs) const {
  GraphValue &result = outputs.front();
  bool readsWrapped = llvm::any_of(inputs, [](const GraphValue &x) { return x.mayWrap; });
  bool overflows = isOneOf(&node, {"Add", "Sub", "Mul", "Sum", "BitwiseNot"});
  bool keepsBits = overflows || onlyMoves(node) ||
                   isOneOf(&node, {"Equal", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}) ||
                   (isCast(node) && !nn::isFloat(result.tensor));
  if (readsWrapped && !keepsBits)
    throw Error("it needs the order of a uint64 that may have reached 2^63, and only smaller ones "
                "have that; use int64");
  for (GraphValue &output : outputs)
    output.mayWrap =
        output.element == kUnsigned64 && varies(output.tensor) && (overflows || readsWrapped);
}

void DeclaredTypes::noteOutput(StringRef name, const GraphValue &value) {
  // What was only widened loses nothing.
  if (float64.empty() && holdsVaryingDoubles(value) && readsDoubles)
    float64 = "output " + quote(name);
}

void DeclaredTypes::record(ModuleOp module) const {
  // Models in 16 bits often widen their attention. One layer in float32 may need its range.
  const std::set<std::string> &found = layerPrecisions.empty() ? gemmPrecisions : layerPrecisions;
  mlir::Builder b(module);
  if (found.size() == 1 && *found.begin() != "f32")
    nn::kOwnPrecision.set(module, b.getStringAttr(*found.begin()));
  if (!float64.empty())
    nn::kFloat64.set(module, b.getStringAttr(float64));
}

} // namespace gpipe
