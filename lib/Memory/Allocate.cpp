// Sorts each rank's buffers into frames, and packs those that are not its store into its arena.

#include "Memory/FragmentScratch.h"
#include "Memory/Staging.h"
#include "Memory/Store.h"
#include "Passes.h"
#include "Routines/Workspace.h"
#include "Schedule/Timeline.h"
#include "Support/Offsets.h"

#include "llvm/ADT/TypeSwitch.h"

#include <map>
#include <set>

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_ALLOCATEPASS
#include "gpipe/Passes.h.inc"

namespace {

using pipe::FragmentKind;
using pipe::FragmentOp;
using pipe::TransferOp;

/// A fragment, a transfer or a collective.
using Subject = Operation *;

struct Frame {
  std::set<Subject> touchedBy;
  int64_t bytes = 0;
  /// For a frame of restored values: the one of the same layout that the forward fragment writes.
  std::optional<int64_t> original;
  /// For a frame that several actions share.
  SmallVector<KeptValue, 0> values;

  int64_t append(int64_t more) { return std::exchange(bytes, bytes + alignBuffer(more)); }
  int64_t append(Value buffer) { return append(pipe::heldBytes(buffer)); }
};

/// Whether a fragment's result is there only for a `pipe.restore`, which places it.
bool isRestored(Value result) {
  return llvm::any_of(result.getUses(), [](OpOperand &use) {
    auto fragment = dyn_cast<FragmentOp>(use.getOwner());
    return fragment &&
           llvm::any_of(fragment.getBody()->getArgument(use.getOperandNumber()).getUsers(),
                        llvm::IsaPred<pipe::RestoreOp>);
  });
}

class RankAllocator {
public:
  RankAllocator(pipe::RankOp rank, pipe::ProgramOp program, const pipe::ProgramIndex &index,
                const Store &store, const SymbolTable &routines)
      : rank(rank), index(index), store(store), routines(routines),
        microBatches(program.getMicroBatches()), isOwner(program == store.owner),
        frames(GPIPE_FIXED_FRAMES) {
    for (Operation &op : *program.getBody()) {
      if (auto fragment = dyn_cast<FragmentOp>(op);
          fragment && fragment.getRank() == rank.getRank())
        placeBuffersOf(fragment);
      if (auto transfer = dyn_cast<TransferOp>(op);
          transfer && transfer.getTarget() == rank.getRank())
        for (OpResult received : transfer->getResults())
          placeShared(received, received, transfer);
    }
    placeScratch();
  }

  void packFrames() {
    Spans spans = findActionSpans();
    std::vector<Lifetime> lifetimes;
    // Each cell of the table that is in use, and its place among `lifetimes`.
    SmallVector<std::pair<size_t, size_t>> cells;
    for (int microBatch = 0; microBatch < microBatches; ++microBatch) {
      std::vector<Lifetime> lives;
      lives.reserve(frames.size());
      for (const Frame &frame : frames)
        lives.push_back(lifetimeOf(frame, microBatch, spans));
      size_t row = microBatch * frames.size();
      for (auto [number, frame] : llvm::enumerate(frames)) {
        Lifetime &life = lives[number];
        if (life.last < 0)
          continue;
        // Without a recomputation, readers find the values where the forward fragment wrote them.
        if (frame.original && !spans.contains({recomputations.at(number), microBatch})) {
          life.first = lives[*frame.original].first;
          lives[*frame.original].last = -1;
          cells.push_back({row + *frame.original, lifetimes.size()});
        }
        cells.push_back({row + number, lifetimes.size()});
        lifetimes.push_back(life);
      }
    }

    Offsets placed = assignOffsets(lifetimes);
    int64_t accumulatorStart = frames[GPIPE_COPY_FRAME].bytes;
    int64_t packedStart = accumulatorStart + frames[GPIPE_ACCUMULATOR_FRAME].bytes;
    SmallVector<int64_t> offsets(microBatches * frames.size());
    for (int microBatch = 0; microBatch < microBatches; ++microBatch)
      offsets[microBatch * frames.size() + GPIPE_ACCUMULATOR_FRAME] = accumulatorStart;
    for (auto [cell, block] : cells)
      offsets[cell] = packedStart + placed.offsets[block];

    auto table = RankedTensorType::get({microBatches, std::ssize(frames)},
                                       IntegerType::get(rank.getContext(), 64));
    rank.setFramesAttr(DenseIntElementsAttr::get(table, offsets));
    rank.setAccumulatorBytes(frames[GPIPE_ACCUMULATOR_FRAME].bytes);
    rank.setStoreBytes(store.bytesFor(isOwner));
    rank.setArenaBytes(packedStart + placed.bytes);
  }

private:
  /// The first and last position of each run, each transfer and each collective.
  using Spans = DenseMap<std::pair<Subject, int>, std::pair<int64_t, int64_t>>;

  Spans findActionSpans() {
    Spans spans;
    int64_t position = -1;
    auto note = [&](Subject subject, int microBatch, bool isWithinRun = false) {
      position += isWithinRun ? 0 : 1;
      spans.try_emplace({subject, microBatch}, position, position).first->second.second = position;
    };
    for (Operation &action : *rank.getBody())
      TypeSwitch<Operation *>(&action)
          .Case([&](pipe::RunOp run) {
            note(index.fragment(run), run.getMicroBatch(), run.getPaired());
          })
          .Case<pipe::PostOp, pipe::WaitOp>(
              [&](auto op) { note(index.transfers[op.getTransfer()], op.getMicroBatch()); })
          .Case<pipe::StartOp, pipe::FinishOp>([&](auto op) {
            note(index.collectives[op.getCollective()], microBatches - 1, op.getWithin());
          });
    return spans;
  }

  /// Its `last` is -1 if no action of the micro-batch touches the frame.
  static Lifetime lifetimeOf(const Frame &frame, int microBatch, const Spans &spans) {
    Lifetime life{frame.bytes, std::numeric_limits<int64_t>::max(), -1};
    for (Subject subject : frame.touchedBy)
      if (auto span = spans.find({subject, microBatch}); span != spans.end())
        life = {life.bytes, std::min(life.first, span->second.first),
                std::max(life.last, span->second.second)};
    return life;
  }

  void placeBuffersOf(FragmentOp fragment) {
    DenseMap<Value, Value> yielded;
    for (auto [inner, outer] :
         llvm::zip(fragment.getBody()->back().getOperands(), fragment.getResults()))
      yielded[pipe::definitionOf(inner)] = outer;

    // First, so that each bucket is one range.
    for (auto collective : fragment.getOps<pipe::CollectiveOp>())
      if (collective.isBucket())
        for (Value accumulator : collective.getBuffers())
          placeAccumulator(pipe::definitionOf(accumulator));

    FragmentScratch &own = scratch.try_emplace(fragment, fragment, routines).first->second;
    for (Operation &op : *fragment.getBody())
      for (OpResult buffer : op.getResults()) {
        if (isa<pipe::ShardOp>(op))
          continue;

        if (isa<pipe::CollectiveOp>(op)) {
          placeShared(buffer, buffer, &op);
        } else if (auto restore = dyn_cast<pipe::RestoreOp>(op)) {
          placeOriginal(restore);
        } else if (pipe::isResident(&op)) {
          placeResident(buffer);
        } else if (pipe::isAccumulated(buffer)) {
          placeAccumulator(buffer);
        } else if (Value outer = yielded.lookup(buffer)) {
          if (!isRestored(outer))
            placeShared(buffer, outer, fragment);
        } else {
          own.add(buffer);
        }
      }

    ownFrames.emplace_back(fragment, std::ssize(frames));
    frames.push_back({{fragment}});
  }

  /// Only for the fragments of one chunk, whose order every schedule keeps. Restored values have a
  /// layout to follow.
  static std::optional<std::pair<Subject, Subject>> firstAndLastOf(const Frame &frame) {
    SmallVector<FragmentOp> users;
    for (Subject subject : frame.touchedBy)
      if (auto fragment = dyn_cast<FragmentOp>(subject);
          fragment && fragment.getKind() != FragmentKind::Update &&
          (users.empty() || fragment.getChunkNumber() == users.front().getChunkNumber()))
        users.push_back(fragment);
    if (frame.original || users.size() < 2 || users.size() < frame.touchedBy.size())
      return std::nullopt;
    auto [first, last] = std::ranges::minmax(
        users, {}, [](FragmentOp user) { return turnOf(runKindOf(user.getKind())); });
    return std::pair<Subject, Subject>(first, last);
  }

  void placeScratch() {
    for (auto [number, frame] : llvm::enumerate(frames))
      if (auto ends = firstAndLastOf(frame))
        FragmentScratch::share(static_cast<int64_t>(number), frame.values, scratch.at(ends->first),
                               scratch.at(ends->second));
    for (auto [fragment, number] : ownFrames)
      frames[number].bytes = scratch.at(fragment).placeRest(number);
  }

  void placeAccumulator(OpResult accumulator) {
    if (accumulators.insert(accumulator).second)
      pipe::setAddress(accumulator, {GPIPE_ACCUMULATOR_FRAME,
                                     frames[GPIPE_ACCUMULATOR_FRAME].append(accumulator)});
  }

  /// What the store lacks is copied into the arena, once for all of the rank's fragments.
  void placeResident(OpResult buffer) {
    auto use = buffer.getDefiningOp<pipe::UseOp>();
    if (std::optional<pipe::Address> stored = use ? store.find(use, isOwner) : std::nullopt)
      return pipe::setAddress(buffer, *stored);
    auto [entry, isNew] = copies.try_emplace(buffer.getOwner()->getPropertiesAsAttribute());
    if (isNew)
      entry->second = frames[GPIPE_COPY_FRAME].append(buffer);
    pipe::setAddress(buffer, {GPIPE_COPY_FRAME, entry->second});
  }

  /// Places a buffer that outlives the action that writes it. `outer` is its name in the program.
  void placeShared(OpResult buffer, Value outer, Subject writer) {
    std::set<Subject> subjects{writer};
    subjects.insert(outer.user_begin(), outer.user_end());
    auto [entry, isNew] = sharedFrames.try_emplace(subjects, std::ssize(frames));
    if (isNew)
      frames.push_back({subjects});
    pipe::setAddress(buffer, {entry->second, frames[entry->second].append(buffer)});
    frames[entry->second].values.push_back({buffer, outer});
  }

  void placeOriginal(pipe::RestoreOp restore) {
    pipe::Address address = pipe::addressOf(restore).value();
    OpResult original = pipe::definitionOf(restore.getOriginal());
    if (recomputations.try_emplace(address.frame, restore->getParentOp()).second) {
      frames[address.frame].original = std::ssize(frames);
      frames.push_back({{original.getOwner()->getParentOp()}});
    }
    int64_t forwardFrame = frames[address.frame].original.value();
    frames[forwardFrame].bytes = frames[address.frame].bytes;
    pipe::setAddress(original, {forwardFrame, address.offset});
  }

  pipe::RankOp rank;
  const pipe::ProgramIndex &index;
  const Store &store;
  const SymbolTable &routines;
  int microBatches;
  bool isOwner;
  std::vector<Frame> frames;
  std::map<std::set<Subject>, int64_t> sharedFrames;
  std::map<Subject, FragmentScratch> scratch;
  /// Each fragment's frame for the scratch that fits nowhere else.
  SmallVector<std::pair<Subject, int64_t>> ownFrames;
  /// The fragment that writes each frame of restored values.
  DenseMap<size_t, Subject> recomputations;
  DenseMap<Attribute, int64_t> copies;
  DenseSet<Value> accumulators;
};

int64_t stagedBytesOf(pipe::ProgramOp program, int rank) {
  DenseMap<std::pair<Attribute, nn::InputSource>, int64_t> inputs;
  int64_t total = 0;
  for (auto fragment : program.getOps<FragmentOp>()) {
    if (fragment.getRank() != rank)
      continue;
    for (auto input : fragment.getOps<nn::InputOp>())
      inputs[{input.getNameAttr(), input.getSource()}] =
          stagedBytes(input, program.getMicroBatches());
    for (auto output : fragment.getOps<pipe::OutputOp>())
      total += stagedBytes(output);
  }
  for (auto [name, bytes] : inputs)
    total += bytes;
  return total;
}

struct Allocate : impl::AllocatePassBase<Allocate> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    for (auto program : module.getOps<pipe::ProgramOp>())
      if (!program.getTransfersOrdered() ||
          program.getMesh() != pipe::mainProgramOf(module).getMesh()) {
        program.emitOpError(program.getTransfersOrdered()
                                ? "has another mesh than the main program"
                                : "has no order of transfers; run --pipe-order-transfers first");
        return signalPassFailure();
      }
    SymbolTable symbols(module);
    std::vector<Store> stores = layOutStores(module, symbols);
    for (auto program : module.getOps<pipe::ProgramOp>()) {
      pipe::ProgramIndex index(program);
      for (auto [rank, store] : llvm::zip(index.ranks, stores)) {
        RankAllocator(rank, program, index, store, symbols).packFrames();
        rank.setWorkspaceBytes(rankWorkspace(program, rank.getRank(), symbols));
        if (program.getTarget().copiesInputs())
          rank.setStagedBytes(stagedBytesOf(program, rank.getRank()));
      }
    }
  }
};

} // namespace
} // namespace gpipe
