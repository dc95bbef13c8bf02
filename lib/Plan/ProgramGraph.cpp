#include "Plan/ProgramGraph.h"

#include "Cost/Cpu/CpuCost.h"
#include "Memory/Staging.h"
#include "Plan/CollectiveTimes.h"
#include "Plan/VocabularyUnits.h"
#include "Routines/Workspace.h"
#include "Schedule/Timeline.h"
#include "Sharding/UpdateKernels.h"
#include "Support/Offsets.h"
#include "nn/Collectives.h"

#include <map>

using namespace mlir;

namespace gpipe {
namespace {

using pipe::LaunchOp;
using Buffer = KernelGraph::Buffer;

ArrayRef<int64_t> originsOf(LaunchOp launch) {
  return launch.getOrigins().value_or(ArrayRef<int64_t>());
}

/// Each forward launch is a unit, together with the backward launches that stem from it. Updates,
/// and launches that compute from constants alone, are in no unit: they are repeated where needed.
class Units {
public:
  Units(pipe::ProgramOp program, const SymbolTable &symbols) : symbols(symbols) {
    for (auto launch : program.getOps<LaunchOp>())
      if (launch.getPhase() == nn::Phase::Forward && varies(launch))
        addForward(launch);
    for (auto launch : program.getOps<LaunchOp>())
      if (pipe::fragmentKindOf(launch.getPhase()) == pipe::FragmentKind::Backward && varies(launch))
        addBackward(launch);
  }

  /// A model that only passes its inputs on still has one, empty, unit.
  size_t size() const { return std::max<size_t>(count, 1); }

  DenseMap<Operation *, size_t> unitOf;

private:
  bool varies(LaunchOp launch) const {
    if (pipe::gathersGlobal(launch, symbols))
      return false;
    return launch.getAccumulates() || llvm::any_of(launch.getInputs(), [&](Value input) {
             Operation *op = input.getDefiningOp();
             if (auto gather = dyn_cast<LaunchOp>(op);
                 gather && pipe::gathersGlobal(gather, symbols))
               op = gather.getOperand(0).getDefiningOp();
             auto use = dyn_cast<pipe::UseOp>(op);
             return isa<nn::InputOp>(op) || unitOf.contains(op) ||
                    (use && use.lookUp(symbols).getRole() != nn::WeightRole::Frozen);
           });
  }

  void addForward(LaunchOp launch) {
    for (int64_t origin : originsOf(launch))
      unitOfOrigin[origin] = count;
    unitOf[launch] = count++;
  }

  void addBackward(LaunchOp launch) {
    size_t unit = 0;
    for (int64_t origin : originsOf(launch)) {
      // A view has no launch of its own, and is usually read by the op after it.
      auto found = unitOfOrigin.lower_bound(origin);
      unit = std::max(unit, found == unitOfOrigin.end() ? size() - 1 : found->second);
    }
    // Ranks run their backward stages last to first, so gradients must never flow forward.
    for (Value input : launch.getInputs())
      if (auto producer = input.getDefiningOp<LaunchOp>())
        if (producer.getPhase() != nn::Phase::Forward && unitOf.contains(producer))
          unit = std::min(unit, unitOf[producer]);
    unitOf[launch] = unit;
  }

  const SymbolTable &symbols;
  size_t count = 0;
  std::map<int64_t, size_t> unitOfOrigin;
};

bool isUpdate(Operation *op) {
  auto launch = dyn_cast<LaunchOp>(op);
  return launch && pipe::fragmentKindOf(launch.getPhase()) == pipe::FragmentKind::Update;
}

int shardsOf(pipe::GlobalOp global, const ProgramGraph::Setting &setting) {
  int experts = nn::shareOf(global, nn::Group::Expert) ? setting.ranks.replicas.expert : 1;
  return std::max(setting.optimizerShards / experts, 1);
}

Buffer describeBuffer(OpResult value, pipe::GlobalOp global, const ProgramGraph::Setting &setting) {
  Buffer buffer{.bytes = alignBuffer(nn::bytesOf(value)), .sentBytes = nn::bytesOf(value)};
  Operation *op = value.getOwner();
  if (pipe::isResident(op))
    buffer.role = Buffer::Role::Resident;
  else if (pipe::isAccumulated(value))
    buffer.role = Buffer::Role::Accumulator;
  bool hasTensorAxis = setting.ranks.replicas.tensor > 1;
  if (buffer.role == Buffer::Role::Accumulator || global)
    buffer.contributors = nn::forRuntime(pipe::contributorsTo(global ? global : op, hasTensorAxis));
  if (nn::ShareAttr words = global ? nn::shareOf(global, nn::Group::Self) : nullptr)
    buffer.part = static_cast<int>(
        llvm::divideNearest(words.getFirst() * setting.ranks.size(), words.getSize()));
  int shards = global && nn::holdsCopies(pipe::contributorsTo(global, hasTensorAxis))
                   ? shardsOf(global, setting)
                   : 1;
  if (global && setting.offloadsOptimizer && global.getRole() == nn::WeightRole::OptimizerState)
    buffer.bytes = 0;
  else if (global && llvm::all_of(value.getUsers(), isUpdate)) // State, or a master copy.
    buffer.bytes =
        alignBuffer(shardElementsOf(nn::sizeOf(value), shards) * nn::bytesOf(nn::elementOf(value)));
  if (auto input = dyn_cast<nn::InputOp>(op); input && setting.target.copiesInputs())
    buffer.stagedBytes = stagedBytes(input, setting.microBatches);
  return buffer;
}

KernelGraph::Kernel describeKernel(LaunchOp launch, pipe::Routine routine, LaunchTimes &times,
                                   const SymbolTable &symbols,
                                   const ProgramGraph::Setting &setting) {
  KernelGraph::Kernel kernel{.kind = runKindOf(pipe::fragmentKindOf(launch.getPhase())),
                             .isWeightGradient = launch.getPhase() == nn::Phase::WeightGradient,
                             .isLibraryCall = !isa<pipe::KernelOp>(*routine),
                             .accumulates = launch.getAccumulates(),
                             .writesGlobals = launch.getWrites().has_value(),
                             .isShared = times.isShared(launch, setting.devices.front())};
  auto loop = dyn_cast<pipe::LoopOp>(*routine);
  kernel.isChunkedLoss =
      loop && loop.getSteps().getChunk() > 1 && loop.getSteps().getExperts() == 0;
  int shards = kernel.kind == RunKind::Update ? setting.optimizerShards : 1;
  for (Value input : launch.getInputs())
    if (auto use = input.getDefiningOp<pipe::UseOp>(); use && shards > 1)
      shards = std::min(shards, shardsOf(use.lookUp(symbols), setting));
  for (const Device &device : setting.devices)
    kernel.time.push_back(times.of(launch, device) / shards);
  return kernel;
}

} // namespace

int ProgramGraph::countUnits(pipe::ProgramOp program) {
  return static_cast<int>(Units(program, SymbolTable(program->getParentOp())).size());
}

ProgramGraph::ProgramGraph(pipe::ProgramOp program, LaunchTimes &times, const Setting &setting)
    : name(program.getSymName()) {
  SymbolTable symbols(program->getParentOp());
  Units units(program, symbols);
  graph.units = static_cast<int>(units.size());

  DenseMap<Value, int> numbers;
  DenseMap<Operation *, int64_t> workspaces;
  for (Operation &op : *program.getBody()) {
    for (OpResult result : op.getResults()) {
      numbers[result] = static_cast<int>(graph.buffers.size());
      auto use = dyn_cast<pipe::UseOp>(op);
      pipe::GlobalOp global = use ? use.lookUp(symbols) : nullptr;
      graph.buffers.push_back(describeBuffer(result, global, setting));
      graph.splitsVocabulary |= graph.buffers.back().part >= 0;
      tensors.push_back(global ? global.getTensorNameAttr() : nullptr);
    }

    KernelGraph::Kernel kernel{.time = std::vector<double>(setting.devices.size())};
    if (auto launch = dyn_cast<LaunchOp>(op)) {
      auto routine = symbols.lookup<pipe::Routine>(launch.getRoutine());
      kernel = describeKernel(launch, routine, times, symbols, setting);
      auto [workspace, isNew] = workspaces.try_emplace(routine);
      if (isNew)
        workspace->second = workspaceReserve(launch, routine, setting.target);
      kernel.workspaceBytes = workspace->second;
      if (auto unit = units.unitOf.find(launch); unit != units.unitOf.end())
        kernel.unit = static_cast<int>(unit->second);
    } else if (auto output = dyn_cast<pipe::OutputOp>(op);
               output && output.getPhase() == nn::Phase::Forward) {
      int producer = graph.unitOf(numbers.at(output.getValue()));
      kernel.unit = producer >= 0 ? producer : graph.units - 1;
      kernel.stagedBytes = setting.target.copiesInputs() ? stagedBytes(output) : 0;
      for (auto [time, device] : llvm::zip(kernel.time, setting.devices))
        if (device.isCpu)
          time = pricesOf(device.cpu)[static_cast<size_t>(CpuItem::OutputByte)] *
                 static_cast<double>(nn::bytesOf(output.getValue()));
    } else {
      continue;
    }

    int number = static_cast<int>(graph.kernels.size());
    for (Value input : op.getOperands())
      graph.buffers[kernel.inputs.emplace_back(numbers.at(input))].readers.push_back(number);
    for (Value result : op.getResults())
      graph.buffers[kernel.results.emplace_back(numbers.at(result))].producer = number;
    graph.trains |= kernel.kind == RunKind::Backward;
    if (auto output = dyn_cast<pipe::OutputOp>(op))
      graph.hasTallies |= output.getName().starts_with(names::kTally);
    graph.kernels.push_back(std::move(kernel));
    ops.push_back(&op);
  }
  keepGradientsInOrder(graph);
  priceCollectives(graph, ops, symbols, setting.ranks);
}

} // namespace gpipe
