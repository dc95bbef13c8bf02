// The main graph: its inputs, its nodes, and the outputs that the user keeps.

#include "Import/GraphImporter.h"

#include "Import/NodeImporter.h"
#include "Import/TokenPooling.h"
#include "Import/Types.h"
#include "Support/Globs.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace gpipe {
namespace {

std::vector<std::string> chooseOutputs(const onnx::GraphProto &graph, const Signature &signature) {
  std::vector<std::string> all, chosen;
  llvm::StringSet<> seen;
  for (const onnx::ValueInfoProto &output : graph.output())
    if (seen.insert(output.name()).second)
      all.push_back(output.name());
  if (all.empty())
    throw Error("the model has no outputs");

  for (const std::string &glob : signature.outputs)
    if (llvm::none_of(all, [&](const std::string &name) { return matchesGlob(glob, name); }))
      throw Error("--outputs ", quote(glob),
                  " matches none of the model's outputs: ", join(all, quote));
  llvm::copy_if(all, std::back_inserter(chosen), [&](const std::string &name) {
    if (signature.outputs.empty())
      return !signature.hasEmptyCache || !StringRef(name).starts_with("present");
    return llvm::any_of(signature.outputs,
                        [&](const std::string &glob) { return matchesGlob(glob, name); });
  });
  return chosen.empty() ? all : chosen;
}

void refuseAmbiguousNames(const onnx::GraphProto &graph) {
  llvm::StringSet<> weights;
  for (const onnx::TensorProto &tensor : graph.initializer())
    weights.insert(tensor.name());
  for (const onnx::NodeProto &node : graph.node())
    for (const std::string &output : node.output())
      if (!output.empty() && weights.contains(output))
        throw Error(quote(output), " names both a weight and a node's output; rename the weight, "
                                   "and export the model again");
}

RankedTensorType typeAt(nn::Builder &b, const BoundInput &input, int64_t batch) {
  ArrayType type = input.type;
  if (input.batchAxis)
    type.shape[*input.batchAxis] = batch;
  return toTensorType(b.builder.getContext(), type);
}

Value addInput(nn::Builder &b, const BoundInput &input, int64_t batch) {
  IntegerAttr batchAxis;
  if (input.batchAxis)
    batchAxis = b.builder.getI64IntegerAttr(static_cast<int64_t>(*input.batchAxis));
  Value value = b.make<nn::InputOp>(typeAt(b, input, batch), nn::InputSource::Data,
                                    checkedName(input.name), batchAxis, IntegerAttr());
  if (auto op = value.getDefiningOp<nn::InputOp>()) {
    op.setDeclaredAttr(declaredTypeName(op.getContext(), input.type.element));
    op.setFallback(input.fallback);
  }
  return value;
}

Value addFixedInput(nn::Builder &b, const FixedInput &fixed, int64_t batch) {
  return b.broadcast(inlineTensor(b, fixed.value), typeAt(b, fixed.input, batch).getShape());
}

/// The file's word counts, where it has one that can be right.
ElementType declaredTypeOf(const onnx::GraphProto &graph, const std::string &name,
                           const GraphValue &value) {
  auto output = llvm::find_if(graph.output(), [&](const auto &x) { return x.name() == name; });
  ElementType computed = elementTypeOf(value.tensor);
  if (int64_t number = output->type().tensor_type().elem_type())
    if (ElementType stated = elementTypeFromOnnx(number); computedAs(stated) == computed)
      return stated;
  return value.element.value_or(computed);
}

/// With a `batch`, each sample has a copy, so that every step's sizes are kept.
void addSizesOutput(Sizes &sizes, const std::string &name, const GraphValue &value, int64_t batch) {
  nn::Builder &b = sizes.b;
  auto counts = llvm::map_to_vector(Sizes::of(value),
                                    [&](AxisSize x) { return b.reshape(sizes.countOf(x), 1); });
  Value list = b.concat(counts, 0);
  b.create<nn::OutputOp>(concat(name, names::kShapeSuffix),
                         batch > 0 ? b.broadcast(list, {batch, nn::sizeOf(list)}) : list,
                         IntegerAttr());
}

} // namespace

nn::ModelOp importGraph(ModuleOp module, const GraphSource &source, Purpose purpose,
                        int64_t batch) {
  const auto &[context, file, stored, signature, lossOutput] = source;
  const onnx::GraphProto &graph = file.model().graph();
  auto model = OpBuilder::atBlockEnd(module.getBody())
                   .create<nn::ModelOp>(module.getLoc(), names::kInfer, batch);
  model.getBodyRegion().emplaceBlock();
  NodeImporter importer(model, file, stored, signature.bounds);
  nn::Builder &b = importer.b;
  Scope scope{.opsets = withImports({{"", file.opset()}}, file.model().opset_import()),
              .isMainGraph = true};

  refuseAmbiguousNames(graph);
  std::vector<std::string> names = chooseOutputs(graph, signature);
  if (purpose != Purpose::Infer && !llvm::is_contained(names, lossOutput) &&
      llvm::any_of(graph.output(), [&](const auto &x) { return x.name() == source.lossOutput; }))
    names.push_back(lossOutput);
  SpecializedGraph specialized(graph, purpose);
  std::erase_if(names, [&](const std::string &name) { return specialized.lacks(name); });
  std::vector<const onnx::NodeProto *> nodes = specialized.nodesFor(names);
  importer.definitions.checkSupported(nodes, scope.opsets);

  for (const BoundInput &input : signature.inputs) {
    importer.types.noteInput(input.type.element);
    importer.define(scope, input.name,
                    {{.tensor = addInput(b, input, batch), .element = input.type.element}});
  }
  for (const FixedInput &fixed : signature.fixedInputs)
    importer.define(
        scope, fixed.input.name,
        {{.tensor = addFixedInput(b, fixed, batch), .element = fixed.input.type.element}});
  for (const onnx::NodeProto *node : nodes)
    importer.import(scope, *node);

  Value mask = scope.values.contains(std::string(names::kMask))
                   ? importer.lookup(scope, std::string(names::kMask)).tensor
                   : Value();
  bool pooled = false;
  for (const std::string &name : names) {
    GraphValue value = importer.lookup(scope, name);
    if (!value.tensor)
      throw Error("output ", quote(name), " is a sequence, and only tensors can be outputs");
    importer.types.noteOutput(name, value);
    b.location = b.builder.getUnknownLoc();
    if (!value.counts.empty() && purpose != Purpose::Infer &&
        (name == lossOutput || (lossOutput.empty() && name == names.front())))
      throw Error("the size of output ", quote(name),
                  " depends on the data, so no loss can take it; have the model compute its loss");
    if (!signature.pool.empty() && value.counts.empty() && hasTokens(value.tensor, mask)) {
      value.tensor = poolTokens(b, signature.pool, value.tensor, mask);
      pooled = true;
    }
    // Files get a bfloat16 output as float32, so nothing else would round it.
    if (value.wasNarrowed && declaredTypeOf(graph, name, value).kind == 'B')
      value.tensor = roundToHalf(b, value.tensor, /*isBrain=*/true);
    auto output = b.create<nn::OutputOp>(checkedName(name), value.tensor, IntegerAttr());
    output.setDeclaredAttr(
        declaredTypeName(output.getContext(), declaredTypeOf(graph, name, value)));
  }
  for (const std::string &name : names)
    if (GraphValue value = importer.lookup(scope, name);
        !value.counts.empty() && purpose == Purpose::Infer)
      addSizesOutput(importer.sizes, name, value, signature.fixedBatch > 1 ? 0 : batch);
    else if (llvm::is_contained(names, concat(name, gpipe::names::kShapeSuffix)))
      throw Error("the name of output ", quote(concat(name, gpipe::names::kShapeSuffix)),
                  " is kept for real sizes; rename it");
  if (purpose == Purpose::Infer)
    importer.sizes.checkFlags();
  if (!signature.pool.empty() && !pooled)
    throw Error("--pool needs an output of floats with the shape [samples, tokens, features], and "
                "the model has none");
  importer.types.record(module);
  nn::eraseDeadOps(*model.getBody());
  return model;
}

} // namespace gpipe
