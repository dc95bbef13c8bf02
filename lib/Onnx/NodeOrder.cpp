#include "Onnx/NodeOrder.h"

#include "formats/Error.h"

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringMap.h"

#include <queue>

namespace gpipe {
namespace {

/// Subgraphs read the enclosing graph's names without listing them. Protobuf bounds their depth.
void forEachRead(const onnx::NodeProto &node, llvm::function_ref<void(const std::string &)> visit) {
  for (const std::string &input : node.input())
    visit(input);
  for (const onnx::AttributeProto &attribute : node.attribute()) {
    llvm::StringMap<bool> local;
    for (const onnx::ValueInfoProto &input : attribute.g().input())
      local[input.name()] = true;
    for (const onnx::TensorProto &tensor : attribute.g().initializer())
      local[tensor.name()] = true;
    for (const onnx::NodeProto &inner : attribute.g().node())
      for (const std::string &output : inner.output())
        local[output] = true;
    auto visitOuter = [&](const std::string &name) {
      if (!local.contains(name))
        visit(name);
    };
    for (const onnx::NodeProto &inner : attribute.g().node())
      forEachRead(inner, visitOuter);
    for (const onnx::ValueInfoProto &output : attribute.g().output())
      visitOuter(output.name());
  }
}

} // namespace

std::string nameOf(const onnx::NodeProto &node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
}

std::vector<const onnx::NodeProto *> sortNodes(const NodeProtos &nodes,
                                               llvm::ArrayRef<std::string> outputs) {
  llvm::StringMap<int> producers;
  for (int index = 0; index < nodes.size(); ++index)
    for (const std::string &output : nodes[index].output())
      if (!output.empty() && !producers.try_emplace(output, index).second)
        throw Error("two nodes produce ", quote(output));

  std::vector<std::vector<int>> consumers(nodes.size());
  std::vector<int> waitingFor(nodes.size()), needed;
  std::vector<bool> isNeeded(nodes.size());
  auto need = [&](const std::string &name) {
    auto producer = producers.find(name);
    if (producer != producers.end() && !isNeeded[producer->second]) {
      isNeeded[producer->second] = true;
      needed.push_back(producer->second);
    }
    return producer == producers.end() ? -1 : producer->second;
  };
  for (const std::string &output : outputs)
    need(output);

  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  while (!needed.empty()) {
    int index = needed.back();
    needed.pop_back();
    forEachRead(nodes[index], [&](const std::string &name) {
      if (int producer = need(name); producer >= 0) {
        consumers[producer].push_back(index);
        ++waitingFor[index];
      }
    });
    if (waitingFor[index] == 0)
      ready.push(index);
  }

  std::vector<const onnx::NodeProto *> order;
  while (!ready.empty()) {
    int index = ready.top();
    ready.pop();
    order.push_back(&nodes[index]);
    for (int consumer : consumers[index])
      if (--waitingFor[consumer] == 0)
        ready.push(consumer);
  }
  for (int index = 0; index < nodes.size(); ++index)
    if (waitingFor[index] > 0)
      throw Error("the graph has a cycle, which node ", quote(nameOf(nodes[index])), " depends on");
  return order;
}

} // namespace gpipe
