#include "Onnx/Weights/QuantizedWeights.h"

#include "Onnx/GraphIndex.h"
#include "Onnx/NodeOrder.h"
#include "Onnx/Weights/TensorRoles.h"
#include "formats/Error.h"
#include "formats/Pages.h"
#include "gpipe/contract.h"

#include <onnx/defs/attr_proto_util.h>

namespace gpipe {

using onnx::NodeProto;

QuantizedWeights::QuantizedWeights(onnx::ModelProto &model, const OnnxFile &file)
    : file(file), mainGraph(*model.mutable_graph()) {
  // A table that is tied to the head is a Reshape of the head's blocks.
  for (const NodeProto &node : mainGraph.node())
    if (isOneOf(&node, {"Reshape"}) && node.output_size() == 1 &&
        file.storedTensors().contains(inputOf(&node, 0).str()))
      reshaped[node.output(0)] = node.input(0);
  rewrite(mainGraph);
}

std::string QuantizedWeights::storedBehind(const std::string &value) const {
  if (reshaped.contains(value))
    return reshaped.at(value);
  return !value.empty() && file.storedTensors().contains(value) ? value : "";
}

void QuantizedWeights::rewrite(onnx::GraphProto &graph) {
  // Nodes are moved by their addresses, which the stored tensors of Constant nodes depend on.
  std::vector<NodeProto *> taken(graph.node_size());
  graph.mutable_node()->ExtractSubrange(0, graph.node_size(), taken.data());
  std::vector<std::unique_ptr<NodeProto>> nodes(taken.begin(), taken.end());
  for (std::unique_ptr<NodeProto> &node : nodes) {
    for (onnx::AttributeProto &attribute : *node->mutable_attribute())
      if (attribute.has_g())
        rewrite(*attribute.mutable_g());
    try {
      auto stored = [&](const std::string &value) { return storedBehind(value); };
      if (node->domain() == "com.microsoft" && node->op_type() == "QMoE")
        replaceExperts(*node, graph);
      else if (auto matrix = PublishedMatrix::readBy(*node, file, stored))
        replace(*node, standInFor(*matrix), graph);
      else
        graph.mutable_node()->AddAllocated(node.release());
    } catch (const Error &error) {
      throw Error("node ", quote(nameOf(*node)), " (", node->op_type(), "): ", error.what());
    }
  }
}

std::string QuantizedWeights::standInFor(const PublishedMatrix &matrix) {
  std::string name = matrix.codes + ".dequantized";
  while (file.storedTensors().contains(name) ||
         (matrices.contains(name) && matrices.at(name) != matrix))
    name += '_';
  if (!matrices.emplace(name, matrix).second)
    return name;
  const onnx::TensorProto &codes = *file.storedTensors().at(matrix.codes);
  onnx::TensorProto &standIn = *mainGraph.add_initializer();
  standIn.set_name(name);
  standIn.set_data_type(file.storedTensors().at(matrix.scales)->data_type());
  standIn.mutable_dims()->Add(matrix.type.shape.begin(), matrix.type.shape.end());
  // An export writes its floats to where the codes were.
  if (codes.data_location() == onnx::TensorProto::EXTERNAL) {
    standIn.set_data_location(onnx::TensorProto::EXTERNAL);
    *standIn.mutable_external_data() = codes.external_data();
  }
  return name;
}

void QuantizedWeights::replace(const NodeProto &node, const std::string &standIn,
                               onnx::GraphProto &graph) {
  NodeProto *added = nullptr;
  auto add = [&](const char *op, std::initializer_list<std::string> inputs, bool isLast) {
    added = graph.add_node();
    added->set_op_type(op);
    added->mutable_input()->Add(inputs.begin(), inputs.end());
    added->add_output(isLast ? node.output(0) : concat(node.output(0), "/gpipe.", op));
    replacements[added->output(0)] = {{standIn}, isLast ? std::optional(node) : std::nullopt};
    added->set_name(nameOf(node) + "/" + op);
    return added->output(0);
  };
  std::string bias = inputOf(&node, 5).str();
  if (node.op_type() == "DequantizeLinear") {
    add("Identity", {standIn}, true);
  } else if (node.op_type() == "GatherBlockQuantized") {
    add("Gather", {standIn, node.input(1)}, true);
    *added->add_attribute() = onnx::MakeAttribute("axis", integerAttribute(node, "gather_axis", 0));
  } else {
    add("MatMul", {node.input(0), add("Transpose", {standIn}, false)}, bias.empty());
  }
  added->set_name(nameOf(node));
  *added->mutable_metadata_props() = node.metadata_props();
  if (!bias.empty())
    add("Add", {added->output(0), bias}, true);
}

void QuantizedWeights::replaceExperts(const NodeProto &node, onnx::GraphProto &graph) {
  if (node.output_size() != 1)
    throw Error("it needs one output");
  NodeProto &mixture = *graph.add_node() = node;
  mixture.set_op_type("MoE");
  mixture.clear_input();
  auto &attributes = *mixture.mutable_attribute();
  attributes.erase(std::remove_if(attributes.begin(), attributes.end(),
                                  [](const onnx::AttributeProto &x) {
                                    return x.name() == "expert_weight_bits" ||
                                           x.name() == "block_size";
                                  }),
                   attributes.end());
  Replacement &replacement = replacements[node.output(0)] = {{}, node};
  for (int index : {0, 1})
    mixture.add_input(inputOf(&node, index).str());
  // Each layer has codes, scales and a bias, and further on its zero points.
  for (int layer = 0, first = 2; layer < 3 && !inputOf(&node, first).empty(); ++layer, first += 3) {
    auto stored = [&](int index) {
      std::string name = inputOf(&node, index).str();
      if (storedBehind(name) != name)
        throw Error("it needs stored weights, scales and zero points");
      return name;
    };
    mixture.add_input(replacement.standIns.emplace_back(standInFor(PublishedMatrix::ofExperts(
        node, file, stored(first), stored(first + 1), stored(11 + layer)))));
    mixture.add_input(inputOf(&node, first + 2).str());
  }
}

std::optional<LazyArray> QuantizedWeights::findPart(const std::string &name) const {
  std::optional<PartName> parsed = PartName::parse(name);
  if (!parsed || file.storedTensors().contains(name) ||
      !file.storedTensors().contains(parsed->weight))
    return std::nullopt;
  const auto &[weight, bits, isTransposed, part] = *parsed;
  ArrayType type = file.typeOf(weight);
  bool isStack = type.shape.size() == 3 && !isTransposed;
  if ((type.shape.size() != 2 && !isStack) || !type.element.isFloat())
    return std::nullopt;
  std::optional<Encoding> encoding =
      matrices.contains(weight)
          ? matrices.at(weight).encoding()
          : Encoding::choose(bits, isTransposed ? type.shape.front() : type.shape.back(),
                             isTransposed);
  if (!encoding)
    return std::nullopt;
  auto fetch = [this, own = *parsed, encoding = *encoding] {
    if (std::string key = PartName{own.weight, own.bits, own.isTransposed}.text();
        last.first != key) {
      last = {};
      try {
        if (matrices.contains(own.weight)) {
          last = {key, matrices.at(own.weight).read(file)};
        } else {
          Array floats = file.read(own.weight);
          last = {key, QuantizedMatrix::round(floats, encoding)};
          releasePages(floats.bytes);
        }
      } catch (const Error &error) {
        throw Error("cannot quantise tensor ", quote(own.weight), ": ", error.what());
      }
    }
    return last.second.part(own.part);
  };
  return LazyArray{name, typeOfPart(part, *encoding, type), fetch};
}

std::set<std::string> QuantizedWeights::sources() const {
  std::set<std::string> names;
  for (const PublishedMatrix &matrix : llvm::make_second_range(matrices))
    if (matrix.isInStoredFiles())
      names.insert({matrix.codes, matrix.scales, matrix.zeroPoints});
  names.erase("");
  return names;
}

std::set<std::string> QuantizedWeights::optionalTensors() const {
  std::set<std::string> names = sources();
  for (const auto &[standIn, matrix] : matrices) {
    if (!matrix.isInStoredFiles())
      continue;
    names.insert(standIn);
    if (std::optional<Encoding> held = matrix.encoding())
      for (const char *part :
           {PartName::kCodes, PartName::kScales, PartName::kZeroPoints, PartName::kValues})
        names.insert(PartName{standIn, held->bits, held->isTransposed, part}.text());
  }
  return names;
}

void QuantizedWeights::restoreNodes(onnx::GraphProto &graph, const std::set<std::string> &stay,
                                    std::set<std::string> &read) const {
  google::protobuf::RepeatedPtrField<NodeProto> nodes;
  nodes.Swap(graph.mutable_node());
  for (NodeProto &node : nodes) {
    if (auto found = replacements.find(node.output_size() == 1 ? node.output(0) : "");
        found != replacements.end() &&
        llvm::none_of(found->second.standIns,
                      [&](const std::string &x) { return stay.contains(x); })) {
      if (!found->second.original)
        continue;
      node = *found->second.original;
    }
    for (onnx::AttributeProto &attribute : *node.mutable_attribute())
      if (attribute.has_g())
        restoreNodes(*attribute.mutable_g(), stay, read);
    read.insert(node.input().begin(), node.input().end());
    *graph.add_node() = std::move(node);
  }
  for (const auto *ends : {&graph.input(), &graph.output()})
    for (const onnx::ValueInfoProto &end : *ends)
      read.insert(end.name());
}

void QuantizedWeights::restore(onnx::GraphProto &graph, const std::set<std::string> &stay) const {
  std::set<std::string> read, own;
  restoreNodes(graph, stay, read);
  for (const auto &[standIn, matrix] : matrices)
    own.insert({standIn, matrix.codes, matrix.scales, matrix.zeroPoints});
  auto &tensors = *graph.mutable_initializer();
  auto isUnused = [&](const onnx::TensorProto &tensor) {
    return own.contains(tensor.name()) && !read.contains(tensor.name());
  };
  tensors.erase(std::remove_if(tensors.begin(), tensors.end(), isUnused), tensors.end());
}

} // namespace gpipe
