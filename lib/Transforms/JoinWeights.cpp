#include "Passes.h"
#include "Siblings.h"
#include "Views/Layout.h"
#include "nn/Builder.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_JOINWEIGHTSPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

WeightOp weightOf(Value operand) { return viewedTensor(operand).getDefiningOp<WeightOp>(); }

/// How a GEMM's operand is held once it is joined, with a row or an element for each column of the
/// result. Null unless it is a whole weight that nothing else reads.
PartAttr partOf(OpOperand &operand) {
  Value value = operand.get();
  WeightOp weight = weightOf(value);
  if (!weight || weight.getPermutation() || readersOf(weight).size() > 1 || !hasLayout(value) ||
      rankOf(weight) != rankOf(value) || sizeOf(weight) != sizeOf(value))
    return {};
  mlir::Builder b(weight);
  Shape shape(shapeOf(weight));
  DenseI64ArrayAttr permutation;
  bool isPlain = value == weight.getResult();
  if (isa<QuantizedMatmulOp>(operand.getOwner()) || operand.getOperandNumber() != 1) {
    if (!isPlain)
      return {};
  } else if (isPlain && !kHolding.isOn(weight)) {
    std::swap(shape[0], shape[1]);
    permutation = b.getDenseI64ArrayAttr({1, 0});
  } else if (shapeOf(value)[0] != shape[1] ||
             layoutOf(value) != Layout(0, {{shape[1], 1}, {shape[0], shape[1]}})) {
    return {};
  }
  return PartAttr::get(b.getContext(), weight.getNameAttr(), b.getDenseI64ArrayAttr(shape),
                       permutation, kHolding.of(weight));
}

MutableArrayRef<OpOperand> weightsOf(Operation *gemm) { return gemm->getOpOperands().drop_front(); }

/// Each one's columns must start at a multiple of 16 bytes, for its readers' sake.
bool canJoin(Operation *gemm) {
  constexpr int64_t kColumnUnit = 8;
  auto quantized = dyn_cast<QuantizedMatmulOp>(gemm);
  return isFloat(gemm->getResult(0)) && shapeOf(gemm->getResult(0)).back() % kColumnUnit == 0 &&
         (!quantized || quantized.getTransposed()) && llvm::all_of(weightsOf(gemm), partOf);
}

bool areAlike(Operation *gemm, Operation *other) {
  auto formOf = [](OpOperand &operand) {
    WeightOp weight = weightOf(operand.get());
    return std::tuple(weight.getRole(), weight.getRoundable(), storageOf(weight),
                      Shape(partOf(operand).getShape().asArrayRef().drop_front()));
  };
  return gemm->getName() == other->getName() &&
         gemm->getAttrDictionary() == other->getAttrDictionary() &&
         llvm::equal(llvm::map_range(weightsOf(gemm), formOf),
                     llvm::map_range(weightsOf(other), formOf));
}

/// Larger ones fill the GPU as they are.
bool gainFromJoining(const Siblings &gemms) {
  constexpr int64_t kMostElements = int64_t{1} << 27U;
  int64_t elements = 0;
  for (Operation *gemm : gemms)
    elements += shapeOf(gemm->getOperand(0)).back() * shapeOf(gemm->getResult(0)).back();
  return elements <= kMostElements &&
         llvm::all_of(gemms, [&](Operation *gemm) { return areAlike(gemm, gemms.front()); });
}

ArrayAttr partsAt(const Siblings &gemms, unsigned operand) {
  return ArrayAttr::get(gemms.front()->getContext(),
                        llvm::map_to_vector(gemms, [&](Operation *gemm) -> Attribute {
                          return partOf(gemm->getOpOperand(operand));
                        }));
}

void joinWeights(const Siblings &gemms) {
  Operation *first = gemms.front();
  nn::Builder b(first);
  b.location = locationOf(gemms);
  int64_t columns = 0;
  for (Operation *gemm : gemms)
    columns += shapeOf(gemm->getResult(0)).back();

  SmallVector<Value> operands{first->getOperand(0)};
  for (OpOperand &operand : weightsOf(first)) {
    ArrayAttr parts = partsAt(gemms, operand.getOperandNumber());
    auto names = llvm::map_range(parts.getAsRange<PartAttr>(),
                                 [](PartAttr part) { return part.getName().strref(); });
    Shape shape(partOf(operand).getShape().asArrayRef());
    shape.front() = columns;
    WeightOp like = weightOf(operand.get());
    auto joined =
        b.create<WeightOp>(like.getType().clone(shape), like.getRole(), llvm::join(names, " + "),
                           DenseI64ArrayAttr(), like.getRoundable());
    kStorage.copy(like, joined);
    kParts.set(joined, parts);
    bool isMatrix = !isa<QuantizedMatmulOp>(first) && operand.getOperandNumber() == 1;
    operands.push_back(isMatrix ? b.swapLastAxes(joined) : joined);
  }
  Operation *gemm = b.builder.clone(*first);
  gemm->setLoc(b.location);
  gemm->setOperands(operands);
  Value result = gemm->getResult(0);
  result.setType(typeOf(result).clone({shapeOf(result).front(), columns}));
  replaceByColumns(gemms, result);
}

struct JoinWeights : impl::JoinWeightsPassBase<JoinWeights> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (module.lookupSymbol(names::kTrain) || kCallersLoss.isOn(module))
      return;
    // A weight that one model read alone, or beside others, would be held twice.
    llvm::MapVector<ArrayAttr, std::vector<Siblings>> byMatrices;
    DenseMap<Attribute, size_t> uses;
    for (auto model : module.getOps<ModelOp>()) {
      for (auto weight : model.getOps<WeightOp>())
        ++uses[weight.getNameAttr()];
      for (const Siblings &gemms : findSiblings(*model.getBody(), leastParts, canJoin))
        if (gainFromJoining(gemms))
          byMatrices[partsAt(gemms, 1)].push_back(gemms);
    }
    for (const auto &[parts, groups] : byMatrices)
      if (llvm::all_of(parts.getAsRange<PartAttr>(),
                       [&](PartAttr part) { return uses[part.getName()] == groups.size(); }))
        llvm::for_each(groups, joinWeights);
    for (auto model : module.getOps<ModelOp>())
      eraseDeadOps(*model.getBody());
  }
};

} // namespace
} // namespace gpipe
