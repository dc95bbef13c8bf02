#include "Plan/ModulePlanner.h"

#include "Cost/Cpu/Step.h"
#include "Cost/Devices/Gpus.h"
#include "Passes.h"
#include "Plan/Pins.h"
#include "Plan/Reasons.h"
#include "Plan/Record.h"
#include "Support/Findings.h"
#include "Support/Format.h"
#include "formats/Error.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace gpipe {
namespace {

pipe::ProgramOp findMain(ModuleOp module) {
  if (auto train = module.lookupSymbol<pipe::ProgramOp>(names::kTrain))
    return train;
  auto programs = module.getOps<pipe::ProgramOp>();
  if (programs.empty())
    throw Error("there is no program to plan; run --nn-fuse first");
  return *programs.begin();
}

int countRanks(pipe::ProgramOp program, const PlanRequest &request) {
  if (request.stages < 1)
    throw UsageError("a pipeline needs at least one stage");
  if (request.replicas.count < 1)
    throw UsageError("there must be at least one replica");
  if (program.getRanks())
    throw Error("program ", quote(program.getSymName()), " is planned already");
  int ranks = std::min(request.stages, ProgramGraph::countUnits(program));
  if (ranks < request.stages && !request.atMost)
    throw Error("the model cannot fill ", request.stages, " stages: it compiles to ", ranks,
                ranks == 1 ? " kernel" : " kernels", ", and each stage needs one; use --stages ",
                ranks, ranks == 1 ? "" : " or fewer");
  return ranks;
}

/// A schedule from a file may have more micro-batches than the batch makes.
Schedule withMicroBatches(Schedule schedule, int count) {
  if (microBatchesOf(schedule) < count)
    throw Error("the schedule has ", microBatchesOf(schedule),
                " micro-batches, and the batch makes ", count);
  for (std::vector<FragmentRun> &order : schedule.orders) {
    for (FragmentRun &run : order)
      if (run.kind == RunKind::Update)
        run.microBatch = count - 1;
    std::erase_if(order, [&](FragmentRun run) { return run.microBatch >= count; });
  }
  return schedule;
}

} // namespace

class ModulePlanner::Implementation {
public:
  Implementation(ModuleOp module, PlanRequest given)
      : module(module), main(findMain(module)), request(std::move(given)),
        times(module, request.profile), seatings(listSeatings(countRanks(main, request))),
        mainGraph(read(main)), ranks(chooseSeating()), constraints(constrain()) {}

  PlanSearch search(pipe::ProgramOp program, const ProgramGraph &read,
                    const PlanConstraints &limits, double stepToBeat) {
    auto measure = [&](const Plan &plan) { return measurePeaks(program, read.graph, plan); };
    PlanSearch found = searchPlans(read.graph, ranksFor(read.graph), microBatchesOf(program),
                                   limits, measure, stepToBeat);
    for (PlanSearch::Candidate &candidate : found.candidates)
      candidate.microBatchSize = static_cast<int64_t>(program.getMicroBatchSize());
    return found;
  }

  Plan findLeanest(pipe::ProgramOp program, const ProgramGraph &read, const PlanConstraints &limits,
                   bool onlyIfItFits) {
    auto measure = [&](const Plan &plan) { return measurePeaks(program, read.graph, plan); };
    return findLeanestPlan(read.graph, ranksFor(read.graph), microBatchesOf(program), limits,
                           measure, onlyIfItFits);
  }

  void record(pipe::ProgramOp program, const KernelGraph &graph, const Plan &plan) const {
    program.setDevice(request.forCuda ? "gpu" : "cpu");
    program.setBatch(batchOf(program));
    program.setOffloadsOptimizer(request.offloadsOptimizer && graph.trains);
    recordPlan(program, graph, ranksFor(graph), plan);
  }

  ProgramGraph read(pipe::ProgramOp program) {
    return {program,
            times,
            {kinds, microBatchesOf(program), request.forCuda, request.offloadsOptimizer,
             request.replicas.optimizerShards()}};
  }

  void recordNotes() {
    llvm::append_range(notes, times.notes);
    noteMissingTensorCores();
    if (constraints.actions)
      llvm::append_range(notes, constraints.actions->notes);
    for (const std::string &note : notes)
      addNote(module, note);
  }

  ModuleOp module;
  pipe::ProgramOp main;
  PlanRequest request;
  LaunchTimes times;
  std::vector<Device> kinds;
  std::vector<std::string> notes;
  std::vector<Ranks> seatings;
  ProgramGraph mainGraph;
  std::string seatingReason;
  Ranks ranks;
  PlanConstraints constraints;

private:
  void noteMissingTensorCores() {
    bool usesBf16 = llvm::any_of(main.getOps<pipe::LaunchOp>(), [&](pipe::LaunchOp launch) {
      const auto *product = std::get_if<MatmulWork>(&times.workloadOf(launch));
      return product && product->arithmetic == Arithmetic::Bf16;
    });
    for (const Device &device : kinds)
      if (usesBf16 && !device.isCpu && !hasTensorCores(device.gpu, Arithmetic::Bf16))
        notes.push_back(
            concat("Note: ", quote(device.name), " has no tensor cores for bf16",
                   hasTensorCores(device.gpu, Arithmetic::F16) ? "; try --precision f16." : "."));
  }

  /// Without the loss, a program may have too few kernels for the last ranks.
  Ranks ranksFor(const KernelGraph &graph) const {
    return ranks.first(std::min(ranks.size(), graph.units));
  }

  /// One micro-batch of each replica.
  int64_t samplesAtOnce(pipe::ProgramOp program) const {
    return static_cast<int64_t>(program.getMicroBatchSize()) * request.replicas.count;
  }
  int64_t batchOf(pipe::ProgramOp program) const {
    return request.batch > 0 ? request.batch : samplesAtOnce(program);
  }
  int microBatchesOf(pipe::ProgramOp program) const {
    return static_cast<int>(llvm::divideCeilSigned(batchOf(program), samplesAtOnce(program)));
  }

  std::vector<Ranks> listSeatings(int stages) {
    int world = stages * request.replicas.count;
    // Ranks that outnumber this host's GPUs share them.
    int gpus = request.forCuda && !request.cluster ? static_cast<int>(listGpus().size()) : 0;
    int devices = gpus > 0 ? std::min(gpus, world) : world;
    Cluster cluster =
        forRanks(request.cluster ? *request.cluster : hostCluster(request.forCuda, devices), world);
    auto seat = [&](bool adjacent) {
      Replicas replicas = request.replicas;
      replicas.adjacent = adjacent;
      return seatRanks(cluster, stages, replicas, request.memoryBytes, kinds);
    };
    std::optional<bool> fixed = request.saved ? request.saved->replicasAdjacent : std::nullopt;
    std::vector<Ranks> choices{seat(fixed.value_or(false))};
    if (!fixed && seatingMatters(choices.front()))
      choices.push_back(seat(true));
    return choices;
  }

  /// Either gradients or activations get the links within a host.
  Ranks chooseSeating() {
    if (seatings.size() == 1)
      return seatings.front();
    auto stepOf = [&](const Ranks &seating) {
      return estimateStepUs(mainGraph.graph, seating, microBatchesOf(main));
    };
    double apartUs = stepOf(seatings.front()), adjacentUs = stepOf(seatings.back());
    bool adjacent = adjacentUs < apartUs;
    seatingReason =
        explainSeating(adjacent, std::min(apartUs, adjacentUs), std::max(apartUs, adjacentUs));
    return adjacent ? seatings.back() : seatings.front();
  }

  PlanConstraints constrain() {
    PlanConstraints result{request.schedule, {}, request.chunks, request.recompute};
    if (request.actions) {
      if (mainGraph.graph.trains && !hasBackward(*request.actions))
        throw Error("the schedule has no backward runs, so it cannot train");
      result.actions = withMicroBatches(*request.actions, microBatchesOf(main));
    }
    addPins(mainGraph, request, ranks.size(), result);
    if (request.saved) {
      bool isPlain = !mainGraph.graph.trains || request.schedule == "auto";
      std::vector<int> placement =
          result.actions ? result.actions->placement
          : isPlain      ? formOf("1f1b", ranks.size()).placement
                         : formOf(request.schedule, ranks.size(), request.chunks).placement;
      result.chunks = request.schedule == "auto" ? 1 : request.chunks;
      llvm::append_range(notes, followSavedPlan(mainGraph, *request.saved, placement, result));
    }
    return result;
  }

  /// Applies a plan to a copy of its program.
  std::vector<int64_t> measurePeaks(pipe::ProgramOp program, const KernelGraph &graph,
                                    const Plan &plan) const {
    OwningOpRef<ModuleOp> copy = ModuleOp::create(module->getLoc());
    for (Operation &op : module->getRegion(0).front())
      if (!isa<pipe::ProgramOp>(op) || &op == program)
        copy->push_back(op.clone());
    pipe::ProgramOp trial = *copy->getOps<pipe::ProgramOp>().begin();
    record(trial, graph, plan);
    PassManager passes(program.getContext());
    passes.enableVerifier(false);
    buildPlannedPipeline(passes, {.forCuda = request.forCuda, .verifies = false});
    std::string cause;
    ScopedDiagnosticHandler keepCause(program.getContext(),
                                      [&](Diagnostic &x) { cause += x.str(); });
    if (failed(passes.run(*copy)))
      throw InternalError(concat("its plan for ", quote(plan.name), " cannot be applied: ", cause));
    std::vector<int64_t> peaks;
    for (auto rank : trial.getOps<pipe::RankOp>())
      peaks.push_back(rank.getPeakBytes());
    return peaks;
  }
};

ModulePlanner::ModulePlanner(ModuleOp module, PlanRequest request)
    : implementation(std::make_unique<Implementation>(module, std::move(request))) {}
ModulePlanner::~ModulePlanner() = default;

const Ranks &ModulePlanner::ranks() const { return implementation->ranks; }
int ModulePlanner::units() const { return implementation->mainGraph.graph.units; }

PlanSearch ModulePlanner::search(double stepToBeat) {
  Implementation &self = *implementation;
  return self.search(self.main, self.mainGraph, self.constraints, stepToBeat);
}

Plan ModulePlanner::findLeanest(bool onlyIfItFits) {
  Implementation &self = *implementation;
  Plan worst = self.findLeanest(self.main, self.mainGraph, self.constraints, onlyIfItFits);
  for (auto program : self.module.getOps<pipe::ProgramOp>())
    if (program != self.main && (worst.fits() || !onlyIfItFits))
      if (Plan other = self.findLeanest(program, self.read(program), {}, onlyIfItFits);
          other.missingBytes > worst.missingBytes)
        worst = std::move(other);
  return worst;
}

void ModulePlanner::record(const PlanSearch &search) {
  Implementation &self = *implementation;
  for (auto program : self.module.getOps<pipe::ProgramOp>()) {
    if (program == self.main)
      continue;
    ProgramGraph read = self.read(program);
    Plan plan = self.search(program, read, {}, std::numeric_limits<double>::infinity()).best;
    if (!plan.fits())
      throw Error("the program that runs ", quote(program.getSymName()),
                  " does not fit: ", describeShortfall(findLeanest()));
    self.record(program, read.graph, plan);
  }
  self.record(self.main, self.mainGraph.graph, search.best);
  recordSearch(self.main, search, self.seatingReason);
  self.recordNotes();
}

std::string ModulePlanner::describeShortfall(const Plan &plan) const {
  const std::vector<int64_t> &caps = ranks().memory;
  int worst = 0, over = 0;
  int64_t total = 0;
  for (int rank = 0; rank < std::ssize(plan.peakBytes); ++rank) {
    int64_t excess = plan.peakBytes[rank] - caps[rank];
    worst = excess == plan.missingBytes ? rank : worst;
    over += excess > 0 ? 1 : 0;
    total += std::max<int64_t>(excess, 0);
  }
  // Only for equal caps is the figure one to give --memory.
  return concat("stage ", worst, llvm::all_equal(caps) ? " needs " : " takes ",
                formatSizeAtLeast(plan.peakBytes[worst]), " of memory and has ",
                formatSize(caps[worst]), ", so ", formatSize(plan.missingBytes), " is missing",
                over > 1 ? concat(" there, and ", formatSize(total), " on ", over, " stages in all")
                         : "");
}

std::string ModulePlanner::describeOversizedKernel() const {
  const ProgramGraph &program = implementation->mainGraph;
  const KernelGraph &graph = program.graph;
  // A kernel needs its own buffers, and the gradients and optimizer state of its weights.
  int64_t most = 0;
  int largest = 0;
  for (auto [number, kernel] : llvm::enumerate(graph.kernels)) {
    if (kernel.kind == RunKind::Update)
      continue;
    DenseSet<int> buffers(llvm::from_range, kernel.results);
    for (int input : kernel.inputs) {
      buffers.insert(input);
      if (graph.buffers[input].role == KernelGraph::Buffer::Role::Resident)
        for (int reader : graph.buffers[input].readers)
          if (graph.kernels[reader].kind == RunKind::Update)
            buffers.insert_range(graph.kernels[reader].inputs);
    }
    int64_t bytes = kernel.workspaceBytes;
    for (int buffer : buffers)
      bytes += graph.buffers[buffer].bytes;
    if (bytes > most)
      std::tie(most, largest) = std::pair(bytes, static_cast<int>(number));
  }
  if (most <= *llvm::max_element(ranks().memory))
    return "";
  SmallVector<StringRef> nodes = program.nodesOf(largest);
  return concat(nodes.empty() ? "The loss" : "Node " + quote(nodes.back()), " alone needs ",
                formatSize(most), ", which no stage has.");
}

Recompute parseRecompute(std::string_view name) {
  const auto *found = llvm::find(kRecomputeNames, name);
  if (found == kRecomputeNames.end())
    throw UsageError("unknown recomputation ", quote(name), "; there are ",
                     join(kRecomputeNames, std::identity{}));
  return static_cast<Recompute>(found - kRecomputeNames.begin());
}

} // namespace gpipe
