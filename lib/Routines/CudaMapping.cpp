#include "Routines/CudaMapping.h"

#include <map>
#include <numeric>

using namespace mlir;

namespace gpipe {
namespace {

constexpr int64_t kWarpThreads = cuda::kWarpThreads, kWidestPack = cuda::kWidestPack;
constexpr int64_t kPackBytes = 16, kRepeats = 4;
/// From so many points on, a kernel's traffic matters more than its launch.
constexpr int64_t kLargeKernel = 1 << 20;
/// The elements of a row that a thread takes at best. More take so many registers that an SM
/// cannot load one block's rows while it computes another's.
constexpr int64_t kThreadRow = 8;

/// Whole warps.
int64_t blockForRow(int64_t length) {
  return std::min<int64_t>(llvm::alignTo(llvm::divideCeilSigned(length, kThreadRow), kWarpThreads),
                           kBlockThreads);
}

/// Makes 16 bytes of the elements that most of the traffic is in.
int64_t chooseWidth(pipe::KernelOp kernel, size_t axis) {
  std::map<int64_t, double> trafficBySize;
  for (Operation &op : *kernel.getBody()) {
    if (!isa<pipe::LoadOp, pipe::StoreOp>(op) || pipe::accessOf(&op).getStrides()[axis] != 1)
      continue;
    int64_t size = nn::bytesOf(storedElementOf(&op));
    auto traffic = static_cast<double>(size);
    for (auto [length, stride] : llvm::zip(kernel.getSpace(), pipe::accessOf(&op).getStrides()))
      traffic *= stride == 0 ? 1 : static_cast<double>(length);
    trafficBySize[size] += traffic;
  }
  if (trafficBySize.empty())
    return 1;
  int64_t size = llvm::max_element(trafficBySize, llvm::less_second())->first;
  return std::gcd(std::min(kPackBytes / size, kWidestPack), kernel.getSpace()[axis]);
}

/// Blocks cannot wait for each other, so they can share a row only if one sweep of it is enough.
bool sweepsOnce(ArrayRef<RowPass> passes) {
  auto isIntegerReduction = [](Operation *op) {
    return isa<pipe::ReduceOp>(op) && !op->getResult(0).getType().isF32();
  };
  return passes.size() == 2 && passes[1].each.empty() &&
         llvm::none_of(passes[0].once, llvm::IsaPred<pipe::StoreOp>) &&
         llvm::none_of(passes[0].each, isIntegerReduction);
}

/// Vectors over the columns, such as a batch norm's, can take more loads and registers than the
/// tensors that they apply to.
bool gainsFromRepeats(pipe::KernelOp kernel) {

  ArrayRef<int64_t> space = kernel.getSpace();
  auto isVector = [](pipe::LoadOp load) {
    ArrayRef<int64_t> strides = load.getAccess().getStrides();
    return strides.back() != 0 && llvm::count(strides, 0) + 1 == std::ssize(strides);
  };
  return kernel.getRowRank() == 0 && nn::product(space) >= kLargeKernel &&
         nn::product(space.drop_back()) % kRepeats == 0 &&
         llvm::count_if(kernel.getOps<pipe::LoadOp>(), isVector) >= 2;
}

} // namespace

Type storedElementOf(Operation *access) {
  Value buffer = access->getOperand(isa<pipe::LoadOp>(access) ? 0 : 1);
  return cast<MemRefType>(buffer.getType()).getElementType();
}

Mapping::Mapping(pipe::KernelOp kernel)
    : passes(planRowPasses(kernel)),
      alongRow(kernel.getRowRank() > 0 && (kernel.getSumRows() > 0 || !readsAcrossRows(kernel))),
      packedAxis((alongRow ? kernel.getSpace() : kernel.getParallelSpace()).size() - 1),
      width(chooseWidth(kernel, packedAxis)),
      items(nn::product(kernel.getParallelSpace()) / (alongRow ? 1 : width)),
      reductions(llvm::count_if(*kernel.getBody(), llvm::IsaPred<pipe::ReduceOp>)),
      sumRows(kernel.getSumRows()), space(kernel.getSpace()) {
  if (sumRows > 0)
    spreadOverSums(nn::product(kernel.getColumnSpace()));
  else if (alongRow)
    spreadAlongRow(nn::product(kernel.getRowSpace()));
  else
    spreadAcrossRows(nn::product(kernel.getRowSpace()));
  if (sumRows == 0 && gainsFromRepeats(kernel))
    items /= repeats = kRepeats;
}

void Mapping::spreadAlongRow(int64_t rowLength) {
  // Up to 32 elements a thread, which its registers can hold from pass to pass.
  constexpr int64_t kWarpRow = 1024;
  if (rowLength <= kThreadRow)
    return;
  if (rowLength > kWarpRow) {
    // Fewer, larger blocks keep all the rows in flight within the cache.
    rowThreads = threads = rowLength > cuda::kLongestHeldRow ? 2 * kBlockThreads : kBlockThreads;
    return;
  }
  // Smaller kernels keep the blocks that horizontal fusion takes.
  if (rowLength > 2 * kThreadRow * kWarpThreads && nn::product(space) >= kLargeKernel) {
    rowThreads = threads = blockForRow(rowLength);
    return;
  }
  rowThreads = std::min<int64_t>(llvm::PowerOf2Ceil(rowLength / width), kWarpThreads);
  // A warp shuffles as one, so it must not end halfway through.
  while (items * rowThreads % kWarpThreads != 0)
    rowThreads *= 2;
}

void Mapping::spreadAcrossRows(int64_t rowLength) {
  // Eight packs are a cache line, and about four blocks an SM fill a large GPU.
  constexpr int64_t kFewestColumns = 8, kFewestSteps = 4, kEnoughBlocks = 512;
  int64_t columns = std::min<int64_t>(llvm::PowerOf2Ceil(items), kFewestColumns);
  while (rowThreads < kBlockThreads / columns && rowThreads * 2 * kFewestSteps <= rowLength &&
         blocks() < kEnoughBlocks)
    rowThreads *= 2;
  if (rowThreads > 1 && sweepsOnce(passes))
    parts = std::max<int64_t>(
        std::min(kEnoughBlocks / tiles(), rowLength / (rowThreads * kFewestSteps)), 1);
}

void Mapping::spreadOverSums(int64_t columns) {

  items = alongRow ? sumRows : sumRows * columns / width;
  if (!alongRow)
    return;
  int64_t wanted = llvm::divideCeilSigned(columns, kThreadRow);
  if (wanted > kWarpThreads) {
    rowThreads = threads = blockForRow(columns);
    return;
  }
  // The rows of a warp must end together, and so must the live ones.
  rowThreads = std::max<int64_t>(llvm::PowerOf2Ceil(wanted), kWarpThreads / kRowQuantum);
  while (nn::product(space) / columns * rowThreads % kWarpThreads != 0)
    rowThreads *= 2;
}

bool Mapping::isPackable(pipe::AccessAttr access) const {
  if (width == 1)
    return true;
  for (auto [axis, stride] : llvm::enumerate(access.getStrides()))
    if (axis == packedAxis ? stride != 1 : space[axis] > 1 && stride % width != 0)
      return false;
  return access.getOffset() % width == 0;
}

} // namespace gpipe
