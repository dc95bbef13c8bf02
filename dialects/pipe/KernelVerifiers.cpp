// Verifies routines, and that launches hand them the buffers that they expect.

#include "pipe/Pipe.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace gpipe::pipe {

static LogicalResult verifyStrides(Operation *op) {
  if (accessOf(op).getStrides().size() == cast<KernelOp>(op->getParentOp()).getSpace().size())
    return success();
  return op->emitOpError("needs one stride for each axis of the kernel's space");
}

static LogicalResult verifyInBounds(Operation *op, MemRefType buffer) {
  if (failed(verifyStrides(op)))
    return failure();
  AccessAttr access = accessOf(op);
  int64_t lowest = access.getOffset(), highest = lowest;
  for (auto [size, stride] :
       llvm::zip(cast<KernelOp>(op->getParentOp()).getSpace(), access.getStrides()))
    (stride < 0 ? lowest : highest) += (size - 1) * stride;
  if (lowest >= 0 && highest < buffer.getDimSize(0))
    return success();
  return op->emitOpError() << "reaches elements " << lowest << " to " << highest
                           << " of a buffer of " << buffer.getDimSize(0);
}

/// These names are printed into generated code as they are.
static bool isIdentifier(StringRef name) {
  return !name.empty() && !llvm::isDigit(name.front()) &&
         llvm::all_of(name, [](char c) { return llvm::isAlnum(c) || c == '_'; });
}

LogicalResult KernelOp::verify() {
  if (!isIdentifier(getSymName()))
    return emitOpError("must be named by a C identifier");
  if (llvm::any_of(getSpace(), [](int64_t size) { return size < 1; }))
    return emitOpError("has an empty space");
  if (static_cast<size_t>(getRowRank()) >= getSpace().size())
    return emitOpError("needs an axis outside the row, even if its size is 1");
  for (Type type : getBody()->getArgumentTypes())
    if (auto buffer = dyn_cast<MemRefType>(type); !buffer || !buffer.hasStaticShape())
      return emitOpError("takes only buffers of known size");
  for (Operation &op : *getBody())
    if (!isa<LoadOp, StoreOp, IndexOp, ReduceOp>(op) &&
        !llvm::is_contained({"arith", "math"}, op.getName().getDialectNamespace()))
      return op.emitOpError("is not allowed in a kernel");
  return success();
}

LogicalResult LoadOp::verify() {
  return getGuard() ? verifyStrides(*this) : verifyInBounds(*this, getBuffer().getType());
}

LogicalResult StoreOp::verify() {
  if (failed(verifyInBounds(*this, getBuffer().getType())))
    return failure();
  if (!getSums())
    return success();
  KernelOp kernel = getParentOp();
  ArrayRef<int64_t> columns = kernel.getColumnSpace();
  SmallVector<int64_t> strides(kernel.getSpace().size() - columns.size());
  for (size_t axis = 1; axis <= columns.size(); ++axis)
    strides.push_back(nn::product(columns.drop_front(axis)));
  int64_t rows = kernel.getSumRows();
  if (columns.empty() || getAccess() != AccessAttr::get(getContext(), 0, strides) ||
      (kernel.getRowRank() > 0 && columns != kernel.getRowSpace()) ||
      rows % cuda::kWarpThreads != 0 ||
      getBuffer().getType() !=
          MemRefType::get(rows * nn::product(columns), Float32Type::get(getContext())))
    return emitOpError("needs the kernel's last axes as its columns, and the same number of whole "
                       "warps of rows in float32 as its other sums");
  return success();
}

LogicalResult IndexOp::verify() { return verifyStrides(*this); }

LogicalResult ReduceOp::verify() {
  if (getParentOp().getRowRank() == 0)
    return emitOpError("needs a kernel with a row");
  return success();
}

LogicalResult LibraryOp::verify() {
  return isIdentifier(getSymName()) ? success() : emitOpError("must be named by a C identifier");
}

LogicalResult LoopOp::verifyRegions() {
  if (!isIdentifier(getSymName()))
    return emitOpError("must be named by a C identifier");
  if (getBody()->empty() || !isa<YieldOp>(getBody()->back()) ||
      !llvm::all_of(getBody()->without_terminator(), llvm::IsaPred<LaunchOp>))
    return emitOpError("needs launches, and then a yield");
  int inScratch = getStepped() + getCarried(), beforeTotals = getCarried() + getStacked();
  if (std::ssize(getBody()->getArguments()) < inScratch || std::ssize(getYielded()) < beforeTotals)
    return emitOpError("has too few arguments, or yields too few values");
  for (auto [number, value] : llvm::enumerate(getYielded())) {
    auto argument = dyn_cast<BlockArgument>(value);
    bool isStacked =
        std::cmp_greater_equal(number, getCarried()) && std::cmp_less(number, beforeTotals);
    if (argument ? !isStacked || std::cmp_greater_equal(argument.getArgNumber(), inScratch)
                 : isAccumulated(value) != std::cmp_greater_equal(number, beforeTotals))
      return emitOpError() << "cannot yield its value " << number;
  }
  return success();
}

LogicalResult LaunchOp::verify() {
  ArrayRef<int> recomputes = getRecomputes().value_or(ArrayRef<int>());
  for (int result : recomputes)
    if (getAccumulates() || result < 0 || result >= static_cast<int>(getNumResults()))
      return emitOpError() << "cannot compute result " << result << " again";
  if (getGradientOf() && !getAccumulates())
    return emitOpError("has no accumulator to be a gradient");
  ArrayRef<int> writes = getWrites().value_or(ArrayRef<int>());
  for (int input : writes)
    if (getPhase() != nn::Phase::Update || input < 0 || input >= std::ssize(getInputs()))
      return emitOpError() << "cannot write input " << input
                           << "; only an update writes, to its own inputs";
  if (!getJoins())
    return success();
  if (!isa_and_present<LaunchOp>((*this)->getPrevNode()))
    return emitOpError("has no launch before it to join");
  for (auto member = *this; member && member.getJoins();) {
    member = dyn_cast_if_present<LaunchOp>(member->getPrevNode());
    if (member && llvm::any_of(getInputs(), [&](Value x) { return x.getDefiningOp() == member; }))
      return emitOpError("joins a launch whose result it reads");
  }
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto routine = symbols.lookupNearestSymbolFrom<Routine>(*this, getRoutineAttr());
  if (!routine)
    return emitOpError() << "names " << getRoutineAttr() << ", which is not a routine";
  if (getAccumulates() && getResults().empty())
    return emitOpError("has no result to accumulate");
  ArrayRef<int> writes = getWrites().value_or(ArrayRef<int>());
  for (int input : writes) {
    auto use = definitionOf(getInputs()[input]).getDefiningOp<UseOp>();
    auto global =
        use ? symbols.lookupNearestSymbolFrom<GlobalOp>(use, use.getGlobalAttr()) : nullptr;
    if (!global || global.getRole() == nn::WeightRole::Frozen)
      return emitOpError("can only write a global that is not frozen");
  }
  auto kernel = dyn_cast<KernelOp>(*routine);
  auto next = dyn_cast_if_present<LaunchOp>((*this)->getNextNode());
  if (!kernel && (getJoins() || (next && next.getJoins())))
    return emitOpError("is in a fused launch, which only kernels can be");
  if (auto loop = dyn_cast<LoopOp>(*routine);
      loop &&
      (getNumOperands() != loop.getBody()->getNumArguments() ||
       getNumResults() != loop.getYielded().size() || getAccumulates() != loop.getAccumulates()))
    return emitOpError() << "does not match the buffers of " << getRoutineAttr();
  if (!kernel)
    return success();
  SmallVector<Type> buffers;
  for (ValueRange tensors : {ValueRange(getInputs()), ValueRange(getResults())})
    for (Value tensor : tensors)
      buffers.push_back(MemRefType::get(nn::sizeOf(tensor), nn::elementOf(tensor)));
  if (!llvm::equal(buffers, kernel.getBody()->getArgumentTypes()))
    return emitOpError() << "does not match the buffers of " << getRoutineAttr();
  for (int input : llvm::seq<int>(getInputs().size()))
    if (writesBuffer(kernel, input) != llvm::is_contained(writes, input))
      return emitOpError() << "and " << getRoutineAttr() << " disagree on whether it writes input "
                           << input;
  return success();
}

} // namespace gpipe::pipe
