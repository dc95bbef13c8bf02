#include "Lengths/Demands.h"

#include "Batching/BatchStrides.h"
#include "Lengths/Formulas.h"
#include "Views/Layout.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// With fewer classes, logits are no larger than the tensors before them.
constexpr int64_t kFewestClasses = 256;

double productsOf(Operation *op) {
  auto size = [](Value x) { return static_cast<double>(sizeOf(x)); };
  if (auto conv = dyn_cast<ConvOp>(op))
    return size(conv) * static_cast<double>(innerSize(conv.getFilter(), 0));
  if (auto attention = dyn_cast<AttentionOp>(op))
    return size(attention.getResult()) * static_cast<double>(attention.getScores().getKeys());
  return isa<MatmulOp, RoutedMatmulOp>(op)
             ? size(op->getResult(0)) * static_cast<double>(shapeOf(op->getOperand(0)).back())
             : 0;
}

Demand through(const TokenRead &read, Demand demand) {
  demand.strides = read.strides;
  demand.before += std::max<int64_t>(-read.shift, 0);
  demand.after += std::max<int64_t>(read.shift + read.reach, 0);
  return demand;
}

} // namespace

Demands::Demands(ModelOp model)
    : samples(model.getMicroBatchSizeAttr().getInt()), loops(*model.getBody()) {
  for (Operation &op : *model.getBody()) {
    LoopAttr loop = loops.of(&op);
    work += productsOf(&op) * static_cast<double>(loop ? loop.getLength() : 1);
    auto input = dyn_cast<InputOp>(op);
    if (loop || isa<WeightOp>(op) || (input && input.getSource() == InputSource::Hyperparameter) ||
        !llvm::all_of(op.getOperands(), [&](Value x) { return plain.contains(x); }))
      continue;
    plain.insert_range(op.getResults());
    bool isData = input && input.getSource() == InputSource::Data;
    if (isData || llvm::any_of(op.getOperands(), [&](Value x) { return followsData(x); }))
      fromData.insert_range(op.getResults());
    if (isData)
      lengths.insert_range(shapeOf(input).take_front(2));
  }
  for (Operation &op : llvm::reverse(*model.getBody()))
    if (!isView(&op) && !isSource(&op))
      visit(&op);
  for (int number : llvm::seq<int>(regions.size()))
    if (rootOf(number) == number && isWorthPacking(number))
      packed.insert(number);
}

int Demands::rootOf(int region) const {
  while (regions[region].parent != region)
    region = regions[region].parent;
  return region;
}

bool Demands::isWorthPacking(int number) const {
  const Region &own = region(number);
  bool hidesKeys =
      llvm::any_of(own.keys, [](auto keys) { return readsData(keys.first.getMask()); });
  bool varies =
      llvm::any_of(own.needs, [](Attribute x) { return readsData(cast<PositionsAttr>(x)); });
  return !own.heads.empty() || (own.work > 0 && (hidesKeys || (varies && 4 * own.work >= work)));
}

std::optional<Demand> Demands::ifPacked(const Demand *demand) const {
  if (!demand || !packed.contains(rootOf(demand->region)))
    return std::nullopt;
  return Demand{demand->strides, rootOf(demand->region)};
}

std::optional<Demand> Demands::of(Value tensor) const {
  auto found = demands.find(tensor);
  return ifPacked(found == demands.end() || whole.contains(tensor) ? nullptr : &found->second);
}

std::optional<Demand> Demands::ofOperand(Operation *op) const {
  auto found = operandDemands.find(op);
  return ifPacked(found == operandDemands.end() ? nullptr : &found->second);
}

std::optional<int> Demands::ofLoop(LoopAttr loop) const {
  std::optional<int> own = loopRegions.lookup(loop);
  return own && packed.contains(rootOf(*own)) ? std::optional(rootOf(*own)) : std::nullopt;
}

int Demands::addRegion(PositionsAttr need) {
  Region &added = regions.emplace_back();
  if (need)
    added.needs.insert(need);
  return added.parent = static_cast<int>(regions.size()) - 1;
}

int Demands::unite(int x, int y) {
  auto [first, second] = std::minmax({rootOf(x), rootOf(y)});
  if (first == second)
    return first;
  Region &into = regions[first], &from = regions[second];
  into.needs.insert_range(from.needs);
  into.keys.append(from.keys);
  into.heads.append(from.heads);
  for (auto most :
       {&Region::length, &Region::before, &Region::after, &Region::margin, &Region::widest})
    into.*most = std::max(into.*most, from.*most);
  for (auto any : {&Region::fromStart, &Region::hasSteps, &Region::mixes})
    into.*any |= from.*any;
  into.work += from.work;
  return from.parent = first;
}

/// As a classifier takes its first token.
bool Demands::takesOnePosition(SliceOp slice) {
  if (operandDemands.contains(slice))
    return true;
  Value input = slice.getInput();
  if (!isActivation(input) || loops.of(input))
    return false;
  for (TokenStrides strides : possibleTokens(shapeOf(input), samples)) {
    int64_t axis = axisOfBatch(input, strides.position, strides.length).value();
    if (!lengths.contains(strides.length) || shapeOf(input)[axis] != strides.length ||
        shapeOf(slice)[axis] != 1 || sizeOf(slice) * strides.length != sizeOf(input))
      continue;
    Demand demand{strides, addRegion(formulaOfPosition(slice.getContext(), strides.length,
                                                       slice.getStarts()[axis]))};
    operandDemands[slice] = demand;
    need(input, demand);
    return true;
  }
  return false;
}

void Demands::needWhole(Value value) {
  for (; isView(value.getDefiningOp()); value = value.getDefiningOp()->getOperand(0))
    if (auto slice = value.getDefiningOp<SliceOp>(); slice && takesOnePosition(slice))
      return;
  whole.insert(value);
}

void Demands::need(Value value, Demand demand) {
  if (!demand.strides.hasTokens(samples))
    return needWhole(value);
  Region &own = edit(demand.region);
  own.length = std::max(own.length, demand.strides.length);
  own.before = std::max(own.before, demand.before);
  own.after = std::max(own.after, demand.after);
  own.mixes |= demand.before > 0 || demand.after > 0;

  Operation *op = value.getDefiningOp();
  if (isView(op)) {
    std::optional<SmallVector<TokenRead>> reads = readsOfTokens(op, demand.strides, samples);
    return reads ? need(op->getOperand(0), through(reads->front(), demand)) : needWhole(value);
  }
  // Masks and labels are small, and regions that share them need not share a packing.
  if (isSource(op) || (plain.contains(value) && sizeOf(value) == samples * demand.strides.length))
    return needWhole(value);
  auto [entry, isNew] = demands.try_emplace(value, demand);
  Demand &known = entry->second;
  if (known.strides != demand.strides)
    whole.insert(value);
  else if (!isNew)
    known = {demand.strides, unite(known.region, demand.region),
             std::max(known.before, demand.before), std::max(known.after, demand.after)};
}

/// Where its owner does not ignore `operand`: a choice by the data, or a product with them.
PositionsAttr Demands::conditionOn(OpOperand &operand, TokenStrides strides) const {
  Operation *op = operand.getOwner();
  unsigned number = operand.getOperandNumber();
  auto binary = dyn_cast<BinaryOp>(op);
  Value condition;
  if (isa<SelectOp>(op) && number > 0 && !isActivation(op->getOperand(3 - number)))
    condition = op->getOperand(0);
  else if (binary && binary.getKind() == BinaryKind::Mul)
    condition = op->getOperand(1 - number);
  if (!condition || !isActivation(operand.get()) || !followsData(condition))
    return {};
  PositionsAttr formula = formulaOfCondition(condition, strides, samples, /*isZero=*/number == 2);
  return formula && formula.getFormula().getLength() > 1 && readsData(formula) ? formula : nullptr;
}

void Demands::visitWhole(Operation *op) {
  if (auto gather = dyn_cast<GatherOp>(op);
      gather && isActivation(gather.getTable()) && followsData(gather.getIndices()))
    if (PositionsAttr formula = formulaOfLookup(gather, samples)) {
      int64_t inner = innerSize(gather.getTable(), 0), length = formula.getLength();
      Demand demand{{samples > 1 ? inner * length : 0, inner, length}, addRegion(formula)};
      operandDemands[op] = demand;
      need(gather.getTable(), demand);
      return needWhole(gather.getIndices());
    }
  auto needsTokensOf = [&](OpOperand &operand) {
    SmallVector<TokenStrides> possible = possibleTokens(shapeOf(operand.get()), samples);
    for (TokenStrides strides : possible)
      if (PositionsAttr formula = conditionOn(operand, strides)) {
        need(operand.get(), {strides, addRegion(formula)});
        return true;
      }
    // Its logits are still worth taking in chunks.
    if (possible.empty() || !operand.get().getDefiningOp<CrossEntropyOp>())
      return false;
    need(operand.get(), {possible.front(),
                         addRegion(constantFormula(op->getContext(), possible.front().length, 1))});
    return true;
  };
  for (OpOperand &operand : op->getOpOperands())
    if (!isa<SelectOp, BinaryOp>(op) || !needsTokensOf(operand))
      needWhole(operand.get());
}

/// Usually that of the result. A region that has computed next to nothing ends at a second
/// condition, and one that has only made logits ends there, so that it can skip single tokens.
int Demands::regionFor(OpOperand &operand, const Demand &demand) {
  Region &own = edit(demand.region);
  if (own.mixes || !own.keys.empty())
    return demand.region;
  if (auto gemm = dyn_cast<MatmulOp>(operand.getOwner()); llvm::is_contained(own.heads, gemm)) {
    llvm::SetVector<Attribute> needs = own.needs;
    int region = addRegion({});
    regions[region].needs = std::move(needs);
    return region;
  }
  auto outer = own.needs.size() == 1 ? cast<PositionsAttr>(own.needs.front()) : nullptr;
  PositionsAttr inner = outer && own.work == 0 && outer.getLength() == demand.strides.length
                            ? conditionOn(operand, demand.strides)
                            : nullptr;
  return inner ? addRegion(conjunctionOf(outer, inner)) : demand.region;
}

bool Demands::visitTokens(Operation *op, const Demand &demand) {
  std::optional<SmallVector<TokenRead>> reads = readsOfTokens(op, demand.strides, samples);
  if (!reads)
    return false;
  // A seed is packed exactly if its custom gradient is, which comes later.
  if (auto custom = dyn_cast<CustomGradientOp>(op))
    seedRegions[custom.getSeeds().front()] = demand.region;
  if (isa<IncomingGradientOp>(op)) {
    if (!seedRegions.contains(op->getResult(0)))
      return false;
    unite(demand.region, seedRegions[op->getResult(0)]);
  }
  Region &own = edit(demand.region);
  if (isa<CrossEntropyOp, ReduceOp>(op) && shapeOf(op->getResult(0)).back() == 1)
    own.widest = std::max(own.widest, shapeOf(op->getOperand(0)).back());
  if (auto gemm = dyn_cast<MatmulOp>(op);
      gemm && (own.work == 0 || !own.heads.empty()) && !own.mixes &&
      reads->back().strides.isAbsent() && shapeOf(gemm).back() == own.widest &&
      own.widest >= std::max(kFewestClasses, shapeOf(gemm.getLhs()).back() + 1)) {
    own.heads.push_back(gemm);
    work -= productsOf(op);
  }
  own.work += productsOf(op);
  if (auto conv = dyn_cast<ConvOp>(op)) {
    // It runs over the packed rows, with a window that is centred.
    int64_t half = halfWindowOf(conv);
    own.margin = std::max(own.margin, half);
    own.before = std::max(own.before, demand.before + half);
    own.after = std::max(own.after, demand.after + half);
    own.mixes |= half > 0;
  }
  for (auto [operand, read] : llvm::zip_equal(op->getOpOperands(), *reads)) {
    Demand next = through(read, demand);
    if (read.strides.hasTokens(samples))
      next.region = regionFor(operand, demand);
    need(operand.get(), next);
  }
  return true;
}

bool Demands::visitAttention(AttentionOp attention, const Demand &demand) {
  ScoresAttr scores = attention.getScores();
  if (scores.getSamples() != samples || demand.strides != samplesFirst(attention.getResult()))
    return false;
  edit(demand.region).mixes = true;
  edit(demand.region).work += productsOf(attention);
  need(attention.getQuery(), through({samplesFirst(attention.getQuery())}, demand));
  for (Value operand : attention.getOperands().drop_front(3))
    needWhole(operand);

  // A query that a bias leaves blind would weigh keys that the mask hides.
  Value bias = attention.getBias();
  bool biasMayHide = bias && !scores.getRelative() && hasLayout(bias) &&
                     layoutOf(bias).stridesOver(shapeOf(bias))[1] != 0;
  PositionsAttr mask = formulaOfMask(attention);
  bool causal = scores.getAhead() == 0;
  if (!mask && !scores.getLeaks())
    mask = constantFormula(attention.getContext(), scores.getKeys(), 0);
  bool isLocal = attention.getSegments() || scores.getBehind() < scores.getQueries() - 1 ||
                 (!causal && scores.getAhead() < scores.getKeys() - 1);
  // Where each query has keys of its own, its own position is the one that proves it not blind.
  PositionsAttr proof =
      isLocal && scores.getLeaks() ? formulaOfMask(attention, /*onDiagonal=*/true) : mask;
  if (!mask || !proof || (!causal && !readsData(mask)) || (scores.getLeaks() && biasMayHide) ||
      scores.getKeys() < 2) {
    needWhole(attention.getKey());
    needWhole(attention.getValue());
    return true;
  }
  Demand keys{samplesFirst(attention.getKey()), addRegion({}), 0, causal ? demand.after : 0};
  regions[keys.region].mixes = true;
  for (PositionsAttr row : {mask, proof})
    regions[keys.region].keys.emplace_back(KeysAttr::get(attention.getContext(), row, false, causal,
                                                         isLocal,
                                                         scores.getLeaks() && row == proof),
                                           demand.region);
  operandDemands[attention] = keys;
  need(attention.getKey(), keys);
  need(attention.getValue(), through({samplesFirst(attention.getValue())}, keys));
  return true;
}

/// The step of the flags without which no carry changes, if there is one.
StepOp Demands::findRunningFlags(ArrayRef<Operation *> body) const {
  StepOp flags;
  for (Operation *op : body)
    if (auto advance = dyn_cast<AdvanceOp>(op)) {
      auto select = advance.getNext().getDefiningOp<SelectOp>();
      auto own = select ? viewedTensor(select.getCondition()).getDefiningOp<StepOp>() : nullptr;
      if (!own || select.getOnFalse() != advance.getCarry() || (flags && flags != own))
        return {};
      flags = own;
    }
  return flags;
}

/// Whether what a step reads of one sample reaches only that sample's carries and results.
bool Demands::keepsSamplesApart(ArrayRef<Operation *> body) const {
  BatchStrides strides;
  for (size_t known = SIZE_MAX; samples > 1 && known != strides.size();) {
    known = strides.size();
    for (Operation *op : body) {
      auto note = [&](Value value, std::optional<int64_t> stride) {
        return stride && strides.try_emplace(value, *stride).first->second == *stride;
      };
      if (auto step = dyn_cast<StepOp>(op); step && rankOf(step) > 1 && shapeOf(step)[1] == samples)
        note(step, innerSize(step, 1));
      for (OpOperand &operand : op->getOpOperands())
        if (auto own = strides.find(operand.get());
            own != strides.end() &&
            !note(op->getResult(0), strideInResult(operand, own->second, samples)))
          return false;
      auto own = strides.find(op->getResult(0));
      if (auto advance = dyn_cast<AdvanceOp>(op);
          advance && own != strides.end() && !note(carryOf(advance), own->second))
        return false;
      if (isa<StackOp>(op) && own != strides.end() &&
          (rankOf(op->getResult(0)) < 2 || own->second != innerSize(op->getResult(0), 1)))
        return false;
    }
  }
  return true;
}

/// A loop may stop early if it runs forward and only its stacks are read, or if it has flags.
void Demands::visitLoop(LoopAttr loop) {
  ArrayRef<Operation *> body = loops.bodies.find(loop)->second;
  std::optional<int> &chosen = loopRegions[loop];
  auto hasSamples = [&](Value x) {
    return samples == 1 || (rankOf(x) > 1 && shapeOf(x)[1] == samples);
  };
  StepOp flags = findRunningFlags(body);
  PositionsAttr running =
      flags && hasSamples(flags) && followsData(flags.getInput())
          ? formulaOfCondition(flags.getInput(), positionsFirst(flags.getInput(), samples), samples)
          : nullptr;
  bool canStop = (running || !loop.getReverse()) && llvm::all_of(body, [&](Operation *op) {
                   Value result = op->getResult(0);
                   if (auto step = dyn_cast<StepOp>(op))
                     return hasSamples(result) || !isActivation(step.getInput());
                   if (isa<StackOp>(op))
                     return !whole.contains(result) && demands.contains(result) &&
                            hasSamples(result) &&
                            demands.at(result).strides == positionsFirst(result, samples);
                   return !leavesLoop(op) || running || result.use_empty();
                 });
  if (!canStop || !keepsSamplesApart(body)) {
    for (Operation *op : llvm::make_filter_range(body, leavesLoop))
      whole.insert(op->getResult(0));
    return;
  }

  Demand all{{}, addRegion(running)};
  for (Operation *op : body) {
    edit(all.region).work += productsOf(op) * static_cast<double>(loop.getLength());
    if (isa<AdvanceOp>(op))
      whole.insert(op->getResult(0));
    if (!isa<StackOp>(op))
      continue;
    const Demand &own = demands.at(op->getResult(0));
    all = {{},
           unite(all.region, own.region),
           std::max(all.before, own.before),
           std::max(all.after, own.after)};
  }
  Region &own = edit(all.region);
  own.mixes = own.hasSteps = true;
  own.fromStart |= !running;
  own.length = std::max(own.length, loop.getLength());
  chosen = all.region;
  for (Operation *op : body)
    if (auto step = dyn_cast<StepOp>(op); step && isActivation(step.getInput()))
      operandDemands[op] = through({positionsFirst(step.getInput(), samples)}, all);
}

void Demands::visit(Operation *op) {
  if (LoopAttr loop = loops.of(op)) {
    if (!loopRegions.contains(loop))
      visitLoop(loop);
    if (auto found = operandDemands.find(op); found != operandDemands.end())
      return need(op->getOperand(0), found->second);
    for (Value operand : op->getOperands())
      needWhole(operand);
    return;
  }
  Value result = op->getNumResults() > 0 ? op->getResult(0) : nullptr;
  if (demands.contains(result) && !whole.contains(result)) {
    Demand demand = demands.at(result);
    auto attention = dyn_cast<AttentionOp>(op);
    if (attention ? visitAttention(attention, demand) : visitTokens(op, demand))
      return;
    whole.insert(result);
  }
  visitWhole(op);
}

} // namespace gpipe
