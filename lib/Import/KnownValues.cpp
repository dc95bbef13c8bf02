#include "Import/KnownValues.h"

#include "Import/Types.h"
#include "formats/Error.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;
using Elements = KnownValues::Elements;

constexpr int64_t kMostElements = 1 << 22;
constexpr int kDeepest = 256;

Elements elementsOf(DenseElementsAttr constant) {
  SmallVector<Number> numbers = toNumbers(constant);
  return constant.isSplat() ? Elements(constant.getNumElements(), numbers.front())
                            : Elements(numbers.begin(), numbers.end());
}

Number evaluateAt(Operation *op, ArrayRef<const Elements *> inputs, int64_t index) {
  auto x = [&](int operand) { return (*inputs[operand])[index]; };
  return TypeSwitch<Operation *, Number>(op)
      .Case([&](UnaryOp unary) { return evaluate(unary.getKind(), x(0)); })
      .Case([&](BinaryOp binary) { return evaluate(binary.getKind(), x(0), x(1)); })
      .Case([&](CompareOp compare) { return Number{evaluate(compare.getPredicate(), x(0), x(1))}; })
      .Case([&](SelectOp) { return x(0).integer ? x(1) : x(2); })
      .Case(
          [&](CastOp cast) { return convert(x(0), elementOf(cast.getInput()), elementOf(cast)); });
}

/// The index in its input of the element at `index` of a view.
int64_t indexInInput(Operation *view, int64_t index) {
  if (isa<ReshapeOp>(view))
    return index;
  Value input = view->getOperand(0);
  int64_t source = 0;
  for (int64_t axis = rankOf(input) - 1; axis >= 0; --axis) {
    int64_t size = shapeOf(view->getResult(0))[axis], position = index % size, from = axis;
    index /= size;
    if (auto transpose = dyn_cast<TransposeOp>(view))
      from = transpose.getPermutation()[axis];
    if (auto slice = dyn_cast<SliceOp>(view))
      position = slice.getStarts()[axis] + position * slice.getSteps()[axis];
    source += position % shapeOf(input)[from] * innerSize(input, from);
  }
  return source;
}

Elements concatenate(ConcatOp concat, ArrayRef<const Elements *> inputs) {
  int64_t rows = product(shapeOf(concat).take_front(concat.getAxis()));
  Elements all;
  for (int64_t row = 0; row < rows; ++row)
    for (const Elements *input : inputs) {
      size_t length = input->size() / rows;
      llvm::append_range(all, ArrayRef(*input).slice(row * length, length));
    }
  return all;
}

Elements padOrReduce(Operation *op, const Elements &input) {
  auto reduce = dyn_cast<ReduceOp>(op);
  Value from = op->getOperand(0), to = op->getResult(0);
  Elements all(sizeOf(to), reduce ? identityOf(reduce.getKind(), elementOf(to)) : Number{});
  for (auto [index, number] : llvm::enumerate(input)) {
    int64_t target = 0;
    for (auto [axis, size] : llvm::enumerate(shapeOf(to))) {
      int64_t position = index / innerSize(from, axis) % shapeOf(from)[axis];
      target =
          target * size + (reduce ? position % size : position + cast<PadOp>(op).getBefore()[axis]);
    }
    all[target] = reduce ? evaluate(combinerOf(reduce.getKind()), all[target], number) : number;
  }
  for (Number &number : all)
    number = isFloat(to) ? Number{.real = number.real} : Number{number.integer};
  return all;
}

std::optional<int64_t> entryAt(Number index, int64_t entries) {
  if (index.integer < -entries || index.integer >= entries)
    return std::nullopt;
  return index.integer < 0 ? index.integer + entries : index.integer;
}

std::optional<Elements> lookUp(GatherOp gather, ArrayRef<Number> table, const Elements &indices) {
  int64_t entries = shapeOf(gather.getTable())[gather.getAxis()];
  int64_t width = innerSize(gather.getTable(), gather.getAxis());
  Elements all;
  for (; !table.empty(); table = table.drop_front(entries * width))
    for (Number index : indices) {
      std::optional<int64_t> entry = entryAt(index, entries);
      if (!entry)
        return std::nullopt;
      llvm::append_range(all, table.slice(*entry * width, width));
    }
  return all;
}

std::optional<Elements> flatten(FlatIndexOp flat, ArrayRef<const Elements *> coordinates) {
  Elements all(sizeOf(flat));
  for (auto [numbers, size] : llvm::zip_equal(coordinates, flat.getShape()))
    for (auto [total, number] : llvm::zip_equal(all, *numbers)) {
      std::optional<int64_t> entry = entryAt(number, size);
      if (!entry)
        return std::nullopt;
      total.integer = total.integer * size + *entry;
    }
  return all;
}

} // namespace

const Elements *KnownValues::of(Value tensor, int depth) {
  if (!known.contains(tensor)) {
    std::optional<Elements> elements;
    if (depth < kDeepest && sizeOf(tensor) <= kMostElements)
      elements = compute(tensor.getDefiningOp(), depth);
    known[tensor] = elements ? std::make_unique<Elements>(std::move(*elements)) : nullptr;
  }
  return known[tensor].get();
}

std::optional<Elements> KnownValues::read(WeightOp weight) const {
  if (!file || (trains && weight.getRole() == WeightRole::Trained))
    return std::nullopt;
  try {
    return elementsOf(toConstant(weight.getContext(), file->read(weight.getName().str())));
  } catch (const Error &) {
    return std::nullopt; // A model can be planned without its external data.
  }
}

std::optional<Elements> KnownValues::compute(Operation *op, int depth) {
  if (auto constant = dyn_cast<ConstantOp>(op))
    return elementsOf(cast<DenseElementsAttr>(constant.getValue()));
  if (auto weight = dyn_cast<WeightOp>(op))
    return read(weight);
  if (!isElementwise(op) && !isView(op) &&
      !isa<IotaOp, ConcatOp, PadOp, ReduceOp, GatherOp, FlatIndexOp>(op))
    return std::nullopt;
  SmallVector<const Elements *> inputs;
  for (Value operand : op->getOperands())
    if (!inputs.emplace_back(of(operand, depth + 1)))
      return std::nullopt;
  if (auto concat = dyn_cast<ConcatOp>(op))
    return concatenate(concat, inputs);
  if (isa<PadOp, ReduceOp>(op))
    return padOrReduce(op, *inputs[0]);
  if (auto gather = dyn_cast<GatherOp>(op))
    return lookUp(gather, *inputs[0], *inputs[1]);
  if (auto flat = dyn_cast<FlatIndexOp>(op))
    return flatten(flat, inputs);

  Elements elements(sizeOf(op->getResult(0)));
  bool isReal = isFloat(op->getResult(0));
  for (int64_t index = 0; index < std::ssize(elements); ++index) {
    Number number{index};
    if (!isa<IotaOp>(op))
      number = isView(op) ? (*inputs[0])[indexInInput(op, index)] : evaluateAt(op, inputs, index);
    // Comparisons need zero in the unused half.
    elements[index] = isReal ? Number{.real = number.real} : Number{number.integer};
  }
  return elements;
}

} // namespace gpipe
