// If and Loop, which end at compile time: one branch is taken, and a loop is unrolled.

#include "Import/NodeImporter.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using onnx::GraphProto;
using onnx::NodeProto;

namespace gpipe {
namespace {

/// Low enough that an endless loop is refused within seconds.
constexpr int64_t kMostUnrolledNodes = 100'000;

/// A Loop's inputs, and its body's, before those that it carries from one iteration to the next.
constexpr int kFirstCarried = 2;

const GraphProto &subgraph(const NodeProto &node, const char *name) {
  auto attribute = llvm::find_if(node.attribute(), [&](const auto &x) { return x.name() == name; });
  if (attribute == node.attribute().end() || !attribute->has_g())
    throw Error("its ", name, " is missing");
  return attribute->g();
}

} // namespace

bool NodeImporter::holds(const NodeProto &node, const GraphValue &condition) {
  if (!condition.tensor || !condition.tensor.getDefiningOp<nn::ConstantOp>())
    throw Error("its condition must be known at compile time; if that depends on an input, fix it "
                "with --constant");
  return Node(file, node, b, {condition}).knownScalar(0) != 0;
}

void NodeImporter::defineInitializers(Scope &scope, const GraphProto &graph) {
  for (const onnx::TensorProto &tensor : graph.initializer()) {
    Array array = file.read(tensor, tensor.name());
    define(scope, tensor.name(),
           {{.tensor = inlineTensor(b, array), .element = array.type.element}});
  }
}

NodeImporter::Values NodeImporter::importSubgraph(Scope &scope, const GraphProto &graph) {
  std::vector<std::string> outputs;
  for (const onnx::ValueInfoProto &output : graph.output())
    outputs.push_back(output.name());
  return importBody(scope, graph.node(), outputs);
}

NodeImporter::Values NodeImporter::takeBranch(Scope inner, const NodeProto &node,
                                              const Values &inputs) {
  const char *taken =
      holds(node, Node(file, node, b, inputs).anyInput(0)) ? "then_branch" : "else_branch";
  const GraphProto &branch = subgraph(node, taken);
  if (branch.output_size() != node.output_size())
    throw Error("its ", taken, " has another number of outputs");
  defineInitializers(inner, branch);
  return importSubgraph(inner, branch);
}

void NodeImporter::countUnrolledNode() {
  if (isUnrolling && ++unrolledNodes > kMostUnrolledNodes)
    throw Error("the model's loops unroll to more than ", kMostUnrolledNodes, " nodes");
}

NodeImporter::Values NodeImporter::unrollLoop(Scope inner, const NodeProto &node,
                                              const Values &inputs) {
  const GraphProto &body = subgraph(node, "body");
  int carriedCount = node.input_size() - kFirstCarried;
  if (carriedCount < 0 || body.input_size() != node.input_size() ||
      body.output_size() != 1 + node.output_size() || node.output_size() < carriedCount)
    throw Error("its inputs and outputs do not match those of its body");

  Node loop(file, node, b, inputs);
  int64_t most = loop.hasInput(0) ? loop.knownInteger(0) : std::numeric_limits<int64_t>::max();
  bool hasCondition = loop.hasInput(1);
  Location location = b.location;
  llvm::SaveAndRestore unrolling(isUnrolling, true);
  defineInitializers(inner, body);

  // As the body gives them: the condition, the carried values, and an entry of each scan output.
  Values state(inputs.begin() + 1, inputs.end());
  if (!hasCondition)
    state[0] = {.tensor = b.full({}, b.builder.getI1Type(), 1)};
  std::vector<SmallVector<Value>> scanned(node.output_size() - carriedCount);
  int64_t done = 0;
  for (; done < most && holds(node, state[0]); ++done) {
    countUnrolledNode();
    Scope iteration = inner.nested();
    iteration.depth = inner.depth;
    if (!inner.hidesNames)
      iteration.caller = concat(inner.nameFor(node), "/", done);
    define(iteration, body.input(0).name(),
           {{.tensor = b.full({}, b.builder.getI64Type(), static_cast<double>(done))}});
    for (auto [input, value] : llvm::zip(llvm::drop_begin(body.input()), state))
      define(iteration, input.name(), value);
    state = importSubgraph(iteration, body);
    b.location = location;
    for (auto [entries, entry] : llvm::zip(scanned, llvm::drop_begin(state, 1 + carriedCount))) {
      if (!entry.tensor)
        throw Error("its scan outputs must be tensors");
      entries.push_back(loop.call("Unsqueeze", {entry.tensor, b.integers(0)}));
    }
  }
  // The specification runs such a loop to its count, and ONNX Runtime stops it.
  if (!hasCondition && done < most)
    throw Error("its body ends it early though it has no condition, on which implementations of "
                "ONNX disagree");
  if (done == 0 && !scanned.empty())
    throw Error("it never runs, so the shapes of its scan outputs are not known");

  for (auto [entries, output] : llvm::zip(scanned, llvm::drop_begin(state, 1 + carriedCount)))
    output.tensor = loop.call("Concat", entries, {{"axis", int64_t{0}}});
  return {state.begin() + 1, state.end()};
}

} // namespace gpipe
