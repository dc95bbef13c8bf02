// Reads a plan out of the IR.

#include "Report/ModuleNames.h"
#include "Report/PlanSummary.h"
#include "Schedule/Timeline.h"
#include "Support/Findings.h"
#include "Support/Packing.h"

#include "llvm/ADT/StringSet.h"

#include <map>

using namespace mlir;

namespace gpipe {
namespace {

using pipe::FragmentKind;

std::vector<std::string> stringsOf(ArrayAttr list) {
  std::vector<std::string> items;
  if (list)
    for (StringRef item : list.getAsValueRange<StringAttr>())
      items.push_back(item.str());
  return items;
}

std::string stringOf(StringAttr text) { return text ? text.str() : ""; }

/// A library call and its gradients are of one kind.
StringRef kindOf(Operation *routine) {
  auto call = dyn_cast<pipe::LibraryOp>(routine);
  if (!call)
    return "fused kernels";
  StringRef function = call.getFunction();
  for (StringRef suffix : {"_grad", "_input", "_filter"})
    function.consume_back(suffix);
  return function;
}

/// By chunk. A node that spans a cut, or is repeated, counts for the first that computes part of
/// it.
struct ChunkNodes {
  ChunkNodes(pipe::ProgramOp program, const pipe::ProgramIndex &index) {
    for (auto [chunk, rank] : llvm::enumerate(program.getRanksOfChunks())) {
      all.emplace_back();
      onData.emplace_back();
      if (pipe::FragmentOp forward =
              index.fragment(rank, FragmentKind::Forward, static_cast<int>(chunk)))
        addFragment(forward);
    }
  }

  std::vector<std::vector<std::string>> all;
  /// Without those that compute from constants alone, whose place says nothing about the cuts.
  std::vector<std::vector<std::string>> onData;

private:
  void addFragment(pipe::FragmentOp forward) {
    DenseSet<Operation *> seesData;
    for (Operation &op : *forward.getBody()) {
      if (isa<nn::InputOp>(op) || llvm::any_of(op.getOperands(), [&](Value operand) {
            return isa<BlockArgument>(operand) || seesData.contains(operand.getDefiningOp());
          }))
        seesData.insert(&op);
      if (!isa<pipe::LaunchOp, pipe::OutputOp>(op))
        continue;
      for (StringRef node : nn::nodeNames(op.getLoc())) {
        if (!seen.insert(node).second)
          continue;
        all.back().push_back(node.str());
        if (seesData.contains(&op))
          onData.back().push_back(node.str());
      }
    }
  }

  DenseSet<StringRef> seen;
};

class Summarizer {
public:
  Summarizer(pipe::ProgramOp program, const NodeModules &modules)
      : program(program), index(program), routines(program->getParentOp()), nodes(program, index),
        names(nodes.onData, modules) {}

  PlanSummary summarize() && {
    addDecisions();
    for (pipe::RankOp rank : index.ranks)
      addRank(rank);
    addChunks();
    for (auto fragment : program.getOps<pipe::FragmentOp>()) {
      addTime(fragment);
      addLaunches(fragment);
      addResidents(fragment);
    }
    for (pipe::TransferOp transfer : index.transfers)
      plan.stages[transfer.getSource()].sentBytes +=
          transfer.getBytes() * (transfer.isPerStep() ? 1 : plan.microBatches);
    for (auto &[key, group] : groups)
      plan.ops.push_back(std::move(group));
    std::ranges::stable_sort(plan.ops, std::greater(), &PlanSummary::OpGroup::totalUs);
    addTimeline();
    addWeights();
    return std::move(plan);
  }

private:
  void addDecisions() {
    plan.trains = program.getSymName() == StringRef(names::kTrain);
    plan.schedule = program.getScheduleAttr().str();
    plan.recompute = stringOf(program.getRecomputeAttr());
    if (StringRef(plan.schedule).ends_with_insensitive(".csv"))
      plan.actions = stringOf(program.getActionsAttr());
    plan.batch = program.getBatchAttr().getInt();
    plan.microBatchSize = program.getMicroBatchSizeAttr().getInt();
    plan.microBatches = program.getMicroBatches();
    plan.replicas = program.getReplicaCount();
    plan.replicasAdjacent = program.getReplicasAdjacent();
    plan.shardsOptimizer = program.getShardsOptimizer();
    plan.reducesInBf16 = program.getReducesInBf16();
    plan.stepUs = program.getStepUsAttr().getValueAsDouble();
    plan.bottleneckUs = program.getBottleneckUsAttr().getValueAsDouble();
    plan.lowerBoundUs = program.getLowerBoundUsAttr().getValueAsDouble();
    plan.kernelChunks = program.getKernelChunks().value_or(ArrayRef<int>()).vec();
    plan.recomputed = program.getRecomputed().value_or(ArrayRef<int64_t>()).vec();
    plan.reasons = stringsOf(program.getReasonsAttr());
    plan.notes = finding(kNotes);
    if (ArrayAttr candidates = program.getCandidatesAttr())
      for (auto tried : candidates.getAsRange<DictionaryAttr>()) {
        auto step = tried.getAs<FloatAttr>("step_us");
        plan.candidates.push_back({stringOf(tried.getAs<StringAttr>("schedule")),
                                   stringOf(tried.getAs<StringAttr>("recompute")),
                                   tried.getAs<IntegerAttr>("micro_batch_size").getInt(),
                                   step ? std::optional(step.getValueAsDouble()) : std::nullopt});
      }
  }

  void addRank(pipe::RankOp rank) {
    PlanSummary::Stage &stage = plan.stages.emplace_back();
    ArrayAttr devices = program.getDevicesAttr();
    stage.device =
        stringOf(devices ? cast<StringAttr>(devices[rank.getRank()]) : program.getDeviceAttr());
    if (std::optional<ArrayRef<int64_t>> caps = program.getMemoryBytes())
      stage.capBytes = (*caps)[rank.getRank()];
    if (std::optional<ArrayRef<double>> times = program.getCollectiveUs())
      stage.collectiveUs = (*times)[rank.getRank()];
    stage.hostBytes = static_cast<int64_t>(rank.getHostBytes().value_or(0));
    stage.memory.gradients = static_cast<int64_t>(rank.getAccumulatorBytes().value_or(0));
    stage.memory.workspace = static_cast<int64_t>(rank.getWorkspaceBytes().value_or(0));
    // `addResidents` takes its share of this.
    stage.memory.activations = rank.getPeakBytes() - stage.memory.total();
    for (auto run : rank.getOps<pipe::RunOp>())
      ++runCounts[index.fragment(run)];
  }

  void addChunks() {
    bool mayBeLoss = plan.trains;
    std::vector<int> placement = program.getRanksOfChunks();
    for (int chunk : llvm::reverse(llvm::seq(static_cast<int>(placement.size())))) {
      mayBeLoss &= nodes.onData[chunk].empty();
      std::vector<PlanSummary::Chunk> &chunks = plan.stages[placement[chunk]].chunks;
      chunks.insert(chunks.begin(), {chunk, std::move(nodes.all[chunk]),
                                     mayBeLoss ? "(the loss)" : names.rangeOf(chunk)});
    }
  }

  /// A schedule may leave out a recomputation, so a micro-batch's time is the mean.
  void addTime(pipe::FragmentOp fragment) {
    PlanSummary::Stage &summary = plan.stages[fragment.getRank()];
    FragmentKind kind = fragment.getKind();
    if (kind == FragmentKind::Update) {
      summary.updateUs += fragment.getCostUs();
      return;
    }
    double us = fragment.getCostUs() * (static_cast<double>(runCounts.lookup(fragment)) /
                                        static_cast<double>(plan.microBatches));
    (kind == FragmentKind::Forward ? summary.forwardUs : summary.backwardUs) += us;
    if (kind == FragmentKind::WeightGradient)
      summary.weightGradientUs += us;
    if (kind == FragmentKind::Recompute)
      summary.recomputeUs += us;
    for (auto launch : fragment.getOps<pipe::LaunchOp>())
      if (FloatAttr cost = launch.getCostUsAttr();
          cost && launch.getFragment() == FragmentKind::Backward)
        summary.recomputeUs += cost.getValueAsDouble();
  }

  void addLaunches(pipe::FragmentOp fragment) {
    PlanSummary::Stage &summary = plan.stages[fragment.getRank()];
    int64_t runs = runCounts.lookup(fragment);
    for (auto launch : fragment.getOps<pipe::LaunchOp>()) {
      auto routine = routines.lookup<pipe::Routine>(launch.getRoutineAttr().getAttr());
      summary.launches += launch.getJoins() ? 0 : runs;
      summary.movedBytes += runs * static_cast<int64_t>(routine.getWork().bytes);

      FloatAttr cost = launch.getCostUsAttr();
      double us = cost ? static_cast<double>(runs) * cost.getValueAsDouble() : 0;
      PlanSummary::OpGroup &group = groupOf(launch, fragment.getKind(), kindOf(routine));
      group.launches += runs;
      if (fragment.getKind() == FragmentKind::Update)
        group.updateUs += us;
      else
        (fragment.getKind() == FragmentKind::Forward ? group.forwardUs : group.backwardUs) += us;
    }
  }

  /// A launch goes by its last node, since views of its operands come first.
  PlanSummary::OpGroup &groupOf(pipe::LaunchOp launch, FragmentKind fragment, StringRef kind) {
    SmallVector<StringRef> launchNodes = nn::nodeNames(launch.getLoc());
    std::string module = "(the optimizer)";
    if (fragment != FragmentKind::Update)
      module = launchNodes.empty() ? "(the loss, and others outside the graph)"
                                   : names.patternOf(launchNodes.back());
    return groups.try_emplace({module, kind}, PlanSummary::OpGroup{module, kind.str()})
        .first->second;
  }

  /// All of a rank's fragments share one copy of each weight and constant.
  void addResidents(pipe::FragmentOp fragment) {
    PlanSummary::Memory &memory = plan.stages[fragment.getRank()].memory;
    for (Operation &op : *fragment.getBody()) {
      if (!isa<nn::WeightOp, nn::ConstantOp>(op))
        continue;
      std::optional<pipe::Address> address = pipe::addressOf(op.getResult(0));
      int64_t bytes = alignBuffer(pipe::heldBytes(op.getResult(0)));
      if (!address || address->frame != pipe::kResidentFrame || bytes == 0 ||
          !residents.insert({fragment.getRank(), address->offset}).second)
        continue;
      auto weight = dyn_cast<nn::WeightOp>(op);
      bool isState = weight && weight.getRole() == nn::WeightRole::OptimizerState;
      (isState ? memory.optimizerState : memory.weights) += bytes;
      memory.activations -= bytes;
    }
  }

  void addTimeline() {
    Schedule schedule = scheduleOf(program);
    PipelineCosts costs = costsOf(program);
    for (auto [update, stage] : llvm::zip(costs.updates, plan.stages))
      update += stage.collectiveUs;
    Simulation simulation = simulate(schedule, costs);
    plan.bubble = simulation.bubble;
    for (auto [stage, order, spans] : llvm::zip(plan.stages, schedule.orders, simulation.spans))
      for (auto [run, span] : llvm::zip(order, spans))
        stage.runs.push_back({run.kind, run.chunk, run.microBatch, span.first, span.second});
  }

  void addWeights() {
    llvm::StringSet<> statistics;
    statistics.insert_range(finding(kRunningStatistics));
    // A weight that the loss has no gradient for is never updated.
    llvm::StringSet<> updated, seen;
    for (auto fragment : program.getOps<pipe::FragmentOp>())
      if (fragment.getKind() == FragmentKind::Update)
        for (auto weight : fragment.getOps<nn::WeightOp>())
          updated.insert(weight.getName());
    program.walk([&](nn::WeightOp weight) {
      StringRef name = weight.getName();
      if (weight.getRole() == nn::WeightRole::OptimizerState || !seen.insert(name).second)
        return;
      PlanSummary::Tensors &changed =
          statistics.contains(name) ? plan.runningStatistics : plan.trained;
      PlanSummary::Tensors &group = updated.contains(name) ? changed : plan.frozen;
      group.names.push_back(name.str());
      group.elements += nn::sizeOf(weight);
    });
  }

  std::vector<std::string> finding(StringRef name) {
    return stringsOf(program->getParentOp()->getAttrOfType<ArrayAttr>(name));
  }

  pipe::ProgramOp program;
  pipe::ProgramIndex index;
  SymbolTable routines;
  ChunkNodes nodes;
  ModuleNames names;
  PlanSummary plan;
  /// How often a step runs each fragment.
  DenseMap<Operation *, int64_t> runCounts;
  DenseSet<std::pair<int, int64_t>> residents;
  std::map<std::pair<std::string, StringRef>, PlanSummary::OpGroup> groups;
};

} // namespace

PlanSummary summarizePlan(ModuleOp module, const NodeModules &modules) {
  auto program = module.lookupSymbol<pipe::ProgramOp>(names::kTrain);
  if (!program)
    program = module.lookupSymbol<pipe::ProgramOp>(names::kInfer);
  return Summarizer(program, modules).summarize();
}

} // namespace gpipe
