#include "Lengths/Formulas.h"

#include "Views/Layout.h"
#include "Views/Terms.h"

#include "gpipe/contract.h"
#include <bit>

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

FormulaAttr apply(TermKind kind, ArrayRef<FormulaAttr> operands) {
  if (!llvm::all_of(operands, [](FormulaAttr x) { return x; }))
    return {};
  MLIRContext *context = operands.front().getContext();
  int64_t length = 1;
  for (FormulaAttr operand : operands)
    length = kind < TermKind::SumAll ? std::max(length, operand.getLength()) : 1;
  return FormulaAttr::get(context, kind, length,
                          ArrayAttr::get(context, llvm::to_vector_of<Attribute>(operands)), {}, 0,
                          0, {});
}

FormulaAttr tableOf(MLIRContext *context, ArrayRef<double> values) {
  return FormulaAttr::get(context, TermKind::Table, std::ssize(values), {}, {}, 0, 0,
                          DenseF64ArrayAttr::get(context, values));
}

/// An attribute is written out as a tree, so this bounds the size of that.
bool isModerate(FormulaAttr formula, int &budget) {
  ArrayAttr operands = formula.getOperands();
  --budget;
  return budget > 0 &&
         (!operands || llvm::all_of(operands.getAsRange<FormulaAttr>(),
                                    [&](FormulaAttr x) { return isModerate(x, budget); }));
}

class FormulaBuilder {
public:
  FormulaBuilder(MLIRContext *context, int64_t samples, int64_t length) : context(context) {
    terms.addVariable(samples);
    terms.addVariable(length);
  }

  /// Each part of the tensor's axes that holds no tokens gets a variable of its own.
  const Term *atToken(Value tensor, TokenStrides strides) {
    Space space(sizeOf(tensor));
    Affine index = terms.along(kSample, strides.sample) + terms.along(kPosition, strides.position);
    bool nests = llvm::all_of(llvm::seq(rankOf(tensor)),
                              [&](int64_t axis) { return space.addEdge(innerSize(tensor, axis)); });
    for (int variable : {kSample, kPosition})
      if (int64_t stride = index.steps[variable]; stride != 0)
        nests &= space.addEdge(stride) && space.addEdge(stride * terms.sizeOf(variable));
    if (!nests)
      return nullptr;
    int64_t stride = sizeOf(tensor);
    for (int64_t size : space.shape()) {
      stride /= size;
      if (stride == strides.sample || stride == strides.position)
        continue;
      std::optional<int> other = terms.addVariable(size);
      if (!other)
        return nullptr;
      index = index + terms.along(*other, stride);
    }
    std::optional<Point> point = terms.split(index, shapeOf(tensor));
    return point ? terms.at(tensor, *point) : nullptr;
  }

  PositionsAttr finish(const Term *term) {
    int budget = 512;
    FormulaAttr formula = term && (term->variables & ~(1U << kSample | 1U << kPosition)) == 0
                              ? convert(term)
                              : nullptr;
    return formula && isModerate(formula, budget)
               ? PositionsAttr::get(context, terms.sizeOf(kPosition), formula)
               : nullptr;
  }

  static constexpr int kSample = 0, kPosition = 1;
  Terms terms;

private:
  FormulaAttr convert(const Term *term) {
    if (auto found = known.find(term); found != known.end())
      return found->second;
    // One variable beside the sample: the position, or that of a reduction.
    unsigned others = term->variables & ~(1U << kSample);
    FormulaAttr formula = std::popcount(others) > 1 ? nullptr
                          : term->operands.empty()
                              ? convertLeaf(term, others == 0 ? kSample : std::countr_zero(others))
                              : convertOp(term);
    return known[term] = formula;
  }

  FormulaAttr convertLeaf(const Term *term, int variable) {
    int64_t length = variable == kSample ? 1 : terms.sizeOf(variable);
    auto along = [&](TermKind kind, const Affine &index, StringAttr input) -> FormulaAttr {
      if (index.steps[kSample] != 0)
        return {};
      return FormulaAttr::get(context, kind, length, {}, input, index.offset, index.steps[variable],
                              {});
    };
    if (term->kind == Term::Kind::Index)
      return along(TermKind::Position, term->index, {});
    if (term->isPure && (term->variables >> kSample & 1U) == 0) {
      SmallVector<double> table;
      for (Shape at(variable + 1); at.back() < length; ++at.back()) {
        Number number = terms.evaluate(term, at);
        table.push_back(number.real + static_cast<double>(number.integer));
      }
      return tableOf(context, table);
    }
    auto input = term->tensor.getDefiningOp<InputOp>();
    // The runtime computes nothing of a sample whose weight is not 1.
    if (input && input.getSource() == InputSource::SampleWeights)
      return tableOf(context, 1.0);
    if (!input || input.getSource() != InputSource::Data)
      return {};
    Affine index;
    for (auto [axis, size, coordinate] : llvm::enumerate(shapeOf(input), term->point))
      if (input.getBatchAxis() != axis)
        index = index * size + coordinate;
      else if (size != terms.sizeOf(kSample) || coordinate != terms.along(kSample))
        return {};
    return along(TermKind::Read, index, input.getNameAttr());
  }

  FormulaAttr convertOp(const Term *term) {
    using enum TermKind;
    auto x =
        llvm::map_to_vector(term->operands, [&](const Term *operand) { return convert(operand); });
    auto rounded = [&](FormulaAttr value) { return term->isFloat() ? apply(Float, value) : value; };
    switch (term->kind) {
    case Term::Kind::Select:
      return apply(Select, x);
    case Term::Kind::Cast:
      if (term->isBoolean())
        return apply(Ne, {x[0], tableOf(context, 0.0)});
      return term->operands[0]->isFloat() ? nullptr : rounded(x[0]);
    case Term::Kind::Compare: {
      // In the order of `Predicate`.
      constexpr std::array kKinds{Eq, Ne, Lt, Le, Lt, Le};
      bool swaps = static_cast<Predicate>(term->code) >= Predicate::Gt;
      return apply(kKinds[term->code], {x[swaps ? 1 : 0], x[swaps ? 0 : 1]});
    }
    case Term::Kind::Reduce: {
      // A sum of floats would depend on its order.
      if (term->code == static_cast<int>(Reduction::Sum) &&
          (term->isFloat() ||
           term->operands[0]->variables != (term->variables | term->index.variables())))
        return {};
      constexpr std::array kKinds{SumAll, MaxAll, MinAll};
      bool readsPosition = (term->variables & ~(1U << kSample)) != 0;
      return readsPosition ? nullptr : apply(kKinds[term->code], x);
    }
    case Term::Kind::Binary:
      for (auto [own, kind] : {std::pair{BinaryKind::Add, Add},
                               {BinaryKind::Sub, Sub},
                               {BinaryKind::Mul, Mul},
                               {BinaryKind::Max, Max},
                               {BinaryKind::Min, Min}})
        if (term->is(own))
          return rounded(apply(kind, x));
      for (auto [own, kind] :
           {std::pair{BinaryKind::And, Min}, {BinaryKind::Or, Max}, {BinaryKind::Xor, Ne}})
        if (term->is(own) && term->isBoolean())
          return apply(kind, x);
      return {};
    case Term::Kind::Unary:
      return term->code == static_cast<int>(UnaryKind::Copy) ? x[0] : nullptr;
    default:
      return {};
    }
  }

  MLIRContext *context;
  DenseMap<const Term *, FormulaAttr> known;
};

} // namespace

PositionsAttr formulaOfCondition(Value tensor, TokenStrides strides, int64_t samples, bool isZero) {
  FormulaBuilder builder(tensor.getContext(), samples, strides.length);
  const Term *term = builder.atToken(tensor, strides);
  if (!term)
    return {};
  return builder.finish(builder.terms.compare(isZero ? Predicate::Eq : Predicate::Ne, term,
                                              builder.terms.number(term->type, 0)));
}

PositionsAttr formulaOfMask(AttentionOp attention, bool onDiagonal) {
  ScoresAttr scores = attention.getScores();
  FormulaBuilder builder(attention.getContext(), scores.getSamples(), scores.getKeys());
  Terms &terms = builder.terms;
  Affine sample = terms.along(FormulaBuilder::kSample),
         key = terms.along(FormulaBuilder::kPosition);
  Type real = elementOf(attention.getQuery());
  const Term *row = terms.number(real, 0);
  if (Value mask = attention.getMask())
    row = terms.at(
        mask, {sample, Affine(), terms.along(terms.addVariable(shapeOf(mask)[2]).value()), key});
  if (!onDiagonal || !row)
    return builder.finish(row);
  if (scores.getQueries() != scores.getKeys() || scores.getBehind() < 0 || scores.getAhead() < 0)
    return {};
  if (Value segments = attention.getSegments()) {
    Affine afterQueries = key;
    afterQueries.offset += scores.getQueries();
    const Term *ofQuery = terms.at(segments, {sample, key}),
               *ofKey = terms.at(segments, {sample, afterQueries});
    if (!ofQuery || !ofKey)
      return {};
    if (ofQuery != ofKey)
      row = terms.select(terms.compare(Predicate::Eq, ofQuery, ofKey), row,
                         terms.number(real, kHiding));
  }
  return builder.finish(row);
}

PositionsAttr formulaOfLookup(GatherOp gather, int64_t samples) {
  int64_t entries = shapeOf(gather.getTable())[0], length = entries / samples;
  if (gather.getAxis() != 0 || sizeOf(gather.getIndices()) != samples || entries % samples != 0 ||
      length < 2)
    return {};
  FormulaBuilder builder(gather.getContext(), samples, length);
  Terms &terms = builder.terms;
  // As `flat_index` expands: an index that leaves its sample is put outside the table.
  const Term *index = builder.atToken(gather.getIndices(), {samples > 1 ? 1 : 0, 0, length});
  if (!index || index->kind != Term::Kind::Select || index->operands[2]->value() != entries)
    return {};
  const Term *position = index->operands[1];
  if (samples > 1) {
    const Term *start = terms.index(index->type, terms.along(FormulaBuilder::kSample, length));
    if (!position->is(BinaryKind::Add) || position->operands[0] != start)
      return {};
    position = position->operands[1];
  }
  const Term *own = terms.index(index->type, terms.along(FormulaBuilder::kPosition));
  return builder.finish(terms.compare(Predicate::Eq, own, position));
}

PositionsAttr constantFormula(MLIRContext *context, int64_t length, double value) {
  return PositionsAttr::get(context, length, tableOf(context, value));
}

PositionsAttr formulaOfPosition(MLIRContext *context, int64_t length, int64_t position) {
  auto own = FormulaAttr::get(context, TermKind::Position, length, {}, {}, 0, 1, {});
  return PositionsAttr::get(
      context, length, apply(TermKind::Eq, {own, tableOf(context, static_cast<double>(position))}));
}

PositionsAttr conjunctionOf(PositionsAttr x, PositionsAttr y) {
  return x == y ? x
                : PositionsAttr::get(x.getContext(), x.getLength(),
                                     apply(TermKind::Min, {x.getFormula(), y.getFormula()}));
}

bool readsData(PositionsAttr positions) {
  auto interrupt = [](FormulaAttr part) {
    return part.getKind() == TermKind::Read ? WalkResult::interrupt() : WalkResult::advance();
  };
  return positions.walk(interrupt).wasInterrupted();
}

} // namespace gpipe
