#include "Frontend/LossGraph.h"

#include "Import/Types.h"

#include <onnx/onnx_pb.h>

using namespace mlir;

namespace gpipe {
namespace {

/// The loss's tensors become part of the program's code, rather than of its weights.
constexpr int64_t kMostStoredElements = 1 << 20;

/// Binds the loss's inputs, starting from those that the model has too.
class LossBinder {
public:
  LossBinder(nn::ModelOp model, DimensionBindings bindings)
      : model(model), bindings(std::move(bindings)) {}

  void bind(const std::vector<ModelInput> &inputs, const ArrayFile *example) {
    std::vector<ModelInput> arrays;
    for (const ModelInput &input : inputs)
      if (!bindToModel(input))
        arrays.push_back(input);
    if (predictions.empty())
      throw Error("none of its inputs has the name of one of the model's outputs: ",
                  join(model.getOps<nn::OutputOp>(),
                       [](nn::OutputOp output) { return quote(output.getName()); }));

    std::set<std::string> symbols = symbolsOf(arrays);
    std::erase_if(bindings, [&](const auto &entry) { return !symbols.contains(entry.first); });
    Signature data = bindInputs(arrays, bindings, example);
    for (BoundInput &input : data.inputs) {
      // Sizes alone do not make a batch: it takes the same one as the predictions have.
      if (data.fixedBatch) {
        bool leadsAlike = !input.type.shape.empty() && input.type.shape[0] == signature.fixedBatch;
        input.batchAxis = leadsAlike ? std::optional<size_t>(0) : std::nullopt;
      }
      signature.inputs.push_back(input);
    }
  }

  Signature signature;
  std::vector<std::string> predictions;

private:
  bool bindToModel(const ModelInput &input) {
    if (nn::OutputOp output = findOutput(model, input.name)) {
      predictions.push_back(input.name);
      bindTo(input, output.getValue(), output.getBatchAxis());
      return true;
    }
    for (auto own : model.getOps<nn::InputOp>())
      if (own.getName() == input.name) {
        bindTo(input, own, own.getBatchAxis());
        signature.inputs.back().fallback = own.getFallback();
        return true;
      }
    return false;
  }

  void bindTo(const ModelInput &input, Value tensor, std::optional<size_t> batchAxis) {
    std::vector<int64_t> shape = nn::shapeOf(tensor).vec();
    if (batchAxis && shape[*batchAxis] != static_cast<int64_t>(model.getMicroBatchSize()))
      throw Error("the model's ", quote(input.name), " has no axis for its samples alone");
    bool fits = input.dimensions.size() == shape.size();
    for (auto [axis, dimension] : llvm::enumerate(input.dimensions)) {
      if (!fits)
        break;
      if (axis == batchAxis && dimension.symbol.empty())
        signature.fixedBatch = dimension.size;
      else if (dimension.symbol.empty())
        fits = dimension.size == shape[axis];
      else if (axis != batchAxis)
        bindings[dimension.symbol] = shape[axis];
    }
    if (!fits || signature.fixedBatch == 0) {
      size_t axis = 0;
      throw Error(
          "it takes ", quote(input.name), " with shape [", formatDimensions(input.dimensions),
          "], and the model's has [",
          join(shape, [&](int64_t size) { return axis++ == batchAxis ? "samples" : concat(size); }),
          "]");
    }
    signature.inputs.push_back({input.name, {input.element, shape}, batchAxis});
  }

  nn::ModelOp model;
  DimensionBindings bindings;
};

void inlineWeights(nn::ModelOp loss, const OnnxFile &file) {
  for (auto weight : llvm::make_early_inc_range(loss.getOps<nn::WeightOp>())) {
    if (nn::sizeOf(weight) > kMostStoredElements)
      throw Error("its tensor ", quote(weight.getName()), " has more than ", kMostStoredElements,
                  " elements; make this loss a part of the model, and use --loss output:NAME");
    Array array = file.read(weight.getName().str());
    weight.replaceAllUsesWith(nn::Builder(weight).constant(toConstant(loss.getContext(), array)));
    weight.erase();
  }
}

void mergeFindings(ModuleOp module, ModuleOp loss, const OnnxFile &file) {
  Builder builder(module);
  auto inFile = [&](StringAttr where) {
    return concat(where.str(), " of ", quote(file.path().filename().string()));
  };
  if (auto mixer = nn::kSampleMixer.of(loss); mixer) {
    auto spared = nn::kIndependentModels.of(module);
    bool mixed = nn::kSampleMixer.isOn(module);
    if (!mixed || (spared && llvm::is_contained(spared, builder.getStringAttr(names::kInfer))))
      nn::kIndependentModels.set(module, builder.getStrArrayAttr({names::kInfer}));
    else
      nn::kIndependentModels.removeFrom(module);
    if (!mixed)
      nn::kSampleMixer.set(module, builder.getStringAttr(inFile(mixer)));
  }
  if (auto where = nn::kFloat64.of(loss); where && !nn::kFloat64.isOn(module))
    nn::kFloat64.set(module, builder.getStringAttr(inFile(where)));
  if (auto notes = nn::kNotes.of(loss))
    for (StringRef note : notes.getAsValueRange<StringAttr>())
      nn::addNote(module, note);
}

} // namespace

std::set<std::string> symbolsOf(const std::vector<ModelInput> &inputs) {
  std::set<std::string> symbols;
  for (const ModelInput &input : inputs)
    for (const Dimension &dimension : input.dimensions)
      symbols.insert(dimension.symbol);
  return symbols;
}

void importLoss(ModuleOp module, const OnnxFile &file, DimensionBindings bindings,
                const ArrayFile *example, int64_t microBatches) try {
  if (file.model().graph().output_size() == 0)
    throw Error("it has no outputs");
  const std::string &name = file.model().graph().output(0).name();
  auto model = module.lookupSymbol<nn::ModelOp>(names::kInfer);
  LossBinder binder(model, std::move(bindings));
  binder.bind(file.inputs(), example);
  binder.signature.outputs = {name};

  OwningOpRef<ModuleOp> imported = importWithLoss(*module.getContext(), file, binder.signature,
                                                  static_cast<int64_t>(model.getMicroBatchSize()),
                                                  {}, microBatches, {name, binder.predictions});
  mergeFindings(module, *imported, file);
  auto loss = imported->lookupSymbol<nn::ModelOp>(names::kInfer);
  inlineWeights(loss, file);
  loss->remove();
  loss.setSymName(nn::kLossModel);
  module.push_back(loss);
} catch (const FixedBatchError &error) {
  throw FixedBatchError("the loss ", quote(file.path().string()), ": ", error.what());
} catch (const Error &error) {
  throw Error("the loss ", quote(file.path().string()), ": ", error.what());
}

} // namespace gpipe
