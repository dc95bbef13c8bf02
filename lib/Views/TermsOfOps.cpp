// From tensors to terms, and back.

#include "Views/Terms.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace gpipe {

using nn::shapeOf;

static unsigned variablesOf(const Point &point) {
  unsigned bits = 0;
  for (const Affine &coordinate : point)
    bits |= coordinate.variables();
  return bits;
}

std::optional<Point> Terms::beneathView(Operation *view, const Point &point) const {
  ArrayRef<int64_t> from = shapeOf(view->getOperand(0)), to = shapeOf(view->getResult(0));
  Point beneath(from.size());
  if (!isa<nn::ReshapeOp>(view)) {
    for (auto [axis, coordinate] : llvm::enumerate(point))
      if (auto transpose = dyn_cast<nn::TransposeOp>(view))
        beneath[transpose.getPermutation()[axis]] = coordinate;
      else if (auto slice = dyn_cast<nn::SliceOp>(view))
        beneath[axis] = coordinate * slice.getSteps()[axis] + Affine{slice.getStarts()[axis]};
      else if (from[axis] > 1)
        beneath[axis] = coordinate;
    return beneath;
  }
  // Each group of axes is treated apart, so one that is kept may have a coordinate outside it.
  for (size_t i = 0, o = 0; i < from.size() && o < to.size();) {
    if (from[i] == 1 || to[o] == 1) {
      ++(from[i] == 1 ? i : o);
      continue;
    }
    size_t first = i;
    Affine index = point[o];
    for (int64_t read = from[i++], written = to[o++]; read != written;)
      if (read < written) {
        read *= from[i++];
      } else {
        index = index * to[o] + (to[o] > 1 ? point[o] : Affine());
        written *= to[o++];
      }
    std::optional<Point> group =
        i == first + 1 ? Point{index} : split(index, from.slice(first, i - first));
    if (!group)
      return std::nullopt;
    llvm::copy(*group, beneath.begin() + first);
  }
  return beneath;
}

/// Shape arithmetic folds into constants, which hide the positions that they were made from.
const Term *Terms::fitConstant(Value constant, Point point) {
  constexpr int64_t kMostPoints = 1 << 16;
  unsigned varying = variablesOf(point);
  nn::Shape counts(sizes), values(sizes.size());
  for (auto [variable, count] : llvm::enumerate(counts))
    count = (varying >> variable & 1U) != 0 ? count : 1;
  if (std::popcount(varying) > 1 && nn::product(counts) > kMostPoints)
    return element(constant, point);

  auto read = [&] {
    nn::Number number = numberAt(constant, point, values);
    return number.integer + std::bit_cast<int32_t>(number.real);
  };
  nn::Number first = numberAt(constant, point, values);
  Affine fit{read()};
  for (auto [value, step] : llvm::zip(values, fit.steps)) {
    llvm::SaveAndRestore next(value, int64_t{1});
    step = (Affine{read()} - Affine{fit.offset}).offset;
  }
  bool fits = llvm::all_of(fit.steps, llvm::isInt<28>) && llvm::isInt<31>(fit.offset);
  unsigned matters = 0;
  for (int64_t flat = 0; flat < nn::product(counts); ++flat) {
    int64_t rest = flat, expected = fit.offset;
    for (auto [value, count, step] : llvm::zip(values, counts, fit.steps)) {
      value = rest % count;
      rest /= count;
      expected += fits ? value * step : 0;
    }
    int64_t own = read();
    fits &= own == expected;
    for (auto [variable, value] : llvm::enumerate(values)) {
      llvm::SaveAndRestore start(value, int64_t{0});
      matters |= (varying >> variable & 1U) != 0 && read() != own ? 1U << variable : 0;
    }
  }
  Type type = nn::elementOf(constant);
  if (matters == 0)
    return intern({.kind = Term::Kind::Number, .type = type, .number = first});
  if (fits && type.isInteger() && !type.isInteger(1))
    return index(type, fit);
  for (Affine &coordinate : point)
    for (auto [variable, step] : llvm::enumerate(coordinate.steps))
      step = (matters >> variable & 1U) != 0 ? step : 0;
  return element(constant, point);
}

/// The element of `part` where `point` lies in it, and `otherwise` elsewhere. Null is for nowhere.
const Term *Terms::inPart(Value part, const Point &point, ArrayRef<int64_t> before,
                          const Term *otherwise) {
  Type position = IntegerType::get(part.getContext(), 64);
  const Term *inside = number(IntegerType::get(part.getContext(), 1), 1);
  Point own = point;
  for (auto [coordinate, start, size] : llvm::zip_equal(own, before, shapeOf(part))) {
    coordinate.offset -= start;
    for (auto [predicate, bound] :
         {std::pair{nn::Predicate::Ge, int64_t{0}}, {nn::Predicate::Lt, size}})
      inside = binary(nn::BinaryKind::And, inside,
                      compare(predicate, index(position, coordinate), index(position, {bound})));
  }
  if (inside->value() == 0)
    return otherwise;
  return otherwise ? select(inside, at(part, own), otherwise) : at(part, own);
}

const Term *Terms::expandDeeply(Operation *op, const Point &point) {
  Type type = nn::elementOf(op->getResult(0));
  return TypeSwitch<Operation *, const Term *>(op)
      .Case([&](nn::PadOp pad) {
        return inPart(pad.getInput(), point, pad.getBefore(), number(type, 0));
      })
      .Case([&](nn::ConcatOp concat) {
        const Term *term = nullptr;
        nn::Shape before(point.size());
        for (Value input : concat.getInputs()) {
          term = inPart(input, point, before, term);
          before[concat.getAxis()] += shapeOf(input)[concat.getAxis()];
        }
        return term;
      })
      .Case([&](nn::GatherOp gather) {
        auto axis = static_cast<int>(gather.getAxis());
        Point inTable = point;
        auto *first = inTable.begin() + axis, *end = first + nn::rankOf(gather.getIndices());
        const Term *entry = at(gather.getIndices(), Point(first, end));
        Affine &coordinate = *inTable.insert(inTable.erase(first, end), Affine());
        Affine known =
            entry->kind == Term::Kind::Index ? entry->index : Affine{entry->number.integer};
        if (entry->kind <= Term::Kind::Index && isWithin(known, shapeOf(gather.getTable())[axis])) {
          coordinate = known;
          return at(gather.getTable(), inTable);
        }
        return intern({Term::Kind::Entry,
                       type,
                       axis,
                       {},
                       {},
                       gather.getTable(),
                       inTable,
                       {entry},
                       0,
                       false,
                       op->getLoc()});
      })
      .Case([&](nn::ReduceOp reduce) -> const Term * {
        Point inInput = point;
        Affine reduced;
        for (auto [coordinate, from, to] :
             llvm::zip_equal(inInput, shapeOf(reduce.getInput()), shapeOf(reduce))) {
          if (from == to)
            continue;
          std::optional<int> variable = reduced == Affine() ? addVariable(from) : std::nullopt;
          if (!variable)
            return nullptr;
          coordinate = reduced = along(*variable);
        }
        return intern({Term::Kind::Reduce,
                       type,
                       static_cast<int>(reduce.getKind()),
                       {},
                       reduced,
                       {},
                       {},
                       {at(reduce.getInput(), inInput)}});
      })
      .Default([](Operation *) { return nullptr; });
}

const Term *Terms::expand(Operation *op, const Point &point) {
  Value result = op->getResult(0);
  if (isa<nn::ConstantOp>(op))
    return fitConstant(result, nn::uniformValue(result) ? Point(point.size()) : point);
  if (isa<nn::IotaOp>(op))
    return index(nn::elementOf(result), point.front());
  if (nn::isView(op)) {
    std::optional<Point> beneath = beneathView(op, point);
    return beneath ? at(op->getOperand(0), *beneath) : nullptr;
  }
  // More than any mask has. A running sum, which has many more, stays an element.
  constexpr int kMostOps = 256, kDeepest = 96;
  if (++expanded > kMostOps || depth > kDeepest)
    return nullptr;
  if (!nn::isElementwise(op) || isa<nn::RandomOp>(op))
    return (variablesOf(point) & deepWith) == deepWith ? expandDeeply(op, point) : nullptr;

  Term term{.kind = isa<nn::SelectOp>(op) ? Term::Kind::Select : Term::Kind::Cast,
            .type = nn::elementOf(result),
            .location = op->getLoc()};
  auto setKind = [&](Term::Kind kind, auto code) {
    term.kind = kind;
    term.code = static_cast<int>(code);
  };
  TypeSwitch<Operation *>(op)
      .Case([&](nn::UnaryOp own) { setKind(Term::Kind::Unary, own.getKind()); })
      .Case([&](nn::BinaryOp own) { setKind(Term::Kind::Binary, own.getKind()); })
      .Case([&](nn::CompareOp own) { setKind(Term::Kind::Compare, own.getPredicate()); });
  for (Value operand : op->getOperands())
    term.operands.push_back(at(operand, point));
  return fold(std::move(term));
}

const Term *Terms::at(Value tensor, const Point &point) {
  const Term *plain = element(tensor, point);
  if (auto known = expansions.find(plain); known != expansions.end())
    return known->second;
  expanded = depth == 0 ? 0 : expanded;
  llvm::SaveAndRestore deeper(depth, depth + 1);
  const Term *term = nn::sizeOf(tensor) > 0 ? expand(tensor.getDefiningOp(), point) : nullptr;
  return expansions[plain] = term ? term : plain;
}

Value Terms::buildElement(nn::Builder &b, Value tensor, const Point &point,
                          ArrayRef<int> variables) const {
  // Each axis is sliced to the variables that run along it, the one with the longest step first.
  SmallVector<int> order;
  for (auto [axis, coordinate] : llvm::enumerate(point)) {
    auto own = llvm::filter_to_vector(variables, [&](int x) { return coordinate.steps[x] != 0; });
    llvm::sort(own, [&](int x, int y) { return coordinate.steps[x] > coordinate.steps[y]; });
    int64_t step = own.empty() ? 1 : coordinate.steps[own.back()], count = 1;
    for (int variable : llvm::reverse(own)) {
      if (coordinate.steps[variable] != step * count || llvm::is_contained(order, variable))
        return {};
      count *= sizes[variable];
    }
    if (!isWithin(coordinate, shapeOf(tensor)[axis]))
      return {};
    tensor = b.slice(tensor, static_cast<int64_t>(axis), coordinate.offset, count, step);
    order.append(own);
  }
  nn::Shape permutation, shape;
  for (int variable : variables) {
    bool varies = llvm::is_contained(order, variable);
    shape.push_back(varies ? sizes[variable] : 1);
    if (varies)
      permutation.push_back(llvm::find(order, variable) - order.begin());
  }
  tensor = b.reshape(tensor, llvm::map_to_vector(order, [&](int x) { return sizes[x]; }));
  return b.reshape(b.transpose(tensor, permutation), shape);
}

Value Terms::buildAnew(nn::Builder &b, const Term *term, ArrayRef<int> variables) {
  nn::Shape shape(variables.size(), 1);
  SmallVector<Value> x;
  for (const Term *operand : term->operands)
    if (term->kind == Term::Kind::Reduce || !x.emplace_back(build(b, operand, variables)))
      return {};
  llvm::SaveAndRestore located(b.location, term->location ? Location(term->location) : b.location);
  switch (term->kind) {
  case Term::Kind::Number:
    return b.constant(nn::toAttribute(RankedTensorType::get(shape, term->type), term->number));
  case Term::Kind::Index: {
    Value sum = b.full(shape, term->type, static_cast<double>(term->index.offset));
    for (auto [axis, variable] : llvm::enumerate(variables))
      if (auto step = static_cast<double>(term->index.steps[variable]); step != 0) {
        llvm::SaveAndRestore whole(shape[axis], sizes[variable]);
        sum = b.add(sum, b.mul(b.positions(shape, static_cast<int64_t>(axis), term->type), step));
      }
    return sum;
  }
  case Term::Kind::Element:
    return buildElement(b, term->tensor, term->point, variables);
  case Term::Kind::Entry: {
    Point point = term->point;
    auto *place = point.erase(point.begin() + term->code);
    for (auto [variable, size] : llvm::zip_equal(variables, shapeOf(x[0])))
      place = point.insert(place, size > 1 ? along(variable) : Affine()) + 1;
    return buildElement(b, b.gather(term->tensor, x[0], term->code), point, variables);
  }
  case Term::Kind::Unary:
    return b.unary(static_cast<nn::UnaryKind>(term->code), x[0]);
  case Term::Kind::Binary:
    return b.binary(static_cast<nn::BinaryKind>(term->code), x[0], x[1]);
  case Term::Kind::Compare:
    return b.compare(static_cast<nn::Predicate>(term->code), x[0], x[1]);
  case Term::Kind::Select:
    return b.select(x[0], x[1], x[2]);
  default:
    return b.cast(x[0], term->type);
  }
}

Value Terms::build(nn::Builder &b, const Term *term, ArrayRef<int> variables) {
  auto [entry, isNew] = built.try_emplace({term, variables.vec()});
  if (isNew)
    entry->second = buildAnew(b, term, variables);
  return entry->second;
}

} // namespace gpipe
