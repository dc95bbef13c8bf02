#include "Fusion/RowFlow.h"
#include "Passes.h"
#include "Support/Errors.h"
#include "nn/Collectives.h"
#include "pipe/LibraryCalls.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_BOUNDROWSPASS
#include "gpipe/Passes.h.inc"

namespace {

/// The number in an input's name, such as that of "spans/2/512".
int packingOf(nn::InputOp input) {
  int number = 0;
  input.getName().split('/').second.consumeInteger(10, number);
  return number;
}

class RowBounder {
public:
  explicit RowBounder(ModuleOp module) : routines(module) {}

  /// Returns a launch that must have all rows computed, if there is one.
  pipe::LaunchOp run(pipe::ProgramOp program) {
    packings = nn::kPackings.of(program);
    for (auto input : program.getOps<nn::InputOp>())
      if (std::optional<int> packing = nn::packingWithRows(input))
        known[input] = rowsIn(input, rowsExtent(*packing));
    if (nn::kGeneration.isOn(program))
      boundEncoder(program);
    return boundAll(*program.getBody());
  }

  /// Has a loop's calls stop at the live rows of its chunk. Returns false if one cannot.
  bool boundBody(pipe::LoopOp loop) {
    Block &body = *loop.getBody();
    if (!boundBodies.insert(&body).second)
      return true;
    int64_t rows = loop.getSteps().getChunk();
    for (Value chunk : body.getArguments().take_front(loop.getStepped()))
      known[chunk] = {kChunkExtent, rows, nn::sizeOf(chunk) / rows};
    return !boundAll(body);
  }

private:
  /// As its extent counts them.
  int64_t capacityOf(int extent) const {
    auto packing = cast<nn::PackingAttr>(packings[packingOfExtent(extent)]);
    return packing.getCapacity() / packing.getRanks();
  }

  /// For a buffer whose rows come first.
  BufferRows rowsIn(Value buffer, int extent) const {
    return {extent, capacityOf(extent), nn::sizeOf(buffer) / capacityOf(extent)};
  }

  pipe::LaunchOp boundAll(Block &body) {
    for (auto launch : body.getOps<pipe::LaunchOp>())
      if (!bound(launch))
        return launch;
    return {};
  }

  void relaunch(pipe::LaunchOp launch, Operation *routine, pipe::BoundAttr bound) {
    Operation *&copy = copies[{routine, bound}];
    if (!copy) {
      copy = routine->clone();
      pipe::kBound.set(copy, bound);
      SymbolTable::setSymbolName(copy, (launch.getRoutine() + "_rows").str());
      routines.insert(copy, std::next(routine->getIterator()));
    }
    launch.setRoutine(SymbolTable::getSymbolName(copy));
  }

  static pipe::BoundAttr boundOf(pipe::LaunchOp launch, pipe::Cut cut, const BufferRows &along,
                                 const RowsOfBuffers &rows) {
    SmallVector<int64_t> prefixes;
    for (auto [number, own] : llvm::enumerate(rows)) {
      size_t inputs = launch.getNumOperands();
      Value buffer =
          number < inputs ? launch.getOperand(number) : launch.getResult(number - inputs);
      if (own && own->stride * own->capacity == nn::sizeOf(buffer))
        prefixes.push_back(static_cast<int64_t>(number));
    }
    return pipe::BoundAttr::get(launch.getContext(), cut, along.extent, along.capacity,
                                DenseI64ArrayAttr::get(launch.getContext(), prefixes));
  }

  Attribute callOf(Operation *op) const {
    auto launch = dyn_cast<pipe::LaunchOp>(op);
    auto library = launch ? routines.lookup<pipe::LibraryOp>(launch.getRoutine()) : nullptr;
    return library ? library.getParameters() : nullptr;
  }

  /// What serves only the keys of cross-attention runs in the steps that bring new ones.
  void boundEncoder(pipe::ProgramOp program) {
    auto servesKeys = [&](OpOperand &use) {
      auto call = dyn_cast_if_present<pipe::CachedAttentionAttr>(callOf(use.getOwner()));
      if (!call || !call.getCross())
        return encoder.contains(use.getOwner());
      unsigned number = use.getOperandNumber(), mask = call.getAttention().getBias() ? 4 : 3;
      return number == 1 || number == 2 || (number == mask && call.getAttention().getMask());
    };
    for (Operation &op : llvm::reverse(*program.getBody())) {
      auto launch = dyn_cast<pipe::LaunchOp>(op);
      if (!launch || !llvm::all_of(launch->getUses(), servesKeys))
        continue;
      encoder.insert(launch);
      auto results = llvm::to_vector(llvm::seq<int64_t>(
          launch.getNumOperands(), launch.getNumOperands() + launch.getNumResults()));
      relaunch(launch, routines.lookup(launch.getRoutine()),
               pipe::BoundAttr::get(launch.getContext(), pipe::Cut::Uncut, kEncoderExtent, 1,
                                    DenseI64ArrayAttr::get(launch.getContext(), results)));
    }
  }

  /// For a call that reads only the live rows of its inputs, wherever those lie.
  void boundToPacking(pipe::LaunchOp launch, Operation *routine, int packing) {
    RowsOfBuffers rows(launch.getNumOperands());
    BufferRows own = known[launch.getResult(0)] = rowsIn(launch.getResult(0), rowsExtent(packing));
    rows.emplace_back(own);
    relaunch(launch, routine, boundOf(launch, pipe::Cut::Length, own, rows));
  }

  /// It finds the live rows in its spans.
  void boundAttention(pipe::LaunchOp launch, pipe::LibraryOp routine, pipe::AttentionAttr call) {
    SmallVector<int> spans;
    for (Value input : launch.getInputs())
      if (auto own = input.getDefiningOp<nn::InputOp>();
          own && own.getSource() == nn::InputSource::Packing)
        spans.push_back(packingOf(own));
    if (spans.empty())
      return;
    for (auto [number, result] :
         llvm::enumerate(launch.getResults().take_front(call.getGradient() ? 3 : 1)))
      if ((number == 0 ? call.getQueryRows() : call.getKeyRows()) > 0)
        known[result] = rowsIn(result, rowsExtent(number == 0 ? spans.front() : spans.back()));
    auto packing = cast<nn::PackingAttr>(packings[spans.front()]);
    bool isWholeAtFullSize =
        llvm::all_equal(spans) && packing.getMargin() == 0 &&
        (call.getQueryRows() == 0 || call.getScores().getQueries() == packing.getLength()) &&
        (call.getKeyRows() == 0 || call.getScores().getKeys() == packing.getLength());
    if (isWholeAtFullSize)
      relaunch(launch, routine,
               boundOf(launch, pipe::Cut::Uncut,
                       {rowsExtent(spans.front()), capacityOf(rowsExtent(spans.front())), 0}, {}));
  }

  bool boundLoop(pipe::LaunchOp launch, pipe::LoopOp loop) {
    nn::LoopAttr steps = loop.getSteps();
    BufferRows along{static_cast<int>(steps.getExtent()), steps.getLength(), 0};
    for (auto [number, input] : llvm::enumerate(launch.getInputs()))
      if (auto own = known.find(input); own != known.end()) {
        if (steps.getChunk() > 1 && along.extent == 0 && along.capacity % own->second.capacity == 0)
          along = own->second;
        if (std::cmp_greater_equal(number, loop.getStepped()) ||
            own->second.extent != along.extent ||
            own->second.stride * along.capacity != nn::sizeOf(input))
          return false;
      }
    if (along.extent == 0)
      return true;
    RowsOfBuffers rows(launch.getNumOperands() + launch.getNumResults());
    for (OpResult stack : launch.getResults().slice(loop.getCarried(), loop.getStacked()))
      rows[launch.getNumOperands() + stack.getResultNumber()] =
          known[stack] = {along.extent, along.capacity, nn::sizeOf(stack) / along.capacity};
    relaunch(launch, loop, boundOf(launch, pipe::Cut::Length, along, rows));
    return steps.getChunk() == 1 || steps.getExperts() > 0 ||
           boundBody(routines.lookup<pipe::LoopOp>(launch.getRoutine()));
  }

  bool bound(pipe::LaunchOp launch) {
    if (encoder.contains(launch))
      return true;
    Operation *routine = routines.lookup(launch.getRoutine());
    if (auto loop = dyn_cast<pipe::LoopOp>(routine))
      return boundLoop(launch, loop);
    auto library = dyn_cast<pipe::LibraryOp>(routine);
    Attribute call = callOf(launch);
    if (isa_and_present<pipe::CachedAttentionAttr, pipe::SamplerAttr>(call)) {
      boundToPacking(launch, routine, isa<pipe::SamplerAttr>(call) ? kSampledRows : kAllRows);
      return true;
    }
    if (auto attention = dyn_cast_if_present<pipe::AttentionAttr>(call)) {
      boundAttention(launch, library, attention);
      return true;
    }

    RowsOfBuffers rows(launch.getNumOperands() + launch.getNumResults());
    for (auto [input, own] : llvm::zip(launch.getInputs(), rows))
      if (auto found = known.find(input); found != known.end())
        own = found->second;
    // The indices name only live rows of a table.
    auto lookup = dyn_cast_if_present<pipe::LookupAttr>(call);
    if (lookup && !lookup.getScatters() && lookup.getOuter() == 1)
      rows.front().reset();
    if (lookup && lookup.getScatters() && lookup.getTableExtent() != 0)
      known[launch.getResult(0)] =
          rowsIn(launch.getResult(0), static_cast<int>(lookup.getTableExtent()));
    auto *first = llvm::find_if(rows, [](const auto &own) { return own.has_value(); });
    if (first == rows.end())
      return true;
    BufferRows along = first->value();
    if (llvm::any_of(rows, [&](const auto &own) { return own && own->extent != along.extent; }))
      return false;

    auto follow = [&](auto own) { return followRows(own, along, rows); };
    RowFlow flow = !library ? follow(cast<pipe::KernelOp>(routine))
                            : TypeSwitch<Attribute, RowFlow>(call)
                                  .Case<pipe::GemmAttr, pipe::ConvolutionAttr, pipe::LookupAttr,
                                        pipe::RowPassAttr, pipe::CollectiveCallAttr>(follow)
                                  .Default(RowFlow{.isSound = false});
    for (auto [result, own] :
         llvm::zip(launch.getResults(), llvm::drop_begin(rows, launch.getNumOperands())))
      if (own)
        known[result] = *own;
    if (flow.cut != pipe::Cut::Uncut)
      relaunch(launch, routine, boundOf(launch, flow.cut, along, rows));
    return flow.isSound;
  }

  SymbolTable routines;
  ArrayAttr packings;
  DenseMap<Value, BufferRows> known;
  DenseMap<std::pair<Operation *, Attribute>, Operation *> copies;
  DenseSet<Block *> boundBodies;
  DenseSet<Operation *> encoder;
};

void keepAllPositions(pipe::ProgramOp program, pipe::LaunchOp cause) {
  mlir::Builder b(program);
  SmallVector<Attribute> whole;
  for (auto own : nn::kPackings.of(program).getAsRange<nn::PackingAttr>())
    whole.push_back(nn::PackingAttr::get(b.getContext(), own.getLength(), own.getCapacity(), 0, 0,
                                         own.getMargin(), false, false, false, own.getRanks(),
                                         b.getArrayAttr({}), b.getArrayAttr({})));
  nn::kPackings.set(program, b.getArrayAttr(whole));
  SmallVector<StringRef> nodes = nn::nodeNames(cause.getLoc());
  nn::addNote(program->getParentOfType<ModuleOp>(),
              concat("Note: ", quote(program.getSymName()), " computes its padding, since ",
                     nodes.empty() ? "its loss" : "node " + quote(nodes.back()),
                     " cannot skip it."));
}

struct BoundRows : impl::BoundRowsPassBase<BoundRows> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    bool packs = false;
    RowBounder bounder(module);
    for (auto loop : llvm::to_vector(module.getOps<pipe::LoopOp>()))
      if (loop.getSteps().getExperts() > 0) {
        packs = true;
        if (!bounder.boundBody(loop)) {
          loop.emitError("an op between an expert's GEMMs does not treat each row alone");
          return signalPassFailure();
        }
      }
    for (auto program : module.getOps<pipe::ProgramOp>())
      if (nn::kPackings.isOn(program)) {
        packs = true;
        if (pipe::LaunchOp cause = bounder.run(program))
          keepAllPositions(program, cause);
      }
    if (!packs)
      return markAllAnalysesPreserved();
    // A loop comes after the routines that it launches.
    llvm::StringSet<> launched;
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*module.getBody())))
      if (isa<pipe::Routine>(op) && !launched.contains(SymbolTable::getSymbolName(&op)))
        op.erase();
      else
        op.walk([&](pipe::LaunchOp launch) { launched.insert(launch.getRoutine()); });
  }
};

} // namespace
} // namespace gpipe
