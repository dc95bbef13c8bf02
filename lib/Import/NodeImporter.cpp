#include "Import/NodeImporter.h"

#include "Import/Types.h"

#include "llvm/Support/ConvertUTF.h"

#include <onnx/defs/schema.h>

using namespace mlir;
using onnx::NodeProto;

namespace gpipe {
namespace {

/// Puts the call's attributes in place of references to them.
NodeProto withAttributes(const NodeProto &node,
                         const std::map<std::string, onnx::AttributeProto> &given) {
  NodeProto copy = node;
  copy.clear_attribute();
  for (const onnx::AttributeProto &attribute : node.attribute()) {
    auto found = given.find(attribute.ref_attr_name());
    if (attribute.ref_attr_name().empty())
      *copy.add_attribute() = attribute;
    else if (found != given.end())
      (*copy.add_attribute() = found->second).set_name(attribute.name());
  }
  return copy;
}

/// The type that an attribute names or has, as those of Cast and ConstantOfShape do.
std::optional<ElementType> typeFromAttribute(const NodeProto &node) {
  for (const onnx::AttributeProto &attribute : node.attribute()) {
    if (attribute.name() == "value" && attribute.has_t())
      return elementTypeFromOnnx(attribute.t().data_type());
    if (llvm::is_contained({"to", "dtype"}, attribute.name()))
      return elementTypeFromOnnx(attribute.i());
  }
  return std::nullopt;
}

/// The type of the input that shares a type variable with output `number`. Without a schema, floats
/// are taken to share one.
std::optional<ElementType> typeFromInputs(const onnx::OpSchema *schema, size_t number,
                                          ArrayRef<GraphValue> inputs) {
  // The last parameter may be variadic.
  auto variable = [](const auto &parameters, size_t index) {
    return parameters.empty() ? ""
                              : parameters[std::min(index, parameters.size() - 1)].GetTypeStr();
  };
  for (auto [index, input] : llvm::enumerate(inputs))
    if (input.element &&
        (schema ? variable(schema->inputs(), index) == variable(schema->outputs(), number)
                : input.element->isFloat()))
      return input.element;
  return std::nullopt;
}

bool isStandIn(const GraphValue &value) {
  return value.element && *value.element != computedAs(*value.element);
}

} // namespace

StringRef checkedName(StringRef name) {
  const llvm::UTF8 *start = name.bytes_begin();
  if (name.contains('\0') || !llvm::isLegalUTF8String(&start, name.bytes_end()))
    throw Error("the name ", quote(name), " is not valid text");
  return name;
}

Scope Scope::nested() {
  return {.opsets = opsets,
          .parent = this,
          .depth = depth + 1,
          .attributes = attributes,
          .caller = caller,
          .hidesNames = hidesNames};
}

std::string Scope::nameFor(const NodeProto &node) const {
  return hidesNames ? caller : caller + (caller.empty() ? "" : "/") + nameOf(node);
}

NodeImporter::NodeImporter(nn::ModelOp model, const OnnxFile &file, const StoredTensors &stored,
                           ArrayRef<std::string> bounds)
    : b(model.getBody(), model.getLoc()), definitions(file.model()), sizes(b, bounds), file(file),
      stored(stored), captureDiagnostics(model.getContext(), [this](Diagnostic &diagnostic) {
        lastDiagnostic = diagnostic.str();
      }) {
  b.inspect = [this](Operation *op) {
    check(op);
    types.noteOp(op);
  };
  b.keepsIdleArithmetic = true;
}

/// Handlers build ops from the file's shapes, and leave most checks to the ops' verifiers.
void NodeImporter::check(Operation *op) {
  for (Value result : op->getResults())
    checkedShape(nn::Shape(nn::shapeOf(result)));
  if (nn::isLibraryCall(op) && nn::sizeOf(op->getResult(0)) > 0 &&
      llvm::any_of(op->getOperands(), [](Value x) { return nn::sizeOf(x) == 0; }))
    throw Error("it cannot compute a result from an empty input");
  if (succeeded(op->getName().verifyInvariants(op)))
    return;
  if (nn::isElementwise(op) && op->getNumOperands() > 1) {
    Value last = op->getOperands().back(), previous = op->getOperands().drop_back().back();
    commonShape(nn::shapeOf(previous), nn::shapeOf(last));
    if (nn::elementOf(previous) != nn::elementOf(last))
      throw Error("its inputs have different element types");
  }
  throw Error(lastDiagnostic);
}

void NodeImporter::define(Scope &scope, const std::string &name,
                          std::optional<GraphValue> value) const {
  if ((scope.isMainGraph && stored.contains(name)) ||
      !scope.values.try_emplace(name, std::move(value)).second)
    throw Error(quote(name), " is defined twice");
}

GraphValue NodeImporter::lookup(Scope &scope, const std::string &name) {
  if (auto found = scope.values.find(name); found != scope.values.end()) {
    const std::optional<GraphValue> &value = found->second;
    if (value && !value->tensor && !value->sequence)
      throw Error(quote(name), " is an optional output of its op, which is not supported");
    return value.value_or(GraphValue{});
  }
  if (scope.parent)
    return lookup(*scope.parent, name);
  if (!scope.isMainGraph || !stored.contains(name))
    throw Error("nothing in the graph defines ", quote(name));
  b.location = b.builder.getUnknownLoc();
  GraphValue value{.tensor = stored.materialize(b, checkedName(name).str()),
                   .element = file.typeOf(name).element};
  scope.values[name] = value;
  return value;
}

void NodeImporter::import(Scope &scope, const NodeProto &node) {
  if (scope.isMainGraph && node.op_type() == "Constant" && node.output_size() == 1 &&
      stored.contains(node.output(0)))
    return;
  countUnrolledNode();
  std::string name = scope.nameFor(node);
  try {
    Values inputs;
    for (const std::string &input : node.input())
      inputs.push_back(input.empty() ? GraphValue{} : lookup(scope, input));
    Values outputs = scope.attributes ? apply(scope, withAttributes(node, *scope.attributes), name,
                                              std::move(inputs))
                                      : apply(scope, node, name, std::move(inputs));
    outputs.resize(node.output_size());
    for (auto [output, value] : llvm::zip(node.output(), outputs))
      if (!output.empty())
        define(scope, output, value);
  } catch (const Error &error) {
    if (scope.hidesNames)
      throw Error("in a ", node.op_type(), " of its definition, ", error.what());
    throw Error("node ", quote(nameOf(node)), " (", describeOp(node, scope.opsets),
                "): ", error.what());
  }
}

NodeImporter::Values NodeImporter::apply(Scope &scope, const NodeProto &node,
                                         const std::string &name, Values inputs) {
  b.location = NameLoc::get(b.builder.getStringAttr(checkedName(name)));
  Definition definition = definitions.find(node, scope.opsets);
  for (int number : stored.detachedInputs(node))
    if (Value &tensor = inputs[number].tensor; tensor && nn::isFloat(tensor))
      tensor = b.make<nn::DetachOp>(tensor, Value());
  if (definition.handler) {
    sizes.node = name;
    Values outputs = callHandler(*definition.handler, node, scope.opsets, inputs);
    types.noteNode(node, name, inputs, outputs);
    return outputs;
  }

  if (scope.depth >= kDeepestNesting)
    throw Error("functions, branches and loops lie more than ", kDeepestNesting, " deep");
  Scope inner{.opsets = scope.opsets, .depth = scope.depth + 1, .caller = name};
  if (definition.local)
    return callFunction(std::move(inner), *definition.local, node, inputs);
  if (definition.standard) {
    inner.hidesNames = true;
    return callFunction(std::move(inner),
                        standardBody(*definition.standard, node, inputs, scope.opsets.at("")), node,
                        inputs);
  }
  if (!definition.isControlFlow)
    throw Error("the op is not supported");
  if (node.op_type() == "If")
    return takeBranch(scope.nested(), node, inputs);
  if (llvm::any_of(inputs, [](const GraphValue &x) { return !x.counts.empty(); }))
    throw Error("the size of an input depends on the data, which a loop does not support");
  return node.op_type() == "Loop" ? importLoop(scope.nested(), node, inputs)
                                  : importScan(scope.nested(), node, inputs);
}

NodeImporter::Values NodeImporter::callHandler(const Handler &handler, const NodeProto &node,
                                               const Opsets &opsets, const Values &inputs) {
  Node call(file, node, b, inputs);
  call.sizes = &sizes;
  if (std::string op = node.domain() == "ai.onnx" ? node.op_type() : node.domain() + node.op_type();
      involvesSizes(op, call))
    importBounded(op, call, handler);
  else if (Value first = handler.import(call))
    call.outputs.front().tensor = first;
  for (GraphValue &output : call.outputs)
    sizes.settle(output);

  bool hasStandIns = llvm::any_of(inputs, isStandIn);
  for (auto [number, output] : llvm::enumerate(call.outputs)) {
    if (!output.tensor || output.element)
      continue;
    std::optional<ElementType> element = typeFromAttribute(node);
    if (!element && hasStandIns)
      element = typeFromInputs(schemaOf(node, opsets), number, inputs);
    if (!element || computedAs(*element) != elementTypeOf(output.tensor))
      continue;
    output.element = element;
    auto isViewed = [&](const GraphValue &input) {
      return input.tensor && nn::viewedTensor(input.tensor) == nn::viewedTensor(output.tensor);
    };
    if (llvm::none_of(inputs, isViewed))
      output.tensor = wrapTo(b, output.tensor, *element);
  }
  return std::move(call.outputs);
}

NodeImporter::Values NodeImporter::callFunction(Scope inner, const onnx::FunctionProto &function,
                                                const NodeProto &node, const Values &inputs) {
  if (std::ssize(inputs) > function.input_size() || node.output_size() > function.output_size())
    throw Error("it has more inputs or outputs than its function");
  std::map<std::string, onnx::AttributeProto> attributes;
  for (const auto *list : {&function.attribute_proto(), &node.attribute()})
    for (const onnx::AttributeProto &attribute : *list)
      attributes[attribute.name()] = attribute;
  inner.attributes = &attributes;
  inner.opsets = withImports(inner.opsets, function.opset_import());

  for (auto [index, name] : llvm::enumerate(function.input())) {
    bool isGiven = index < inputs.size() && (inputs[index].tensor || inputs[index].sequence);
    define(inner, name, isGiven ? std::optional(inputs[index]) : std::nullopt);
  }
  std::vector<std::string> outputs;
  for (auto [given, name] : llvm::zip(node.output(), function.output()))
    outputs.push_back(given.empty() ? "" : name);
  return importBody(inner, function.node(), outputs);
}

NodeImporter::Values NodeImporter::importBody(Scope &scope, const NodeProtos &nodes,
                                              const std::vector<std::string> &outputs) {
  std::vector<const NodeProto *> order = sortNodes(nodes, outputs);
  if (scope.parent)
    definitions.checkSupported(order, scope.opsets);
  for (const NodeProto *node : order)
    import(scope, *node);
  Values results;
  for (const std::string &name : outputs)
    results.push_back(name.empty() ? GraphValue{} : lookup(scope, name));
  return results;
}

} // namespace gpipe
