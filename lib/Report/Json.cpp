// Writes a plan for scripts, and for `--from-plan`. Within a version, keys are only ever added.

#include "formats/Error.h"
#include "gpipe/Report/Plan.h"

#include "llvm/Support/JSON.h"

namespace gpipe {
namespace {

class PlanWriter {
public:
  explicit PlanWriter(llvm::raw_ostream &os) : json(os, 2) {}

  void write(const PlanSummary &plan, llvm::ArrayRef<Alternative> alternatives) {
    json.object([&] {
      json.attribute("version", kPlanVersion);
      writeOutline(plan);
      objects("stages", plan.stages, [&](const auto &stage) { writeStage(stage); });
      texts("trained", plan.trained.names);
      texts("frozen", plan.frozen.names);
      texts("running_statistics", plan.runningStatistics.names);
      texts("notes", plan.notes);
      if (!plan.arguments.empty())
        json.attribute("arguments", plan.arguments);
      texts("reasons", plan.reasons);
      objects("candidates", plan.candidates, [&](const auto &tried) { writeCandidate(tried); });
      if (alternatives.size() > 1)
        objects("comparison", alternatives, [&](const auto &other) { writeAlternative(other); });
      if (!plan.actions.empty())
        text("actions", plan.actions);
      integers("kernel_chunks", plan.kernelChunks);
      integers("recomputed", plan.recomputed);
    });
  }

private:
  void writeOutline(const PlanSummary &plan) {
    text("schedule", plan.schedule);
    if (!plan.recompute.empty())
      text("recompute", plan.recompute);
    json.attribute("replicas", plan.replicas);
    if (plan.replicas > 1) {
      json.attribute("replicas_adjacent", plan.replicasAdjacent);
      json.attribute("shard_optimizer", plan.shardsOptimizer);
      text("reduce_precision", plan.reducesInBf16 ? "bf16" : "f32");
    }
    json.attribute("batch", plan.batch);
    json.attribute("micro_batch_size", plan.microBatchSize);
    json.attribute("micro_batches", plan.microBatches);
    json.attribute("step_us", plan.stepUs);
    json.attribute("samples_per_second", plan.samplesPerSecond());
    json.attribute("bubble", plan.bubble);
    json.attribute("bottleneck_us", plan.bottleneckUs);
    json.attribute("lower_bound_us", plan.lowerBoundUs);
    json.attribute("gap", plan.gap());
  }

  void writeStage(const PlanSummary::Stage &stage) {
    text("device", stage.device);
    json.attribute("forward_us", stage.forwardUs);
    json.attribute("backward_us", stage.backwardUs);
    json.attribute("weight_gradient_us", stage.weightGradientUs);
    json.attribute("recompute_us", stage.recomputeUs);
    json.attribute("update_us", stage.updateUs);
    json.attribute("collective_us", stage.collectiveUs);
    json.attribute("peak_bytes", stage.memory.total());
    json.attribute("memory_bytes", stage.capBytes);
    json.attribute("weight_bytes", stage.memory.weights);
    json.attribute("gradient_bytes", stage.memory.gradients);
    json.attribute("optimizer_bytes", stage.memory.optimizerState);
    json.attribute("activation_bytes", stage.memory.activations);
    json.attribute("workspace_bytes", stage.memory.workspace);
    json.attribute("sent_bytes", stage.sentBytes);
    json.attribute("host_bytes", stage.hostBytes);
    json.attribute("launches", stage.launches);
    json.attribute("moved_bytes", stage.movedBytes);
    std::vector<std::string> nodes;
    for (const PlanSummary::Chunk &chunk : stage.chunks)
      llvm::append_range(nodes, chunk.nodes);
    texts("nodes", nodes);
    objects("chunks", stage.chunks, [&](const PlanSummary::Chunk &chunk) {
      json.attribute("number", chunk.number);
      text("modules", chunk.modules);
      // Whoever edits a plain pipeline should find each node in one place.
      if (stage.chunks.size() > 1)
        texts("nodes", chunk.nodes);
    });
  }

  void writeCandidate(const PlanSummary::Candidate &candidate) {
    text("schedule", candidate.schedule);
    text("recompute", candidate.recompute);
    json.attribute("micro_batch_size", candidate.microBatchSize);
    json.attribute("step_us", candidate.stepUs);
  }

  void writeAlternative(const Alternative &alternative) {
    text("devices", alternative.devices);
    if (alternative.pricePerHour > 0)
      json.attribute("price_per_hour", alternative.pricePerHour);
    if (std::optional<double> price = alternative.pricePerMillionSamples())
      json.attribute("price_per_million_samples", *price);
    if (alternative.plan)
      writeOutline(*alternative.plan);
    else
      text("failure", alternative.failure);
  }

  /// JSON cannot hold bytes that are not UTF-8, as a file's name may.
  static std::string valid(const std::string &text) {
    return llvm::json::isUTF8(text) ? text : llvm::json::fixUTF8(text);
  }

  void text(llvm::StringRef key, const std::string &value) { json.attribute(key, valid(value)); }

  void texts(llvm::StringRef key, llvm::ArrayRef<std::string> values) {
    json.attributeArray(key, [&] {
      for (const std::string &value : values)
        json.value(valid(value));
    });
  }

  /// On one line, since nobody reads them.
  template <typename Range>
  void integers(llvm::StringRef key, const Range &values) {
    json.attributeBegin(key);
    json.rawValue("[" + join(values, std::identity()) + "]");
    json.attributeEnd();
  }

  template <typename Range, typename Write>
  void objects(llvm::StringRef key, const Range &items, Write writeItem) {
    json.attributeArray(key, [&] {
      for (const auto &item : items)
        json.object([&] { writeItem(item); });
    });
  }

  llvm::json::OStream json;
};

} // namespace

std::string formatPlanAsJson(const PlanSummary &plan, llvm::ArrayRef<Alternative> alternatives) {
  std::string text;
  llvm::raw_string_ostream os(text);
  PlanWriter(os).write(plan, alternatives);
  return text + "\n";
}

} // namespace gpipe
