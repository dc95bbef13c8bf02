#include "Export/Export.h"

#include "Export/ModelWriter.h"
#include "Export/TunedWeights.h"
#include "Onnx/GraphIndex.h"
#include "Onnx/GraphKey.h"
#include "Onnx/Weights/QuantizedWeights.h"
#include "formats/Adapters.h"
#include "formats/Mapping.h"
#include "formats/Overwriting.h"
#include "formats/Pages.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/MathExtras.h"

namespace gpipe {
namespace {

using onnx::NodeProto;
using onnx::TensorProto;

/// Everything in a model, its functions and its branches.
struct Contents {
  explicit Contents(onnx::ModelProto &model) {
    add(*model.mutable_graph());
    for (onnx::FunctionProto &function : *model.mutable_functions()) {
      add(*function.mutable_node());
      read.insert_range(function.output());
    }
  }

  void add(onnx::GraphProto &graph) {
    for (TensorProto &tensor : *graph.mutable_initializer())
      tensors.push_back(&tensor);
    for (const onnx::ValueInfoProto &output : graph.output())
      read.insert(output.name());
    add(*graph.mutable_node());
  }

  void add(google::protobuf::RepeatedPtrField<NodeProto> &more) {
    for (NodeProto &node : more) {
      nodes.push_back(&node);
      read.insert_range(node.input());
      for (onnx::AttributeProto &attribute : *node.mutable_attribute()) {
        if (attribute.has_t())
          tensors.push_back(attribute.mutable_t());
        if (attribute.has_g())
          add(*attribute.mutable_g());
      }
    }
  }

  std::vector<TensorProto *> tensors;
  std::vector<NodeProto *> nodes;
  /// The values that a node reads or a graph returns.
  llvm::StringSet<> read;
};

bool isExternal(const TensorProto &tensor) {
  return tensor.data_location() == TensorProto::EXTERNAL;
}

void clearValues(TensorProto &tensor) {
  tensor.clear_float_data();
  tensor.clear_int32_data();
  tensor.clear_int64_data();
  tensor.clear_uint64_data();
  tensor.clear_double_data();
  tensor.clear_external_data();
}

/// The file of external data, which exists only if a tensor is put in it.
class DataFile {
public:
  explicit DataFile(fs::path path) : path(std::move(path)) {}

  void put(TensorProto &tensor, const Bytes &bytes) {
    // Readers map the file, and use large tensors in place.
    constexpr uint64_t kPage = 4096, kCacheLine = 64;
    uint64_t offset = llvm::alignTo(size, bytes.size() >= kPage ? kPage : kCacheLine);
    if (!file)
      file.emplace(path);
    file->append(std::string(offset - size, '\0'));
    forEachSlab(bytes, [&](std::span<const std::byte> slab) { file->append(slab); });
    size = offset + bytes.size();
    for (const auto &[key, value] : {std::pair{"location", path.filename().string()},
                                     std::pair{"offset", std::to_string(offset)},
                                     std::pair{"length", std::to_string(bytes.size())}}) {
      onnx::StringStringEntryProto *entry = tensor.add_external_data();
      entry->set_key(key);
      entry->set_value(value);
    }
  }

  void sync() const {
    if (file)
      file->sync();
  }
  void commit() {
    if (file)
      file->commit();
  }

  const fs::path path;

private:
  std::optional<OutputFile> file;
  uint64_t size = 0;
};

constexpr int kDropoutMode = 2;

bool isTrainingMode(const onnx::AttributeProto &attribute) {
  return attribute.name() == "training_mode";
}

/// A dropout whose mode is computed, or is an input, is left to the user.
bool isInTrainingMode(const NodeProto *node, const OnnxFile &model) {
  if (isOneOf(node, {"BatchNormalization"}))
    return hasFurtherOutputs(*node) || llvm::any_of(node->attribute(), [](const auto &x) {
             return isTrainingMode(x) && x.i();
           });
  std::string mode = isOneOf(node, {"Dropout"}) ? inputOf(node, kDropoutMode).str() : "";
  return model.storedTensors().contains(mode) && model.read(mode).bytes.text() == "\1";
}

void switchToInference(NodeProto &node, const Contents &contents) {
  if (isOneOf(&node, {"Dropout"}))
    while (node.input_size() > kDropoutMode)
      node.mutable_input()->RemoveLast();
  if (!isOneOf(&node, {"BatchNormalization"}))
    return;
  auto &attributes = *node.mutable_attribute();
  attributes.erase(std::remove_if(attributes.begin(), attributes.end(), isTrainingMode),
                   attributes.end());
  for (; node.output_size() > 1; node.mutable_output()->RemoveLast())
    if (const std::string &name = *node.output().rbegin();
        !name.empty() && contents.read.contains(name))
      throw Error("the model uses ", quote(name), ", which batch normalisation gives only in ",
                  "training mode; export it without --for-inference");
}

/// Leaves what a captured module infers with, which has no op of gpipe's domain.
void keepStandardOps(onnx::ModelProto &model) {
  onnx::GraphProto &graph = *model.mutable_graph();
  auto eraseIf = [](auto *items, auto isUnwanted) {
    items->erase(std::remove_if(items->begin(), items->end(), isUnwanted), items->end());
  };
  SpecializedGraph specialized(graph, Purpose::Infer);
  eraseIf(graph.mutable_output(), [&](const auto &x) { return specialized.lacks(x.name()); });
  std::vector<std::string> outputs;
  for (const onnx::ValueInfoProto &output : graph.output())
    outputs.push_back(output.name());
  NodeProtos nodes;
  llvm::StringSet<> read;
  for (const NodeProto *node : specialized.nodesFor(outputs))
    read.insert_range((*nodes.Add() = *node).input());
  for (NodeProto &node : nodes)
    if (isGpipeOp(node, "MatMulWhere") && node.input_size() == 3) {
      node.clear_domain();
      node.set_op_type("MatMul");
      node.mutable_input()->RemoveLast();
    } else if (node.domain() == kGpipeDomain) {
      throw Error("an output needs node ", quote(node.name()), " (", node.op_type(),
                  "), which no standard op does; export the module without its loss");
    }
  graph.mutable_node()->Swap(&nodes);
  eraseIf(graph.mutable_initializer(), [&](const auto &x) { return !read.contains(x.name()); });
  eraseIf(graph.mutable_input(), [&](const auto &x) { return !read.contains(x.name()); });
  eraseIf(model.mutable_opset_import(), [](const auto &x) { return x.domain() == kGpipeDomain; });
}

/// Runtimes fold and fuse no weight that an input may override. Before IR 4, all must be inputs.
void unlistWeights(onnx::ModelProto &copy, const OnnxFile &model) {
  auto &inputs = *copy.mutable_graph()->mutable_input();
  auto isWeight = [&](const auto &input) { return model.storedTensors().contains(input.name()); };
  if (copy.ir_version() >= onnx::IR_VERSION_2019_1_22)
    inputs.erase(std::remove_if(inputs.begin(), inputs.end(), isWeight), inputs.end());
}

/// Throws if the checkpoint is another model's, and else returns any warnings.
std::vector<std::string> checkFit(const OnnxFile &model, const Checkpoint &checkpoint,
                                  const TunedWeights &tuned, bool needsAllTensors) {
  std::string source = quote(checkpoint.weights.path().string());
  std::string target = quote(model.path().string());
  if (llvm::none_of(model.storedTensors(), [&](auto &entry) { return tuned.changes(entry.first); }))
    throw Error(source, " has none of the tensors of ", target);
  std::vector<std::string> warnings;
  if (!checkpoint.warning.empty())
    warnings.push_back("Warning: " + checkpoint.warning);
  if (llvm::ArrayRef<std::string> strays = tuned.strays(); !strays.empty()) {
    std::string problem =
        concat(source, " has tensors that ", target, " lacks: ", quote(strays.front()),
               strays.size() > 1 ? concat(" and ", strays.size() - 1, " more") : "");
    if (needsAllTensors || checkpoint.weights.contains(kAdapterScale))
      throw Error(problem, "; give the ONNX file that was compiled");
    warnings.push_back(concat("Warning: ", problem, ". They are left out."));
  }
  auto read = [&](const std::string &name) {
    if (std::optional<LazyArray> part = model.quantized().findPart(name))
      return part->fetch();
    return model.storedTensors().contains(name) ? model.read(name).bytes : Bytes();
  };
  bool isSameGraph = checkpoint.graph == graphKey(model);
  if (std::string difference = describeOtherBase(checkpoint, isSameGraph, read);
      !difference.empty())
    throw Error("the adapters in ", source, " were trained on other weights than those of ", target,
                " (", difference,
                "), which may have them merged already; to merge them all the same, give that file "
                "in place of its folder");
  if (!checkpoint.graph.empty() && !isSameGraph)
    warnings.push_back(concat("Warning: ", source, " is from another model than ", target,
                              ", or another export of it: their ops differ."));
  return warnings;
}

/// The names of the main graph's stored tensors, by the addresses of their protos in `graph`.
std::map<const TensorProto *, std::string> storedNames(const onnx::GraphProto &graph,
                                                       const OnnxFile &model) {
  std::map<const TensorProto *, std::string> names;
  for (const TensorProto &tensor : graph.initializer())
    names[&tensor] = tensor.name();
  for (const NodeProto &node : graph.node())
    if (node.output_size() == 1 && node.attribute_size() == 1 && node.attribute(0).has_t() &&
        model.storedTensors().contains(node.output(0)))
      names[&node.attribute(0).t()] = node.output(0);
  return names;
}

} // namespace

std::vector<std::string> exportModel(const OnnxFile &model, const Checkpoint &checkpoint,
                                     const fs::path &output, const ExportOptions &options) {
  const ArrayFile &weights = checkpoint.weights;
  TunedWeights tuned(model, checkpoint);
  std::vector<std::string> notes = checkFit(model, checkpoint, tuned, options.needsAllTensors);
  onnx::ModelProto copy;
  std::set<std::string> leftOut = model.copyOutline(copy);
  std::set<std::string> inFloats;
  for (const std::string &name : llvm::make_first_range(model.quantized().published()))
    if (tuned.changes(name))
      inFloats.insert(name);
  model.quantized().restore(*copy.mutable_graph(), inFloats);
  bool isCaptured = !metadataOf(copy, kGraphKeyKey).empty();
  if (options.forInference && isCaptured)
    keepStandardOps(copy);
  Contents contents(copy);
  auto trains = [&](const NodeProto *node) { return isInTrainingMode(node, model); };
  if (options.forInference) {
    for (NodeProto *node : contents.nodes)
      switchToInference(*node, contents);
    unlistWeights(copy, model);
  } else if (llvm::any_of(contents.nodes,
                          [](auto *node) { return node->domain() == kGpipeDomain; })) {
    notes.emplace_back(
        "Note: the model has ops of gpipe's own, for training. With --for-inference, "
        "other runtimes can run it.");
  } else if (llvm::any_of(contents.nodes, trains)) {
    notes.emplace_back("Note: dropout or batch normalisation stays in training mode, as the model "
                       "has it. With --for-inference, other runtimes compute what `infer` does.");
  }

  DataFile data(concat(output.string(), ".data"));
  refuseToOverwrite({weights.path()}, {output, data.path});
  // Adapters mean nothing without the weights that they were trained on.
  std::error_code ignored;
  bool replacesModel =
      !weights.contains(kAdapterScale) && fs::equivalent(model.path(), output, ignored);
  if (!replacesModel)
    refuseToOverwrite({model.path()}, {output, data.path});

  OutputFile modelFile(output);
  std::map<const TensorProto *, std::string> names = storedNames(copy.graph(), model);
  for (TensorProto *tensor : contents.tensors) {
    auto name = names.find(tensor);
    bool changes = name != names.end() && tuned.changes(name->second);
    if ((!changes && !isExternal(*tensor)) ||
        (name != names.end() && leftOut.contains(name->second)))
      continue;
    for (const onnx::StringStringEntryProto &entry : tensor->external_data())
      if (entry.key() == "location" && !replacesModel)
        refuseToOverwrite({model.path().parent_path() / entry.value()}, {output, data.path});
    Bytes bytes =
        changes ? tuned.get(name->second).bytes : model.readBytes(*tensor, tensor->name());
    clearValues(*tensor);
    if (isExternal(*tensor))
      data.put(*tensor, bytes);
    else
      tensor->set_raw_data(bytes.text());
  }
  std::vector<LazyArray> large;
  large.reserve(leftOut.size());
  for (const std::string &name : leftOut)
    large.push_back({name, model.typeOf(name), [&, name] {
                       return (tuned.changes(name) ? tuned.get(name) : model.read(name)).bytes;
                     }});
  if (!writeModel(modelFile, std::move(copy), large))
    throw Error(quote(output.string()), " would be over Protobuf's limit of 2 GiB; save the model ",
                "with external data");
  data.sync();
  modelFile.sync();
  checkMappedFiles();
  uninterrupted([&] {
    data.commit();
    modelFile.commit();
  });
  return notes;
}

} // namespace gpipe
