#include "GraphImporter.h"

#include "Node.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/JSON.h"

#include <onnx/defs/schema.h>
#include <onnx/onnx_pb.h>
#include <queue>

using namespace mlir;

namespace gpipe {
namespace {

using onnx::NodeProto;

bool inDefaultDomain(const NodeProto &node) {
  return node.domain().empty() || node.domain() == "ai.onnx";
}

/// A node without a name goes by that of its first output.
std::string nameOf(const NodeProto &node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
}

/// Names go into JSON, C strings and archives, none of which can hold every sequence of bytes.
StringRef checkedName(StringRef name) {
  if (name.contains('\0') || !llvm::json::isUTF8(name))
    throw Error("the name ", quote(name), " is not valid text");
  return name;
}

void refuseUnsupportedOps(const OnnxFile &file) {
  int newest = onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
  if (file.opset() > newest)
    throw Error("the model uses opset ", file.opset(), ", and the newest supported is ", newest);

  std::map<std::string, std::vector<const NodeProto *>> unsupported;
  for (const NodeProto &node : file.model().graph().node()) {
    if (!inDefaultDomain(node))
      unsupported[concat(quote(node.op_type()), " of domain ", quote(node.domain()))].push_back(
          &node);
    else if (!HandlerTable::get().find(node.op_type(), file.opset()))
      unsupported[concat(quote(node.op_type()), " of opset ", file.opset())].push_back(&node);
  }
  if (unsupported.empty())
    return;
  std::string list;
  for (const auto &[op, nodes] : unsupported)
    list += concat("\n  ", op, ", in node ", quote(nameOf(*nodes.front())),
                   nodes.size() > 1 ? concat(" and ", nodes.size() - 1, " more") : "");
  throw Error("the model uses unsupported ops:", list);
}

/// The nodes with producers before consumers, and otherwise in the file's
/// order: that is the order of the model's layers, which the planner cuts.
std::vector<const NodeProto *> sortNodes(const onnx::GraphProto &graph) {
  llvm::StringMap<int> producers;
  for (int index = 0; index < graph.node_size(); ++index)
    for (const std::string &output : graph.node(index).output())
      if (!output.empty() && !producers.try_emplace(output, index).second)
        throw Error("two nodes produce ", quote(output));

  for (const onnx::TensorProto &tensor : graph.initializer())
    if (producers.contains(tensor.name()))
      throw Error(quote(tensor.name()), " names both a weight and a node's output; rename the "
                                        "weight, and export the model again");

  std::vector<std::vector<int>> consumers(graph.node_size());
  std::vector<int> waitingFor(graph.node_size());
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int index = 0; index < graph.node_size(); ++index) {
    for (const std::string &input : graph.node(index).input())
      if (auto producer = producers.find(input); producer != producers.end()) {
        consumers[producer->second].push_back(index);
        ++waitingFor[index];
      }
    if (waitingFor[index] == 0)
      ready.push(index);
  }

  std::vector<const NodeProto *> order;
  while (!ready.empty()) {
    int index = ready.top();
    ready.pop();
    order.push_back(&graph.node(index));
    for (int consumer : consumers[index])
      if (--waitingFor[consumer] == 0)
        ready.push(consumer);
  }
  for (int index = 0; index < graph.node_size(); ++index)
    if (waitingFor[index] > 0)
      throw Error("the graph has a cycle, which node ", quote(nameOf(graph.node(index))),
                  " depends on");
  return order;
}

class GraphImporter {
public:
  GraphImporter(nn::ModelOp model, const OnnxFile &file, const StoredTensors &stored)
      : file(file), stored(stored), b(model.getBody(), model.getLoc()),
        captureDiagnostics(model.getContext(),
                           [this](Diagnostic &diagnostic) { lastDiagnostic = diagnostic.str(); }) {
    b.inspect = [this](Operation *op) { check(op); };
  }

  void addInput(const BoundInput &input, int64_t batch) {
    ArrayType type = input.type;
    IntegerAttr batchAxis;
    if (input.batchAxis) {
      type.shape[*input.batchAxis] = batch;
      batchAxis = b.builder.getI64IntegerAttr(static_cast<int64_t>(*input.batchAxis));
    }
    define(input.name,
           {b.make<nn::InputOp>(toTensorType(b.builder.getContext(), type), nn::InputSource::Data,
                                checkedName(input.name), batchAxis, IntegerAttr())});
  }

  void addNode(const NodeProto &proto) {
    if (proto.op_type() == "Constant" && proto.output_size() == 1 &&
        stored.contains(proto.output(0)))
      return;
    try {
      std::vector<GraphValue> inputs;
      for (const std::string &name : proto.input())
        inputs.push_back(name.empty() ? GraphValue{} : lookup(name));
      b.location = NameLoc::get(b.builder.getStringAttr(checkedName(nameOf(proto))));
      Node node(file, proto, b, std::move(inputs));
      if (Value first = HandlerTable::get().find(proto.op_type(), file.opset())->import(node))
        node.outputs.front().tensor = first;
      for (auto [name, value] : llvm::zip(proto.output(), node.outputs))
        if (!name.empty())
          define(name, value);
    } catch (const Error &error) {
      throw Error("node ", quote(nameOf(proto)), " (", proto.op_type(), ", opset ", file.opset(),
                  "): ", error.what());
    }
  }

  void addOutput(const onnx::ValueInfoProto &output) {
    const std::string &name = output.name();
    if (output.type().tensor_type().elem_type() == onnx::TensorProto::DOUBLE)
      throw Error("output ", quote(name), " is a double, which is not supported");
    Value value = lookup(name).tensor;
    if (!value)
      throw Error("output ", quote(name), " is a sequence, and only tensors can be outputs");
    b.location = b.builder.getUnknownLoc();
    b.create<nn::OutputOp>(checkedName(name), value, IntegerAttr());
  }

private:
  /// Handlers build ops from the file's shapes, and leave most checks to the ops' verifiers.
  void check(Operation *op) {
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

  void define(const std::string &name, const GraphValue &value) {
    if (stored.contains(name) || !values.try_emplace(name, value).second)
      throw Error(quote(name), " is defined twice");
  }

  GraphValue lookup(const std::string &name) {
    auto found = values.find(name);
    if (found == values.end()) {
      if (!stored.contains(name))
        throw Error("nothing in the graph defines ", quote(name));
      b.location = b.builder.getUnknownLoc();
      return values[name] = {stored.materialize(b, checkedName(name).str())};
    }
    if (!found->second.tensor && !found->second.sequence)
      throw Error(quote(name), " is an optional output of its op, which is not supported");
    return found->second;
  }

  const OnnxFile &file;
  const StoredTensors &stored;
  nn::Builder b;
  llvm::StringMap<GraphValue> values;
  std::string lastDiagnostic;
  ScopedDiagnosticHandler captureDiagnostics;
};

} // namespace

nn::ModelOp importGraph(ModuleOp module, const OnnxFile &file, const StoredTensors &stored,
                        const Signature &signature, int64_t batch) {
  const onnx::GraphProto &graph = file.model().graph();
  refuseUnsupportedOps(file);
  if (graph.output().empty())
    throw Error("the model has no outputs");

  auto model = OpBuilder::atBlockEnd(module.getBody())
                   .create<nn::ModelOp>(module.getLoc(), nn::kInferModel, batch);
  model.getBodyRegion().emplaceBlock();
  GraphImporter importer(model, file, stored);
  for (const BoundInput &input : signature.inputs)
    importer.addInput(input, batch);
  for (const NodeProto *node : sortNodes(graph))
    importer.addNode(*node);
  llvm::StringSet<> outputs;
  for (const onnx::ValueInfoProto &output : graph.output())
    if (outputs.insert(output.name()).second)
      importer.addOutput(output);
  nn::eraseDeadOps(*model.getBody());
  return model;
}

} // namespace gpipe
