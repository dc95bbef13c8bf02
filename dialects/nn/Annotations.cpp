#include "gpipe/contract.h"
#include "nn/NN.h"

using namespace mlir;

namespace gpipe::nn {
namespace {

/// Whether `attribute` is one of `annotations`, by its name and its type.
template <typename... Attrs>
bool isAnyOf(NamedAttribute attribute, Annotation<Attrs>... annotations) {
  return ((attribute.getName() == annotations.name && isa<Attrs>(attribute.getValue())) || ...);
}

/// Every list and dictionary among the annotations holds strings.
bool holdsOnlyStrings(Attribute value) {
  if (auto list = dyn_cast<ArrayAttr>(value))
    return llvm::all_of(list, llvm::IsaPred<StringAttr>);
  auto entries = dyn_cast<DictionaryAttr>(value);
  return !entries ||
         llvm::all_of(entries, [](NamedAttribute x) { return isa<StringAttr>(x.getValue()); });
}

bool isStorage(Type element) {
  return element.isBF16() || element.isF16() || element.isSignedInteger(8) ||
         element.isUnsignedInteger(8);
}

bool suitsEncoding(Operation *op, EncodingAttr encoding) {
  auto isFloatType = [](Type x) { return x.isF32() || x.isBF16() || x.isF16(); };
  return isa<WeightOp>(op) && (encoding.getBits() == 4 || encoding.getBits() == 8) &&
         encoding.getGroup() > 0 && encoding.getGroup() % kGroupQuantum == 0 &&
         isFloatType(encoding.getScales()) &&
         (!encoding.getZeroPoints() || isFloatType(encoding.getZeroPoints()));
}

bool suits(Operation *op, NamedAttribute attribute) {
  Attribute value = attribute.getValue();
  if (isa<ModuleOp>(op))
    return holdsOnlyStrings(value) &&
           isAnyOf(attribute, kSampleMixer, kIndependentModels, kNotes, kCallersLoss, kHasBatchNorm,
                   kRunningStatistics, kTiedWeights, kOptionalWeights, kNodeModules, kUnfrozen,
                   kOwnPrecision, kFloat64, kGraphKey, kHasAdapters, kClassAxis, kExampleLengths,
                   kSequenceLength);
  if (isAnyOf(attribute, kPackings))
    return llvm::all_of(cast<ArrayAttr>(value), llvm::IsaPred<PackingAttr>);
  if (isAnyOf(attribute, kGeneration))
    return kPackings.isOn(op);
  if (isAnyOf(attribute, kHolding))
    return llvm::all_of(cast<HoldingAttr>(value).getShares(), llvm::IsaPred<ShareAttr>);
  if (isAnyOf(attribute, kNeedsGradient))
    return isa<InputOp>(op);
  if (isAnyOf(attribute, kTableExtent))
    return isa<GatherOp, ScatterAddOp>(op);
  if (isAnyOf(attribute, kPhase))
    return symbolizePhase(cast<StringAttr>(value).getValue()).has_value();
  if (isAnyOf(attribute, kStorage))
    return isStorage(cast<TypeAttr>(value).getValue());
  if (isAnyOf(attribute, kEncoding))
    return suitsEncoding(op, cast<EncodingAttr>(value));
  if (isAnyOf(attribute, kTf32, kChunkRows))
    return isContraction(op);
  if (isAnyOf(attribute, kParts))
    return llvm::all_of(cast<ArrayAttr>(value), llvm::IsaPred<PartAttr>) && !kHolding.isOn(op);
  if (isAnyOf(attribute, kBatchQuotient))
    return isa<BinaryOp>(op);
  return isAnyOf(attribute, kOrigin, kRepeated);
}

} // namespace

LogicalResult NNDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  if (suits(op, attribute))
    return success();
  return op->emitOpError() << "cannot have " << attribute.getName().strref() << " = "
                           << attribute.getValue();
}

LogicalResult traits::verifyOnlyDeclaredAttributes(Operation *op) {
  // An attribute of a dialect is that dialect's to verify.
  for (NamedAttribute attribute : op->getDiscardableAttrs())
    if (!attribute.getNameDialect())
      return op->emitOpError() << "has no attribute " << attribute.getName();
  return success();
}

void addNote(ModuleOp module, StringRef note) {
  SmallVector<Attribute> notes;
  if (ArrayAttr earlier = kNotes.of(module))
    llvm::append_range(notes, earlier);
  notes.push_back(StringAttr::get(module.getContext(), note));
  kNotes.set(module, ArrayAttr::get(module.getContext(), notes));
}

} // namespace gpipe::nn
