#include "Fusion/RepeatCheapOps.h"

#include "nn/Builder.h"
#include "nn/Loops.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

constexpr int kDeepest = 12;

bool isCheap(Operation *op) {
  using enum BinaryKind;
  if (auto unary = dyn_cast<UnaryOp>(op))
    return llvm::is_contained({UnaryKind::Neg, UnaryKind::Relu}, unary.getKind());
  if (auto binary = dyn_cast<BinaryOp>(op))
    return llvm::is_contained({Add, Sub, Mul, Max, Min}, binary.getKind());
  return isa<CompareOp, SelectOp>(op);
}

bool isWhole(Value operand) {
  return layoutOf(operand) == Layout::contiguous(sizeOf(viewedTensor(operand)));
}

int64_t storedBytes(Value tensor) { return sizeOf(tensor) * bytesOf(storageOf(tensor)); }

/// A way for a kernel to get a tensor.
struct Recipe {
  /// What it computes, each after those that it reads.
  llvm::SetVector<Operation *> ops;
  /// The large tensors that it loads, and did not before.
  llvm::SetVector<Value> loads;
};

class Repeater {
public:
  Repeater(Block &body, std::vector<OpCluster> &clusters) : loops(body) {
    for (OpCluster &cluster : clusters)
      for (Operation *op : cluster.ops)
        clusterOf[op] = &cluster;
  }

  void improve(OpCluster &cluster) {
    Operation *last = cluster.ops.back();
    if (!isFusable(cluster.ops.front()) || loops.of(last) || phaseOf(last) == Phase::Update)
      return;
    kernel = &cluster;
    for (Operation *op : llvm::to_vector(cluster.ops))
      for (OpOperand &operand : op->getOpOperands()) {
        loaded = largeInputsOf(cluster);
        if (Value tensor = viewedTensor(operand.get()); loaded.erase(tensor))
          tryToRepeat(tensor);
      }
  }

  /// Drops the ops that nothing reads any more.
  void sweep(Block &body, std::vector<OpCluster> &clusters) {
    eraseDeadOps(body);
    DenseSet<Operation *> alive(llvm::from_range, llvm::make_pointer_range(body));
    for (OpCluster &cluster : clusters)
      llvm::erase_if(cluster.ops, [&](Operation *op) { return !alive.contains(op); });
    std::erase_if(clusters, [](const OpCluster &cluster) { return cluster.ops.empty(); });
  }

private:
  /// Whether a cluster other than its own and `besides` reads it.
  bool isStored(Value tensor, const OpCluster *besides = nullptr) const {
    Operation *op = tensor.getDefiningOp();
    return !isFusable(op) || llvm::any_of(readersOf(tensor), [&](OpOperand *reader) {
      const OpCluster *other = clusterOf.lookup(reader->getOwner());
      return other != clusterOf.lookup(op) && other != besides;
    });
  }

  int64_t trafficOf(const Recipe &recipe) const {
    int64_t bytes = 0;
    for (Value tensor : recipe.loads)
      bytes += storedBytes(tensor) * (isStored(tensor) ? 1 : 2);
    return bytes;
  }

  /// Across phases it may load nothing new, which would have to be kept until then.
  std::optional<Recipe> compute(Value tensor, int depth) {
    Operation *op = tensor.getDefiningOp();
    if (depth > kDeepest || !isCheap(op) || loops.of(op))
      return std::nullopt;
    Recipe recipe;
    for (Value operand : op->getOperands()) {
      Value input = viewedTensor(operand);
      if (!isLargeInput(operand, sizeOf(tensor)) || loaded.contains(input))
        continue;
      Recipe own = isWhole(operand) ? cheapest(input, depth + 1) : loadOf(input);
      recipe.ops.insert_range(own.ops);
      recipe.loads.insert_range(own.loads);
    }
    recipe.ops.insert(op);
    if (phaseOf(op) != phaseOf(kernel->ops.back()) && !recipe.loads.empty())
      return std::nullopt;
    return recipe;
  }

  static Recipe loadOf(Value tensor) {
    Recipe recipe;
    recipe.loads.insert(tensor);
    return recipe;
  }

  Recipe cheapest(Value tensor, int depth) {
    if (auto known = recipes.find(tensor); known != recipes.end())
      return known->second;
    std::optional<Recipe> computed = compute(tensor, depth);
    Recipe load = loadOf(tensor);
    return recipes[tensor] = computed && trafficOf(*computed) < trafficOf(load) ? *computed : load;
  }

  bool gainsFrom(const Recipe &recipe, Value tensor) const {
    int64_t bytes = storedBytes(tensor), loads = 0;
    for (Value other : recipe.loads)
      loads += storedBytes(other);
    // With more to load, more would have to stay in memory.
    return loads <= bytes &&
           (isStored(tensor, kernel) ? trafficOf(recipe) < bytes : trafficOf(recipe) <= 2 * bytes);
  }

  void tryToRepeat(Value tensor) {
    auto readers = llvm::filter_to_vector(readersOf(tensor), [&](OpOperand *reader) {
      return clusterOf.lookup(reader->getOwner()) == kernel;
    });
    recipes.clear();
    std::optional<Recipe> recipe = compute(tensor, 0);
    Space space = kernel->space;
    if (!recipe || !gainsFrom(*recipe, tensor) ||
        kernel->ops.size() + recipe->ops.size() > kMostOpsInKernel ||
        llvm::any_of(
            readers,
            [](OpOperand *x) { return isa<PadOp>(x->getOwner()) || !isWhole(x->get()); }) ||
        !llvm::all_of(recipe->ops, [&](Operation *op) { return refineByReads(space, op); }))
      return;
    kernel->space = space;

    nn::Builder b((*llvm::min_element(readers, [](OpOperand *x, OpOperand *y) {
                    return x->getOwner()->isBeforeInBlock(y->getOwner());
                  }))->getOwner());
    DenseMap<Value, Value> copies;
    auto redirect = [&](OpOperand &operand) {
      if (Value copy = copies.lookup(viewedTensor(operand.get())); copy && isWhole(operand.get()))
        operand.set(nn::Builder(operand.getOwner()).reshape(copy, shapeOf(operand.get())));
    };
    SmallVector<Operation *> added;
    for (Operation *op : recipe->ops) {
      Operation *copy = added.emplace_back(b.builder.clone(*op));
      copy->setLoc(b.location);
      kOrigin.removeFrom(copy);
      b.tag(copy);
      llvm::for_each(copy->getOpOperands(), redirect);
      copies[op->getResult(0)] = copy->getResult(0);
      clusterOf[copy] = kernel;
    }
    for (OpOperand *reader : readers)
      redirect(*reader);
    kernel->ops.insert(kernel->ops.begin(), added.begin(), added.end());
  }

  Loops loops;
  DenseMap<Operation *, OpCluster *> clusterOf;
  /// The kernel that is being improved, what else it loads, and how it would get other tensors.
  OpCluster *kernel = nullptr;
  DenseSet<Value> loaded;
  DenseMap<Value, Recipe> recipes;
};

} // namespace

void repeatCheapOps(Block &body, std::vector<OpCluster> &clusters) {
  Repeater repeater(body, clusters);
  // From the last, so that a kernel is seen when it is known what the others still need of it.
  for (OpCluster &cluster : llvm::reverse(clusters))
    repeater.improve(cluster);
  repeater.sweep(body, clusters);
}

} // namespace gpipe
