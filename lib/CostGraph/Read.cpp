#include "CostGraph/ProfiledGraph.h"
#include "Solver/Hypergraph.h"
#include "Support/Format.h"
#include "Support/JsonFields.h"
#include "formats/Error.h"

#include <cmath>
#include <map>

namespace gpipe {
namespace {

/// Sums of these stay exact, or at least finite.
constexpr int64_t kLargestWhole = int64_t{1} << 53;
constexpr double kLongestTime = 1e30;

template <typename Value>
Value require(const JsonFields &fields, const char *key, std::optional<Value> value) {
  if (!value)
    fields.fail(concat(quote(key), " is missing"));
  return *value;
}

int64_t readId(JsonFields &fields, const char *key) {
  return require(fields, key, fields.integer(key, -kLargestWhole, kLargestWhole));
}

double readAmount(JsonFields &fields, const char *key, double most) {
  return require(fields, key, fields.number(key, 0, most));
}

bool readFlag(JsonFields &fields, const char *key) {
  const nlohmann::json *flag = fields.find(key);
  if (!flag || *flag == false || *flag == 0)
    return false;
  if (*flag != true && *flag != 1)
    fields.fail(concat(quote(key), " must be true or false"));
  return true;
}

class Reader {
public:
  ProfiledGraph read(JsonFields &file) {
    graph.stages = file.integer("maxFPGAs", 1, kLargestWhole);
    if (std::optional<double> memory = file.number("maxSizePerFPGA", 0, HUGE_VAL))
      graph.memory = static_cast<int64_t>(std::min<double>(*memory, kLargestWhole));
    for (const char *key : {"nodes", "edges"})
      if (!file.find(key))
        file.fail(concat(quote(key), " is missing"));
    for (JsonFields &node : file.objects("nodes"))
      readNode(node);
    if (*file.find("edges") != nlohmann::json::array())
      for (JsonFields &edge : file.objects("edges"))
        readEdge(edge);
    rejectCycles(file);
    addOrder();
    return std::move(graph);
  }

private:
  void readNode(JsonFields &fields) {
    int node = static_cast<int>(graph.labels.size());
    int64_t id = readId(fields, "id");
    if (!nodeOfId.emplace(id, node).second)
      fields.fail(concat("an earlier node has the id ", id, " too"));
    const nlohmann::json *name = fields.find("name");
    graph.labels.push_back({id, name && name->is_string() ? name->get<std::string>() : "",
                            readFlag(fields, "isBackwardNode")});

    auto bytes = static_cast<int64_t>(std::ceil(readAmount(fields, "size", kLargestWhole)));
    totalBytes += bytes;
    if (totalBytes > kLargestWhole)
      fields.fail(concat("the nodes' sizes add up to more than ", formatSize(kLargestWhole)));
    graph.costs.nodes.push_back({{readAmount(fields, "fpgaLatency", kLongestTime)}, bytes});
    graph.costs.tensors.push_back({.producer = node});
    if (const nlohmann::json *colour = fields.find("colorClass"); colour && !colour->is_null())
      classes[readId(fields, "colorClass")].push_back(node);
  }

  int readEnd(JsonFields &fields, const char *key) {
    int64_t id = readId(fields, key);
    auto found = nodeOfId.find(id);
    if (found == nodeOfId.end())
      fields.fail(concat(quote(key), " is ", id, ", but no node has that id"));
    return found->second;
  }

  void readEdge(JsonFields &fields) {
    int source = readEnd(fields, "sourceId"), destination = readEnd(fields, "destId");
    double cost = readAmount(fields, "cost", kLongestTime);
    if (source == destination)
      fields.fail(concat("it makes a cycle, from ", graph.describe(source), " to itself"));
    CostGraph::Tensor &output = graph.costs.tensors[source];
    if (!output.consumers.empty() && std::abs(output.bytes - cost) > solver::kTolerance * cost)
      fields.fail(concat("it costs ", cost, ", but an earlier edge from ", graph.describe(source),
                         " costs ", output.bytes, "; all edges from one node carry one output"));
    output.consumers.push_back(destination);
    output.bytes = cost;
  }

  /// While every edge still orders.
  void rejectCycles(const JsonFields &file) const {
    std::vector<int> leaderOf = solver::findInseparable(graph.costs);
    for (int node = 0; node < std::ssize(leaderOf); ++node)
      if (leaderOf[node] != node)
        file.fail(concat("the edges make a cycle through ", graph.describe(leaderOf[node]), " and ",
                         graph.describe(node)));
  }

  /// Only edges between forward nodes order the stages. A ring keeps a class together.
  void addOrder() {
    std::vector<CostGraph::Tensor> &tensors = graph.costs.tensors;
    auto isBackward = [&](int node) { return graph.labels[node].isBackward; };
    for (int node = 0; node < std::ssize(graph.labels); ++node) {
      tensors[node].orders = false;
      if (isBackward(node))
        continue;
      std::vector<int> forward = tensors[node].consumers;
      std::erase_if(forward, isBackward);
      tensors.push_back({node, std::move(forward)});
    }
    for (const auto &[colour, members] : classes)
      for (size_t index = 0; index < members.size(); ++index)
        tensors.push_back({members[index], {members[(index + 1) % members.size()]}});
  }

  ProfiledGraph graph;
  std::map<int64_t, int> nodeOfId;
  std::map<int64_t, std::vector<int>> classes;
  int64_t totalBytes = 0;
};

} // namespace

std::string ProfiledGraph::describe(int node) const {
  const Label &label = labels[node];
  return concat("node ", label.id, label.name.empty() ? "" : " (" + quoteName(label.name) + ")");
}

ProfiledGraph readProfiledGraph(std::string_view text, const std::string &fileName) {
  nlohmann::json json = parseJson(text, fileName);
  JsonFields file(json, quote(fileName));
  return Reader().read(file);
}

} // namespace gpipe
