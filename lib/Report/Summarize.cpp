// Reads a plan out of the IR.

#include "Plan/Planner.h"
#include "Report/ModuleNames.h"
#include "Report/PlanSummary.h"
#include "Schedule/Timeline.h"
#include "Support/Offsets.h"
#include "pipe/LibraryCalls.h"

#include "llvm/ADT/StringSet.h"

#include "Plan/Ranks.h"
#include "Routines/ExampleLengths.h"
#include "Schedule/Vocabulary.h"
#include "llvm/ADT/StringSwitch.h"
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

/// A library call and its gradients are of one kind.
StringRef kindOf(Operation *routine) {
  auto call = dyn_cast<pipe::LibraryOp>(routine);
  if (!call)
    return isa<pipe::LoopOp>(routine) ? "loop" : "fused kernels";
  StringRef function = pipe::nameOf(pipe::functionOf(pipe::callOf(call)));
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
      : program(program), index(program), symbols(program->getParentOp()), nodes(program, index),
        names(nodes.onData, modules), lengths(program->getParentOfType<ModuleOp>()) {}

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
    addLengths();
    return std::move(plan);
  }

private:
  void addDecisions() {
    plan.trains = program.getSymName() == StringRef(names::kTrain);
    pipe::PlanAttr decided = program.getPlanAttr();
    plan.target = program.getTarget().name;
    plan.schedule = program.getScheduleAttr().getName();
    plan.recompute = nameOf(decided.getRecompute());
    if (StringRef(plan.schedule).ends_with_insensitive(".csv"))
      plan.actions =
          formatScheduleCsv(decided.getSplitsVocabulary() ? bodyOf(plannedScheduleOf(program))
                                                          : plannedScheduleOf(program));
    plan.batch = program.getBatchAttr().getInt();
    plan.microBatchSize = program.getMicroBatchSizeAttr().getInt();
    plan.microBatches = program.getMicroBatches();
    plan.replicas = program.getReplicaCount();
    gpipe_mesh mesh = program.getMeshAttr().forRuntime();
    plan.replicasAdjacent = program.getStageCount() > 1 && plan.replicas > 1 &&
                            mesh.stride[GPIPE_DATA_AXIS] < mesh.stride[GPIPE_STAGE_AXIS];
    plan.tensorParallel = mesh.size[GPIPE_TENSOR_AXIS];
    plan.contextParallel = mesh.size[GPIPE_CONTEXT_AXIS];
    plan.expertParallel = mesh.size[GPIPE_EXPERT_AXIS];
    plan.shardsWeights = decided.getShardsWeights();
    plan.splitsVocabulary = decided.getSplitsVocabulary();
    plan.shardsOptimizer = decided.getShardsOptimizer();
    plan.reducesInBf16 = decided.getReducesInBf16();
    pipe::PredictionAttr prediction = program.getPredictionAttr();
    plan.stepUs = prediction.getStepUs().getValueAsDouble();
    plan.bottleneckUs = prediction.getBottleneckUs().getValueAsDouble();
    plan.lowerBoundUs = prediction.getLowerBoundUs().getValueAsDouble();
    plan.notes = finding(nn::kNotes);
    pipe::SearchAttr search = program.getSearchAttr();
    plan.kernelChunks = search.getKernelChunks().asArrayRef().vec();
    plan.recomputed = search.getRecomputed().asArrayRef().vec();
    plan.reasons = stringsOf(search.getReasons());
    for (auto tried : search.getCandidates().getAsRange<pipe::CandidateAttr>()) {
      FloatAttr step = tried.getStepUs();
      plan.candidates.push_back({tried.getSchedule().str(),
                                 std::string(nameOf(tried.getRecompute())),
                                 tried.getMicroBatchSize(),
                                 step ? std::optional(step.getValueAsDouble()) : std::nullopt});
    }
  }

  void addRank(pipe::RankOp rank) {
    PlanSummary::Stage &stage = plan.stages.emplace_back();
    auto device = cast<pipe::DeviceAttr>(program.getDevicesAttr()[rank.getRank()]);
    stage.device = device.getName().str();
    stage.capBytes = device.getMemoryBytes();
    stage.collectiveUs = program.getPredictionAttr().getCollectiveUs()[rank.getRank()];
    stage.hostBytes = rank.getBytesOf(GPIPE_HOST_FRAME);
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
      auto routine = symbols.lookup<pipe::Routine>(launch.getRoutineAttr().getAttr());
      summary.launches += launch.getJoins() ? 0 : runs;
      summary.movedBytes += runs * static_cast<int64_t>(routine.getWork().bytes);

      if (launch.getPhase() != nn::Phase::Forward || fragment.getKind() == FragmentKind::Forward)
        addFlops(routine, runs);
      FloatAttr cost = launch.getCostUsAttr();
      double us = cost ? static_cast<double>(runs) * cost.getValueAsDouble() : 0;
      if (pipe::isAsynchronous(launch, symbols)) {
        summary.collectiveBytes +=
            runs * std::max(nn::bytesOf(launch.getOperand(0)), nn::bytesOf(launch.getResult(0)));
        summary.launchedCollectiveUs += us;
      }
      PlanSummary::OpGroup &group = groupOf(launch, fragment.getKind(), kindOf(routine));
      group.launches += runs;
      if (fragment.getKind() == FragmentKind::Update)
        group.updateUs += us;
      else
        (fragment.getKind() == FragmentKind::Forward ? group.forwardUs : group.backwardUs) += us;
    }
  }

  void addFlops(pipe::Routine routine, int64_t runs) {
    double all = static_cast<double>(runs) * routine.getWork().contractionFlops;
    auto loop = dyn_cast<pipe::LoopOp>(*routine);
    plan.flops += all * (loop ? lengths.stepsOf(loop, program) / loop.getStepCount()
                              : lengths.shareOfWork(routine));
    (pipe::kBound.isOn(routine) ? packedFlops : wholeFlops) += all;
  }

  void addLengths() {
    if (IntegerAttr length = nn::kSequenceLength.of(program->getParentOp()))
      plan.length = length.getInt();
    plan.meanLength = static_cast<double>(plan.length) * lengths.share();
    plan.skipsPadding = packedFlops > wholeFlops;
  }

  /// A launch goes by its last node, since views of its operands come first.
  PlanSummary::OpGroup &groupOf(pipe::LaunchOp launch, FragmentKind fragment, StringRef kind) {
    SmallVector<StringRef> launchNodes = nn::nodeNames(launch.getLoc());
    std::string module = "(the optimizer)";
    if (fragment != FragmentKind::Update)
      module = pipe::gathersGlobal(launch, symbols) ? "(the weights)"
               : launchNodes.empty()                ? "(the loss, and others outside the graph)"
                                                    : names.patternOf(launchNodes.back());
    return groups.try_emplace({module, kind}, PlanSummary::OpGroup{module, kind.str()})
        .first->second;
  }

  /// All of a rank's fragments share one copy of each weight and constant.
  void addResidents(pipe::FragmentOp fragment) {
    PlanSummary::Memory &memory = plan.stages[fragment.getRank()].memory;
    for (Operation &op : *fragment.getBody()) {
      if (!pipe::isResident(&op))
        continue;
      std::optional<pipe::Address> address = pipe::addressOf(op.getResult(0));
      int64_t bytes = alignBuffer(pipe::heldBytes(op.getResult(0)));
      if (!address || address->frame == GPIPE_HOST_FRAME || bytes == 0 ||
          !residents.insert({fragment.getRank(), address->frame, address->offset}).second)
        continue;
      auto use = dyn_cast<pipe::UseOp>(op);
      bool isState = use && use.lookUp(symbols).getRole() == nn::WeightRole::OptimizerState;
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
    statistics.insert_range(finding(nn::kRunningStatistics));
    // A weight that the loss has no gradient for is never updated.
    llvm::StringSet<> updated, seen;
    for (auto fragment : program.getOps<pipe::FragmentOp>())
      if (fragment.getKind() == FragmentKind::Update)
        for (auto use : fragment.getOps<pipe::UseOp>())
          updated.insert(use.lookUp(symbols).getTensorName());
    program.walk([&](pipe::OutputOp output) {
      if (StringRef name = output.getName(); name.consume_front(names::kWeightGradientOf))
        updated.insert(name);
    });
    program.walk([&](pipe::UseOp use) {
      pipe::GlobalOp weight = use.lookUp(symbols);
      for (nn::PartAttr part : pipe::partsOf(weight)) {
        StringRef name = part.getName();
        if (weight.getRole() == nn::WeightRole::OptimizerState || !seen.insert(name).second)
          continue;
        PlanSummary::Tensors &changed =
            statistics.contains(name) ? plan.runningStatistics : plan.trained;
        PlanSummary::Tensors &group = updated.contains(name) ? changed : plan.frozen;
        group.names.push_back(name.str());
        group.elements += nn::product(part.getWholeShape());
      }
    });
  }

  std::vector<std::string> finding(nn::Annotation<ArrayAttr> annotation) {
    return stringsOf(annotation.of(program->getParentOp()));
  }

  pipe::ProgramOp program;
  pipe::ProgramIndex index;
  SymbolTable symbols;
  ChunkNodes nodes;
  ModuleNames names;
  ExampleLengths lengths;
  PlanSummary plan;
  double packedFlops = 0, wholeFlops = 0;
  /// How often a step runs each fragment.
  DenseMap<Operation *, int64_t> runCounts;
  DenseSet<std::tuple<int, int64_t, int64_t>> residents;
  std::map<std::pair<std::string, StringRef>, PlanSummary::OpGroup> groups;
};

} // namespace

void notePrecision(PlanSummary &plan, const std::string &precision, const Ranks &ranks) {
  plan.precision = precision;
  auto arithmetic = llvm::StringSwitch<Arithmetic>(precision)
                        .Case("tf32", Arithmetic::Tf32)
                        .Case("bf16", Arithmetic::Bf16)
                        .Case("f16", Arithmetic::F16)
                        .Case("fp8", Arithmetic::Fp8)
                        .Default(Arithmetic::F32);
  for (int rank = 0; rank < ranks.size(); ++rank)
    plan.peakFlopsPerUs += peakFlopsPerUs(ranks.device(rank), arithmetic);
}

PlanSummary summarizePlan(ModuleOp module, const NodeModules &modules) {
  return Summarizer(pipe::mainProgramOf(module), modules).summarize();
}

} // namespace gpipe
