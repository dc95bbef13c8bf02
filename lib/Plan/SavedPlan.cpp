#include "Plan/SavedPlan.h"

#include "Support/Format.h"
#include "Support/JsonFields.h"
#include "Support/Options.h"
#include "Support/PlanVersion.h"
#include "formats/Error.h"
#include "formats/Files.h"

#include <cmath>

namespace gpipe {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int>::max();

/// Some tools write every number with a point.
bool isInteger(const nlohmann::json &item) {
  return item.is_number_integer() || (item.is_number() && std::abs(item.get<double>()) <= kLargest);
}

/// A list of strings or of integers, which is empty if it is missing.
template <typename Item>
std::vector<Item> listOf(JsonFields &fields, const std::string &key) {
  constexpr bool kIsText = std::is_same_v<Item, std::string>;
  const char *expected = kIsText ? "a name in quotes" : "a whole number";
  const nlohmann::json *list = fields.find(key);
  if (!list)
    return {};
  if (!list->is_array())
    fields.fail(concat(quote(key), " must be a list"));
  std::vector<Item> items;
  for (const nlohmann::json &item : *list) {
    // A number that `Item` cannot hold comes back as another.
    if (!(kIsText ? item.is_string() : isInteger(item)) || item != item.get<Item>())
      fields.fail(concat(key, "[", items.size(), "] must be ", expected));
    items.push_back(item.get<Item>());
  }
  return items;
}

void require(JsonFields &fields, const std::string &key) {
  if (!fields.find(key))
    fields.fail(concat(quote(key), " is missing"));
}

/// Keys that it does not know are predictions, or were added by a later gpipe.
class PlanReader {
public:
  SavedPlan read(JsonFields root) {
    require(root, "version");
    if (int64_t version = *root.integer("version", 1, kLargest); version > kPlanVersion)
      root.fail(concat("the plan has version ", version, ", and this gpipe reads version ",
                       kPlanVersion, "; upgrade to read it"));
    SavedPlan plan{.schedule = root.text("schedule").value_or(""),
                   .recompute = root.text("recompute").value_or(""),
                   .actions = root.text("actions").value_or(""),
                   .batch = root.integer("batch", 1, kLargest).value_or(0),
                   .microBatchSize = root.integer("micro_batch_size", 1, kLargest).value_or(0),
                   .kernelChunks = listOf<int>(root, "kernel_chunks"),
                   .recomputed = listOf<int64_t>(root, "recomputed"),
                   .replicas = static_cast<int>(root.integer("replicas", 1, kLargest).value_or(1)),
                   .replicasAdjacent = root.boolean("replicas_adjacent"),
                   .shardsOptimizer = root.boolean("shard_optimizer").value_or(false),
                   .reducePrecision = root.text("reduce_precision").value_or("f32"),
                   .tensorParallel =
                       static_cast<int>(root.integer("tensor_parallel", 1, kMostRanks).value_or(1)),
                   .contextParallel = static_cast<int>(
                       root.integer("context_parallel", 1, kMostRanks).value_or(1)),
                   .expertParallel =
                       static_cast<int>(root.integer("expert_parallel", 1, kMostRanks).value_or(1)),
                   .shardsWeights = root.boolean("shard_weights").value_or(false),
                   .splitsVocabulary = root.boolean("split_vocabulary").value_or(false)};
    if (plan.reducePrecision != "f32" && plan.reducePrecision != "bf16")
      root.fail("'reduce_precision' must be f32 or bf16");
    require(root, "stages");
    for (JsonFields &stage : root.objects("stages"))
      plan.stages.push_back(readStage(stage, plan.stages.size()));
    return plan;
  }

private:
  SavedPlan::Stage readStage(JsonFields &fields, size_t rank) {
    SavedPlan::Stage stage{.device = fields.text("device").value_or(""),
                           .memoryBytes =
                               fields.integer("memory_bytes", 0, int64_t{1} << 60U).value_or(0)};
    require(fields, "nodes");
    for (const std::string &node : listOf<std::string>(fields, "nodes")) {
      auto [entry, isNew] = rankOf.try_emplace(node, rank);
      if (entry->second != rank)
        fields.fail(concat("node ", quoteName(node), " is in two stages, ", entry->second, " and ",
                           rank, "; remove it from one"));
      if (isNew)
        stage.nodes.push_back(node);
    }

    std::set<std::string> unplaced(stage.nodes.begin(), stage.nodes.end());
    for (JsonFields &entry : fields.objects("chunks")) {
      require(entry, "number");
      SavedPlan::Stage::Chunk &chunk = stage.chunks.emplace_back();
      chunk.number = static_cast<int>(*entry.integer("number", 0, kLargest));
      if (!chunkNumbers.insert(chunk.number).second)
        entry.fail(concat("two chunks have the number ", chunk.number));
      for (const std::string &node : listOf<std::string>(entry, "nodes"))
        if (unplaced.erase(node))
          chunk.nodes.push_back(node);
    }
    if (stage.chunks.size() == 1)
      stage.chunks.front().nodes = stage.nodes;
    return stage;
  }

  std::unordered_map<std::string, size_t> rankOf;
  std::set<int> chunkNumbers;
};

} // namespace

SavedPlan readPlan(const fs::path &path) {
  nlohmann::json root = parseJson(mapFile(path).text(), printable(path.string()));
  return PlanReader().read({root, quoteName(path.string())});
}

} // namespace gpipe
