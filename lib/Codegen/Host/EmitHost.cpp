// Prints each fragment as a C function of launches, and all else as the runtime's constant tables.

#include "Codegen/Emitters.h"
#include "Codegen/Host/Buffers.h"
#include "Codegen/Host/CText.h"
#include "Codegen/Host/Routines.h"
#include "Routines/LaunchTimes.h"
#include "Support/Autodiff.h"
#include "Support/Findings.h"
#include "Support/Ports.h"
#include "nn/Numbers.h"
#include "pipe/Pipe.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

#include <map>

using namespace mlir;
using llvm::formatv;

namespace gpipe {
namespace {

using Items = SmallVector<std::string, 0>;

std::string describeTensor(StringRef name, Type element, ArrayRef<int64_t> shape) {
  char kind = element.isInteger(1) ? 'b' : 'i';
  if (isa<FloatType>(element))
    kind = element.isBF16() ? 'B' : 'f';
  return formatv("{{{0}, '{1}', {2}, {3}}", cString(name), kind, nn::bytesOf(element),
                 cList(shape));
}

/// The last fields of a port, which most lack.
std::string notesOn(Operation *port) {
  std::string fields;
  if (auto declared = port->getAttrOfType<StringAttr>(kDeclaredType))
    fields += ", .declared = " + cString(declared);
  if (auto fallback = port->getAttrOfType<StringAttr>(kFallback))
    fields += ", .fallback = " + enumerator(fallback);
  if (auto entries = port->getAttrOfType<IntegerAttr>(kEntries))
    fields += formatv(", .entries = {0}, .lookup = {1}", entries.getInt(),
                      cString(port->getAttrOfType<StringAttr>(kLookup)));
  if (auto preset = port->getAttrOfType<FloatAttr>(kPreset))
    fields += formatv(", .preset = {0:e16}", preset.getValueAsDouble());
  return fields;
}

std::string sampleMixerOf(pipe::ProgramOp program) {
  auto mixer = program->getParentOp()->getAttrOfType<StringAttr>(nn::kSampleMixer);
  auto spared = program->getParentOp()->getAttrOfType<ArrayAttr>(nn::kIndependentModels);
  bool mixes = mixer && !(spared && llvm::is_contained(spared, program.getSymNameAttr()));
  return mixes ? cString(mixer) : "0";
}

std::string cTime(double microseconds) { return formatv("{0:f3}", microseconds); }

int64_t axisOrNone(IntegerAttr axis) { return axis ? axis.getInt() : -1; }

/// In memory's form, with a byte for each boolean and a splat written out.
std::string contentsOf(nn::ConstantOp constant) {
  SmallVector<nn::Number> numbers = nn::toNumbers(cast<DenseElementsAttr>(constant.getValue()));
  std::string bytes;
  for (int64_t index = 0; index < nn::sizeOf(constant); ++index) {
    const nn::Number &number = numbers[index % std::ssize(numbers)];
    const void *element =
        nn::isFloat(constant) ? static_cast<const void *>(&number.real) : &number.integer;
    bytes.append(static_cast<const char *>(element), nn::bytesOf(nn::elementOf(constant)));
  }
  return bytes;
}

std::string describeResident(Value tensor, pipe::Address address) {
  if (auto constant = tensor.getDefiningOp<nn::ConstantOp>())
    return formatv("{{{0}, GPIPE_CONSTANT, {1}, .contents = {2}}",
                   describeTensor("", nn::elementOf(tensor), nn::shapeOf(tensor)), address.offset,
                   cString(contentsOf(constant)));
  auto weight = tensor.getDefiningOp<nn::WeightOp>();
  std::string shards;
  if (pipe::ShardOp shard = pipe::shardTakenFrom(tensor))
    shards = formatv(", .shard_elements = {0}, .holds_shard = {1}", nn::sizeOf(shard),
                     int{shard.getAlone()});
  return formatv("{{{0}, {1}, {2}, .permutation = {3}{4}{5}}",
                 describeTensor(weight.getName(), nn::elementOf(tensor), nn::shapeOf(tensor)),
                 enumerator(stringifyEnum(weight.getRole())), address.offset,
                 cList(weight.getPermutation().value_or(ArrayRef<int64_t>())),
                 address.frame == pipe::kResidentFrame ? "" : ", .offloaded = 1", shards);
}

/// The `kGradientOf` of the launch that adds up `buffer`, on this rank or another. Null if it is
/// not a gradient.
ArrayAttr gradientNoteOf(Value buffer) {
  OpResult definition = pipe::definitionOf(pipe::sentAs(buffer));
  return pipe::isAccumulated(definition)
             ? definition.getOwner()->getAttrOfType<ArrayAttr>(kGradientOf)
             : nullptr;
}

/// Prints a program's fragment functions, and gathers its tables on the way.
class ProgramPrinter {
public:
  ProgramPrinter(pipe::ProgramOp program, size_t number, HostRoutines &routines, raw_ostream &os)
      : program(program), index(program), routines(routines), os(os) {
    bool isPlain = llvm::all_of(program.getSymName(), llvm::isAlpha);
    prefix = isPlain ? program.getSymName().str() : formatv("program{0}", number).str();
  }

  /// Returns the program's `gpipe_pipeline`.
  std::string print() {
    Items ranks;
    for (pipe::RankOp rank : index.ranks)
      ranks.push_back(printRank(rank));
    return formatv(
        "{{{0}, .batch = {1}, .micro_batch_size = {2}, .micro_batches = {3},\n"
        " .inputs = {4},\n .outputs = {5},\n .ranks = {6}{7},\n .step_us = {8},\n"
        " .replicas = {9}, .replicas_adjacent = {10}, .sample_mixer = {11}}",
        cString(program.getSymName()), program.getBatch().value_or(1), program.getMicroBatchSize(),
        program.getMicroBatches(), cList("gpipe_port", inputs), cList("gpipe_port", outputs),
        cList("gpipe_rank", ranks), scalesLoss ? ",\n .scales_loss = 1" : "",
        cTime(program.getStepUsAttr() ? program.getStepUsAttr().getValueAsDouble() : 0),
        program.getReplicaCount(), int{program.getReplicasAdjacent()}, sampleMixerOf(program));
  }

private:
  struct RankTables {
    Items fragments, fragmentKinds, fragmentTimes, transfers, gradients, collectives;
    SmallVector<int64_t> fragmentChunks;
    /// By frame and offset, since a rank's fragments share them.
    llvm::MapVector<std::pair<int64_t, int64_t>, std::string> residents;
    llvm::SetVector<int64_t> routines;
    DenseMap<Operation *, size_t> fragmentNumbers;
    DenseMap<int, size_t> transferNumbers, collectiveNumbers;
    /// For each collective, how many launches its fragment makes before it. A fused launch is one.
    DenseMap<int, int> launchesBefore;
    int launchesInFragment = 0;
  };

  std::string printRank(pipe::RankOp rank) {
    RankTables tables;
    for (auto fragment : program.getOps<pipe::FragmentOp>())
      if (fragment.getRank() == rank.getRank())
        printFragment(fragment, tables);
    for (pipe::TransferOp transfer : index.transfers)
      if (transfer.getSource() == rank.getRank() || transfer.getTarget() == rank.getRank())
        addTransfer(transfer, transfer.getSource() == rank.getRank(), tables);

    Items actions = listActions(rank, tables);
    std::string hostFrame;
    if (std::optional<uint64_t> bytes = rank.getHostBytes())
      hostFrame = formatv(",\n .host_frame = {0}, .host_bytes = {1}",
                          rank.getFramesAttr().getType().getShape().back() - 1, *bytes);
    auto frames = llvm::to_vector(rank.getFramesAttr().getValues<int64_t>());
    return formatv(
        "{{.arena_bytes = {0}, .accumulator_offset = {1}, .accumulator_bytes = {2},\n .frames = "
        "{3},\n"
        " .residents = {4},\n .routines = {5},\n .fragments = {6},\n .transfers = {7},\n"
        " .actions = {8},\n .fragment_kinds = {9}{10},\n"
        " .fragment_chunks = {11},\n .fragment_us = {12},\n .peak_bytes = {13},\n .gradients = "
        "{14},\n"
        " .collectives = {15}}",
        rank.getArenaBytesAttr().getInt(), frames[pipe::kAccumulatorFrame],
        rank.getAccumulatorBytes().value_or(0), cList(frames),
        cList("gpipe_resident", Items(llvm::make_second_range(tables.residents))),
        cList(tables.routines.getArrayRef()), cList("gpipe_fragment", tables.fragments),
        cList("gpipe_transfer", tables.transfers), cList("gpipe_action", actions),
        cList("gpipe_text", tables.fragmentKinds), hostFrame, cList(tables.fragmentChunks),
        cList("double", tables.fragmentTimes), rank.getWorkspaceBytes() ? rank.getPeakBytes() : 0,
        cList("gpipe_gradient", tables.gradients), cList("gpipe_collective", tables.collectives));
  }

  /// A run with actions within it is cut into pieces around them.
  Items listActions(pipe::RankOp rank, const RankTables &tables) {
    Items actions;
    std::string run; // Its fields, until its last piece is listed.
    int launched = 0;
    auto runUntil = [&](int end) {
      if (run.empty() || (end > 0 && end == launched))
        return;
      bool isWhole = launched == 0 && end == 0;
      actions.push_back(isWhole ? "{" + run + "}"
                                : formatv("{{{0}, {1}, {2}}", run, launched, end).str());
      launched = end;
      if (end == 0)
        run.clear();
    };
    for (Operation &action : *rank.getBody()) {
      auto fields = [&](size_t subject, int microBatch) -> std::string {
        return formatv("{0}, {1}, {2}", enumerator(action.getName().stripDialect()), subject,
                       microBatch);
      };
      TypeSwitch<Operation *>(&action)
          .Case([&](pipe::RunOp op) {
            runUntil(0);
            run = fields(tables.fragmentNumbers.at(index.fragment(op)), op.getMicroBatch());
          })
          .Case<pipe::PostOp, pipe::WaitOp>([&](auto op) {
            runUntil(0);
            actions.push_back(
                "{" + fields(tables.transferNumbers.at(op.getTransfer()), op.getMicroBatch()) +
                "}");
          })
          .Case<pipe::StartOp, pipe::FinishOp>([&](auto op) {
            int id = op.getCollective();
            runUntil(op.getWithin() ? tables.launchesBefore.at(id) : 0);
            actions.push_back(
                "{" + fields(tables.collectiveNumbers.at(id), program.getMicroBatches() - 1) + "}");
          });
    }
    runUntil(0);
    return actions;
  }

  static void addTransfer(pipe::TransferOp transfer, bool sends, RankTables &tables) {
    Items buffers;
    for (Value buffer :
         sends ? ValueRange(transfer.getInputs()) : ValueRange(transfer.getResults()))
      buffers.push_back(describeBuffer(buffer));
    tables.transferNumbers[transfer.getId()] = tables.transfers.size();
    tables.transfers.push_back(formatv("{{.sends = {0}, .peer = {1}, .buffers = {2}}", int{sends},
                                       sends ? transfer.getTarget() : transfer.getSource(),
                                       cList("gpipe_buffer", buffers)));
  }

  void addGradients(pipe::FragmentOp update, RankTables &tables) {
    std::map<StringRef, std::map<int64_t, Value>> byWeight;
    for (Value input : update.getInputs())
      if (ArrayAttr note = gradientNoteOf(input))
        byWeight[cast<StringAttr>(note[0])][cast<IntegerAttr>(note[1]).getInt()] = input;
    for (auto &[weight, accumulators] : byWeight)
      if (measuredWeights.insert(weight).second) {
        Items buffers(llvm::map_range(llvm::make_second_range(accumulators), describeBuffer));
        bool isSharded = pipe::shardOf(pipe::sentAs(accumulators.begin()->second)) != nullptr;
        tables.gradients.push_back(formatv("{{{0}, {1}{2}}", cString(weight),
                                           cList("gpipe_buffer", buffers),
                                           isSharded ? ", .is_sharded = 1" : ""));
      }
  }

  void printFragment(pipe::FragmentOp fragment, RankTables &tables) {
    if (fragment.getKind() == pipe::FragmentKind::Update)
      addGradients(fragment, tables);
    tables.fragmentNumbers[fragment] = tables.fragments.size();
    tables.fragmentKinds.push_back(cString(stringifyEnum(fragment.getKind())));
    tables.fragmentChunks.push_back(fragment.getChunkNumber());
    tables.fragmentTimes.push_back(cTime(fragment.getCostUs()));
    tables.fragments.push_back(formatv("{0}_{1}_{2}", prefix, stringifyEnum(fragment.getKind()),
                                       fragment.getChunkNumber()));
    os << "static void " << tables.fragments.back()
       << "(gpipe_context *context, char *const *frame) {\n";
    if (llvm::any_of(fragment.getOps<pipe::LaunchOp>(), [](pipe::LaunchOp launch) {
          return llvm::any_of(launch.getInputs(), dependsOnReplica);
        }))
      os << "  gpipe_int replica = gpipe_replica(context);\n";
    tables.launchesInFragment = 0;
    for (Operation &op : *fragment.getBody())
      TypeSwitch<Operation *>(&op)
          .Case([&](pipe::LaunchOp launch) { printLaunch(launch, tables); })
          .Case([&](nn::InputOp input) { printInput(input); })
          .Case([&](pipe::OutputOp output) { printOutput(output); })
          .Case([&](pipe::CollectiveOp collective) {
            tables.launchesBefore[collective.getId()] = tables.launchesInFragment;
            tables.collectiveNumbers[collective.getId()] = tables.collectives.size();
            tables.collectives.push_back(describeCollective(collective));
          })
          .Case<nn::WeightOp, nn::ConstantOp>([&](auto resident) {
            pipe::Address address = pipe::addressOf(resident).value();
            bool isNew = !tables.residents.contains({address.frame, address.offset});
            if (nn::sizeOf(resident) > 0 && (isNew || pipe::shardTakenFrom(resident)))
              tables.residents[{address.frame, address.offset}] =
                  describeResident(resident, address);
          });
    os << "}\n\n";
  }

  void printLaunch(pipe::LaunchOp launch, RankTables &tables) {
    if (launch.getJoins())
      return;
    for (pipe::LaunchOp member : pipe::fusedWith(launch))
      os << cComment(nn::nodeNames(member.getLoc()), "  ");
    HostRoutines::Call call = routines.callOf(launch);
    tables.routines.insert(call.number);
    ++tables.launchesInFragment;
    os << formatv("  gpipe_launch(context, {0}, (void *[]){{{1}});\n", call.name,
                  llvm::join(llvm::map_range(call.buffers, cAddress), ", "));
  }

  /// Returns its number, which equal inputs share.
  size_t addInput(nn::InputOp input, nn::InputSource source, ArrayRef<int64_t> shape,
                  IntegerAttr batchAxis, StringRef more = "") {
    std::string port = formatv("{{{0}, .batch_axis = {1}, .source = {2}, .classes = {3}{4}{5}}",
                               describeTensor(input.getName(), nn::elementOf(input), shape),
                               axisOrNone(batchAxis), enumerator(stringifyEnum(source)),
                               input.getClasses().value_or(0), notesOn(input), more);
    size_t number = llvm::find(inputs, port) - inputs.begin();
    if (number == inputs.size())
      inputs.push_back(port);
    return number;
  }

  void printInput(nn::InputOp input) {
    using enum nn::InputSource;
    std::string piece;
    if (input.getSource() == WholeBatch)
      piece = formatv(", .piece = {0}",
                      addInput(input, input.getName().empty() ? SampleWeights : Data,
                               nn::shapeOf(input).drop_front(), input.getPieceAxisAttr()));
    scalesLoss |= input.getSource() == Hyperparameter && input.getName() == StringRef(names::kLossScale);
    size_t number =
        addInput(input, input.getSource(), nn::shapeOf(input), input.getBatchAxisAttr(), piece);
    os << formatv("  gpipe_read_input(context, {0}, {1});\n", number, cAddress(input));
  }

  void printOutput(pipe::OutputOp output) {
    os << formatv("  gpipe_write_output(context, {0}, {1});\n", outputs.size(),
                  cAddress(output.getValue()));
    outputs.push_back(formatv(
        "{{{0}, .batch_axis = {1}{2}}",
        describeTensor(output.getName(), nn::elementOf(output.getValue()), output.getShape()),
        axisOrNone(output.getBatchAxisAttr()), notesOn(output)));
  }

  pipe::ProgramOp program;
  pipe::ProgramIndex index;
  HostRoutines &routines;
  raw_ostream &os;
  std::string prefix;
  Items inputs, outputs;
  llvm::StringSet<> measuredWeights;
  bool scalesLoss = false;
};

LogicalResult checkAllocated(ModuleOp module) {
  WalkResult walk = module.walk<WalkOrder::PreOrder>([](Operation *op) -> WalkResult {
    auto program = dyn_cast<pipe::ProgramOp>(op);
    auto rank = dyn_cast<pipe::RankOp>(op);
    if (isa<nn::ModelOp>(op) || (program && program.getOps<pipe::RankOp>().empty()) ||
        (rank && (!rank.getFrames() || !rank.getArenaBytes())) ||
        (isa_and_present<pipe::ProgramOp, pipe::FragmentOp>(op->getParentOp()) &&
         !llvm::all_of(op->getResults(), [](Value x) { return pipe::addressOf(x).has_value(); })))
      return op->emitOpError("is not ready to emit; run --gpipe-pipeline first");
    return WalkResult::advance();
  });
  return failure(walk.wasInterrupted());
}

} // namespace

LogicalResult emitHost(ModuleOp module, StringRef description, StringRef weightsKey,
                       raw_ostream &os) {
  if (failed(checkAllocated(module)))
    return failure();
  os << "// Generated by gpipe.\n\n#include \"gpipe/program.h\"\n\nenum {\n";
  HostRoutines routines(module);
  for (const std::string &name : routines.names)
    os << "  " << name << ",\n";
  os << "  routine_count\n};\n\n";

  Items pipelines;
  for (auto program : module.getOps<pipe::ProgramOp>())
    pipelines.push_back(ProgramPrinter(program, pipelines.size(), routines, os).print());

  Items optional;
  if (auto weights = module->getAttrOfType<DictionaryAttr>(kOptionalWeights))
    for (NamedAttribute weight : weights)
      optional.push_back(formatv("{{{0}, {1}}", cString(weight.getName()),
                                 cString(cast<StringAttr>(weight.getValue()))));
  auto graph = module->getAttrOfType<StringAttr>(kGraphKey);
  os << formatv("static const gpipe_program program = {{\n.routines = {0},\n.pipelines = {1},\n"
                ".description = {2},\n.model = {3},\n.graph = {4},\n.trains_adapters = {5},\n"
                ".optional_weights = {6},\n.weights_key = {7}};\n\n",
                cList("gpipe_routine", routines.entries), cList("gpipe_pipeline", pipelines),
                cString(description), cString(modelKey(module)),
                cString(graph ? graph.getValue() : ""), int{module->hasAttr(kHasAdapters)},
                cList("gpipe_optional_weight", optional), cString(weightsKey));
  os << "#ifdef GPIPE_LIBRARY\nconst gpipe_program *const gpipe_library_program = "
        "&program;\n#else\n"
        "int main(int argc, char **argv) { return gpipe_main(&program, argc, argv); }\n#endif\n";
  return success();
}

} // namespace gpipe
