#include "Onnx/GraphIndex.h"

#include "llvm/ADT/STLExtras.h"

using llvm::SmallVector;
using llvm::StringRef;
using onnx::NodeProto;

namespace gpipe {
namespace {

constexpr int kLongestChain = 16;
constexpr size_t kMostNamesSearched = 128;

bool onlyMoves(NodeInput use) {
  return use.index == 0 &&
         isOneOf(use.node, {"Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten",
                            "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Gather"});
}

} // namespace

bool isOneOf(const NodeProto *node, std::initializer_list<StringRef> ops) {
  return node && llvm::is_contained(ops, node->op_type());
}

int64_t integerAttribute(const onnx::NodeProto &node, llvm::StringRef name, int64_t fallback) {
  for (const onnx::AttributeProto &attribute : node.attribute())
    if (attribute.name() == name)
      return attribute.i();
  return fallback;
}

bool hasFurtherOutputs(const NodeProto &node) {
  return llvm::count(node.output(), "") + 1 < node.output_size();
}

GraphIndex::GraphIndex(const onnx::GraphProto &graph) { add(graph); }

void GraphIndex::add(const onnx::GraphProto &graph) {
  llvm::append_range(initializers, llvm::make_pointer_range(graph.initializer()));
  for (const NodeProto &node : graph.node()) {
    nodes.push_back(&node);
    for (int index = 0; index < node.input_size(); ++index)
      if (!node.input(index).empty())
        uses[node.input(index)].push_back({&node, index});
    for (const std::string &output : node.output())
      if (!output.empty())
        producers[output] = &node;
    for (const onnx::AttributeProto &attribute : node.attribute())
      if (attribute.has_g())
        add(attribute.g());
  }
}

StringRef GraphIndex::source(StringRef name) const {
  for (int step = 0; step < kLongestChain && onlyMoves({producers.lookup(name), 0}); ++step)
    name = inputOf(producers.lookup(name), 0);
  return name;
}

const NodeProto *GraphIndex::producer(StringRef name) const {
  return producers.lookup(source(name));
}

SmallVector<NodeInput> GraphIndex::search(StringRef name,
                                          llvm::function_ref<bool(NodeInput)> goesOn) const {
  SmallVector<NodeInput> ends;
  SmallVector<StringRef> names{name};
  for (size_t next = 0; next < std::min(names.size(), kMostNamesSearched); ++next) {
    auto found = uses.find(names[next]);
    if (found == uses.end())
      continue;
    // The first name's uses all count, and of the others' only enough to tell what it is.
    for (NodeInput use : llvm::ArrayRef<NodeInput>(found->second)
                             .take_front(next == 0 ? found->second.size() : kMostNamesSearched))
      if (goesOn(use) && use.node->output_size() > 0)
        names.push_back(use.node->output(0));
      else
        ends.push_back(use);
  }
  return ends;
}

SmallVector<NodeInput> GraphIndex::readers(StringRef name) const { return search(name, onlyMoves); }

bool GraphIndex::reaches(StringRef name, std::initializer_list<StringRef> steps,
                         std::initializer_list<StringRef> goals) const {
  auto goesOn = [&](NodeInput use) { return onlyMoves(use) || isOneOf(use.node, steps); };
  return llvm::any_of(search(name, goesOn),
                      [&](NodeInput end) { return isOneOf(end.node, goals); });
}

} // namespace gpipe
