// Makes and folds terms.

#include "Views/Terms.h"

#include <bit>

using namespace mlir;

namespace gpipe {

using nn::BinaryKind;
using nn::Predicate;

// Sums and products wrap, as the model's own would.
Affine Affine::operator+(Affine other) const {
  auto add = [](int64_t &sum, uint64_t term) { sum = static_cast<int64_t>(sum + term); };
  add(other.offset, offset);
  for (auto [sum, step] : llvm::zip(other.steps, steps))
    add(sum, step);
  return other;
}

Affine Affine::operator*(int64_t factor) const {
  auto times = [&](uint64_t x) { return static_cast<int64_t>(x * factor); };
  Affine product{times(offset)};
  llvm::transform(steps, product.steps.begin(), times);
  return product;
}

unsigned Affine::variables() const {
  unsigned bits = 0;
  for (auto [variable, step] : llvm::enumerate(steps))
    bits |= step != 0 ? 1U << variable : 0;
  return bits;
}

std::optional<double> Term::value() const {
  if (kind != Kind::Number)
    return std::nullopt;
  return isFloat() ? number.real : static_cast<double>(number.integer);
}

std::optional<int> Terms::addVariable(int64_t size) {
  if (sizes.size() == Affine::kMostVariables)
    return std::nullopt;
  sizes.push_back(size);
  return static_cast<int>(sizes.size()) - 1;
}

Affine Terms::along(int variable, int64_t step) const {
  Affine index;
  index.steps[variable] = sizes[variable] > 1 ? step : 0;
  return index;
}

std::pair<int64_t, int64_t> Terms::rangeOf(const Affine &index) const {
  int64_t low = index.offset, high = low;
  for (auto [size, step] : llvm::zip(sizes, index.steps))
    (step < 0 ? low : high) += (size - 1) * step;
  return {low, high};
}

bool Terms::isWithin(const Affine &index, int64_t size) const {
  auto [low, high] = rangeOf(index);
  return low >= 0 && high < size;
}

std::optional<Point> Terms::split(const Affine &index, ArrayRef<int64_t> shape) const {
  if (!isWithin(index, nn::product(shape)))
    return std::nullopt;
  Point point;
  Affine rest = index;
  for (auto [axis, size] : llvm::enumerate(shape)) {
    int64_t inner = nn::product(shape.drop_front(axis + 1));
    Affine &coordinate = point.emplace_back(Affine{rest.offset / inner});
    for (auto [own, step] : llvm::zip(coordinate.steps, rest.steps))
      own = step % inner == 0 ? step / inner : 0;
    rest = rest - coordinate * inner;
    if (!isWithin(coordinate, size) || !isWithin(rest, inner))
      return std::nullopt;
  }
  return point;
}

const Term *Terms::intern(Term term) {
  auto address = [](const void *pointer) { return reinterpret_cast<intptr_t>(pointer); };
  std::vector<int64_t> key{static_cast<int>(term.kind),
                           address(term.type.getAsOpaquePointer()),
                           term.code,
                           term.number.integer,
                           std::bit_cast<int32_t>(term.number.real),
                           address(term.tensor.getAsOpaquePointer())};
  auto add = [&](const Affine &index) {
    key.push_back(index.offset);
    llvm::append_range(key, index.steps);
    term.variables |= index.variables();
  };
  term.variables = 0;
  term.isPure = !term.tensor ||
                (term.kind == Term::Kind::Element && term.tensor.getDefiningOp<nn::ConstantOp>());
  add(term.index);
  llvm::for_each(term.point, add);
  for (const Term *operand : term.operands) {
    key.push_back(address(operand));
    term.variables |= operand->variables;
    term.isPure &= operand->isPure;
  }
  if (term.kind == Term::Kind::Reduce) {
    term.variables &= ~term.index.variables();
    term.isPure = false;
  }
  return &terms.try_emplace(std::move(key), std::move(term)).first->second;
}

const Term *Terms::number(Type type, double value) {
  Term term{Term::Kind::Number, type};
  if (term.isFloat())
    term.number.real = static_cast<float>(value);
  else
    term.number.integer = static_cast<int64_t>(value);
  return intern(term);
}

const Term *Terms::index(Type type, const Affine &value) {
  if (value.variables() == 0)
    return intern({.kind = Term::Kind::Number, .type = type, .number = {value.offset}});
  return intern({.kind = Term::Kind::Index, .type = type, .index = value});
}

const Term *Terms::element(Value tensor, Point point) {
  return intern({.kind = Term::Kind::Element,
                 .type = nn::elementOf(tensor),
                 .tensor = tensor,
                 .point = std::move(point)});
}

const Term *Terms::binary(BinaryKind kind, const Term *x, const Term *y) {
  return fold({Term::Kind::Binary, x->type, static_cast<int>(kind), {}, {}, {}, {}, {x, y}});
}

const Term *Terms::compare(Predicate predicate, const Term *x, const Term *y) {
  Type boolean = IntegerType::get(x->type.getContext(), 1);
  return fold({Term::Kind::Compare, boolean, static_cast<int>(predicate), {}, {}, {}, {}, {x, y}});
}

const Term *Terms::select(const Term *condition, const Term *x, const Term *y) {
  return fold({.kind = Term::Kind::Select, .type = x->type, .operands = {condition, x, y}});
}

/// Nothing for what is too large to be a position, so that no range overflows.
static std::optional<Affine> asIndex(const Term *term) {
  if (term->isFloat() || term->isBoolean() ||
      (term->kind != Term::Kind::Number && term->kind != Term::Kind::Index))
    return std::nullopt;
  Affine index = term->kind == Term::Kind::Index ? term->index : Affine{term->number.integer};
  bool isSmall = llvm::isInt<31>(index.offset) && llvm::all_of(index.steps, llvm::isInt<28>);
  return isSmall ? std::optional(index) : std::nullopt;
}

const Term *Terms::foldIndices(const Term &term) {
  std::optional<Affine> x = asIndex(term.operands.front()), y = asIndex(term.operands.back());
  if (!x || !y)
    return nullptr;
  if (term.kind == Term::Kind::Compare) {
    auto [low, high] = rangeOf(*x - *y);
    auto holdsAt = [&](int64_t difference) {
      return nn::evaluate(static_cast<Predicate>(term.code), {difference}, {});
    };
    bool isFixed =
        holdsAt(low) == holdsAt(high) && holdsAt(low) == holdsAt(std::clamp<int64_t>(0, low, high));
    return isFixed ? number(term.type, holdsAt(low)) : nullptr;
  }
  std::optional<Affine> result;
  if (term.is(BinaryKind::Add) || term.is(BinaryKind::Sub))
    result = term.is(BinaryKind::Add) ? *x + *y : *x - *y;
  else if (term.is(BinaryKind::Mul) && (x->variables() == 0 || y->variables() == 0))
    result = x->variables() == 0 ? *y * x->offset : *x * y->offset;
  else if (term.kind == Term::Kind::Cast && !term.isFloat() && !term.isBoolean())
    result = x;
  if (!result || !llvm::all_of(result->steps, llvm::isInt<28>))
    return nullptr;
  auto [low, high] = rangeOf(*result);
  return llvm::isInt<32>(low) && llvm::isInt<32>(high) ? index(term.type, *result) : nullptr;
}

const Term *Terms::foldNeutral(const Term &term) {
  for (int side : {1, 0}) {
    const Term *known = term.operands[side], *other = term.operands[1 - side];
    std::optional<double> value = known->value();
    if (!value)
      continue;
    if (term.isBoolean() && (term.is(BinaryKind::And) || term.is(BinaryKind::Or)))
      return (*value != 0) == term.is(BinaryKind::And) ? other : known;
    if ((term.is(BinaryKind::Add) && value == 0) || (term.is(BinaryKind::Mul) && value == 1))
      return other;
    // Only a float can be infinite.
    bool isFinite = !other->isFloat() || other->kind == Term::Kind::Cast;
    if ((term.is(BinaryKind::Mul) && value == 0 && isFinite))
      return known;
  }
  return nullptr;
}

const Term *Terms::fold(Term term) {
  if (term.kind == Term::Kind::Select) {
    if (std::optional<double> condition = term.operands[0]->value())
      return term.operands[*condition != 0 ? 1 : 2];
    return term.operands[1] == term.operands[2] ? term.operands[1] : intern(std::move(term));
  }
  if (term.kind == Term::Kind::Entry || term.kind == Term::Kind::Reduce)
    return intern(std::move(term));
  if (llvm::all_of(term.operands, [](const Term *x) { return x->kind == Term::Kind::Number; })) {
    auto type = RankedTensorType::get({}, term.type);
    return intern({.kind = Term::Kind::Number,
                   .type = term.type,
                   .number = nn::toNumbers(nn::toAttribute(type, evaluate(&term, {}))).front()});
  }
  const Term *folded = foldIndices(term);
  if (!folded && term.kind == Term::Kind::Binary)
    folded = foldNeutral(term);
  return folded ? folded : intern(std::move(term));
}

const Term *Terms::replace(const Term *term, function_ref<const Term *(const Term *)> change) {
  DenseMap<const Term *, const Term *> known;
  auto visit = [&](auto &self, const Term *part) -> const Term * {
    if (const Term *done = known.lookup(part))
      return done;
    const Term *result = change(part);
    if (!result) {
      Term copy = *part;
      for (const Term *&operand : copy.operands)
        operand = self(self, operand);
      result = copy.operands == part->operands ? part : fold(std::move(copy));
    }
    return known[part] = result;
  };
  return visit(visit, term);
}

static int64_t valueOf(const Affine &index, ArrayRef<int64_t> values) {
  int64_t sum = index.offset;
  for (auto [step, value] : llvm::zip(index.steps, values))
    sum += step * value;
  return sum;
}

/// A coordinate can be outside only where a pad leaves the element unread.
nn::Number Terms::numberAt(Value constant, const Point &point, ArrayRef<int64_t> values) {
  SmallVector<nn::Number> &numbers = constants[constant];
  if (numbers.empty())
    numbers =
        nn::toNumbers(cast<DenseElementsAttr>(constant.getDefiningOp<nn::ConstantOp>().getValue()));
  int64_t flat = 0;
  for (auto [size, coordinate] : llvm::zip_equal(nn::shapeOf(constant), point))
    flat = flat * size + std::clamp<int64_t>(valueOf(coordinate, values), 0, size - 1);
  return numbers[flat % std::ssize(numbers)];
}

nn::Number Terms::evaluate(const Term *term, ArrayRef<int64_t> values) {
  auto x = [&](int operand) { return evaluate(term->operands[operand], values); };
  switch (term->kind) {
  case Term::Kind::Number:
    return term->number;
  case Term::Kind::Index:
    return {valueOf(term->index, values)};
  case Term::Kind::Element:
    return numberAt(term->tensor, term->point, values);
  case Term::Kind::Unary:
    return nn::evaluate(static_cast<nn::UnaryKind>(term->code), x(0));
  case Term::Kind::Binary:
    return nn::evaluate(static_cast<BinaryKind>(term->code), x(0), x(1));
  case Term::Kind::Compare:
    return {nn::evaluate(static_cast<Predicate>(term->code), x(0), x(1))};
  case Term::Kind::Select:
    return x(x(0).integer != 0 ? 1 : 2);
  case Term::Kind::Cast:
    return nn::convert(x(0), term->operands[0]->type, term->type);
  default:
    llvm_unreachable("the term is not pure");
  }
}

} // namespace gpipe
