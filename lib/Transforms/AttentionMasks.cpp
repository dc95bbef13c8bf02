// A mask's term has a few atoms that depend on the query: bands of distances, and equal segments.
// If one choice of their values shows a key and all others hide it, those are its structure. What
// is left depends on the key alone.

#include "Transforms/AttentionMasks.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::BinaryKind;

/// The distance is that from the last query to the key.
enum MaskVariable : uint8_t { kSample, kHead, kQuery, kKey, kDistance };

bool dependsOn(const Term *term, MaskVariable variable) {
  return (term->variables >> variable & 1U) != 0;
}

bool hasPart(const Term *term, function_ref<bool(const Term *)> test) {
  llvm::SetVector<const Term *> parts;
  parts.insert(term);
  for (size_t next = 0; next < parts.size(); ++next)
    parts.insert_range(parts[next]->operands);
  return llvm::any_of(parts, test);
}

bool isHidingNumber(const Term *term) {
  return term->isFloat() && term->value().value_or(0) <= kHiding;
}

/// The most that `term` adds to a score, if what is not known adds nothing.
double ceilingOf(const Term *term) {
  auto of = [&](int operand) { return ceilingOf(term->operands[operand]); };
  if (term->kind == Term::Kind::Select)
    return std::max(of(1), of(2));
  if (term->is(BinaryKind::Add))
    return of(0) + of(1);
  if (term->is(BinaryKind::Min))
    return std::min(of(0), of(1));
  if (term->is(BinaryKind::Max))
    return std::max(of(0), of(1));
  if (term->is(BinaryKind::Mul))
    for (int side : {0, 1})
      if (double factor = term->operands[side]->value().value_or(0); factor > 0)
        return factor * of(1 - side);
  return term->value().value_or(0);
}

/// Whether it hides only with minus infinity.
bool isTight(const Term *term) {
  if (term->kind == Term::Kind::Select)
    return isTight(term->operands[1]) && isTight(term->operands[2]);
  if (term->is(BinaryKind::Add))
    return llvm::all_of(term->operands, isTight);
  return term->value() == -INFINITY || term->value().value_or(kHiding) > kBlind;
}

} // namespace

MaskFinder::MaskFinder(ArrayRef<int64_t> shape, std::function<bool(Value)> trains)
    : samples(shape[0]), heads(shape[1]), queries(shape[2]), keys(shape[3]),
      trains(std::move(trains)), terms(1U << kQuery | 1U << kKey) {
  for (int64_t size : {samples, heads, queries, keys, queries + keys - 1})
    terms.addVariable(size);
}

/// Null if the tensor's axes cut across the heads.
const Term *MaskFinder::termOf(Value tensor) {
  Affine index = terms.along(kSample, heads * queries * keys) + terms.along(kHead, queries * keys) +
                 terms.along(kQuery, keys) + terms.along(kKey);
  std::optional<Point> point = terms.split(index, nn::shapeOf(tensor));
  return point ? terms.at(tensor, *point) : nullptr;
}

bool MaskFinder::needsGradient(const Term *term) const {
  return hasPart(term, [&](const Term *part) { return part->tensor && trains(part->tensor); });
}

MaskFinder::Addends MaskFinder::separate(const Term *term) {
  const Term *zero = terms.number(term->type, 0);
  if (term->is(BinaryKind::Add)) {
    Addends x = separate(term->operands[0]), y = separate(term->operands[1]);
    return {terms.binary(BinaryKind::Add, x.bias, y.bias),
            terms.binary(BinaryKind::Add, x.mask, y.mask), x.fillsBias || y.fillsBias};
  }
  // Beside what hides a key, its bias would be rounded away.
  for (int arm : {1, 2})
    if (term->kind == Term::Kind::Select && isHidingNumber(term->operands[3 - arm]))
      if (Addends shown = separate(term->operands[arm]); shown.bias != zero) {
        const Term *hiding = term->operands[3 - arm];
        return {shown.bias,
                terms.select(term->operands[0], arm == 1 ? shown.mask : hiding,
                             arm == 1 ? hiding : shown.mask),
                true};
      }
  bool mayHide = hasPart(term, [](const Term *part) {
    // A small mask has folded into one constant.
    auto constant = part->isPure && part->tensor && part->isFloat()
                        ? part->tensor.getDefiningOp<nn::ConstantOp>()
                        : nullptr;
    return isHidingNumber(part) || (constant && llvm::any_of(constant.getValue().getValues<float>(),
                                                             [](float x) { return x <= kHiding; }));
  });
  bool isByKey = !dependsOn(term, kQuery) && !dependsOn(term, kHead);
  return (mayHide || isByKey) && !needsGradient(term) ? Addends{zero, term} : Addends{term, zero};
}

/// Null unless each diagonal of the constant has one value.
const Term *MaskFinder::constantByDistance(const Term *element) {
  if (!element->isPure || element->variables != (1U << kQuery | 1U << kKey))
    return nullptr;
  SmallVector<nn::Number> diagonals(queries + keys - 1);
  for (int64_t query = 0; query < queries; ++query)
    for (int64_t key = 0; key < keys; ++key) {
      nn::Number own = terms.evaluate(element, {0, 0, query, key});
      nn::Number &first = diagonals[key - query + queries - 1];
      if (query == 0 || key == 0)
        first = own;
      else if (nn::evaluate(nn::Predicate::Ne, first, own))
        return nullptr;
    }
  auto type = RankedTensorType::get(std::ssize(diagonals), element->type);
  return terms.element(builder->constant(nn::toAttribute(type, diagonals)),
                       {terms.along(kDistance)});
}

/// The same term over the distance, or null if it needs the query and the key apart.
const Term *MaskFinder::byDistance(const Term *term) {
  Type wide = IntegerType::get(term->type.getContext(), 64);
  auto ofIndex = [&](Affine index, Type type) -> const Term * {
    int64_t step = std::exchange(index.steps[kKey], 0);
    if (std::exchange(index.steps[kQuery], 0) != -step)
      return nullptr;
    return terms.index(type, index + terms.along(kDistance, step) + Affine{-step * (queries - 1)});
  };
  const Term *changed = terms.replace(term, [&](const Term *part) -> const Term * {
    if (part->kind == Term::Kind::Index)
      return ofIndex(part->index, part->type);
    if (part->kind == Term::Kind::Element)
      return constantByDistance(part);
    auto isIndex = [](const Term *x) { return x->kind == Term::Kind::Index; };
    if (part->kind != Term::Kind::Compare || !llvm::all_of(part->operands, isIndex))
      return nullptr;
    const Term *difference = ofIndex(part->operands[0]->index - part->operands[1]->index, wide);
    return difference ? terms.compare(static_cast<nn::Predicate>(part->code), difference,
                                      terms.number(wide, 0))
                      : nullptr;
  });
  return dependsOn(changed, kQuery) || dependsOn(changed, kKey) ? nullptr : changed;
}

std::optional<MaskFinder::Atom> MaskFinder::asBand(const Term *term) {
  const Term *line = term->isPure ? byDistance(term) : nullptr;
  if (!line || line->variables != 1U << kDistance)
    return std::nullopt;
  // Each run of one value, by where it starts.
  SmallVector<std::pair<int64_t, nn::Number>> runs;
  for (int64_t distance = 0; distance < terms.sizeOf(kDistance) && runs.size() < 4; ++distance)
    if (nn::Number own = terms.evaluate(line, {0, 0, 0, 0, distance});
        runs.empty() || nn::evaluate(nn::Predicate::Ne, own, runs.back().second))
      runs.emplace_back(distance, own);
  if (runs.size() > 3 ||
      (runs.size() == 3 && nn::evaluate(nn::Predicate::Ne, runs[0].second, runs[2].second)))
    return std::nullopt;
  Atom atom{term};
  for (size_t run : {0, 1}) {
    auto [first, own] = runs[std::min(run, runs.size() - 1)];
    int64_t end = run + 1 < runs.size() ? runs[run + 1].first : terms.sizeOf(kDistance);
    atom.values[run] = terms.number(term->type, own.real + static_cast<double>(own.integer));
    if (run == 1 || runs.size() < 3)
      atom.bands[run] = {first - (queries - 1), end - queries};
  }
  return atom;
}

/// Returns whether `term` depends on the query through the atoms alone.
bool MaskFinder::findAtoms(const Term *term, SmallVectorImpl<Atom> &atoms) {
  if (!dependsOn(term, kQuery) || llvm::any_of(atoms, [&](auto &x) { return x.term == term; }))
    return true;
  if (std::optional<Atom> band = asBand(term)) {
    atoms.push_back(*band);
    return true;
  }
  if (term->isBoolean() && !dependsOn(term, kHead)) {
    Atom atom{term, {terms.number(term->type, 0), terms.number(term->type, 1)}};
    auto predicate = static_cast<nn::Predicate>(term->code);
    if (!dependsOn(term, kKey)) {
      atom.isFlag = true;
      atom.ofQuery = term;
    } else if (term->kind == Term::Kind::Compare && !term->operands[0]->isFloat() &&
               (predicate == nn::Predicate::Eq || predicate == nn::Predicate::Ne)) {
      int side = dependsOn(term->operands[0], kKey) ? 1 : 0;
      if (!dependsOn(term->operands[side], kKey) && !dependsOn(term->operands[1 - side], kQuery)) {
        atom.ofQuery = term->operands[side];
        atom.ofKey = term->operands[1 - side];
        atom.isInverted = predicate == nn::Predicate::Ne;
      }
    }
    if (atom.ofQuery) {
      atoms.push_back(atom);
      return true;
    }
  }
  return !term->tensor && !term->operands.empty() &&
         llvm::all_of(term->operands, [&](const Term *x) { return findAtoms(x, atoms); });
}

/// For atoms that are bands.
unsigned MaskFinder::choicesAt(ArrayRef<Atom> atoms, int64_t distance) {
  unsigned choices = 0;
  for (auto [number, atom] : llvm::enumerate(atoms))
    if (auto [first, last] = atom.bands[1].value(); distance >= first && distance <= last)
      choices |= 1U << number;
  return choices;
}

/// `choices` has a bit for each atom.
const Term *MaskFinder::assuming(const Term *term, ArrayRef<Atom> atoms, unsigned choices) {
  return terms.replace(term, [&](const Term *part) -> const Term * {
    for (auto [number, atom] : llvm::enumerate(atoms))
      if (atom.term == part)
        return atom.values[choices >> number & 1U];
    return nullptr;
  });
}

std::optional<MaskFinder::Structure> MaskFinder::findStructure(const Term *mask) {
  constexpr size_t kMostAtoms = 5;
  Structure found;
  if (!findAtoms(mask, found.atoms) || found.atoms.size() > kMostAtoms)
    return std::nullopt;
  // A band that has one value everywhere is none.
  for (const Atom &atom : found.atoms)
    if (atom.values[0] == atom.values[1])
      return findStructure(assuming(mask, atom, 0));
  for (unsigned choices = 0; choices < 1U << found.atoms.size(); ++choices) {
    const Term *own = assuming(mask, found.atoms, choices);
    if (ceilingOf(own) <= kHiding) {
      found.hasOneOutside &= !found.outside || found.outside == own;
      found.outside = own;
    } else if (std::exchange(found.inside, own)) {
      return std::nullopt;
    } else {
      found.shown = choices;
    }
  }
  found.hidden = ~found.shown;
  return found.inside ? std::optional(found) : std::nullopt;
}

/// Where all atoms are bands, some of their combinations never occur. This looks at those that do.
void MaskFinder::compareOutsides(const Term *mask, const MaskParts &band, Structure &structure) {
  // By their choices, behind the band and ahead of it.
  std::array<std::map<unsigned, const Term *>, 2> sides;
  for (int64_t distance = 1 - queries; distance < keys; ++distance) {
    unsigned choices = choicesAt(structure.atoms, distance);
    if (auto &side = sides[distance > band.ahead];
        choices != structure.shown && !side.contains(choices))
      side[choices] = assuming(mask, structure.atoms, choices);
  }
  auto &[behind, ahead] = sides;
  structure.barsAhead =
      !behind.empty() && llvm::all_of(ahead, [](auto x) { return x.second->value() == -INFINITY; });
  if (!structure.barsAhead)
    behind.merge(ahead);
  if (behind.empty())
    return;
  std::tie(structure.hidden, structure.outside) = *behind.begin();
  structure.hasOneOutside = llvm::all_equal(llvm::make_second_range(behind));
}

/// Null if the structure is no set of equal segments.
Value MaskFinder::buildSegments(nn::Builder &b, const Structure &structure) {
  Type wide = b.builder.getI64Type();
  Value ofQueries, ofKeys, flags;
  for (auto [number, atom] : llvm::enumerate(structure.atoms)) {
    bool value = (structure.shown >> number & 1U) != 0;
    if (!atom.ofQuery)
      continue;
    Value own = terms.build(b, atom.ofQuery, {kSample, kQuery});
    if (!own || (!atom.isFlag && (ofQueries || value == atom.isInverted)))
      return {};
    if (atom.isFlag) {
      own = b.compare(nn::Predicate::Eq, own, value);
      flags = flags ? b.binary(BinaryKind::And, flags, own) : own;
      continue;
    }
    ofQueries = own;
    if (ofKeys = terms.build(b, atom.ofKey, {kSample, kKey}); !ofKeys)
      return {};
  }

  auto widen = [&](Value ids, int64_t length) {
    return b.broadcast(ids ? b.cast(ids, wide) : b.full({}, wide, 0), {samples, length});
  };
  ofQueries = widen(ofQueries, queries);
  if (flags) // A segment that no key has.
    ofQueries = b.select(flags, ofQueries, b.fullLike(ofQueries, -0x1p62));
  return b.concat({ofQueries, widen(ofKeys, keys)}, 1);
}

/// From [samples, rows, heads, keys], where any but the last may be 1.
Value MaskFinder::buildHeads(nn::Builder &b, Value tensor, int64_t rows) const {
  return b.broadcast(tensor, {samples, rows, heads, nn::shapeOf(tensor).back()});
}

/// Each row is in memory, since the runtime takes no stride along it.
static Value withWholeRows(nn::Builder &b, Value tensor, int64_t length) {
  nn::Shape shape(nn::shapeOf(tensor));
  shape.back() = length;
  tensor = b.broadcast(tensor, shape);
  bool isView =
      nn::isView(tensor.getDefiningOp()) && nn::sizeOf(tensor) <= length * shape[0] * shape[2];
  return isView || nn::uniformValue(tensor) ? b.unary(nn::UnaryKind::Copy, tensor) : tensor;
}

bool MaskFinder::buildBias(nn::Builder &b, const Term *bias, MaskParts &parts) {
  if (bias->value() == 0)
    return true;
  const Term *line = dependsOn(bias, kQuery) ? byDistance(bias) : nullptr;
  parts.isRelative = line != nullptr;
  Value built = line ? terms.build(b, line, {kSample, kQuery, kHead, kDistance})
                     : terms.build(b, bias, {kSample, kHead, kQuery, kKey});
  if (!built)
    return false;
  built = withWholeRows(b, line ? built : b.transpose(built, {0, 2, 1, 3}),
                        line ? terms.sizeOf(kDistance) : keys);
  parts.bias = buildHeads(b, built, line ? 1 : queries);
  return true;
}

/// `kept` is where no step has replaced the score.
std::optional<MaskParts> MaskFinder::build(nn::Builder &b, const Addends &addends,
                                           const Term *kept) {
  std::optional<Structure> structure = findStructure(addends.mask);
  MaskParts parts{.behind = queries - 1, .ahead = keys - 1};
  if (!structure || !buildBias(b, addends.bias, parts))
    return std::nullopt;
  bool hasSegments = false;
  for (auto [number, atom] : llvm::enumerate(structure->atoms)) {
    const auto &band = atom.bands[structure->shown >> number & 1U];
    if (!band && !atom.ofQuery)
      return std::nullopt;
    hasSegments |= !band;
    parts.behind = band ? std::min(parts.behind, -band->first) : parts.behind;
    parts.ahead = band ? std::min(parts.ahead, band->second) : parts.ahead;
  }
  parts.segments = hasSegments ? buildSegments(b, *structure) : Value();
  if (hasSegments && !parts.segments)
    return std::nullopt;

  if (!hasSegments && !structure->hasOneOutside)
    compareOutsides(addends.mask, parts, *structure);
  const Term *hidden = terms.number(addends.mask->type, -INFINITY);
  const Term *inside = structure->inside,
             *outside = structure->outside ? structure->outside : hidden;
  bool mayHide = parts.bias && !parts.isRelative && dependsOn(addends.bias, kQuery);
  bool seesSomeKey =
      !hasSegments && parts.ahead >= 0 && parts.behind >= std::max<int64_t>(queries - keys, 0);
  if (inside->value() == 0 && seesSomeKey && !mayHide) {
    parts.isNeverBlind = !parts.bias;
    return parts;
  }
  parts.leaks = !isTight(inside) || !isTight(outside) ||
                (!structure->hasOneOutside && !isTight(addends.mask));
  if (parts.leaks && !structure->hasOneOutside)
    return std::nullopt;
  if (inside->value() == 0 && !parts.leaks)
    return parts;

  SmallVector<Value> rows;
  for (const Term *row : {inside, outside})
    if (!rows.emplace_back(terms.build(b, row, {kSample, kQuery, kHead, kKey})))
      return std::nullopt;
  nn::Shape shape = nn::broadcastShapes(nn::shapeOf(rows[0]), nn::shapeOf(rows[1])).value();
  shape.back() = keys;
  Value both = b.concat({b.broadcast(rows[0], shape), b.broadcast(rows[1], shape)}, 1);
  parts.mask = buildHeads(b, withWholeRows(b, both, keys), 2);
  if (parts.leaks) {
    // The choices that replace scores may have bands of their own, which one distance decides.
    SmallVector<Atom> own;
    findAtoms(kept, own);
    llvm::erase_if(own, [&](const Atom &atom) { return hasSegments || !atom.bands[1]; });
    auto replaces = [&](unsigned choices, int64_t distance) {
      return assuming(assuming(kept, own, choicesAt(own, distance)), structure->atoms, choices)
                 ->value() != 1;
    };
    bool hasBehind = parts.behind < queries - 1,
         hasAhead = parts.ahead < keys - 1 && !structure->barsAhead;
    bool behind = replaces(structure->hidden, -parts.behind - 1),
         ahead = replaces(structure->hidden, parts.ahead + 1);
    if (hasBehind && hasAhead && behind != ahead)
      return std::nullopt;
    parts.fills = (replaces(structure->shown, parts.ahead) ? GPIPE_FILLS_INSIDE : 0) |
                  ((hasBehind ? behind : ahead) ? GPIPE_FILLS_OUTSIDE : 0) |
                  (structure->barsAhead ? GPIPE_FILLS_AHEAD : 0) |
                  (addends.fillsBias ? GPIPE_FILLS_BIAS : 0);
  }
  return parts;
}

/// One bias for all that the steps do, as [samples, queries, heads, keys].
Value MaskFinder::buildWhole(nn::Builder &b, ArrayRef<MaskStep> steps) const {
  nn::Shape shape{samples, heads, queries, keys};
  // Without its broadcast, so that the sum is no larger than its terms need.
  auto small = [&](Value tensor) {
    if (std::optional<double> uniform = nn::uniformValue(tensor))
      return b.full({1, 1, 1, 1}, nn::elementOf(tensor), *uniform);
    tensor = b.reshape(tensor, shape);
    while (auto broadcast = tensor.getDefiningOp<nn::BroadcastOp>())
      tensor = broadcast.getInput();
    return tensor;
  };
  Value sum = b.full({1, 1, 1, 1}, b.builder.getF32Type(), 0);
  for (const MaskStep &step : steps)
    if (!step.added)
      sum = b.mul(sum, step.factor);
    else if (!step.condition)
      sum = b.add(sum, small(step.added));
    else if (step.keptIf)
      sum = b.select(small(step.condition), sum, small(step.added));
    else
      sum = b.select(small(step.condition), small(step.added), sum);
  return b.transpose(b.broadcast(sum, shape), {0, 2, 1, 3});
}

std::optional<MaskParts> MaskFinder::find(nn::Builder &b, ArrayRef<MaskStep> steps) {
  builder = &b;
  Type real = b.builder.getF32Type(), boolean = b.builder.getI1Type();
  Addends sum{terms.number(real, 0), terms.number(real, 0)};
  const Term *kept = terms.number(boolean, 1);
  bool isSpeltOut = llvm::all_of(steps, [&](const MaskStep &step) {
    for (const Term **part : {&sum.bias, &sum.mask})
      *part = terms.binary(BinaryKind::Mul, *part, terms.number(real, step.factor));
    const Term *added = step.added ? termOf(step.added) : terms.number(real, 0);
    const Term *condition = step.condition ? termOf(step.condition) : kept;
    if (!added || !condition)
      return false;
    if (step.condition) {
      auto choose = [&](const Term *old, const Term *other) {
        return terms.select(condition, step.keptIf ? old : other, step.keptIf ? other : old);
      };
      sum = {sum.bias, choose(sum.mask, added), sum.bias->value() != 0};
      kept = choose(kept, terms.number(boolean, 0));
      return true;
    }
    Addends own = separate(added);
    sum = {terms.binary(BinaryKind::Add, sum.bias, own.bias),
           terms.binary(BinaryKind::Add, sum.mask, own.mask), sum.fillsBias || own.fillsBias};
    return true;
  });
  if (isSpeltOut) {
    auto [entry, isNew] = known.try_emplace({sum.bias, sum.mask, kept});
    if (isNew)
      entry->second = build(b, sum, kept);
    if (entry->second)
      return entry->second;
  }
  bool replaces = llvm::any_of(steps, [](const MaskStep &step) { return step.condition; });
  auto mayHide = [&](const MaskStep &step) {
    const Term *added = step.added && !step.condition ? termOf(step.added) : terms.number(real, 0);
    return !added || separate(added).mask->value() != 0;
  };
  if (replaces && llvm::any_of(steps, mayHide))
    return std::nullopt;
  return MaskParts{.bias = buildWhole(b, steps),
                   .behind = queries - 1,
                   .ahead = keys - 1,
                   .fills = replaces ? GPIPE_FILLS_INSIDE : 0};
}

} // namespace gpipe
