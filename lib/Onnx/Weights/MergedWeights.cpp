#include "Onnx/Weights/MergedWeights.h"

#include "Onnx/GraphIndex.h"
#include "Onnx/Weights/FxRecords.h"
#include "Onnx/Weights/TensorRoles.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

namespace gpipe {
namespace {

using llvm::StringRef;
using onnx::NodeProto;

class Separator {
public:
  explicit Separator(onnx::GraphProto &graph) : graph(graph), index(graph) {
    for (const onnx::TensorProto &tensor : graph.initializer())
      if (holdsFloats(tensor))
        weights[tensor.name()] = &tensor;
  }

  /// The older exporter leaves an Identity under the name of each weight that it merged.
  void followIdentities() {
    llvm::StringMap<std::string> originals, holders;
    std::vector<NodeProto *> identities;
    for (NodeProto &node : *graph.mutable_node())
      if (isOneOf(&node, {"Identity"}) && node.input_size() == 1 && node.output_size() == 1 &&
          StringRef(node.name()).starts_with("Identity_") && weights.contains(node.input(0)) &&
          index.uses.contains(node.output(0)) && !weights.contains(node.output(0))) {
        identities.push_back(&node);
        originals[node.output(0)] = node.input(0);
      }
    for (const NodeProto *node : identities)
      for (const std::string &name : {node->input(0), node->output(0)})
        biases[name] = biasOf(name);
    for (NodeProto *node : identities) {
      std::string name = node->output(0), original = node->input(0);
      if (StringRef(name).starts_with("onnx::")) {
        // A folded weight has a new name at each use, even where the model has only one.
        holders.try_emplace(original + layerOf(original), original);
        auto [holder, isNew] = holders.try_emplace(original + layerOf(name), name);
        if (!isNew && isOneOf(readerOf(name), {"MatMul", "Conv", "ConvTranspose"}) &&
            isSameCallee(name, holder->second)) {
          node->set_input(0, copies.contains(holder->second) ? holder->second : original);
          continue;
        }
        if (!areLayersAlike(name, original, originals))
          continue;
      }
      addCopy(name, original);
      node->set_input(0, name);
      node->set_output(0, name + ".unmerged");
    }
  }

  /// The newer one leaves each node a record of the module's tensors that its call read.
  void followRecords() {
    llvm::StringMap<ModuleTensor> tensors = moduleTensors(graph);
    llvm::StringSet<> named;
    for (const auto &entry : tensors)
      named.insert(entry.second.name);
    llvm::StringMap<std::string> owners;
    for (NodeProto &node : *graph.mutable_node())
      for (auto [number, meant] : recordedTensors(node, tensors)) {
        std::string original = node.input(number);
        // One that was folded, as a transposed one is, goes to the first tensor that it stands for.
        bool isFolded = !named.contains(original);
        if (meant.name ==
            (isFolded ? owners.try_emplace(original, meant.name).first->second : original))
          continue;
        bool isAsStored = !isFolded && !isOneOf(&node, {"MatMul"});
        std::string name = isAsStored
                               ? meant.name
                               : meant.name + (isOneOf(&node, {"MatMul"}) ? ".T" : "." + original);
        if (weights.contains(name) || (copies.contains(name) && copies.at(name) != original))
          continue;
        if (!copies.contains(name))
          addCopy(name, original, meant.kind);
        node.set_input(number, name);
      }
  }

  std::map<std::string, std::string> copies;

private:
  void addCopy(const std::string &name, const std::string &original, const std::string &kind = "") {
    (*graph.add_initializer() = *weights.at(original)).set_name(name);
    copies[name] = original;
    if (kind.empty())
      return;
    onnx::ValueInfoProto &info = *graph.add_value_info();
    info.set_name(name);
    onnx::TypeProto::Tensor &type = *info.mutable_type()->mutable_tensor_type();
    type.set_elem_type(weights.at(original)->data_type());
    for (int64_t size : weights.at(original)->dims())
      type.mutable_shape()->add_dim()->set_dim_value(size);
    onnx::StringStringEntryProto &mark = *info.add_metadata_props();
    mark.set_key(kExporterMark);
    mark.set_value(kind);
  }

  /// The node's stored inputs, each with the tensor that its call had there.
  llvm::SmallVector<std::pair<int, ModuleTensor>>
  recordedTensors(const NodeProto &node, const llvm::StringMap<ModuleTensor> &tensors) const {
    llvm::SmallVector<int> inputs;
    for (int number = 0; number < node.input_size(); ++number)
      if (weights.contains(node.input(number)))
        inputs.push_back(number);
    if (inputs.empty() || tensors.empty())
      return {};
    FxCall call(node);
    llvm::SmallVector<ModuleTensor> meant;
    for (const std::string &argument : call.arguments)
      if (tensors.contains(argument))
        meant.push_back(tensors.at(argument));
    // A linear layer may be a MatMul by its weight, and an Add of its bias.
    if (StringRef(call.target).contains("aten.linear") && meant.size() == 2 && inputs.size() == 1)
      meant.erase(meant.begin() + (isOneOf(&node, {"Add"}) ? 0 : 1));
    // Other calls take constants of their own, which the record does not list.
    bool takesOnlyArguments =
        meant.size() == inputs.size() &&
        (node.input_size() <= std::ssize(call.arguments) && !isOneOf(&node, {"Shape", "CastLike"}));
    llvm::SmallVector<std::pair<int, ModuleTensor>> pairs;
    if (takesOnlyArguments || isOneOf(&node, {"Reshape", "Expand", "Unsqueeze", "Slice"}))
      for (auto [number, tensor] : llvm::zip(inputs, meant))
        pairs.emplace_back(number, tensor);
    return pairs;
  }

  const NodeProto *readerOf(StringRef name) const {
    for (NodeInput use : index.uses.lookup(name))
      if (!isOneOf(use.node, {"Identity"}))
        return use.node;
    return nullptr;
  }

  /// The module that reads a weight. Its later calls are named "/fc_1", "/fc_2" and so on.
  std::string layerOf(StringRef name) const {
    const NodeProto *reader = readerOf(name);
    if (!reader)
      return "";
    std::string layer;
    for (StringRef part : llvm::split(StringRef(reader->name()).rsplit('/').first, '/')) {
      auto [stem, number] = part.rsplit('_');
      layer += (!number.empty() && llvm::all_of(number, llvm::isDigit) ? stem : part).str() + "/";
    }
    return layer;
  }

  /// Nodes that are named after no module, as in "/MatMul_1", may read any weight.
  bool isSameCallee(StringRef name, StringRef other) const {
    const NodeProto *first = readerOf(name), *second = readerOf(other);
    return second && StringRef(first->name()).rsplit('/').second ==
                         StringRef(second->name()).rsplit('/').second;
  }

  /// The stored tensor that is added to the GEMM with a weight, or "".
  StringRef biasOf(StringRef weight) const {
    const NodeProto *gemm = readerOf(weight);
    if (!gemm || gemm->output_size() == 0 || gemm->input_size() > 2)
      return gemm ? inputOf(gemm, 2) : "";
    for (NodeInput use : index.uses.lookup(gemm->output(0)))
      if (isOneOf(use.node, {"Add"}) &&
          weights.contains(index.source(inputOf(use.node, 1 - use.index))))
        return inputOf(use.node, 1 - use.index);
    return "";
  }

  /// Whether two layers with equal weights are copies, and not tied. Copies have equal biases too,
  /// and nobody ties zeros.
  bool areLayersAlike(StringRef name, StringRef original,
                      const llvm::StringMap<std::string> &originals) const {
    StringRef bytes = weights.at(original)->raw_data();
    if (!isOneOf(readerOf(name), {"MatMul"}) || bytes.find_first_not_of('\0') == StringRef::npos)
      return true;
    std::string bias = biases.lookup(name), other = biases.lookup(original);
    auto holderOf = [&](StringRef x) {
      return originals.contains(x) ? StringRef(originals.at(x)) : x;
    };
    return !bias.empty() && bias != other && holderOf(bias) == holderOf(other);
  }

  onnx::GraphProto &graph;
  GraphIndex index;
  llvm::StringMap<const onnx::TensorProto *> weights;
  /// Of the folded weights, found before any node changes.
  llvm::StringMap<std::string> biases;
};

} // namespace

std::map<std::string, std::string> separateMergedWeights(onnx::ModelProto &model) {
  if (model.producer_name() != "pytorch")
    return {};
  Separator separator(*model.mutable_graph());
  separator.followIdentities();
  separator.followRecords();
  return separator.copies;
}

} // namespace gpipe
