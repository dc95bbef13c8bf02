#include "Splitting/SplitSearch.h"
#include "Solver/Pairwise.h"
#include "Splitting/Halos.h"
#include "nn/Numbers.h"

#include <deque>
#include <set>

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
namespace {

/// Far above their true cost beside an element that crosses a link. Whoever asks for an axis wants
/// the work divided, and on the tensor axis the weights too, even where a small model gains no
/// time.
constexpr double kProductCost = 0.25, kTableCost = 4;
/// A table that is so many times smaller than the largest weight is not worth any traffic.
constexpr double kSmallTable = 8;

/// In generation, only an all-reduce stops at the live rows, which are usually few.
constexpr double kDeadRowsFactor = 8;

/// Bounds the search on a graph that reshapes its tensors in many ways.
constexpr size_t kMostDistributions = 24;

double productsOf(Operation *op) {
  auto size = [](Value x) { return static_cast<double>(sizeOf(x)); };
  if (auto scores = op->getAttrOfType<ScoresAttr>("scores"))
    return (size(op->getOperand(0)) + size(op->getResult(0))) *
           static_cast<double>(scores.getKeys());
  if (isa<MatmulOp, RoutedMatmulOp>(op))
    return size(op->getResult(0)) * static_cast<double>(shapeOf(op->getOperand(0)).back());
  if (!isa<ConvOp, ConvInputGradOp>(op))
    return 0;
  Value output = isa<ConvOp>(op) ? op->getResult(0) : op->getOperand(0);
  return size(output) * static_cast<double>(innerSize(op->getOperand(1), 0));
}

/// Splits start from the axes of these ops' tensors, and reach the others by the rules.
bool isSeed(Operation *op) {
  return isLibraryCall(op) || isa<ReduceOp, NormalizeOp, CrossEntropyOp>(op);
}

} // namespace

SplitSearch::SplitSearch(ModelOp model, const Provenance &provenance, RankAxis axis,
                         StoredWeights &stored)
    : model(model), provenance(provenance), axis(axis), stored(stored),
      finder(model, provenance, axis) {
  for (auto weight : model.getOps<WeightOp>())
    largestWeight = std::max(largestWeight, static_cast<double>(sizeOf(weight)));
  findStrategies();
  solve();
  if (!storeWeights())
    solve();
}

void SplitSearch::findStrategies() {
  std::deque<std::pair<Value, Distribution>> unvisited;
  auto note = [&](Value value, Distribution held) {
    if (held.isWhole() || provenance.isOnDemand(value) || !provenance.allows(value, held, axis))
      return;
    if (auto &known = distributions[value];
        known.size() < kMostDistributions && !llvm::is_contained(known, held))
      unvisited.emplace_back(value, known.emplace_back(held));
  };
  auto visit = [&](Operation *op, int slot, Distribution held) {
    if (provenance.isOnDemand(op))
      return;
    for (const Strategy &strategy : finder.with(op, slot, held)) {
      if (llvm::is_contained(strategies[op], strategy))
        continue;
      strategies[op].push_back(strategy);
      note(op->getResult(0), strategy.result);
      for (auto [operand, own] : llvm::zip(op->getOperands(), strategy.operands))
        if (own.isSplit())
          note(operand, own);
    }
  };
  for (Operation &op : *model.getBody())
    if (!provenance.isOnDemand(&op))
      strategies[&op].push_back(StrategyFinder::unsplit(&op));
  for (Operation *op : llvm::to_vector(llvm::make_first_range(strategies)))
    for (int slot = kResultSlot;
         isSeed(op) && slot < std::min<int>(static_cast<int>(op->getNumOperands()), 2); ++slot) {
      Value tensor = slot == kResultSlot ? op->getResult(0) : op->getOperand(slot);
      for (auto [along, size] : llvm::enumerate(shapeOf(tensor)))
        if (size >= axis.ranks ||
            (size > 1 && along == 2 && isa<AttentionOp, CachedAttentionOp>(op))) {
          Distribution split = axis.along(tensor, static_cast<int64_t>(along));
          note(tensor, split);
          visit(op, slot, split);
        }
    }
  for (; !unvisited.empty(); unvisited.pop_front()) {
    auto [value, held] = unvisited.front();
    visit(value.getDefiningOp(), kResultSlot, held);
    for (OpOperand &use : value.getUses())
      visit(use.getOwner(), static_cast<int>(use.getOperandNumber()), held);
  }
}

SplitSearch::Supply SplitSearch::supplyOfSource(Value value, Distribution wanted) const {
  Supply supply;
  std::optional<double> uniform = uniformValue(value);
  auto weight = value.getDefiningOp<WeightOp>();
  if (wanted.isPartial ? uniform == 0 : uniform || value.getDefiningOp<IotaOp>())
    supply.source = wanted;
  if (weight && axis.group == Group::Tensor) {
    supply.source =
        stored.lookup_or(keyOf(weight), wanted.isSplit() ? wanted : Distribution::whole());
    supply.weights = static_cast<double>(sizeOf(value));
    supply.needed = supply.weights * (supply.source == wanted ? axis.shareOf(wanted) : 1);
  }
  supply.cost = costOfResharding(sizeOf(value), supply.source, wanted, axis);
  return supply;
}

SplitSearch::Supply SplitSearch::supplyBy(Operation *op, const Strategy &strategy) {
  Supply supply{strategy, strategy.result, costOf(op, strategy)};
  for (auto [operand, held] : llvm::zip(op->getOperands(), strategy.operands))
    if (provenance.isOnDemand(operand)) {
      supply.weights += supplyOf(operand, held).weights;
      supply.needed += supplyOf(operand, held).needed;
    }
  return supply;
}

const SplitSearch::Supply &SplitSearch::supplyOf(Value value, Distribution wanted) {
  std::pair key(value.getAsOpaquePointer(), wanted);
  if (auto known = supplies.find(key); known != supplies.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  if (isSource(op))
    return supplies[key] = supplyOfSource(value, wanted);
  if (wanted.isWhole())
    return supplies[key] = supplyBy(op, Strategy(op));
  Supply best = supplyOf(value, Distribution::whole());
  best.strategy.reset();
  best.cost += costOfResharding(sizeOf(value), Distribution::whole(), wanted, axis);
  for (const Strategy &strategy : finder.with(op, kResultSlot, wanted))
    if (Supply own = supplyBy(op, strategy);
        isa<IncomingGradientOp>(op) ||
        std::pair(own.needed, own.cost) <= std::pair(best.needed, best.cost))
      best = own;
  return supplies[key] = best;
}

double SplitSearch::costOf(Operation *op, const Strategy &strategy) {
  using enum Strategy::Method;
  double share = axis.shareOf(strategy.anySplit()), cost = kProductCost * productsOf(op) * share;
  double elements =
      op->getNumResults() == 0 || isView(op)
          ? 0
          : static_cast<double>(sizeOf(op->getResult(0))) * axis.shareOf(strategy.result);
  for (auto [operand, held] : llvm::zip(op->getOperands(), strategy.operands)) {
    if (isa<ReduceOp, CrossEntropyOp, NormalizeOp, PoolOp>(op))
      elements += static_cast<double>(sizeOf(operand)) * axis.shareOf(held);
    if (!provenance.isOnDemand(operand))
      continue;
    const Supply &supply = supplyOf(operand, held);
    cost += supply.cost;
    // A large table is split by its entries, as a head that is tied to it would have it.
    if (isa<GatherOp>(op) && supply.weights >= largestWeight / kSmallTable)
      cost += kTableCost * (strategy.method == Entries
                                ? supply.needed
                                : supply.weights + static_cast<double>(sizeOf(op->getResult(0))));
    if (supply.weights > 0 && !isa<AttentionOp, CachedAttentionOp>(op))
      cost += kProductCost * productsOf(op) * supply.needed / supply.weights;
  }
  if (strategy.method == Halo)
    cost += static_cast<double>(haloElements(op, strategy, axis));
  if (strategy.method == Rows) {
    int64_t rows = isa<ReduceOp>(op) ? sizeOf(op->getResult(0)) : sizeOf(op->getResult(1));
    cost += 2 * costOfResharding(rows, Distribution::partial(), Distribution::whole(), axis);
  }
  // Padding takes masks, and the other methods take further kernels.
  return cost +
         kKernelCost * elements * (1 + axis.pads(strategy.anySplit()) + (strategy.method != Local));
}

void SplitSearch::solve() {
  supplies.clear();
  PairwiseProblem problem;
  DenseMap<Operation *, int> variables;
  for (auto &[op, own] : strategies) {
    std::vector<double> costs;
    for (const Strategy &strategy : own)
      costs.push_back(costOf(op, strategy));
    variables[op] = problem.addVariable(std::move(costs));
  }
  for (auto &[op, own] : strategies)
    for (Value value : op->getResults()) {
      auto cost = [&](Distribution from, Distribution to) {
        bool movesDeadRows =
            provenance.generates && (from.isSplit() || (from.isPartial && to.isSplit()));
        return (movesDeadRows ? kDeadRowsFactor : 1) *
               costOfResharding(sizeOf(value), from, to, axis);
      };
      int source = variables.at(op);
      auto made = llvm::map_to_vector(own, [](const Strategy &x) { return x.result; });
      // Readers share what it is resharded to, as the GEMMs for queries, keys and values do.
      if (!value.use_empty() && !value.hasOneUse()) {
        SmallVector<Distribution> shared{Distribution::whole()};
        shared.append(distributions.lookup(value));
        source = problem.addVariable(std::vector<double>(shared.size()));
        problem.addCost(variables.at(op), source,
                        [&](size_t x, size_t y) { return cost(made[x], shared[y]); });
        made = shared;
      }
      for (OpOperand &use : value.getUses())
        if (auto *reader = strategies.find(use.getOwner()); reader != strategies.end())
          problem.addCost(source, variables.at(reader->first), [&](size_t x, size_t y) {
            return cost(made[x], reader->second[y].operands[use.getOperandNumber()]);
          });
    }
  std::vector<size_t> values = problem.solve();
  for (auto &[op, own] : strategies)
    chosen.insert_or_assign(op, own[values[variables.at(op)]]);
}

bool SplitSearch::storeWeights() {
  // The reader with the most work has its way.
  auto readers = llvm::to_vector(llvm::make_first_range(strategies));
  std::ranges::stable_sort(readers, std::greater(), productsOf);
  bool agree = true;
  std::set<std::pair<const void *, Distribution>> seen;
  std::function<void(Operation *, const Strategy &)> visit = [&](Operation *op,
                                                                 const Strategy &strategy) {
    for (auto [operand, held] : llvm::zip(op->getOperands(), strategy.operands)) {
      if (!provenance.isOnDemand(operand) ||
          !seen.emplace(operand.getAsOpaquePointer(), held).second)
        continue;
      const Supply &supply = supplyOf(operand, held);
      if (auto weight = operand.getDefiningOp<WeightOp>())
        agree &= stored.try_emplace(keyOf(weight), supply.source).first->second == supply.source;
      else
        visit(operand.getDefiningOp(), supply.strategy.value_or(Strategy(operand.getDefiningOp())));
    }
  };
  for (Operation *op : readers)
    if (axis.group == Group::Tensor)
      visit(op, chosen.at(op));
  return agree;
}

} // namespace gpipe
