#include "Batching/Counterparts.h"

#include <bit>
#include <cmath>

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// Other views differ with the size, and some fold away at a size of 1.
SmallVector<Attribute> slicesBeneath(Value value) {
  SmallVector<Attribute> slices;
  for (Operation *op = value.getDefiningOp(); isView(op); op = op->getOperand(0).getDefiningOp())
    if (isa<SliceOp>(op))
      slices.push_back(op->getPropertiesAsAttribute());
  return slices;
}

/// Without where the samples are, which follows from the batch's size.
Attribute settingsOf(Operation *op) {
  if (!dependsOnMode(op))
    return op->getPropertiesAsAttribute();
  NamedAttrList settings(cast<DictionaryAttr>(op->getPropertiesAsAttribute()));
  settings.erase("sample_stride");
  return settings.getDictionary(op->getContext());
}

bool isSameOp(Operation *x, Operation *y) {
  return x->getName() == y->getName() && x->getNumOperands() == y->getNumOperands() &&
         (isa<FlatIndexOp>(x) || settingsOf(x) == settingsOf(y));
}

bool agreeByPosition(ArrayRef<Number> first, ArrayRef<int64_t> firstShape, ArrayRef<Number> second,
                     ArrayRef<int64_t> secondShape) {
  for (auto [index, number] : llvm::enumerate(first)) {
    int64_t other = 0;
    for (auto [axis, size] : llvm::enumerate(secondShape)) {
      int64_t position = index / product(firstShape.drop_front(axis + 1)) % firstShape[axis];
      other = other < 0 || position >= size ? -1 : other * size + position;
    }
    if (other >= 0 &&
        (number.integer != second[other].integer ||
         std::bit_cast<uint32_t>(number.real) != std::bit_cast<uint32_t>(second[other].real)))
      return false;
  }
  return true;
}

class Matcher {
public:
  Matcher(Counterparts &found, ModelOp probe, ModelOp model, const BatchStrides &strides,
          KnownValues &known)
      : found(found), strides(strides), known(known),
        probeSize(static_cast<int64_t>(probe.getMicroBatchSize())),
        modelSize(static_cast<int64_t>(model.getMicroBatchSize())) {
    auto effects = [](ModelOp each) {
      return llvm::make_filter_range(*each.getBody(), llvm::IsaPred<OutputOp, AssignOp>);
    };
    for (auto [x, y] : llvm::zip(effects(probe), effects(model)))
      pairs.insert({&x, &y});
  }

  void run() {
    for (size_t next = 0; next < pairs.size() && !found.mismatch; ++next) {
      auto [x, y] = pairs[next];
      found.ops.try_emplace(x, y);
      for (auto [probed, own] : llvm::zip(x->getOpOperands(), y->getOpOperands()))
        if (!match(probed, own))
          found.mismatch = x;
    }
  }

private:
  bool match(OpOperand &probed, OpOperand &own) {
    Value x = probed.get(), y = own.get();
    if (strides.contains(x) && sizeOf(x) * modelSize != sizeOf(y) * probeSize)
      return false;
    Value first = viewedTensor(x), second = viewedTensor(y);
    if (slicesBeneath(x) == slicesBeneath(y)) {
      if (isSameOp(first.getDefiningOp(), second.getDefiningOp()) && !absorbsSize(first, second)) {
        pairs.insert({first.getDefiningOp(), second.getDefiningOp()});
        return true;
      }
      if (first.getDefiningOp<ConstantOp>() && second.getDefiningOp<ConstantOp>() &&
          agree(first, second))
        return true;
    }
    return !strides.contains(x) && (agree(x, y) || matchFactor(probed, own));
  }

  /// Whether an op without samples has a result of one size for operands of two, as a count has.
  bool absorbsSize(Value x, Value y) const {
    bool differs = false;
    for (auto [first, second] :
         llvm::zip(x.getDefiningOp()->getOperands(), y.getDefiningOp()->getOperands())) {
      if (strides.contains(first))
        return false;
      differs |= sizeOf(first) != sizeOf(second);
    }
    return differs && sizeOf(x) == sizeOf(y);
  }

  std::optional<double> onlyValueOf(Value tensor) {
    if (std::optional<double> uniform = uniformValue(viewedTensor(tensor)))
      return uniform;
    const KnownValues::Elements *elements =
        isFloat(tensor) ? known.of(viewedTensor(tensor)) : nullptr;
    auto isLikeFirst = [&](Number number) { return number.real == elements->front().real; };
    if (!elements || elements->empty() || !llvm::all_of(*elements, isLikeFirst))
      return std::nullopt;
    return elements->front().real;
  }

  /// Whether the two have the same known element at each position that both have.
  bool agree(Value x, Value y) {
    if (std::optional<double> first = uniformValue(x), second = uniformValue(y); first && second)
      return std::bit_cast<uint64_t>(*first) == std::bit_cast<uint64_t>(*second);
    const KnownValues::Elements *first = known.of(x), *second = first ? known.of(y) : nullptr;
    if (!second || rankOf(x) != rankOf(y))
      return false;
    return agreeByPosition(*first, shapeOf(x), *second, shapeOf(y)) ||
           agreeAsRepeats(*first, *second);
  }

  /// For a constant that was repeated for each sample, and then reshaped around the batch.
  bool agreeAsRepeats(ArrayRef<Number> first, ArrayRef<Number> second) const {
    int64_t each = std::ssize(first) / probeSize;
    if (each * probeSize != std::ssize(first) || each * modelSize != std::ssize(second))
      return false;
    return llvm::any_of(llvm::seq_inclusive<int64_t>(1, each), [&](int64_t inner) {
      return each % inner == 0 && agreeByPosition(first, {each / inner, probeSize, inner}, second,
                                                  {each / inner, modelSize, inner});
    });
  }

  bool matchFactor(OpOperand &probed, OpOperand &own) {
    std::optional<double> first = onlyValueOf(probed.get()), second = onlyValueOf(own.get());
    if (!first || !second || !isFloat(own.get()))
      return false;
    double growth = static_cast<double>(probeSize) / static_cast<double>(modelSize);
    double power = std::round(2 * std::log(*first / *second) / std::log(growth)) / 2;
    if (power == 0 || !(std::abs(*second * std::pow(growth, power) / *first - 1) < 1e-6))
      return false;
    found.factors.insert({&probed, {&own, *second, power}});
    return true;
  }

  Counterparts &found;
  const BatchStrides &strides;
  KnownValues &known;
  int64_t probeSize, modelSize;
  llvm::SetVector<std::pair<Operation *, Operation *>> pairs;
};

} // namespace

Counterparts::Counterparts(ModelOp probe, ModelOp model, const BatchStrides &strides,
                           KnownValues &known) {
  Matcher(*this, probe, model, strides, known).run();
}

bool Counterparts::hasFactorsOf(const Counterparts &other) const {
  return factors.size() == other.factors.size() && llvm::all_of(factors, [&](const auto &entry) {
           return other.factors.lookup(entry.first).power == entry.second.power;
         });
}

} // namespace gpipe
