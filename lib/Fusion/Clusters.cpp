// Ops are visited last to first, and each joins the first cluster that reads it, if it fits. A
// cluster stands where its last op does, so every other reader comes later and no cycle can form.

#include "Fusion/Clusters.h"

#include "Fusion/LibraryCalls.h"
#include "Fusion/MergeClusters.h"
#include "Fusion/RepeatCheapOps.h"
#include "nn/Loops.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

int64_t reducedLength(Operation *op) {
  return isa<ReduceOp>(op) ? domainOf(op) / sizeOf(op->getResult(0)) : 1;
}

/// Whether all of the cluster stems from the same node of the model as `op`. An accumulation has no
/// node of its own.
bool isOneNode(const OpCluster &cluster, Operation *op) {
  return llvm::all_of(cluster.ops, [&](Operation *other) {
    return addsInPlace(other) || other->getLoc() == op->getLoc();
  });
}

/// A step's scalars have a reader for each weight, so this is asked once for each op.
bool canRepeatInKernels(Operation *op) {
  if (!isElementwise(op) || phaseOf(op) != Phase::Update || rankOf(op->getResult(0)) != 0)
    return false;
  auto isScalarOfTheStep = [](Value operand) {
    Operation *producer = operand.getDefiningOp();
    return isa<ConstantOp, InputOp, AccumulateOp>(producer) || isRepeatedInKernels(producer);
  };
  auto staysInKernels = [](OpOperand *reader) { return isFusable(reader->getOwner()); };
  return llvm::all_of(op->getOperands(), isScalarOfTheStep) &&
         llvm::all_of(readersOf(op->getResult(0)), staysInKernels);
}

/// What follows from an element's position alone, such as the guard of a concatenation, is cheaper
/// to compute in each kernel than to load.
void repeatPositionTests(Block &body) {
  auto isFree = [](Value operand) {
    return uniformValue(operand) || viewedTensor(operand).getDefiningOp<IotaOp>();
  };
  for (auto test : llvm::to_vector(body.getOps<CompareOp>())) {
    if (!llvm::all_of(test->getOperands(), isFree))
      continue;
    for (OpOperand &use : llvm::make_early_inc_range(test->getUses())) {
      Operation *reader = use.getOwner();
      if (!isFusable(reader))
        continue;
      Operation *copy = OpBuilder(reader).clone(*test);
      copy->setLoc(reader->getLoc());
      setPhase(copy, phaseOf(reader));
      if (std::optional<int64_t> origin = originOf(reader))
        setOrigin(copy, *origin);
      use.set(copy->getResult(0));
    }
    if (test->use_empty())
      test.erase();
  }
}

class Clusterer {
public:
  Clusterer(Block &body, bool perNode) : perNode(perNode), loops(body) {
    for (Operation &op : body) {
      noteRowLength(&op);
      if (isa<ConstantOp, IotaOp>(op) ||
          (!isSource(&op) && !loops.of(&op) && llvm::all_of(op.getOperands(), [&](Value operand) {
            return constants.contains(operand.getDefiningOp());
          })))
        constants.insert(&op);
      if (canRepeatInKernels(&op))
        nn::kRepeated.mark(&op);
    }
    for (Operation &op : llvm::reverse(body))
      if (!isSource(&op) && !isView(&op) && !isRepeatedInKernels(&op))
        place(&op);
  }

  std::vector<OpCluster> takeInOrder() {
    emitted.resize(clusters.size());
    for (size_t index : llvm::reverse(llvm::seq(clusters.size())))
      emit(index);
    return mergeClusters(std::move(ordered), [&](const OpCluster &earlier, const OpCluster &later) {
      return constants.contains(earlier.ops.back()) == constants.contains(later.ops.back()) &&
             loops.of(earlier.ops.back()) == loops.of(later.ops.back()) &&
             (!perNode || isOneNode(earlier, later.ops.front()));
    });
  }

private:
  /// Records the length of the rows that a value has one element for, if it stems from a reduction.
  void noteRowLength(Operation *op) {
    if (isa<ReduceOp>(op))
      rowLengths[op] = reducedLength(op);
    if (!isElementwise(op))
      return;
    for (Value operand : op->getOperands()) {
      Value input = viewedTensor(operand);
      if (int64_t length = rowLengths.lookup(input.getDefiningOp());
          length && sizeOf(input) == domainOf(op))
        rowLengths[op] = length;
    }
  }

  void place(Operation *op) {
    SmallVector<OpOperand *> readers;
    if (op->getNumResults() == 1)
      readers = readersOf(op->getResult(0));
    llvm::erase_if(readers, [](OpOperand *x) { return isRepeatedInKernels(x->getOwner()); });
    // Clusters are numbered as they start, so the first in the model has the highest number.
    std::optional<size_t> first;
    for (OpOperand *reader : readers)
      if (phaseOf(reader->getOwner()) == phaseOf(op))
        first = std::max(first.value_or(0), clusterOf.at(reader->getOwner()));
    if (first && loops.of(op) == loops.of(clusters[*first].ops.back()) &&
        (isFusable(op) ? joinKernel(op, *first, readers) : joinAccumulation(op, readers))) {
      clusters[*first].ops.push_back(op);
      clusterOf[op] = *first;
      return;
    }
    if (joinSibling(op, readers)) {
      clusters.back().ops.push_back(op);
      clusterOf[op] = clusters.size() - 1;
      return;
    }

    clusterOf[op] = clusters.size();
    OpCluster &cluster = clusters.emplace_back(
        OpCluster{{op}, Space(isFusable(op) ? domainOf(op) : 1), reducedLength(op)});
    if (isa<PartialSumsOp>(op))
      cluster.space.addEdge(cluster.columns = shapeOf(op->getResult(0)).back());
    if (isFusable(op)) {
      cluster.space.addEdge(cluster.rowLength);
      refineByReads(cluster.space, op);
    }
  }

  /// A reduction may share the kernel just after it, if that goes over the same elements for the
  /// same op of the model, as a loss and its gradient do.
  bool joinSibling(Operation *op, ArrayRef<OpOperand *> readers) {
    if (!isa<ReduceOp>(op) || clusters.empty() || phaseOf(op) != Phase::Forward)
      return false;
    OpCluster &next = clusters.back();
    if (phaseOf(next.ops.back()) != Phase::Forward || !originOf(op) ||
        originOf(next.ops.back()) != originOf(op) || next.space.size() != domainOf(op) ||
        next.rowLength != 1 || loops.of(op) != loops.of(next.ops.back()))
      return false;
    next.rowLength = reducedLength(op);
    if (joinKernel(op, clusters.size() - 1, readers))
      return true;
    next.rowLength = 1;
    return false;
  }

  static bool joinAccumulation(Operation *op, ArrayRef<OpOperand *> readers) {
    return canAccumulateInPlace(op) && readers.size() == 1 && addsInPlace(readers[0]->getOwner()) &&
           layoutOf(readers[0]->get()) == Layout::contiguous(sizeOf(op->getResult(0)));
  }

  /// Reshapes the cluster's space to take `op`, if it can.
  bool joinKernel(Operation *op, size_t index, ArrayRef<OpOperand *> readers) {
    OpCluster &cluster = clusters[index];
    if (!isFusable(cluster.ops.back()) || isa<PartialSumsOp>(op) ||
        cluster.ops.size() >= kMostOpsInKernel || (perNode && !isOneNode(cluster, op)))
      return false;
    // A kernel of constants is repeated on each stage that needs it. Any other's results are sent.
    if (constants.contains(op) && !constants.contains(cluster.ops.front()) &&
        llvm::any_of(readers, [&](OpOperand *x) { return clusterOf.at(x->getOwner()) != index; }))
      return false;
    Space space = cluster.space;
    int64_t rowLength = cluster.rowLength, size = sizeOf(op->getResult(0));

    // Inside a kernel, a value is read only at the point or in the row that computes it.
    for (OpOperand *reader : readers) {
      Operation *user = reader->getOwner();
      if (clusterOf.at(user) != index)
        continue;
      int64_t repeats = domainOf(user) / size;
      if (isa<PadOp>(user) || repeats == 0 ||
          layoutOf(reader->get()) != Layout::contiguous(size).repeatEach(repeats))
        return false;
      if (repeats == 1)
        continue;
      if (rowLength == 1 && rowLengths.lookup(op) == repeats)
        rowLength = repeats;
      if (repeats != rowLength || domainOf(user) != space.size())
        return false;
    }

    if (reducedLength(op) > 1 && rowLength == 1) {
      rowLength = reducedLength(op);
      space.extend(rowLength);
    }
    if (isa<ReduceOp>(op) && (domainOf(op) != space.size() || reducedLength(op) != rowLength))
      return false;
    if (cluster.columns > 0 &&
        (space.size() != cluster.space.size() || !canSumColumns(cluster.columns, rowLength)))
      return false;
    if (!space.addEdge(rowLength) || !refineByReads(space, op))
      return false;
    cluster.space = space;
    cluster.rowLength = rowLength;
    return true;
  }

  /// Only a cluster of another phase can be out of order, so this recursion stays shallow.
  void emit(size_t index) {
    if (emitted[index])
      return;
    emitted[index] = true;
    OpCluster &cluster = clusters[index];
    std::reverse(cluster.ops.begin(), cluster.ops.end());
    // A loop's clusters stay side by side, so all that they read from outside comes first.
    if (LoopAttr loop = loops.of(cluster.ops.front()); loop && begun.insert(loop).second)
      for (Operation *op : loops.bodies.find(loop)->second)
        emitProducersOf(op, /*outsideOf=*/loop);
    for (Operation *op : cluster.ops)
      emitProducersOf(op);
    ordered.push_back(std::move(cluster));
  }

  void emitProducersOf(Operation *op, LoopAttr outsideOf = nullptr) {
    for (Value operand : op->getOperands()) {
      Operation *producer = viewedTensor(operand).getDefiningOp();
      if (outsideOf && loops.of(producer) == outsideOf)
        continue;
      if (auto found = clusterOf.find(producer); found != clusterOf.end())
        emit(found->second);
      else
        emitProducersOf(producer);
    }
  }

  bool perNode;
  Loops loops;
  DenseSet<LoopAttr> begun;
  DenseSet<Operation *> constants;
  DenseMap<Operation *, int64_t> rowLengths;
  DenseMap<Operation *, size_t> clusterOf;
  std::vector<OpCluster> clusters, ordered;
  std::vector<bool> emitted;
};

} // namespace

bool isRepeatedInKernels(Operation *op) { return nn::kRepeated.isOn(op); }

int64_t domainOf(Operation *op) {
  return sizeOf(isa<PadOp>(op) ? op->getResult(0) : op->getOperand(0));
}

bool refineByReads(Space &space, Operation *op) {
  int64_t repeats = space.size() / domainOf(op);
  auto refine = [&](const Layout &layout) { return space.refine(layout.repeatEach(repeats)); };
  if (auto pad = dyn_cast<PadOp>(op)) {
    PaddedRead read = describePad(pad).value();
    return refine(read.layout) &&
           llvm::all_of(read.bounds, [&](const auto &bound) { return refine(bound.position); });
  }
  return llvm::all_of(op->getOperands(), [&](Value operand) { return refine(layoutOf(operand)); });
}

bool canSumColumns(int64_t columns, int64_t rowLength) {
  return columns == 0 || rowLength == 1 ||
         (rowLength == columns && columns <= cuda::kLongestHeldRow);
}

bool isLargeInput(Value operand, int64_t points) {
  Value tensor = viewedTensor(operand);
  return sizeOf(operand) == points && sizeOf(tensor) >= points && !uniformValue(tensor) &&
         !tensor.getDefiningOp<IotaOp>();
}

DenseSet<Value> largeInputsOf(const OpCluster &cluster) {
  DenseSet<Value> inputs;
  for (Operation *op : cluster.ops)
    for (Value operand : op->getOperands())
      if (isLargeInput(operand, cluster.space.size()))
        inputs.insert(viewedTensor(operand));
  for (Operation *op : cluster.ops)
    for (Value result : op->getResults())
      inputs.erase(result);
  return inputs;
}

std::vector<OpCluster> findClusters(ModelOp model, bool perNode) {
  repeatPositionTests(*model.getBody());
  gatherLoops(*model.getBody());
  std::vector<OpCluster> clusters = Clusterer(*model.getBody(), perNode).takeInOrder();
  if (!perNode)
    repeatCheapOps(*model.getBody(), clusters);
  return clusters;
}

} // namespace gpipe
