#include "Fusion/MergeClusters.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

bool isPointwise(const OpCluster &cluster) {
  return cluster.rowLength == 1 && llvm::all_of(cluster.ops, [](Operation *op) {
           return isElementwise(op) || isa<PadOp>(op);
         });
}

/// As the kernel of an operand in 8 bits does: it would be pointwise, but for those.
bool findsRowMaxima(const OpCluster &cluster) {
  auto last = dyn_cast<ReduceOp>(cluster.ops.back());
  return last && last.getKind() == Reduction::Max &&
         llvm::count_if(cluster.ops, llvm::IsaPred<ReduceOp>) == 1;
}

bool isPlainKernel(const OpCluster &cluster) {
  return llvm::all_of(cluster.ops, [](Operation *op) {
    return isFusable(op) && !addsInPlace(op) && !isa<AssignOp>(op);
  });
}

/// Whether `later` reads a tensor of the size of its space that `earlier` reads or computes.
bool shareTraffic(const OpCluster &earlier, const OpCluster &later) {
  DenseSet<Value> touched = largeInputsOf(earlier);
  for (Operation *op : earlier.ops)
    touched.insert_range(op->getResults());
  return llvm::any_of(largeInputsOf(later), [&](Value x) { return touched.contains(x); });
}

/// Whether one kernel can compute `operand` where `reader` needs it.
bool isReadInPlace(Value operand, Operation *reader, int64_t points, int64_t rowLength) {
  Value tensor = viewedTensor(operand);
  int64_t size = sizeOf(tensor), repeats = domainOf(reader) / size;
  return !isa<PadOp>(reader) && !tensor.getDefiningOp<PartialSumsOp>() &&
         (repeats == 1 || (repeats == rowLength && domainOf(reader) == points)) &&
         layoutOf(operand) == Layout::contiguous(size).repeatEach(repeats);
}

/// Adds the ops of `later` to `earlier`, if they read its values only where those are computed.
bool tryToMerge(OpCluster &earlier, const OpCluster &later) {
  OpCluster both{earlier.ops, earlier.space, std::max(earlier.rowLength, later.rowLength),
                 std::max(earlier.columns, later.columns)};
  auto agree = [](int64_t a, int64_t b) { return a <= 1 || b <= 1 || a == b; };
  if (both.space.size() != later.space.size() || !agree(earlier.rowLength, later.rowLength) ||
      !agree(earlier.columns, later.columns) || !canSumColumns(both.columns, both.rowLength) ||
      phaseOf(earlier.ops.back()) != phaseOf(later.ops.back()) ||
      earlier.ops.size() + later.ops.size() > kMostOpsInKernel ||
      !both.space.addEdge(both.rowLength) ||
      !both.space.addEdge(std::max<int64_t>(both.columns, 1)))
    return false;
  for (Operation *op : later.ops) {
    for (Value operand : op->getOperands())
      if (llvm::is_contained(earlier.ops, viewedTensor(operand).getDefiningOp()) &&
          !isReadInPlace(operand, op, both.space.size(), both.rowLength))
        return false;
    if (!refineByReads(both.space, op))
      return false;
  }
  both.ops.append(later.ops);
  earlier = std::move(both);
  return true;
}

bool gainFromMerging(const OpCluster &earlier, const OpCluster &later, bool isAwaited) {
  if (!isPlainKernel(earlier) || !isPlainKernel(later))
    return false;
  if (earlier.columns > 0 || later.columns > 0 || (findsRowMaxima(later) && !isPointwise(earlier)))
    return shareTraffic(earlier, later);
  return isAwaited && isPointwise(later) && (isPointwise(earlier) || shareTraffic(earlier, later));
}

} // namespace

std::vector<OpCluster>
mergeClusters(std::vector<OpCluster> clusters,
              function_ref<bool(const OpCluster &, const OpCluster &)> mayShare) {
  // A kernel that moved further would hold its results for long.
  constexpr size_t kFarthestSibling = 16;
  std::vector<OpCluster> merged;
  DenseMap<Operation *, size_t> places;
  for (OpCluster &cluster : clusters) {
    std::optional<size_t> awaited;
    for (Operation *op : cluster.ops)
      for (Value operand : op->getOperands())
        if (auto place = places.find(viewedTensor(operand).getDefiningOp()); place != places.end())
          awaited = std::max(awaited.value_or(0), place->second);

    SmallVector<size_t> hosts;
    if (awaited)
      hosts.push_back(*awaited);
    size_t nearest = merged.size() - std::min(merged.size(), kFarthestSibling);
    llvm::append_range(hosts,
                       llvm::seq(std::max(nearest, awaited ? *awaited + 1 : 0), merged.size()));
    auto *host = llvm::find_if(hosts, [&](size_t place) {
      return phaseOf(cluster.ops.back()) != Phase::Update &&
             gainFromMerging(merged[place], cluster, place == awaited) &&
             mayShare(merged[place], cluster) && tryToMerge(merged[place], cluster);
    });
    for (Operation *op : cluster.ops)
      places[op] = host != hosts.end() ? *host : merged.size();
    if (host == hosts.end())
      merged.push_back(std::move(cluster));
  }
  return merged;
}

} // namespace gpipe
