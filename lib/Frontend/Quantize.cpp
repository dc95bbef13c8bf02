#include "Frontend/Quantize.h"

#include "Import/Types.h"
#include "Onnx/GraphIndex.h"
#include "Onnx/Weights/TensorRoles.h"
#include "Transforms/Adapters.h"
#include "formats/Error.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace gpipe {
namespace {

/// Smaller matrices, such as routers, classifiers and tables of biases, save little and bear much.
constexpr int64_t kFewestElements = 4096, kShortestSide = 64;

std::optional<Encoding> encodingFor(ArrayRef<nn::WeightOp> uses, int bits) {
  nn::WeightOp first = uses.front();
  ArrayRef<int64_t> shape = nn::shapeOf(first);
  bool isStack = llvm::any_of(uses, holdsExperts);
  if ((shape.size() != 2 && !isStack) || nn::sizeOf(first) < kFewestElements ||
      *llvm::min_element(shape.take_back(2)) < kShortestSide)
    return std::nullopt;
  if (isStack)
    return Encoding::choose(bits, shape.back(), false);
  std::optional<bool> isTransposed;
  for (nn::WeightOp weight : uses)
    for (OpOperand *reader : layersReading(weight)) {
      // An error in an entry of a table is not averaged out over a sum.
      if (isa<nn::GatherOp>(reader->getOwner()))
        return Encoding::choose(8, shape[1], false);
      if (isa<nn::MatmulOp, nn::RoutedMatmulOp>(reader->getOwner()) && !isTransposed)
        isTransposed = sumsOverRows(*reader);
    }
  return isTransposed ? Encoding::choose(bits, shape[!*isTransposed], *isTransposed) : std::nullopt;
}

} // namespace

void chooseEncodings(ModuleOp module, const OnnxFile &file, StringRef format, bool adapts) {
  llvm::MapVector<StringRef, SmallVector<nn::WeightOp>> weights;
  module.walk([&](nn::WeightOp weight) { weights[weight.getName()].push_back(weight); });
  bool trains = module.lookupSymbol(names::kTrain), hasAny = false;
  ArrayAttr unfrozen = nn::kUnfrozen.of(module);
  GraphIndex graph(file.model().graph());
  TensorRoles defaults(file, graph);
  for (auto &[name, uses] : weights) {
    hasAny |= nn::kEncoding.isOn(uses.front());
    auto changes = [&](nn::WeightOp weight) {
      bool isUnfrozen = unfrozen && llvm::is_contained(unfrozen, weight.getNameAttr());
      return trains && ((adapts ? isUnfrozen : weight.getRole() == nn::WeightRole::Trained) ||
                        llvm::any_of(weight->getUsers(), llvm::IsaPred<nn::AssignOp>));
    };
    if (!file.storedTensors().contains(name.str()) || file.isStandIn(name.str()) ||
        defaults.of(name.str()) != nn::WeightRole::Trained || llvm::any_of(uses, changes))
      continue;
    std::optional<Encoding> encoding = encodingFor(uses, format == "int4" ? 4 : 8);
    for (nn::WeightOp weight : encoding ? uses : SmallVector<nn::WeightOp>())
      setEncoding(weight, *encoding);
    hasAny |= encoding.has_value();
  }
  if (!hasAny)
    throw Error("--quantize finds no frozen matrix of a GEMM or a lookup with sides of at least ",
                kShortestSide, " and rows of a multiple of 8",
                trains ? "; weights that train stay floats, so add --lora or --freeze" : "");
}

} // namespace gpipe
