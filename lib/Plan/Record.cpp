#include "Plan/Record.h"

#include "Passes.h"
#include "Plan/Reasons.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace gpipe {
namespace {

Attribute costsByRank(Operation *op, const KernelGraph::Kernel &kernel, const Ranks &ranks) {
  return DenseF64ArrayAttr::get(op->getContext(), llvm::map_to_vector(ranks.kinds, [&](int kind) {
                                  return kernel.time[kind];
                                }));
}

/// Returns the buffers that are really computed again.
SmallVector<int64_t> markLaunches(pipe::ProgramOp program, const KernelGraph &graph,
                                  const Ranks &ranks, const Plan &plan) {
  const Assignment &assignment = plan.assignment;
  SmallVector<int64_t> recomputed;
  size_t number = 0;
  for (Operation &op : *program.getBody()) {
    auto output = dyn_cast<pipe::OutputOp>(op);
    number += output && output.getPhase() == nn::Phase::Forward ? 1 : 0;
    auto launch = dyn_cast<pipe::LaunchOp>(op);
    if (!launch)
      continue;
    const KernelGraph::Kernel &kernel = graph.kernels[number];
    int chunk = kernel.unit < 0 ? -1 : assignment.chunkOf[kernel.unit];
    if (chunk < 0) {
      launch.setCostUs(APFloat(kernel.time.front()));
      if (kernel.time.size() > 1)
        launch->setAttr(kCostsByRank, costsByRank(launch, kernel, ranks));
    } else {
      int rank = assignment.form.placement[chunk];
      launch.setRank(rank);
      launch.setCostUs(APFloat(kernel.time[ranks.kinds[rank]]));
      if (chunk != rank)
        launch.setChunk(chunk);
    }
    if (plan.runOf[number] == RunKind::WeightGradient)
      launch.setFragment(pipe::FragmentKind::WeightGradient);
    if (plan.runsAgain[number]) {
      SmallVector<int> recomputes;
      for (auto [result, buffer] : llvm::enumerate(kernel.results))
        if (assignment.recomputed[buffer]) {
          recomputes.push_back(static_cast<int>(result));
          recomputed.push_back(buffer);
        }
      launch.setRecomputes(recomputes);
    }
    ++number;
  }
  return recomputed;
}

} // namespace

void recordPlan(pipe::ProgramOp program, const KernelGraph &graph, const Ranks &ranks,
                const Plan &plan) {
  mlir::Builder builder(program.getContext());
  SmallVector<int64_t> recomputed = markLaunches(program, graph, ranks, plan);
  SmallVector<StringRef> devices;
  for (int rank = 0; rank < ranks.size(); ++rank)
    devices.push_back(ranks.device(rank).name);
  SmallVector<Attribute> links;
  for (auto [source, target] : plan.links) {
    Link link = ranks.link(source, target);
    links.push_back(builder.getDenseF64ArrayAttr(
        {double(source), double(target), link.latencyUs, link.bytesPerUs}));
  }

  program.setRanks(ranks.size());
  if (ranks.replicas.count > 1) {
    program.setReplicas(ranks.replicas.count);
    program.setReplicasAdjacent(ranks.replicas.adjacent);
    program.setShardsOptimizer(ranks.replicas.shardOptimizer && graph.trains);
    program.setReducesInBf16(ranks.replicas.reduceInBf16 && graph.trains);
    program.setCollectiveUs(plan.collectiveUs);
  }
  program.setDevicesAttr(builder.getStrArrayAttr(devices));
  program.setMemoryBytes(ranks.memory);
  program.setLinksAttr(builder.getArrayAttr(links));
  program.setPlacement(plan.assignment.form.placement);
  program.setKernelChunks(plan.assignment.chunkOf);
  program.setSchedule(plan.name);
  program.setActions(formatScheduleCsv(plan.schedule));
  program.setRecompute(nameOf(plan.assignment.recompute));
  if (plan.assignment.recompute == Recompute::Auto && !recomputed.empty())
    program.setRecomputed(recomputed);
  program.setStepUs(APFloat(plan.stepUs));
  program.setBottleneckUs(APFloat(plan.bottleneckUs));
  program.setLowerBoundUs(APFloat(plan.lowerBoundUs));
}

void recordSearch(pipe::ProgramOp program, const PlanSearch &search, const std::string &seating) {
  mlir::Builder builder(program.getContext());
  SmallVector<Attribute> candidates;
  for (const PlanSearch::Candidate &candidate : search.candidates) {
    if (candidate.isBound)
      continue;
    NamedAttrList fields;
    fields.set("schedule", builder.getStringAttr(candidate.schedule));
    fields.set("recompute", builder.getStringAttr(nameOf(candidate.recompute)));
    fields.set("micro_batch_size", builder.getI64IntegerAttr(candidate.microBatchSize));
    if (candidate.stepUs)
      fields.set("step_us", builder.getF64FloatAttr(*candidate.stepUs));
    candidates.push_back(fields.getDictionary(program.getContext()));
  }
  program.setCandidatesAttr(builder.getArrayAttr(candidates));
  std::vector<std::string> reasons = explainChoice(
      search, static_cast<int64_t>(program.getMicroBatchSize()), program.getReplicaCount());
  if (!seating.empty())
    reasons.push_back(seating);
  program.setReasonsAttr(builder.getStrArrayAttr(llvm::to_vector_of<StringRef>(reasons)));
}

} // namespace gpipe
