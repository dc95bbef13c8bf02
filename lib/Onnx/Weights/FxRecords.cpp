#include "Onnx/Weights/FxRecords.h"

#include "Onnx/GpipeDomain.h"
#include "Onnx/GraphIndex.h"
#include "formats/Error.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"

namespace gpipe {
namespace {

using llvm::StringRef;
using onnx::NodeProto;

constexpr const char *kCallKey = "pkg.torch.onnx.fx_node";

/// As in "detach" or "detach_3".
bool namesDetach(StringRef name) {
  return name.consume_front("detach") &&
         name.drop_while([](char c) { return c == '_' || llvm::isDigit(c); }).empty();
}

/// Matches a call's arguments with what its nodes read from outside it.
class DetachFinder {
public:
  explicit DetachFinder(const onnx::GraphProto &graph) : tensors(moduleTensors(graph)) {
    for (const onnx::TensorProto &tensor : graph.initializer())
      stored.insert(tensor.name());
    for (const onnx::ValueInfoProto &input : graph.input())
      values.insert(input.name());
    for (const NodeProto &node : graph.node())
      (node.op_type() == "Constant" ? stored : values).insert_range(node.output());
    for (const auto &entry : tensors)
      if (stored.contains(entry.second.name))
        values.insert(entry.second.name);
  }

  void visit(llvm::ArrayRef<const NodeProto *> nodes, DetachedInputs &found) const {
    llvm::SmallVector<std::string> arguments = FxCall(*nodes.front()).arguments;
    for (std::string &argument : arguments)
      if (auto tensor = tensors.find(argument); tensor != tensors.end())
        argument = tensor->second.name;
    auto isGone = [&](StringRef argument) { return !values.contains(argument); };
    auto isLostDetach = [&](StringRef argument) {
      return isGone(argument) && namesDetach(argument);
    };
    if (llvm::none_of(arguments, isLostDetach))
      return;

    llvm::SmallVector<NodeInput> reads = outsideReads(nodes);
    auto nameOfRead = [](NodeInput read) { return read.node->input(read.index); };
    auto fits = [&](StringRef argument, NodeInput read) {
      return isGone(argument) || argument == nameOfRead(read);
    };
    if (std::ranges::equal(arguments, reads, fits)) {
      for (auto [argument, read] : llvm::zip(arguments, reads))
        if (isLostDetach(argument))
          found[read.node].push_back(read.index);
      return;
    }
    llvm::erase_if(reads,
                   [&](NodeInput read) { return llvm::is_contained(arguments, nameOfRead(read)); });
    // Sizes and folded weights are gone too, but no input here stands for them.
    auto isRival = [&](StringRef argument) {
      return isGone(argument) && !namesDetach(argument) && !argument.starts_with("sym_") &&
             llvm::none_of(tensors,
                           [&](const auto &entry) { return entry.second.name == argument; });
    };
    if (reads.size() > 1 && llvm::any_of(arguments, isRival))
      throw Error("node ", quote(nameOf(*nodes.front())),
                  " reads a detached tensor, and the file does not show which; export the model "
                  "with optimize=False");
    for (NodeInput read : reads)
      found[read.node].push_back(read.index);
  }

private:
  llvm::SmallVector<NodeInput> outsideReads(llvm::ArrayRef<const NodeProto *> nodes) const {
    llvm::StringSet<> own;
    llvm::SmallVector<NodeInput> reads;
    for (const NodeProto *node : nodes) {
      for (int index = 0; index < node->input_size(); ++index)
        if (values.contains(node->input(index)) && !own.contains(node->input(index)))
          reads.push_back({node, index});
      own.insert_range(node->output());
    }
    return reads;
  }

  llvm::StringMap<ModuleTensor> tensors;
  /// The constants, and all that may have a gradient.
  llvm::StringSet<> stored, values;
};

} // namespace

llvm::StringMap<ModuleTensor> moduleTensors(const onnx::GraphProto &graph) {
  llvm::StringMap<ModuleTensor> tensors;
  std::string signature = metadataOf(graph, "pkg.torch.export.ExportedProgram.graph_signature");
  for (StringRef line : llvm::split(signature, '\n')) {
    // As in "p_fc_weight: PARAMETER target='fc.weight'".
    auto [placeholder, rest] = line.split(": ");
    auto [kind, target] = rest.split(" target='");
    if (kind == "PARAMETER" || kind == "BUFFER")
      tensors[placeholder] = {target.split('\'').first.str(), kind.str()};
  }
  return tensors;
}

/// A record reads "%sum : [...] = call_function[target=OP](args = (%x, %y), kwargs = {})".
FxCall::FxCall(const NodeProto &node) {
  std::string record = metadataOf(node, kCallKey);
  auto [head, tail] = StringRef(record).split("[target=");
  name = head.ltrim('%').split(' ').first;
  target = tail.split(']').first;
  for (StringRef piece : llvm::drop_begin(llvm::split(tail, '%')))
    arguments.emplace_back(piece.take_while([](char c) { return llvm::isAlnum(c) || c == '_'; }));
}

DetachedInputs findDetachedInputs(const onnx::GraphProto &graph) {
  DetachedInputs found;
  llvm::MapVector<std::string, llvm::SmallVector<const NodeProto *>,
                  std::map<std::string, unsigned>>
      calls;
  for (const NodeProto &node : graph.node()) {
    if (!StringRef(metadataOf(node, kCallKey)).contains("detach"))
      continue;
    FxCall call(node);
    if (StringRef(call.target).contains("aten.detach") && node.input_size() > 0)
      found[&node].push_back(0);
    else
      calls[call.name].push_back(&node);
  }
  if (!calls.empty())
    for (DetachFinder finder(graph); const auto &[name, nodes] : calls)
      finder.visit(nodes, found);
  return found;
}

} // namespace gpipe
