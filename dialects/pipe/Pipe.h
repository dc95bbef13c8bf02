// The `pipe` dialect: kernels, fragments, transfers and each rank's order of work.

#pragma once

#include "nn/NN.h"

namespace gpipe::pipe {

struct Work {
  /// Operations of GEMMs and convolutions, which run near a device's peak.
  double contractionFlops = 0;
  /// Operations of generated kernels.
  double pointwiseOps = 0;
  double bytes = 0;
};

/// What a kernel's body sees of an element of `buffer`.
mlir::Type scalarTypeOf(mlir::Type buffer);

bool isLibraryCallAttr(mlir::Attribute attribute);

} // namespace gpipe::pipe

// clang-format off
#include "pipe/Dialect.h.inc"
#include "pipe/Enums.h.inc"
#include "pipe/Target.h"
// clang-format on

namespace gpipe::pipe {

/// An entry of a `ScheduleAttr`. A rank's runs follow each other.
struct ScheduledRun {
  int rank;
  FragmentKind kind;
  int chunk, microBatch;
  bool isPaired = false;

  bool operator==(const ScheduledRun &) const = default;
  // NOLINTNEXTLINE(readability-identifier-naming): LLVM looks for this name.
  friend llvm::hash_code hash_value(const ScheduledRun &run) {
    return llvm::hash_combine(run.rank, run.kind, run.chunk, run.microBatch, run.isPaired);
  }
};

} // namespace gpipe::pipe

#include "pipe/Interfaces.h.inc"
#define GET_ATTRDEF_CLASSES
#include "pipe/Attributes.h.inc"
#define GET_OP_CLASSES
#include "pipe/Ops.h.inc"

namespace gpipe::pipe {

FragmentKind fragmentKindOf(nn::Phase phase);

/// The rank that holds a result of a fragment or of a transfer.
int homeRank(mlir::Value value);

/// Follows a value through fragments, `pipe.restore` and `pipe.shard` to the op that writes its
/// buffer: a launch, a transfer, or an input, a global or a constant.
mlir::OpResult definitionOf(mlir::Value value);

/// The value as it was sent, if it was received from another rank, and otherwise itself.
mlir::Value sentAs(mlir::Value value);

/// The op that makes a value a shard of a buffer on its rank. Null for other values.
ShardOp shardOf(mlir::Value value);

/// The op that takes a shard of a buffer in the fragment that defines it, if there is one.
ShardOp shardTakenFrom(mlir::Value definition);

/// The memory behind a value. If that is sharded, it is all the shards that the rank holds.
int64_t heldBytes(mlir::Value value);

/// Whether a value is an accumulator over the step's micro-batches.
bool isAccumulated(mlir::Value value);

/// `first`, and the launches that join it.
llvm::SmallVector<LaunchOp> fusedWith(LaunchOp first);

/// That of the stored tensor, of which the global may be a part.
llvm::ArrayRef<int64_t> wholeShapeOf(GlobalOp global);
/// Its stored tensors, which are usually one.
llvm::SmallVector<nn::PartAttr, 1> partsOf(GlobalOp global);

/// Null unless the launch is of a collective.
nn::CollectiveAttr collectiveOf(LaunchOp launch, const mlir::SymbolTable &routines);

/// Whether it is a collective that needs other ranks, and so goes on until `firstReaderOf`.
bool isAsynchronous(LaunchOp launch, const mlir::SymbolTable &routines);

/// Whether it sends rows to their experts' ranks.
bool isExchange(LaunchOp launch, const mlir::SymbolTable &routines);

/// Whether it is one of those two, or a loop with one.
bool waitsForOthers(LaunchOp launch, const mlir::SymbolTable &routines);
bool waitsForOthers(FragmentOp fragment, const mlir::SymbolTable &routines);

/// Whether it is an all-gather of a global. Like a global, that is named wherever it is needed.
bool gathersGlobal(LaunchOp launch, const mlir::SymbolTable &routines);

/// The first op of a launch's block that reads its result, or else the last.
mlir::Operation *firstReaderOf(LaunchOp launch);

/// For each global that a fragment's launches read, how many come before the first that does. A
/// fused launch is one.
llvm::DenseMap<mlir::Attribute, int> firstReadsOf(FragmentOp fragment);

/// The ranks of a stage that add to the same part of what a launch accumulates.
nn::Group contributorsTo(LaunchOp accumulation);
/// The same before there is a mesh, and also for the gradient of a global.
nn::Group contributorsTo(mlir::Operation *op, bool hasTensorAxis);

/// Whether a kernel stores to its buffer `number`.
bool writesBuffer(KernelOp kernel, unsigned number);

/// The index map of a load, a store or an index op; null for other ops.
AccessAttr accessOf(mlir::Operation *op);

/// Where a buffer lives: a frame of its rank, and bytes into it.
struct Address {
  int64_t frame = 0;
  int64_t offset = 0;
};

/// On an op that defines buffers: an `AddressAttr` for each result.
inline constexpr nn::Annotation<mlir::ArrayAttr> kAddresses{"pipe.addresses"};
/// On a routine that stops at the end of the live rows.
inline constexpr nn::Annotation<BoundAttr> kBound{"pipe.bound"};
/// On a vectorised kernel: the number of its independent items, and of the points in its space.
inline constexpr nn::Annotation<mlir::IntegerAttr> kItems{"pipe.items"}, kElements{"pipe.elements"};

/// These read and write the `kAddresses` of the op that defines a buffer.
std::optional<Address> addressOf(mlir::Value value);
void setAddress(mlir::OpResult definition, Address address);

/// Whether an op names a tensor that no launch of a pass computes: a global or a constant.
inline bool isResident(mlir::Operation *op) {
  return llvm::isa_and_present<UseOp, nn::ConstantOp>(op);
}

/// The cache that a launch of cached attention writes, which is its last input. Null for any other.
UseOp cacheOf(LaunchOp launch, const mlir::SymbolTable &symbols);

/// The program that trains, or else the first. It owns the globals. Null if there is none.
ProgramOp mainProgramOf(mlir::ModuleOp module);

/// By rank, the memory that an allocated module takes on its device, whichever program runs.
std::vector<int64_t> peakBytesOf(mlir::ModuleOp module);

/// Numbers a program's collectives in order.
void numberCollectives(ProgramOp program);

/// A program's fragments, transfers, collectives and ranks, by number.
class ProgramIndex {
public:
  explicit ProgramIndex(ProgramOp program);

  /// Null where the rank has no such work.
  FragmentOp fragment(int rank, FragmentKind kind, int chunk) const {
    return fragments.lookup({rank, kind, chunk});
  }
  FragmentOp fragment(int rank, FragmentKind kind) const { return fragment(rank, kind, rank); }
  FragmentOp fragment(RunOp run) const {
    return fragment(run.getRank(), run.getKind(), run.getChunkNumber());
  }

  llvm::SmallVector<TransferOp> transfers;
  llvm::SmallVector<CollectiveOp> collectives;
  llvm::SmallVector<RankOp> ranks;

private:
  llvm::DenseMap<std::tuple<int, FragmentKind, int>, FragmentOp> fragments;
};

} // namespace gpipe::pipe
