// Lists what each rank of an allocated program does, for the verifier.

#include "Passes.h"
#include "Support/Offsets.h"
#include "Verify/Verifier.h"

#include "Verify/VerifyGlobals.h"
#include "formats/Error.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_VERIFYPASS
#include "gpipe/Passes.h.inc"

namespace {

using pipe::FragmentKind;
using Task = RankListing::Task;
using Action = RankListing::Action;
using Buffer = RankListing::Buffer;

Task taskOf(pipe::FragmentOp fragment) {
  if (fragment.getKind() == FragmentKind::Update)
    return {Task::Update, "the update", /*isPerStep=*/true};
  return {fragment.getKind() == FragmentKind::Recompute ? Task::OptionalFragment : Task::Fragment,
          concat("the ", stringifyFragmentKind(fragment.getKind()).str(), " fragment of chunk ",
                 fragment.getChunkNumber())};
}

Task taskOf(pipe::TransferOp transfer, bool sends) {
  Task task{sends ? Task::Send : Task::Receive, concat("transfer ", transfer.getId()),
            transfer.isPerStep(), sends ? transfer.getTarget() : transfer.getSource()};
  for (Value value : sends ? ValueRange(transfer.getInputs()) : transfer.getResults()) {
    pipe::ShardOp shard = pipe::shardOf(value);
    Value buffer = shard ? Value(shard) : pipe::definitionOf(value);
    task.tensors.push_back({"", nn::bytesOf(buffer)});
    llvm::raw_string_ostream(task.tensors.back().type) << buffer.getType();
  }
  return task;
}

class Lister {
public:
  void addFragment(pipe::FragmentOp fragment, const SymbolTable &routines) {
    int task = addTask(fragment, taskOf(fragment)), moment = 0;
    listing.tasks[task].waitsForOthers = pipe::waitsForOthers(fragment, routines);
    // The inputs of the collectives that are under way, by the op that finishes each.
    DenseMap<Operation *, SmallVector<Value, 1>> inUse;
    auto finishAt = [&](Operation *op) {
      for (Value input : inUse.lookup(op))
        addRead(input, task, moment);
    };
    for (Operation &op : fragment.getBody()->without_terminator()) {
      if (auto restore = dyn_cast<pipe::RestoreOp>(op)) {
        finishAt(&op);
        listing.buffers[numberOf(restore.getAgain())].original = numberOf(restore.getOriginal());
        continue;
      }
      if (isa<pipe::ShardOp>(op))
        continue;
      if (auto collective = dyn_cast<pipe::CollectiveOp>(op)) {
        addCollective(collective, task, moment);
        continue;
      }
      // The kernels of a fused launch run at once.
      if (auto launch = dyn_cast<pipe::LaunchOp>(op); !launch || !launch.getJoins())
        ++moment;
      for (Value input : op.getOperands())
        addRead(input, task, moment);
      for (OpResult result : op.getResults())
        addBuffer(result, task, moment);
      finishAt(&op);
      if (auto launch = dyn_cast<pipe::LaunchOp>(op);
          launch && pipe::isAsynchronous(launch, routines))
        llvm::append_range(inUse[pipe::firstReaderOf(launch)], launch.getInputs());
    }
    finishAt(fragment.getBody()->getTerminator());
  }

  void addSend(pipe::TransferOp transfer) {
    int task = addTask(transfer, taskOf(transfer, /*sends=*/true));
    for (Value input : transfer.getInputs())
      addRead(input, task, 0);
  }

  void addReceive(pipe::TransferOp transfer) {
    int task = addTask(transfer, taskOf(transfer, /*sends=*/false));
    for (OpResult result : transfer.getResults())
      addBuffer(result, task, 0);
  }

  RankListing finish(pipe::RankOp rank, const pipe::ProgramIndex &index) && {
    auto add = [&](Action::Verb verb, Operation *subject, int microBatch, bool isWithin = false,
                   bool isDeferred = false) {
      listing.actions.push_back({verb, tasks.at(subject), microBatch, isWithin, isDeferred});
    };
    int last = rank->getParentOfType<pipe::ProgramOp>().getMicroBatches() - 1;
    for (Operation &action : *rank.getBody())
      TypeSwitch<Operation *>(&action)
          .Case([&](pipe::RunOp run) {
            add(Action::Run, index.fragment(run), run.getMicroBatch());
            listing.actions.back().isPaired = run.getPaired();
          })
          .Case([&](pipe::PostOp op) {
            add(Action::Post, index.transfers[op.getTransfer()], op.getMicroBatch(),
                /*isWithin=*/false, op.getAfter().has_value());
          })
          .Case([&](pipe::WaitOp op) {
            add(Action::Wait, index.transfers[op.getTransfer()], op.getMicroBatch());
          })
          .Case<pipe::StartOp, pipe::FinishOp>([&](auto op) {
            add(isa<pipe::StartOp>(action) ? Action::Post : Action::Wait,
                index.collectives[op.getCollective()], last, op.getWithin(),
                op.getAfter().has_value());
          });

    DenseIntElementsAttr table = rank.getFramesAttr();
    if (!table || table.getType().getRank() != 2)
      throw Error("rank ", rank.getRank(), " has no table of frames; run --pipe-allocate first");
    int64_t rows = table.getType().getDimSize(0), columns = table.getType().getDimSize(1);
    auto cells = table.value_begin<int64_t>();
    for (int64_t row = 0; row < rows; ++row)
      listing.frames.emplace_back(cells + row * columns, cells + (row + 1) * columns);
    listing.arenaBytes = rank.getArenaBytes().value_or(0);
    listing.accumulatorFrame = GPIPE_ACCUMULATOR_FRAME;
    listing.accumulatorBytes = rank.getAccumulatorBytes().value_or(0);
    listing.storeBytes = rank.getStoreBytes().value_or(ArrayRef<int64_t>()).vec();
    return std::move(listing);
  }

private:
  int addTask(Operation *subject, Task task) {
    listing.tasks.push_back(std::move(task));
    return tasks[subject] = std::ssize(listing.tasks) - 1;
  }

  void addCollective(pipe::CollectiveOp collective, int fragment, int moment) {
    Task task{Task::Collective, concat("collective ", collective.getId()), /*isPerStep=*/true};
    task.fragment = fragment;
    task.afterLaunch = moment;
    task.gathersWeights = collective.getKind() == nn::CollectiveKind::AllGather;
    for (Value buffer : collective.getBuffers()) {
      task.buffers.push_back(numberOf(buffer));
      addRead(buffer, fragment, moment);
    }
    if (collective.isBucket())
      checkBucket(collective, task.name);
    int number = addTask(collective, std::move(task));
    for (OpResult packed : collective->getResults())
      addBuffer(packed, number, 0);
  }

  /// The runtime takes a bucket as one range.
  void checkBucket(pipe::CollectiveOp bucket, const std::string &name) const {
    int64_t start = listing.buffers[numberOf(bucket.getBuffers().front())].offset, end = start;
    for (Value accumulator : bucket.getBuffers()) {
      const Buffer &buffer = listing.buffers[numberOf(accumulator)];
      if (pipe::contributorsTo(pipe::definitionOf(accumulator).getDefiningOp<pipe::LaunchOp>()) !=
          bucket.getGroup())
        throw Error(name, " reduces an accumulator over other ranks than add to it");
      if (buffer.offset != end)
        throw Error("the accumulators of ", name, " do not follow each other in memory");
      end += alignBuffer(buffer.bytes);
    }
    if (bucket.getPacked() &&
        nn::sizeOf(bucket.getPacked()) * int64_t{sizeof(float)} != end - start)
      throw Error(name, " packs its accumulators into a buffer of another size");
  }

  int numberOf(Value value) const { return buffers.at(pipe::definitionOf(value)); }

  void addRead(Value value, int task, int moment) {
    Buffer &buffer = listing.buffers[numberOf(value)];
    bool isUpdated = buffer.kind == Buffer::Resident && listing.tasks[task].kind == Task::Update;
    if (buffer.writer == task || isUpdated)
      buffer.lastLaunch = moment;
    if (buffer.writer != task && (buffer.readers.empty() || buffer.readers.back() != task))
      buffer.readers.push_back(task);
    if (buffer.writer != task && buffer.kind == Buffer::Transient)
      buffer.lastReads[task] = moment;
  }

  void addBuffer(OpResult result, int task, int moment) {
    std::optional<pipe::Address> address = pipe::addressOf(result);
    if (!address)
      throw Error("a result of ", listing.tasks[task].name,
                  " has no address; run --pipe-allocate first");
    Buffer buffer{Buffer::Resident, address->frame, address->offset, pipe::heldBytes(result)};
    int number = std::ssize(listing.buffers);
    if (Operation *op = result.getOwner(); pipe::isResident(op)) {
      // Each fragment names the weights and constants that it reads, and equal names are one
      // buffer.
      number = residents.try_emplace(op->getPropertiesAsAttribute(), number).first->second;
    } else {
      buffer.kind = pipe::isAccumulated(result) ? Buffer::Accumulator : Buffer::Transient;
      buffer.isOwn = buffer.kind == Buffer::Accumulator &&
                     op->getParentOfType<pipe::ProgramOp>().getRanksIn(
                         pipe::contributorsTo(cast<pipe::LaunchOp>(op))) == 1;
      buffer.writer = task;
      buffer.firstLaunch = buffer.lastLaunch = moment;
    }
    buffers[result] = number;
    if (number == std::ssize(listing.buffers))
      return listing.buffers.push_back(buffer);
    Buffer &known = listing.buffers[number];
    if (known.frame != buffer.frame || known.offset != buffer.offset)
      throw Error(listing.tasks[task].name, " looks for a weight or constant at ", buffer.offset,
                  " in frame ", buffer.frame, ", which is at ", known.offset, " in frame ",
                  known.frame);
    known.bytes = std::max(known.bytes, buffer.bytes);
  }

  RankListing listing;
  DenseMap<Operation *, int> tasks;
  DenseMap<Value, int> buffers;
  DenseMap<Attribute, int> residents;
};

std::vector<RankListing> listRanks(pipe::ProgramOp program) {
  pipe::ProgramIndex index(program);
  if (index.ranks.empty())
    throw Error("the program has no schedule; run --pipe-schedule first");
  SymbolTable routines(program->getParentOp());
  std::vector<Lister> listers(index.ranks.size());
  for (Operation &op : *program.getBody()) {
    if (auto fragment = dyn_cast<pipe::FragmentOp>(op))
      listers[fragment.getRank()].addFragment(fragment, routines);
    if (auto transfer = dyn_cast<pipe::TransferOp>(op)) {
      listers[transfer.getSource()].addSend(transfer);
      listers[transfer.getTarget()].addReceive(transfer);
    }
  }
  std::vector<RankListing> listings;
  for (auto [lister, rank] : llvm::zip(listers, index.ranks))
    listings.push_back(std::move(lister).finish(rank, index));
  return listings;
}

/// The caller may take any time at a pause, or never go on, and has no gradients before it.
void verifyPause(pipe::RankOp rank, const pipe::ProgramIndex &index) {
  if (!llvm::hasSingleElement(rank.getOps<pipe::PauseOp>()))
    throw Error("rank ", rank.getRank(), " must pause once");
  int underWay = 0;
  bool hasPaused = false;
  for (Operation &action : *rank.getBody()) {
    underWay +=
        isa<pipe::PostOp, pipe::StartOp>(action) - isa<pipe::WaitOp, pipe::FinishOp>(action);
    hasPaused |= isa<pipe::PauseOp>(action);
    if (isa<pipe::PauseOp>(action) && underWay != 0)
      throw Error("rank ", rank.getRank(), " pauses while a message is under way");
    auto run = dyn_cast<pipe::RunOp>(action);
    if (!run || hasPaused)
      continue;
    for (auto input : index.fragment(run).getOps<nn::InputOp>())
      if (input.getName().starts_with(names::kGradientOf))
        throw Error("rank ", rank.getRank(), " reads ", quote(input.getName()),
                    " before it pauses");
  }
}

void checkCaps(ModuleOp module) {
  pipe::ProgramOp main = pipe::mainProgramOf(module);
  if (!main.getDevices())
    return;
  for (auto [rank, device, bytes] : llvm::enumerate(
           main.getDevices()->getAsRange<pipe::DeviceAttr>(), pipe::peakBytesOf(module)))
    if (bytes > device.getMemoryBytes())
      throw Error("rank ", rank, " takes ", bytes, " bytes, and its cap is ",
                  device.getMemoryBytes());
}

struct Verify : impl::VerifyPassBase<Verify> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    markAllAnalysesPreserved();
    for (auto program : module.getOps<pipe::ProgramOp>())
      check(program, [&] {
        verifyListings(listRanks(program), program.getMicroBatches(),
                       program.getRanksIn(nn::Group::Stage));
        verifyGlobals(program);
        if (nn::kCallersLoss.isOn(module))
          for (pipe::ProgramIndex index(program); pipe::RankOp rank : index.ranks)
            verifyPause(rank, index);
      });
    if (pipe::ProgramOp main = pipe::mainProgramOf(module); main && isSafe)
      check(main, [&] { checkCaps(module); });
  }

  void check(pipe::ProgramOp program, function_ref<void()> proof) try {
    proof();
  } catch (const Error &error) {
    emitError(program.getLoc()) << "@" << program.getSymName()
                                << " is not safe to run: " << error.what();
    isSafe = false;
    signalPassFailure();
  }

  bool isSafe = true;
};

} // namespace
} // namespace gpipe
