#include "Import/Definitions.h"

#include "Import/SupportedOps.h"
#include "Import/Types.h"

#include "llvm/Support/SaveAndRestore.h"

#include <onnx/defs/schema.h>

using onnx::NodeProto;

namespace gpipe {
namespace {

constexpr int64_t kMostNodes = 4'000'000;

/// The library has bodies for more, but those use ops or types that do not import.
constexpr std::array kThroughTheirBodies{"AffineGrid",
                                         "Attention",
                                         "Celu",
                                         "CenterCropPad",
                                         "DynamicQuantizeLinear",
                                         "MeanVarianceNormalization",
                                         "NegativeLogLikelihoodLoss",
                                         "RotaryEmbedding",
                                         "Shrink",
                                         "SoftmaxCrossEntropyLoss",
                                         "Softsign",
                                         "Swish",
                                         "ThresholdedRelu",
                                         "BlackmanWindow",
                                         "HammingWindow",
                                         "HannWindow"};

std::string domainOf(const std::string &spelling) { return spelling == "ai.onnx" ? "" : spelling; }

int64_t versionOf(const NodeProto &node, const Opsets &opsets) {
  auto found = opsets.find(domainOf(node.domain()));
  return found == opsets.end() ? 1 : found->second;
}

int newestOpset() {
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}

bool hasBody(const onnx::OpSchema *schema) {
  return schema && (schema->HasFunction() || schema->HasContextDependentFunction());
}

/// Some bodies come with a later opset than their op, and say what it meant before, too.
int bodyVersion(const std::vector<int> &versions, int64_t opset) {
  auto later = llvm::upper_bound(versions, opset);
  return later == versions.begin() ? *later : *std::prev(later);
}

class SupportChecker {
public:
  explicit SupportChecker(const Definitions &definitions) : definitions(definitions) {}

  /// Returns how many nodes `node` expands to.
  int64_t visit(const NodeProto &node, const Opsets &opsets, int depth = 0) {
    Definition definition = definitions.find(node, opsets);
    if (lists && !definition.handler && !definition.local && !definition.standard &&
        !definition.isControlFlow) {
      std::string domain = domainOf(node.domain());
      unsupported[concat(quote(node.op_type()), " of ",
                         domain.empty() ? "" : "domain " + quote(domain) + ", ", "opset ",
                         versionOf(node, opsets))]
          .push_back(&node);
    }
    int64_t size = 1;
    for (const onnx::AttributeProto &attribute : node.attribute())
      size += sizeOfBranch(attribute.g(), opsets, depth + 1);
    return size + (definition.local ? sizeOfFunction(*definition.local, opsets, depth + 1) : 0);
  }

  void report() const {
    std::string list;
    for (const auto &[op, nodes] : unsupported) {
      list += concat("\n  ", op, ", in node ", quote(nameOf(*nodes.front())),
                     nodes.size() > 1 ? concat(" and ", nodes.size() - 1, " more") : "");
    }
    if (!list.empty())
      throw Error("the model uses unsupported ops:", list);
  }

  static int64_t checkedSize(int64_t size) {
    if (size > kMostNodes)
      throw Error("with its functions expanded, the model has more than ", kMostNodes, " nodes");
    return size;
  }

private:
  int64_t sizeOfBranch(const onnx::GraphProto &branch, const Opsets &opsets, int depth) {
    llvm::SaveAndRestore inBranch(lists, false);
    int64_t size = 0;
    for (const NodeProto &node : branch.node())
      size = checkedSize(size + visit(node, opsets, depth));
    return size;
  }

  int64_t sizeOfFunction(const onnx::FunctionProto &function, const Opsets &outer, int depth) {
    if (auto known = sizes.find(&function); known != sizes.end())
      return known->second;
    if (depth > kDeepestNesting)
      throw Error("function ", quote(function.name()), " calls itself, or lies more than ",
                  kDeepestNesting, " calls deep");
    Opsets opsets = withImports(outer, function.opset_import());
    int64_t size = 0;
    for (const NodeProto &node : function.node())
      size = checkedSize(size + visit(node, opsets, depth));
    return sizes[&function] = size;
  }

  const Definitions &definitions;
  bool lists = true;
  std::map<std::string, std::vector<const NodeProto *>> unsupported;
  std::map<const onnx::FunctionProto *, int64_t> sizes;
};

} // namespace

Opsets withImports(Opsets outer,
                   const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto> &imports) {
  for (const onnx::OperatorSetIdProto &opset : imports) {
    if (domainOf(opset.domain()).empty() && opset.version() > newestOpset())
      throw Error("the model uses opset ", opset.version(), ", and the newest supported is ",
                  newestOpset());
    outer[domainOf(opset.domain())] = opset.version();
  }
  return outer;
}

Definitions::Definitions(const onnx::ModelProto &model) {
  for (const onnx::FunctionProto &function : model.functions())
    functions[{domainOf(function.domain()), function.name(), function.overload()}] = &function;
}

Definition Definitions::find(const NodeProto &node, const Opsets &opsets) const {
  std::string domain = domainOf(node.domain());
  if (auto local = functions.find({domain, node.op_type(), node.overload()});
      local != functions.end())
    return {.local = local->second};
  std::string op = domain.empty() ? node.op_type() : domain + "." + node.op_type();
  if (const Handler *handler = HandlerTable::get().find(op, versionOf(node, opsets)))
    return {.handler = handler};
  const onnx::OpSchema *schema = schemaOf(node, opsets);
  if (hasBody(schema) && llvm::is_contained(kThroughTheirBodies, op))
    return {.standard = schema};
  // Older versions of these have no body, and mean the same.
  if (schema && llvm::is_contained(kThroughTheirBodies, op))
    if (const onnx::OpSchema *newest = onnx::OpSchemaRegistry::Schema(op); hasBody(newest))
      return {.standard = newest};
  return {.isControlFlow = op == "If" || op == "Loop" || op == "Scan"};
}

void Definitions::checkSupported(llvm::ArrayRef<const NodeProto *> nodes,
                                 const Opsets &opsets) const {
  SupportChecker checker(*this);
  int64_t size = 0;
  for (const NodeProto *node : nodes)
    size = SupportChecker::checkedSize(size + checker.visit(*node, opsets));
  checker.report();
}

const onnx::OpSchema *schemaOf(const NodeProto &node, const Opsets &opsets) {
  if (!domainOf(node.domain()).empty())
    return nullptr;
  return onnx::OpSchemaRegistry::Schema(node.op_type(), static_cast<int>(versionOf(node, opsets)));
}

/// Attention's scores of mode 1 include the mask in onnx 1.21. Version 1.22, whose bodies we use,
/// caps the scores before it masks them, and swaps modes 1 and 2.
static NodeProto withMaskedScores(NodeProto node) {
  constexpr int kScores = 3;
  if (node.op_type() != "Attention" || node.output_size() <= kScores ||
      node.output(kScores).empty())
    return node;
  bool isCapped = llvm::any_of(node.attribute(), [](const onnx::AttributeProto &attribute) {
    return attribute.name() == "softcap" && attribute.f() != 0;
  });
  for (onnx::AttributeProto &mode : *node.mutable_attribute()) {
    if (mode.name() != "qk_matmul_output_mode" || (mode.i() != 1 && mode.i() != 2))
      continue;
    if (isCapped)
      throw Error("with softcap, versions of ONNX disagree on qk_matmul_output_mode ", mode.i());
    mode.set_i(2);
  }
  return node;
}

onnx::FunctionProto standardBody(const onnx::OpSchema &schema, const NodeProto &node,
                                 llvm::ArrayRef<GraphValue> inputs, int64_t opset) {
  NodeProto adjusted = withMaskedScores(node);
  std::vector<onnx::TypeProto> types(inputs.size());
  for (auto [input, type] : llvm::zip(inputs, types)) {
    if (!input.tensor)
      continue;
    onnx::TypeProto::Tensor &tensor = *type.mutable_tensor_type();
    tensor.set_elem_type(toOnnx(input.element.value_or(elementTypeOf(input.tensor))));
    onnx::TensorShapeProto &shape = *tensor.mutable_shape();
    for (int64_t size : nn::shapeOf(input.tensor))
      shape.add_dim()->set_dim_value(size);
  }

  onnx::FunctionProto body;
  try {
    schema.Verify(node); // The builders of bodies trust the node.
    if (!schema.HasContextDependentFunction())
      body = *schema.GetFunction(bodyVersion(schema.function_opset_versions(), opset));
    else if (!schema.BuildContextDependentFunction(
                 onnx::FunctionBodyBuildContextImpl(adjusted, types), body,
                 bodyVersion(schema.context_dependent_function_opset_versions(), opset)))
      throw Error("its inputs and attributes do not fit together");
  } catch (const std::exception &error) {
    throw Error(llvm::StringRef(error.what()).split('\n').first.str());
  }
  for (const auto &[name, attribute] : schema.attributes())
    if (attribute.default_value.has_type())
      *body.add_attribute_proto() = attribute.default_value;
  return body;
}

std::string describeOp(const NodeProto &node, const Opsets &opsets) {
  return concat(node.op_type(), ", opset ", versionOf(node, opsets));
}

void printSupportedOps(llvm::raw_ostream &os) {
  std::map<std::string, std::pair<int64_t, const char *>> rows{
      {"gpipe.ByMode", {1, "In the main graph"}},
      {"gpipe.Loss", {1, "In the main graph"}},
      {"If", {7, "The condition must be known at compile time"}},
      {"Loop", {7, "Its count and conditions must be known at compile time"}},
      {"Scan", {9, ""}}};
  for (const char *op : kThroughTheirBodies) {
    int since = 7;
    while (!onnx::OpSchemaRegistry::Schema(op, since))
      ++since;
    rows[op] = {since, ""};
  }
  for (const auto &[op, versions] : HandlerTable::get().byOp)
    rows[op] = {versions.begin()->first, versions.rbegin()->second.limits};

  os << "| Op | From opset | Limits |\n|---|---|---|\n";
  for (const auto &[op, row] : rows)
    os << "| " << op << " | " << row.first << " | " << row.second << " |\n";
}

} // namespace gpipe
