// Prints each fragment as a C function of launches, and all else as the runtime's constant tables.

#include "Codegen/Emitters.h"
#include "Codegen/Host/Actions.h"
#include "Codegen/Host/Buffers.h"
#include "Codegen/Host/CText.h"
#include "Codegen/Host/Packings.h"
#include "Codegen/Host/Routines.h"
#include "Routines/LaunchTimes.h"
#include "nn/Collectives.h"
#include "nn/Numbers.h"
#include "pipe/Pipe.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

#include <deque>
#include <map>

using namespace mlir;
using llvm::formatv;

namespace gpipe {
namespace {

using Items = SmallVector<std::string, 0>;

std::string describeTensor(StringRef name, Type element, ArrayRef<int64_t> shape) {
  char kind = element.isInteger(1) ? 'b' : (element.isUnsignedInteger() ? 'u' : 'i');
  if (isa<FloatType>(element))
    kind = element.isBF16() ? 'B' : 'f';
  return formatv("{{{0}, '{1}', {2}, {3}}", cString(name), kind, nn::bytesOf(element),
                 cList(shape));
}

std::string declaredField(StringAttr declared) {
  return declared ? ", .declared = " + cString(declared) : "";
}

/// The last fields of a port, which most lack.
std::string notesOn(nn::InputOp input) {
  std::string fields = declaredField(input.getDeclaredAttr());
  if (std::optional<nn::Fallback> fallback = input.getFallback())
    fields += ", .fallback = " + enumerator(stringifyEnum(*fallback));
  if (std::optional<uint64_t> entries = input.getEntries())
    fields += formatv(", .entries = {0}, .lookup = {1}", *entries, cString(input.getLookupAttr()));
  if (FloatAttr preset = input.getPresetAttr())
    fields += formatv(", .preset = {0:e16}", preset.getValueAsDouble());
  return fields;
}

std::string sampleMixerOf(pipe::ProgramOp program) {
  auto mixer = nn::kSampleMixer.of(program->getParentOp());
  auto spared = nn::kIndependentModels.of(program->getParentOp());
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

std::string describeShare(nn::ShareAttr share) {
  return formatv("{{{0}, {1}}",
                 cNumbers({share.getUnit(), share.getSize(), share.getCount(), share.getFirst()}),
                 cGroup(share.getGroup()));
}

Items describeResidents(Value tensor, pipe::Address address, const SymbolTable &symbols) {
  if (auto constant = tensor.getDefiningOp<nn::ConstantOp>())
    return {formatv("{{{0}, GPIPE_CONSTANT, {1}, {2}, .contents = {3}}",
                    describeTensor("", nn::elementOf(tensor), nn::shapeOf(tensor)), address.frame,
                    address.offset, cString(contentsOf(constant)))};
  pipe::GlobalOp global = tensor.getDefiningOp<pipe::UseOp>().lookUp(symbols);
  Items residents;
  for (nn::PartAttr part : pipe::partsOf(global)) {
    std::string shards;
    if (nn::HoldingAttr holding = part.getHolding())
      shards =
          ", .shares = " +
          cList("gpipe_share", llvm::map_to_vector(holding.getShares().getAsRange<nn::ShareAttr>(),
                                                   describeShare));
    if (pipe::ShardOp shard = pipe::shardTakenFrom(tensor))
      shards += formatv(", .shard_elements = {0}, .shard_group = {1}, .holds_shard = {2}",
                        nn::sizeOf(shard), cGroup(shard.getGroup()), int{shard.getAlone()});
    DenseI64ArrayAttr permutation = part.getPermutation();
    residents.push_back(
        formatv("{{{0}, {1}, {2}, {3}, .permutation = {4}{5}}",
                describeTensor(part.getName(), nn::elementOf(tensor), part.getWholeShape()),
                enumerator(stringifyEnum(global.getRole())), address.frame, address.offset,
                cList(permutation ? permutation.asArrayRef() : ArrayRef<int64_t>()), shards));
    address.offset += nn::product(part.getShape()) * nn::bytesOf(nn::elementOf(tensor));
  }
  return residents;
}

std::string describeMesh(const gpipe_mesh &mesh) {
  auto list = [](ArrayRef<int> values) {
    return "{" + cNumbers(llvm::to_vector_of<int64_t>(values)) + "}";
  };
  return "{" + list(mesh.size) + ", " + list(mesh.stride) + "}";
}

/// That of the launch that adds up `buffer`, on this rank or another. Null if it is not a gradient.
nn::GradientOfAttr gradientOf(Value buffer) {
  OpResult definition = pipe::definitionOf(pipe::sentAs(buffer));
  return pipe::isAccumulated(definition)
             ? definition.getDefiningOp<pipe::LaunchOp>().getGradientOfAttr()
             : nullptr;
}

/// Prints a program's fragment functions, and gathers its tables on the way.
class ProgramPrinter {
public:
  ProgramPrinter(pipe::ProgramOp program, size_t number, HostRoutines &routines, raw_ostream &os)
      : program(program), index(program), symbols(program->getParentOp()), routines(routines),
        os(os) {
    bool isPlain = llvm::all_of(program.getSymName(), llvm::isAlpha);
    prefix = isPlain ? program.getSymName().str() : formatv("program{0}", number).str();
  }

  /// Returns the program's `gpipe_pipeline`.
  std::string print() {
    Items ranks;
    for (pipe::RankOp rank : index.ranks)
      ranks.push_back(printRank(rank));
    std::string packings = describePackings();
    return formatv(
        "{{{0}, .batch = {1}, .micro_batch_size = {2}, .micro_batches = {3},\n"
        " .inputs = {4},\n .outputs = {5},\n .ranks = {6}{7},\n .step_us = {8},\n"
        " .mesh = {9}, .sample_mixer = {10}{11}}",
        cString(program.getSymName()), program.getBatch().value_or(1), program.getMicroBatchSize(),
        program.getMicroBatches(), cList("gpipe_port", inputs), cList("gpipe_port", outputs),
        cList("gpipe_rank", ranks), scalesLoss ? ",\n .scales_loss = 1" : "",
        cTime(program.getPrediction() ? program.getPrediction()->getStepUs().getValueAsDouble()
                                      : 0),
        describeMesh(program.getMeshAttr().forRuntime()), sampleMixerOf(program), packings);
  }

private:
  struct RankTables {
    Items fragments, transfers, gradients, collectives;
    /// By frame and offset, since a rank's fragments share them.
    llvm::MapVector<std::pair<int64_t, int64_t>, Items> residents;
    llvm::SetVector<int64_t> routines;
    DenseMap<Operation *, size_t> fragmentNumbers;
    DenseMap<int, size_t> transferNumbers, collectiveNumbers;
    /// For each collective, how many launches its fragment makes before it. A fused launch is one.
    DenseMap<int, int> launchesBefore;
    /// For each fragment, as `ActionList` takes them.
    DenseMap<Operation *, SmallVector<int>> exchanges;
    int launchesInFragment = 0;
  };

  std::string describePackings() {
    ArrayAttr packings = nn::kPackings.of(program);
    if (!packings)
      return "";
    if (nn::GenerationAttr generation = nn::kGeneration.of(program)) {
      auto rows = cast<nn::PackingAttr>(packings[kAllRows]);
      return formatv(",\n .generation = {{{0}, .skips_rows = {1}, .prompt = {2}}",
                     cNumbers({generation.getLength(), generation.getSlots(), generation.getPages(),
                               rows.getCapacity()}),
                     int{rows.getExact()}, cString(generation.getPrompt()));
    }
    Items items;
    for (auto packing : packings.getAsRange<nn::PackingAttr>())
      items.push_back(
          describePacking(packing, [&](StringAttr name) { return dataInputs.at(name); }));
    // Statistics and buffers depend on which samples share a micro-batch.
    Operation *module = program->getParentOp();
    bool deals = sampleMixerOf(program) == "0" && !nn::kHasBatchNorm.isOn(module) &&
                 !nn::kRunningStatistics.isOn(module);
    return formatv(",\n .packings = {0},\n .deals_samples = {1}", cList("gpipe_packing", items),
                   int{deals});
  }

  std::string printRank(pipe::RankOp rank) {
    RankTables tables;
    for (auto fragment : program.getOps<pipe::FragmentOp>())
      if (fragment.getRank() == rank.getRank())
        printFragment(fragment, tables);
    for (pipe::TransferOp transfer : index.transfers)
      if (transfer.getSource() == rank.getRank() || transfer.getTarget() == rank.getRank())
        addTransfer(transfer, transfer.getSource() == rank.getRank(), tables);

    Items actions = listActions(rank, tables), residents;
    for (const Items &parts : llvm::make_second_range(tables.residents))
      residents.append(parts);
    auto frames = llvm::to_vector(rank.getFramesAttr().getValues<int64_t>());
    return formatv("{{.store_bytes = {{{0}}, .arena_bytes = {1}, .accumulator_bytes = {2}, "
                   ".transient_bytes = {3},\n .frames = {4},\n"
                   " .residents = {5},\n .routines = {6},\n .fragments = {7},\n .transfers = {8},\n"
                   " .actions = {9},\n .gradients = {10},\n .collectives = {11}}",
                   cNumbers(rank.getStoreBytesAttr()), rank.getArenaBytesAttr().getInt(),
                   rank.getAccumulatorBytes().value_or(0), rank.getTransientBytes(), cList(frames),
                   cList("gpipe_resident", residents), cList(tables.routines.getArrayRef()),
                   cList("gpipe_fragment", tables.fragments),
                   cList("gpipe_transfer", tables.transfers), cList("gpipe_action", actions),
                   cList("gpipe_gradient", tables.gradients),
                   cList("gpipe_collective", tables.collectives));
  }

  /// A run with actions inside it is cut into pieces around them.
  Items listActions(pipe::RankOp rank, const RankTables &tables) {
    ActionList actions;
    for (Operation &action : *rank.getBody()) {
      auto fields = [&](size_t subject, int microBatch) -> std::string {
        return formatv("{0}, {1}, {2}", enumerator(action.getName().stripDialect()), subject,
                       microBatch);
      };
      TypeSwitch<Operation *>(&action)
          .Case([&](pipe::RunOp op) {
            pipe::FragmentOp fragment = index.fragment(op);
            actions.addRun(fields(tables.fragmentNumbers.at(fragment), op.getMicroBatch()),
                           tables.exchanges.at(fragment), op.getPaired());
          })
          .Case([&](pipe::PauseOp) { actions.add(fields(0, 0)); })
          .Case([&](pipe::PostOp op) {
            actions.add(fields(tables.transferNumbers.at(op.getTransfer()), op.getMicroBatch()),
                        op.getAfter());
          })
          .Case([&](pipe::WaitOp op) {
            actions.add(fields(tables.transferNumbers.at(op.getTransfer()), op.getMicroBatch()));
          })
          .Case<pipe::StartOp, pipe::FinishOp>([&](auto op) {
            std::string own = fields(tables.collectiveNumbers.at(op.getCollective()),
                                     program.getMicroBatches() - 1);
            if (op.getWithin())
              actions.addWithinLastRun(own, tables.launchesBefore.at(op.getCollective()));
            else
              actions.add(own, op.getAfter());
          });
    }
    return std::move(actions).finish();
  }

  /// That of the routine which writes `buffer`, if its live rows come first.
  pipe::BoundAttr prefixBoundOf(Value buffer) const {
    OpResult result = pipe::definitionOf(buffer);
    auto launch = dyn_cast<pipe::LaunchOp>(result.getOwner());
    pipe::BoundAttr bound = launch ? pipe::kBound.of(symbols.lookup(launch.getRoutine())) : nullptr;
    return bound && llvm::is_contained(bound.getPrefixes().asArrayRef(),
                                       launch.getNumOperands() + result.getResultNumber())
               ? bound
               : nullptr;
  }

  void addTransfer(pipe::TransferOp transfer, bool sends, RankTables &tables) {
    Items buffers;
    for (auto [sent, received] : llvm::zip_equal(transfer.getInputs(), transfer.getResults()))
      buffers.push_back(describeTransferred(sends ? sent : received, prefixBoundOf(sent)));
    tables.transferNumbers[transfer.getId()] = tables.transfers.size();
    tables.transfers.push_back(formatv("{{.sends = {0}, .peer = {1}, .buffers = {2}}", int{sends},
                                       sends ? transfer.getTarget() : transfer.getSource(),
                                       cList("gpipe_buffer", buffers)));
  }

  void addGradients(pipe::FragmentOp update, RankTables &tables) {
    std::map<StringRef, std::map<int64_t, Value>> byWeight;
    for (Value input : update.getInputs())
      if (nn::GradientOfAttr gradient = gradientOf(input))
        byWeight[gradient.getWeight()][gradient.getUse()] = input;
    for (auto &[weight, accumulators] : byWeight)
      if (Value sent = pipe::sentAs(accumulators.begin()->second);
          measuredGradients.insert(pipe::definitionOf(sent)).second) {
        Items buffers(llvm::map_range(llvm::make_second_range(accumulators), describeBuffer));
        nn::Group holders =
            pipe::shardOf(sent)
                ? nn::Group::Self
                : pipe::contributorsTo(pipe::definitionOf(sent).getDefiningOp<pipe::LaunchOp>());
        tables.gradients.push_back(formatv("{{{0}, {1}, {2}}", cString(weight),
                                           cList("gpipe_buffer", buffers), cGroup(holders)));
      }
  }

  void printFragment(pipe::FragmentOp fragment, RankTables &tables) {
    if (fragment.getKind() == pipe::FragmentKind::Update)
      addGradients(fragment, tables);
    tables.fragmentNumbers[fragment] = tables.fragments.size();
    StringRef kind = stringifyEnum(fragment.getKind());
    std::string function = formatv("{0}_{1}_{2}", prefix, kind, fragment.getChunkNumber());
    tables.fragments.push_back(formatv("{{{0}, {1}, {2}, {3}}", function, enumerator(kind),
                                       fragment.getChunkNumber(), cTime(fragment.getCostUs())));
    os << "static void " << function << "(gpipe_context *context, char *const *frame) {\n";
    tables.launchesInFragment = 0;
    tables.exchanges.try_emplace(fragment);
    for (Operation &op : *fragment.getBody()) {
      printFinish(&op);
      TypeSwitch<Operation *>(&op)
          .Case([&](pipe::LaunchOp launch) { printLaunch(launch, tables); })
          .Case([&](nn::InputOp input) { printInput(input); })
          .Case([&](pipe::OutputOp output) { printOutput(output); })
          .Case([&](pipe::CollectiveOp collective) {
            tables.launchesBefore[collective.getId()] = tables.launchesInFragment;
            tables.collectiveNumbers[collective.getId()] = tables.collectives.size();
            tables.collectives.push_back(describeCollective(collective));
          })
          .Case<pipe::UseOp, nn::ConstantOp>([&](auto resident) {
            pipe::Address address = pipe::addressOf(resident).value();
            bool isNew = !tables.residents.contains({address.frame, address.offset});
            if (nn::sizeOf(resident) > 0 && (isNew || pipe::shardTakenFrom(resident)))
              tables.residents[{address.frame, address.offset}] =
                  describeResidents(resident, address, symbols);
          });
    }
    os << "}\n\n";
  }

  /// Before the first reader of a collective's result.
  void printFinish(Operation *op) {
    SmallVector<Operation *> readers{op};
    if (auto launch = dyn_cast<pipe::LaunchOp>(op))
      llvm::append_range(readers, llvm::drop_begin(pipe::fusedWith(launch)));
    size_t before = underWay.size();
    while (llvm::any_of(underWay,
                        [&](Operation *reader) { return llvm::is_contained(readers, reader); }))
      underWay.pop_front();
    if (underWay.size() < before)
      os << "  gpipe_finish(context, " << underWay.size() << ");\n";
  }

  void printLaunch(pipe::LaunchOp launch, RankTables &tables) {
    if (launch.getJoins())
      return;
    for (pipe::LaunchOp member : pipe::fusedWith(launch))
      os << cComment(nn::nodeNames(member.getLoc()), "  ");
    HostRoutines::Call call = routines.callOf(launch);
    tables.routines.insert(call.number);
    if (auto loop = symbols.lookup<pipe::LoopOp>(launch.getRoutine()))
      for (auto inner : loop.getOps<pipe::LaunchOp>())
        tables.routines.insert(routines.callOf(inner).number);
    ++tables.launchesInFragment;
    if (pipe::isExchange(launch, symbols))
      tables.exchanges[launch->getParentOp()].push_back(tables.launchesInFragment);
    if (pipe::isAsynchronous(launch, symbols))
      underWay.push_back(pipe::firstReaderOf(launch));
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
    if (source == nn::InputSource::Data)
      dataInputs.try_emplace(input.getNameAttr(), number);
    return number;
  }

  void printInput(nn::InputOp input) {
    using enum nn::InputSource;
    std::string piece;
    if (input.getSource() == WholeBatch)
      piece = formatv(", .piece = {0}",
                      addInput(input, input.getName().empty() ? SampleWeights : Data,
                               nn::shapeOf(input).drop_front(), input.getPieceAxisAttr()));
    scalesLoss |=
        input.getSource() == Hyperparameter && input.getName() == StringRef(names::kLossScale);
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
        axisOrNone(output.getBatchAxisAttr()), declaredField(output.getDeclaredAttr())));
  }

  pipe::ProgramOp program;
  pipe::ProgramIndex index;
  SymbolTable symbols;
  HostRoutines &routines;
  raw_ostream &os;
  std::string prefix;
  Items inputs, outputs;
  /// The first reader of each collective that the present fragment has launched, and not finished.
  std::deque<Operation *> underWay;
  DenseMap<Attribute, size_t> dataInputs;
  /// The first accumulator of each.
  DenseSet<Value> measuredGradients;
  bool scalesLoss = false;
};

LogicalResult checkAllocated(ModuleOp module) {
  WalkResult walk = module.walk<WalkOrder::PreOrder>([](Operation *op) -> WalkResult {
    auto program = dyn_cast<pipe::ProgramOp>(op);
    auto rank = dyn_cast<pipe::RankOp>(op);
    if (isa<nn::ModelOp>(op) || (program && program.getOps<pipe::RankOp>().empty()) ||
        (rank && (!rank.getFrames() || !rank.getArenaBytes() || !rank.getStoreBytes())) ||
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
  if (auto weights = nn::kOptionalWeights.of(module))
    for (NamedAttribute weight : weights)
      optional.push_back(formatv("{{{0}, {1}}", cString(weight.getName()),
                                 cString(cast<StringAttr>(weight.getValue()))));
  auto graph = nn::kGraphKey.of(module);
  os << formatv("static const gpipe_program program = {{\n.routines = {0},\n.pipelines = {1},\n"
                ".description = {2},\n.model = {3},\n.graph = {4},\n.trains_adapters = {5},\n"
                ".optional_weights = {6},\n.weights_key = {7}};\n\n",
                cList("gpipe_routine", routines.entries), cList("gpipe_pipeline", pipelines),
                cString(description), cString(modelKey(module)),
                cString(graph ? graph.getValue() : ""), int{nn::kHasAdapters.isOn(module)},
                cList("gpipe_optional_weight", optional), cString(weightsKey));
  os << "#ifdef GPIPE_LIBRARY\nconst gpipe_program *const gpipe_library_program = "
        "&program;\n#else\n"
        "int main(int argc, char **argv) { return gpipe_main(&program, argc, argv); }\n#endif\n";
  return success();
}

} // namespace gpipe
