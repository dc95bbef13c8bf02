// After Yeung et al., "Balancing Pipeline Parallelism with Vocabulary Parallelism" (2024).

#include "Passes.h"
#include "Splitting/SplitRows.h"
#include "Splitting/Splittable.h"
#include "Splitting/Strategy.h"
#include "nn/Builder.h"
#include "nn/Collectives.h"
#include "nn/Loops.h"

#include <numeric>

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
#define GEN_PASS_DEF_SPLITVOCABULARYPASS
#include "gpipe/Passes.h.inc"

namespace {

/// The weights that have an axis of words, by name, with that axis as a split.
using Vocabulary = DenseMap<Attribute, Distribution>;

Distribution wholeAxis(Value tensor, int64_t axis) {
  return {innerSize(tensor, axis), shapeOf(tensor)[axis]};
}

/// Notes the weights from which `value` has the positions of `words`.
void traceWords(Value value, Distribution words, Vocabulary &vocabulary, DenseSet<Value> &seen) {
  Operation *op = value.getDefiningOp();
  if (!seen.insert(value).second || !axisOf(value, words) || value != op->getResult(0))
    return;
  if (auto weight = dyn_cast<WeightOp>(op)) {
    if (llvm::none_of(weight->getUsers(), llvm::IsaPred<AssignOp>))
      vocabulary.try_emplace(weight.getNameAttr(), words);
  } else if (std::optional<Strategy> strategy =
                 isSource(op) ? std::nullopt : followRule(op, kResultSlot, words)) {
    for (auto [operand, held] : llvm::zip(op->getOperands(), strategy->operands))
      if (held.isSplit())
        traceWords(operand, held, vocabulary, seen);
  }
}

/// The words are the entries of the largest table, and the classes of any result that has about as
/// many. A table that matches a result comes first, since one of positions may be larger.
Vocabulary findVocabulary(ModuleOp module, int64_t parts) {
  struct Axis {
    int64_t size() const { return shapeOf(tensor)[number]; }
    bool isLike(const Axis &other) const { return std::abs(size() - other.size()) * 10 <= size(); }

    Value tensor;
    int64_t number;
  };
  SmallVector<Axis> tables, heads;
  module.walk([&](Operation *op) {
    if (auto lookup = dyn_cast<GatherOp>(op);
        lookup && viewedTensor(lookup.getTable()).getDefiningOp<WeightOp>())
      tables.push_back({lookup.getTable(), lookup.getAxisAttr().getInt()});
    else if (isa<CrossEntropyOp, OutputOp>(op) && rankOf(op->getOperand(0)) > 0)
      heads.push_back({op->getOperand(0), rankOf(op->getOperand(0)) - 1});
  });
  const Axis *largest = std::ranges::max_element(tables, {}, [&](const Axis &table) {
    return std::pair(llvm::any_of(heads,
                                  [&](const Axis &head) {
                                    return head.isLike(table) &&
                                           head.size() > innerSize(table.tensor, table.number);
                                  }),
                     sizeOf(table.tensor));
  });
  Vocabulary vocabulary;
  DenseSet<Value> seen;
  for (const Axis &axis : llvm::concat<Axis>(tables, heads))
    if (axis.size() >= parts && (tables.empty() || axis.isLike(*largest)))
      traceWords(axis.tensor, wholeAxis(axis.tensor, axis.number), vocabulary, seen);
  return vocabulary;
}

class VocabularySplitter {
public:
  VocabularySplitter(ModelOp model, int64_t count)
      : model(model), count(count), loops(*model.getBody()) {}

  void run(const Vocabulary &vocabulary) {
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(*model.getBody()))) {
      nn::Builder b(op);
      Value result =
          op->getNumResults() == 0 || loops.of(op) ? nullptr : rewrite(b, op, vocabulary);
      if (result)
        op->getResult(0).replaceAllUsesWith(result);
    }
    eraseDeadOps(*model.getBody());
  }

private:
  struct Parts {
    Distribution words;
    SmallVector<Value> values;
  };

  bool trains() const { return ModelOp(model).getSymName() == StringRef(names::kTrain); }

  /// GEMMs are faster at multiples of 64.
  int64_t firstWord(Distribution words, int64_t part) const {
    constexpr int64_t kAlignment = 64;
    int64_t step = words.size >= 8 * kAlignment * count ? kAlignment : 1;
    return part == count ? words.size : words.size * part / count / step * step;
  }

  int64_t wordsIn(Distribution words, int64_t part) const {
    return firstWord(words, part + 1) - firstWord(words, part);
  }

  template <typename Make>
  SmallVector<Value> forEachPart(Make make) const {
    return llvm::map_to_vector(llvm::seq(count), make);
  }

  Value partOf(nn::Builder &b, Value whole, Distribution words, int64_t part) const {
    if (auto known = parts.find(whole); known != parts.end() && known->second.words == words)
      return known->second.values[part];
    Value rows = b.reshape(whole, {sizeOf(whole) / words.period(), words.size, words.unit});
    return b.reshape(b.slice(rows, 1, firstWord(words, part), wordsIn(words, part)),
                     shapeWith(whole, words, wordsIn(words, part)));
  }

  /// The whole, which goes again if all its readers take parts.
  Value join(nn::Builder &b, Value like, Distribution words, SmallVector<Value> values) {
    auto rows = llvm::map_to_vector(llvm::seq(count), [&](int64_t part) {
      return b.reshape(values[part],
                       {sizeOf(like) / words.period(), wordsIn(words, part), words.unit});
    });
    Value whole = b.create<ReshapeOp>(like.getType(), b.concat(rows, 1));
    parts[whole] = {words, std::move(values)};
    return whole;
  }

  /// A copy, so that no kernel does the work of two parts.
  static Value apart(nn::Builder &b, Value value) {
    return b.reshape(b.collective(CollectiveKind::TakePart, Group::Self, 1,
                                  b.reshape(value, {1, 1, sizeOf(value)})),
                     shapeOf(value));
  }

  static Value combine(nn::Builder &b, BinaryKind kind, ArrayRef<Value> values) {
    return std::accumulate(values.begin() + 1, values.end(), values.front(),
                           [&](Value x, Value y) { return b.binary(kind, x, y); });
  }

  Value splitWeight(nn::Builder &b, WeightOp weight, Distribution words) {
    return join(b, weight, words, forEachPart([&](int64_t part) -> Value {
                  return createShare(
                      b.builder, weight, shapeWith(weight, words, wordsIn(words, part)),
                      ShareAttr::get(weight.getContext(), words.unit, words.size,
                                     wordsIn(words, part), firstWord(words, part), Group::Self, 1));
                }));
  }

  /// `indices`, counted from a part's first word.
  Value within(nn::Builder &b, Value indices, Distribution words, int64_t part) const {
    return b.add(indices, -static_cast<double>(firstWord(words, part)));
  }

  Value splitLookup(nn::Builder &b, GatherOp lookup, const Parts &table) const {
    Value indices = checkedIndices(b, lookup, lookup.getIndices());
    return combine(
        b, BinaryKind::Add, forEachPart([&](int64_t part) {
          Value own = within(b, indices, table.words, part),
                size = b.fullLike(own, static_cast<double>(wordsIn(table.words, part)));
          Value isOwn = b.binary(BinaryKind::And, b.compare(Predicate::Ge, own, 0),
                                 b.compare(Predicate::Lt, own, size));
          // Other parts' words are spread over the entries, so that no one entry gets all their
          // zeros.
          Value entry = b.select(isOwn, own, b.sub(indices, b.mul(b.div(indices, size), size)));
          return keepOwnEntries(
              b, lookup, b.gather(table.values[part], entry, lookup.getAxisAttr().getInt()), isOwn);
        }));
  }

  Value splitCrossEntropy(nn::Builder &b, CrossEntropyOp op, const Parts &logits) const {
    SmallVector<Value> largest, totals, labelled;
    for (auto [part, x] : llvm::zip(llvm::seq(count), logits.values)) {
      Value most =
          b.reduceRows(Reduction::Max, trains() ? b.create<DetachOp>(x, Value()).getResult() : x);
      // All of a part's words may be masked out.
      most =
          b.binary(BinaryKind::Max, most, b.fullLike(most, std::numeric_limits<float>::lowest()));
      Value total = b.reduceRows(Reduction::Sum, b.unary(UnaryKind::Exp, b.sub(x, most)));
      Value isLabel = b.oneHot(within(b, op.getLabels(), logits.words, part), shapeOf(x).back());
      labelled.push_back(apart(b, b.reduceRows(Reduction::Sum, b.keepIf(isLabel, x))));
      largest.push_back(apart(b, most));
      totals.push_back(apart(b, total));
    }
    Value most = combine(b, BinaryKind::Max, largest);
    Value total =
        combine(b, BinaryKind::Add, forEachPart([&](int64_t part) {
                  return b.mul(totals[part], b.unary(UnaryKind::Exp, b.sub(largest[part], most)));
                }));
    return b.keepIf(
        b.compare(Predicate::Ge, op.getLabels(), 0),
        b.sub(b.add(b.unary(UnaryKind::Log, total), most), combine(b, BinaryKind::Add, labelled)));
  }

  Value splitByRule(nn::Builder &b, Operation *op, int slot, Distribution words) {
    std::optional<Strategy> strategy = followRule(op, slot, words);
    auto reduce = dyn_cast<ReduceOp>(op);
    Reduction kind = reduce ? reduce.getKind() : Reduction::Sum;
    auto hasAxis = [](Value x, Distribution held) { return !held.isSplit() || axisOf(x, held); };
    // Parts would share the gradient of tied extremes unequally.
    if (!strategy || op->getNumResults() > 1 || isa<CustomGradientOp>(op) ||
        !hasAxis(op->getResult(0), strategy->result) ||
        !llvm::all_of_zip(op->getOperands(), strategy->operands, hasAxis) ||
        (strategy->result.isPartial && kind != Reduction::Sum && trains()))
      return nullptr;
    SmallVector<Value> results = forEachPart([&](int64_t part) {
      SmallVector<Value> operands;
      for (auto [operand, held] : llvm::zip(op->getOperands(), strategy->operands))
        operands.push_back(held.isSplit() ? partOf(b, operand, held, part) : operand);
      Operation *copy = cloneOnParts(b.builder, op, *strategy, operands, wordsIn(words, part));
      kChunkRows.removeFrom(copy);
      Value result = b.fold(copy);
      return strategy->result.isPartial ? apart(b, result) : result;
    });
    if (strategy->result.isSplit())
      return join(b, op->getResult(0), strategy->result, std::move(results));
    return combine(b,
                   kind == Reduction::Sum
                       ? BinaryKind::Add
                       : (kind == Reduction::Max ? BinaryKind::Max : BinaryKind::Min),
                   results);
  }

  /// What takes the place of the op's result, or null.
  Value rewrite(nn::Builder &b, Operation *op, const Vocabulary &vocabulary) {
    if (auto weight = dyn_cast<WeightOp>(op)) {
      auto words = vocabulary.find(weight.getNameAttr());
      return words == vocabulary.end() ? nullptr : splitWeight(b, weight, words->second);
    }
    for (auto [slot, operand] : llvm::enumerate(op->getOperands())) {
      if (!parts.contains(operand))
        continue;
      const Parts &own = parts.at(operand);
      if (auto lookup = dyn_cast<GatherOp>(op);
          lookup && slot == 0 && own.words == wholeAxis(operand, lookup.getAxisAttr().getInt()))
        return splitLookup(b, lookup, own);
      if (auto loss = dyn_cast<CrossEntropyOp>(op);
          loss && slot == 0 && own.words == wholeAxis(operand, rankOf(operand) - 1))
        return splitCrossEntropy(b, loss, own);
      return splitByRule(b, op, static_cast<int>(slot), own.words);
    }
    return nullptr;
  }

  ModelOp model;
  int64_t count;
  Loops loops;
  DenseMap<Value, Parts> parts;
};

struct SplitVocabulary : impl::SplitVocabularyPassBase<SplitVocabulary> {
  using Base::Base;

  void runOnOperation() override {
    if (stages < 2)
      return;
    Vocabulary vocabulary = findVocabulary(getOperation(), stages);
    if (vocabulary.empty()) {
      getOperation().emitError() << "--split-vocabulary needs an embedding or a head with at least "
                                 << stages.getValue() << " words, and the model has none";
      return signalPassFailure();
    }
    for (auto model : getOperation().getOps<ModelOp>())
      VocabularySplitter(model, stages).run(vocabulary);
  }
};

} // namespace

int64_t countWords(ModuleOp module) {
  int64_t fewest = 0;
  for (const auto &[name, words] : findVocabulary(module, 2))
    fewest = fewest == 0 ? words.size : std::min(fewest, words.size);
  return fewest;
}

} // namespace gpipe
