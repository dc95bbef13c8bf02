// If, Loop and Scan. A branch is taken at compile time if it can be, and a loop that cannot be
// rolled is unrolled.

#include "Import/NodeImporter.h"

#include "Import/Ops/Branches.h"
#include "Import/Ops/Compositions.h"
#include "Import/RolledLoop.h"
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

/// Whether all that `body` does with the sequence that it carries as input `number` is to append to
/// it.
bool onlyAppends(const GraphProto &body, int number) {
  auto readersOf = [&](const std::string &name) {
    return llvm::filter_to_vector(
        llvm::make_pointer_range(body.node()), [&](const NodeProto *node) {
          return llvm::is_contained(node->input(), name) ||
                 llvm::any_of(node->attribute(), [](const auto &x) { return x.has_g(); });
        });
  };
  const std::string &after = body.output(number - 1).name();
  auto readers = readersOf(body.input(number).name());
  return readers.size() == 1 && readers[0]->op_type() == "SequenceInsert" &&
         readers[0]->input_size() == 2 && readers[0]->output(0) == after &&
         readersOf(after).empty();
}

/// An attribute of a Scan, with an entry for each of `count` sequences.
nn::Shape forEachSequence(Node &scan, const char *name, size_t count) {
  nn::Shape values = scan.integers(name).value_or(nn::Shape(count));
  if (values.size() != count)
    throw Error("its ", name, " needs ", count, " entries");
  return values;
}

int64_t checkedAxis(int64_t axis, Value tensor) {
  if (axis < -nn::rankOf(tensor) || axis >= nn::rankOf(tensor))
    throw Error("it cannot scan axis ", axis, " of shape ", formatShape(nn::shapeOf(tensor)));
  return axis < 0 ? axis + nn::rankOf(tensor) : axis;
}

Value reversedIf(nn::Builder &b, bool reverses, Value steps) {
  int64_t length = nn::shapeOf(steps).front();
  return reverses ? b.slice(steps, 0, length - 1, length, -1) : steps;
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
  Value condition = Node(file, node, b, inputs).input(0);
  if (!condition.getDefiningOp<nn::ConstantOp>())
    return takeBothBranches(inner, node, condition);
  return importBranch(std::move(inner), node,
                      holds(node, inputs[0]) ? "then_branch" : "else_branch");
}

NodeImporter::Values NodeImporter::importBranch(Scope inner, const NodeProto &node,
                                                const char *name) {
  const GraphProto &branch = subgraph(node, name);
  if (branch.output_size() != node.output_size())
    throw Error("its ", name, " has another number of outputs");
  defineInitializers(inner, branch);
  return importSubgraph(inner, branch);
}

NodeImporter::Values NodeImporter::takeBothBranches(Scope &scope, const NodeProto &node,
                                                    Value condition) {
  if (nn::sizeOf(condition) != 1 || sizes.isRolling)
    throw Error("its condition must have one element, and be the same in all steps of a loop");
  Location location = b.location;
  std::string name = scope.caller;
  Value holds = b.cast(b.reshape(condition, {}), b.builder.getI1Type());
  auto import = [&](const char *branch, Value isTaken) {
    Operation *last = &b.builder.getInsertionBlock()->back();
    Values results = importBranch(scope.nested(), node, branch);
    confineBranch(last, isTaken);
    b.location = location;
    return results;
  };
  Values first = import("then_branch", holds),
         second = import("else_branch", b.compare(nn::Predicate::Eq, holds, 0));
  sizes.node = name;
  for (auto [own, other] : llvm::zip_equal(first, second))
    own = chooseBetween(sizes, holds, own, other);
  return first;
}

void NodeImporter::countUnrolledNode() {
  if (isUnrolling && ++unrolledNodes > kMostUnrolledNodes)
    throw Error("the model's loops unroll to more than ", kMostUnrolledNodes, " nodes");
}

NodeImporter::Values NodeImporter::importIteration(Scope &inner, const NodeProto &node,
                                                   std::optional<int64_t> number,
                                                   const Values &arguments) {
  const GraphProto &body = subgraph(node, "body");
  llvm::SaveAndRestore location(b.location);
  countUnrolledNode();
  Scope iteration = inner.nested();
  iteration.depth = inner.depth;
  if (!inner.hidesNames)
    iteration.caller = inner.nameFor(node) + (number ? concat("/", *number) : "");
  for (auto [input, value] : llvm::zip_equal(body.input(), arguments))
    define(iteration, input.name(), value);
  llvm::SaveAndRestore rolls(sizes.isRolling, sizes.isRolling || !number);
  Values results = importSubgraph(iteration, body);
  if (llvm::any_of(results, [](const GraphValue &x) { return !x.counts.empty(); }))
    throw Error("its body gives a tensor whose size depends on the data");
  return results;
}

/// Gathers the entries of the results of a loop that is unrolled.
static void appendEntries(nn::Builder &b, std::vector<SmallVector<Value>> &lists,
                          ArrayRef<GraphValue> entries) {
  for (auto [list, entry] : llvm::zip_equal(lists, entries)) {
    if (!entry.tensor)
      throw Error("its scan outputs must be tensors");
    list.push_back(insertAxis(b, entry.tensor, 0));
  }
}

NodeImporter::Values NodeImporter::unrollLoop(Scope &inner, const NodeProto &node,
                                              const Values &inputs, int64_t most) {
  Node loop(file, node, b, inputs);
  bool hasCondition = loop.hasInput(1);
  size_t firstScanned = inputs.size() - 1;
  // As the body gives them: the condition, the carried values, and an entry of each scan output.
  Values state(inputs.begin() + 1, inputs.end());
  if (!hasCondition)
    state[0] = {.tensor = b.full({}, b.builder.getI1Type(), 1)};
  std::vector<SmallVector<Value>> scanned(node.output_size() + 1 - firstScanned);
  int64_t done = 0;
  for (; done < most && holds(node, state[0]); ++done) {
    state.resize(firstScanned);
    state.insert(state.begin(), {b.full({}, b.builder.getI64Type(), static_cast<double>(done))});
    state = importIteration(inner, node, done, state);
    appendEntries(b, scanned, ArrayRef(state).drop_front(firstScanned));
  }
  // The specification runs such a loop to its count, and ONNX Runtime stops it.
  if (!hasCondition && done < most)
    throw Error("its body ends it early though it has no condition, on which implementations of "
                "ONNX disagree");
  if (done == 0 && !scanned.empty())
    throw Error("it never runs, so the shapes of its scan outputs are not known");
  for (auto [entries, output] : llvm::zip(scanned, llvm::drop_begin(state, firstScanned)))
    output.tensor = loop.call("Concat", entries, {{"axis", int64_t{0}}});
  return {state.begin() + 1, state.end()};
}

NodeImporter::Values NodeImporter::importLoop(Scope inner, const NodeProto &node,
                                              const Values &inputs) {
  const GraphProto &body = subgraph(node, "body");
  int carriedCount = node.input_size() - kFirstCarried;
  if (carriedCount < 0 || body.input_size() != node.input_size() ||
      body.output_size() != 1 + node.output_size() || node.output_size() < carriedCount)
    throw Error("its inputs and outputs do not match those of its body");
  Node loop(file, node, b, inputs);
  int64_t most = loop.hasInput(0) ? loop.knownInteger(0) : std::numeric_limits<int64_t>::max();
  llvm::SaveAndRestore unrolling(isUnrolling, true);
  defineInitializers(inner, body);
  if (most < 1 || !llvm::isInt<32>(most) || (loop.hasInput(1) && !holds(node, inputs[1])))
    return unrollLoop(inner, node, inputs, most);

  // A list that the body only appends to is one more result. `order` has the carried ones first.
  auto isList = [&](int output) {
    return output < carriedCount && inputs[kFirstCarried + output].sequence &&
           onlyAppends(body, kFirstCarried + output);
  };
  auto order = llvm::to_vector(llvm::seq(node.output_size()));
  auto *firstResult = std::stable_partition(order.begin(), order.end(), [&](int output) {
    return output < carriedCount && !isList(output);
  });
  Values carried;
  for (int output : llvm::make_range(order.begin(), firstResult))
    carried.push_back(inputs[kFirstCarried + output]);
  auto step = [&](ArrayRef<GraphValue> values, ArrayRef<GraphValue> number) {
    Values arguments(inputs.size(), {.sequence = SmallVector<Value, 0>()}), results;
    arguments[0] = number.front();
    arguments[1] = {b.full({}, b.builder.getI1Type(), 1)};
    for (auto [output, value] : llvm::zip(order, values))
      arguments[kFirstCarried + output] = value;
    Values given = importIteration(inner, node, std::nullopt, arguments);
    if (!holds(node, given.front()))
      throw Error("it ends early");
    for (int output : order)
      if (GraphValue &result = results.emplace_back(given[1 + output]);
          isList(output) && result.sequence)
        result = {.tensor = result.sequence->front(), .element = result.element};
    return results;
  };
  GraphValue numbers{b.positions(most, 0, b.builder.getI64Type())};
  std::optional<Values> rolled = rollLoop(b, most, carried, numbers, step);
  if (!rolled)
    return unrollLoop(inner, node, inputs, most);

  Values outputs(order.size());
  for (auto [output, result] : llvm::zip_equal(order, *rolled))
    if (outputs[output] = result; isList(output)) {
      SmallVector<Value, 0> list = inputs[kFirstCarried + output].sequence.value();
      for (int64_t entry = 0; entry < most; ++entry, countUnrolledNode())
        list.push_back(dropAxis(b, b.slice(result.tensor, 0, entry, 1), 0));
      outputs[output] = {.sequence = list, .element = result.element};
    }
  return outputs;
}

NodeImporter::Values NodeImporter::importScan(Scope inner, const NodeProto &node,
                                              const Values &inputs) {
  const GraphProto &body = subgraph(node, "body");
  Node scan(file, node, b, inputs);
  int64_t scanned = scan.integer("num_scan_inputs"), states = node.input_size() - scanned;
  if (inner.opsets.at("") < 9)
    throw Error("its form before opset 9 is not supported");
  if (scanned < 1 || states < 0 || body.input_size() != node.input_size() ||
      body.output_size() != node.output_size() || node.output_size() < states)
    throw Error("its inputs and outputs do not match those of its body");
  Values carried(inputs.begin(), inputs.begin() + states),
      sequences(inputs.begin() + states, inputs.end());
  for (auto [number, sequence, axis, direction] :
       llvm::enumerate(sequences, forEachSequence(scan, "scan_input_axes", scanned),
                       forEachSequence(scan, "scan_input_directions", scanned))) {
    Value tensor = scan.input(states + number);
    sequence.tensor =
        reversedIf(b, direction != 0, b.moveAxis(tensor, checkedAxis(axis, tensor), 0));
    if (nn::shapeOf(sequence.tensor).front() != nn::shapeOf(sequences.front().tensor).front() ||
        nn::shapeOf(sequence.tensor).front() == 0)
      throw Error("its scan inputs need one length, other than 0");
  }
  int64_t steps = nn::shapeOf(sequences.front().tensor).front();
  llvm::SaveAndRestore unrolling(isUnrolling, true);
  defineInitializers(inner, body);

  std::optional<int64_t> number;
  auto step = [&](ArrayRef<GraphValue> values, ArrayRef<GraphValue> entries) {
    Values arguments(values);
    llvm::append_range(arguments, entries);
    return importIteration(inner, node, number, arguments);
  };
  std::optional<Values> outputs = rollLoop(b, steps, carried, sequences, step);
  if (!outputs) {
    std::vector<SmallVector<Value>> lists(node.output_size() - states);
    for (int64_t done = 0; done < steps; ++done) {
      Values entries = sequences;
      for (GraphValue &entry : entries)
        entry.tensor = dropAxis(b, b.slice(entry.tensor, 0, done, 1), 0);
      number = done;
      carried = step(ArrayRef(carried).take_front(states), entries);
      appendEntries(b, lists, ArrayRef(carried).drop_front(states));
    }
    for (auto [list, output] : llvm::zip(lists, llvm::drop_begin(carried, states)))
      output.tensor = scan.call("Concat", list, {{"axis", int64_t{0}}});
    outputs = carried;
  }
  size_t results = node.output_size() - states;
  for (auto [output, axis, direction] : llvm::zip(
           llvm::drop_begin(*outputs, states), forEachSequence(scan, "scan_output_axes", results),
           forEachSequence(scan, "scan_output_directions", results)))
    output.tensor = b.moveAxis(reversedIf(b, direction != 0, output.tensor), 0,
                               checkedAxis(axis, output.tensor));
  return *outputs;
}

} // namespace gpipe
