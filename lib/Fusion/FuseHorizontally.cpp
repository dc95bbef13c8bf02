// Reorders each fragment's kernels a little, and joins the neighbours that are independent.

#include "Passes.h"
#include "Routines/CudaMapping.h"
#include "Routines/FusedLaunches.h"

using namespace mlir;

namespace gpipe {

#define GEN_PASS_DEF_FUSEHORIZONTALLYPASS
#include "gpipe/Passes.h.inc"

namespace {

using pipe::LaunchOp;

/// A buffer that costs little to keep for a whole fragment.
bool isSmall(Value buffer) { return nn::bytesOf(buffer) <= int64_t{64} << 10U; }

bool isResident(Value buffer) { return pipe::isResident(buffer.getDefiningOp()); }

bool waitsForNoLaunch(Operation *op) {
  auto shard = dyn_cast_if_present<pipe::ShardOp>(op);
  return nn::isSource(op) || (shard && isResident(shard.getWhole()));
}

class HorizontalFuser {
public:
  HorizontalFuser(pipe::FragmentOp fragment, SymbolTable &routines)
      : body(*fragment.getBody()), routines(routines) {}

  void run() {
    hoistWorkOnWeights();
    sinkAccumulations();
    for (Operation *op = &body.front(); op; op = op->getNextNode())
      if (isKernel(op))
        op = joinFrom(cast<LaunchOp>(op));
  }

private:
  pipe::KernelOp kernelOf(LaunchOp launch) const {
    return routines.lookup<pipe::KernelOp>(launch.getRoutine());
  }

  /// A launch is told one number of live rows.
  std::pair<int64_t, int64_t> liveRowsOf(LaunchOp launch) const {
    pipe::BoundAttr bound = pipe::kBound.of(kernelOf(launch));
    return {bound ? bound.getExtent() : 0, bound ? bound.getCapacity() : 0};
  }

  bool isKernel(Operation *op) {
    auto launch = dyn_cast_if_present<LaunchOp>(op);
    pipe::KernelOp kernel = launch ? kernelOf(launch) : nullptr;
    if (!kernel)
      return false;
    auto [entry, isNew] = suits.try_emplace(kernel);
    if (isNew)
      entry->second = Mapping(kernel).threads == kBlockThreads && kernel.getSumRows() == 0;
    return entry->second;
  }

  void moveToFront(function_ref<bool(Operation &)> moves) {
    auto chosen = llvm::to_vector(llvm::make_pointer_range(llvm::make_filter_range(body, moves)));
    for (Operation *op : llvm::reverse(chosen))
      op->moveBefore(&body, body.begin());
  }

  /// Such as folding a batch norm's statistics into a scale and a shift.
  void hoistWorkOnWeights() {
    moveToFront([&](Operation &op) {
      return isKernel(&op) && op.getNumResults() > 0 &&
             llvm::all_of(op.getOperands(), isResident) && llvm::all_of(op.getResults(), isSmall);
    });
    moveToFront([](Operation &op) { return pipe::isResident(&op); });
  }

  /// Nothing in the fragment waits for these. One that would keep a large input alive goes only as
  /// far as the next kernel.
  void sinkAccumulations() {
    Operation *end = body.getTerminator(), *nextKernel = nullptr;
    while (isa_and_present<pipe::ShardOp>(end->getPrevNode()))
      end = end->getPrevNode();
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body)))) {
      if (!isKernel(op))
        continue;
      bool onlyAccumulates = cast<LaunchOp>(op).getAccumulates() && op->getNumResults() == 1;
      if (onlyAccumulates && llvm::all_of(op->getOperands(), isSmall)) {
        op->moveBefore(end);
        end = op;
        continue;
      }
      if (onlyAccumulates && nextKernel)
        op->moveBefore(nextKernel);
      nextKernel = op;
    }
  }

  /// Fuses `first` with the kernels after it, and returns the last of them.
  Operation *joinFrom(LaunchOp first) {
    SmallVector<LaunchOp> members;
    DenseSet<Value> read, written;
    for (Operation *op = first, *next = nullptr; isKernel(op) || waitsForNoLaunch(op); op = next) {
      next = op->getNextNode();
      auto launch = dyn_cast<LaunchOp>(op);
      if (!launch) {
        op->moveBefore(first);
        continue;
      }
      SmallVector<Value> reads, writes;
      for (auto [number, buffer] : llvm::enumerate(buffersOf(launch)))
        (pipe::writesBuffer(kernelOf(launch), number) ? writes : reads).push_back(buffer);
      if (liveRowsOf(launch) != liveRowsOf(first) ||
          llvm::any_of(reads, [&](Value x) { return written.contains(x); }) ||
          llvm::any_of(writes, [&](Value x) { return read.contains(x) || written.contains(x); }))
        break;
      read.insert_range(reads);
      written.insert_range(writes);
      members.push_back(launch);
    }
    join(members);
    return members.back();
  }

  /// As few fused launches as a launch's 32 KiB of parameters allow.
  void join(ArrayRef<LaunchOp> members) {
    constexpr size_t kMostBuffers = 4000;
    if (members.size() > 1 && FusedLaunch(members, routines).buffers.size() > kMostBuffers) {
      join(members.take_front(members.size() / 2));
      join(members.drop_front(members.size() / 2));
      return;
    }
    for (LaunchOp member : members.drop_front())
      member.setJoins(true);
  }

  Block &body;
  SymbolTable &routines;
  DenseMap<Operation *, bool> suits;
};

struct FuseHorizontally : impl::FuseHorizontallyPassBase<FuseHorizontally> {
  void runOnOperation() override {
    SymbolTable routines(getOperation());
    for (auto program : getOperation().getOps<pipe::ProgramOp>())
      for (auto fragment : program.getOps<pipe::FragmentOp>())
        HorizontalFuser(fragment, routines).run();
  }
};

} // namespace
} // namespace gpipe
