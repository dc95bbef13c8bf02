#include "Views/Layout.h"

using namespace mlir;

namespace gpipe {

Layout::Layout(int64_t offset, ArrayRef<Run> unmerged) : offset(offset) {
  for (Run run : unmerged) {
    if (run.size == 1)
      continue;
    if (!runs.empty() && runs.back().stride == run.size * run.stride)
      runs.back() = {runs.back().size * run.size, run.stride};
    else
      runs.push_back(run);
  }
}

Layout Layout::join(int64_t offset, ArrayRef<Runs> axes) {
  Runs all;
  for (const Runs &axis : axes)
    llvm::append_range(all, axis);
  return {offset, all};
}

Layout Layout::repeatEach(int64_t times) const { return join(offset, {runs, {Run{times, 0}}}); }

std::optional<SmallVector<Runs>> Layout::splitInto(ArrayRef<int64_t> shape) const {
  SmallVector<Runs> axes(shape.size());
  Runs rest = runs;
  for (auto [axis, length] : llvm::zip(llvm::reverse(axes), llvm::reverse(shape))) {
    for (int64_t missing = length; missing > 1;) {
      Run &inner = rest.back();
      int64_t taken = std::min(missing, inner.size);
      if (std::max(missing, inner.size) % taken != 0)
        return std::nullopt;
      axis.insert(axis.begin(), {taken, inner.stride});
      missing /= taken;
      inner = {inner.size / taken, inner.stride * taken};
      if (inner.size == 1)
        rest.pop_back();
    }
  }
  return axes;
}

nn::Shape Layout::stridesOver(ArrayRef<int64_t> space) const {
  return llvm::map_to_vector(splitInto(space).value(), [](const Runs &axis) -> int64_t {
    return axis.empty() ? 0 : axis.front().stride;
  });
}

bool Space::addEdge(int64_t elements) {
  auto *next = llvm::lower_bound(edges, elements);
  if (next != edges.end() && *next == elements)
    return true;
  bool divides = elements % *(next - 1) == 0 && (next == edges.end() || *next % elements == 0);
  edges.insert(next, elements);
  return divides;
}

bool Space::refine(const Layout &layout) {
  int64_t elements = 1;
  return llvm::all_of(llvm::reverse(layout.runs),
                      [&](Run run) { return addEdge(elements *= run.size); });
}

void Space::extend(int64_t size) {
  for (int64_t &edge : edges)
    edge *= size;
  edges.insert(edges.begin(), 1);
}

nn::Shape Space::shape() const {
  nn::Shape sizes;
  for (size_t i = edges.size() - 1; i > 0; --i)
    sizes.push_back(edges[i] / edges[i - 1]);
  return sizes;
}

/// Moves the start of an axis by `start` positions and gives it `size` steps of `step`. An axis of
/// several runs cannot do that.
static bool resample(Runs &axis, int64_t &offset, int64_t start, int64_t size, int64_t step) {
  if (axis.size() > 1)
    return false;
  int64_t stride = axis.empty() ? 0 : axis.front().stride;
  offset += start * stride;
  axis = {{size, stride * step}};
  return true;
}

std::optional<Layout> applyView(Operation *view, const Layout &input) {
  if (isa<nn::ReshapeOp>(view))
    return input;
  ArrayRef<int64_t> from = nn::shapeOf(view->getOperand(0)), to = nn::shapeOf(view->getResult(0));
  std::optional<SmallVector<Runs>> inputAxes = input.splitInto(from);
  if (!inputAxes)
    return std::nullopt;
  SmallVector<Runs> axes = *inputAxes;
  int64_t offset = input.offset;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (auto transpose = dyn_cast<nn::TransposeOp>(view)) {
      axes[i] = (*inputAxes)[transpose.getPermutation()[i]];
    } else if (auto slice = dyn_cast<nn::SliceOp>(view)) {
      bool whole = to[i] == from[i] && slice.getSteps()[i] == 1;
      if (!whole && !resample(axes[i], offset, slice.getStarts()[i], to[i], slice.getSteps()[i]))
        return std::nullopt;
    } else if (to[i] != from[i]) {
      axes[i] = {{to[i], 0}};
    }
  }
  return Layout::join(offset, axes);
}

static std::optional<Layout> findLayout(Value value) {
  Operation *op = value.getDefiningOp();
  if (!nn::isView(op))
    return Layout::contiguous(nn::sizeOf(value));
  std::optional<Layout> input = findLayout(op->getOperand(0));
  return input ? applyView(op, *input) : std::nullopt;
}

Layout layoutOf(Value value) { return findLayout(value).value(); }
bool hasLayout(Value value) { return findLayout(value).has_value(); }

Value findRepeatedRow(Value value, int64_t columns) {
  Value row = nn::viewedTensor(value);
  Layout rows(0, {{nn::sizeOf(value) / columns, 0}, {columns, 1}});
  return nn::sizeOf(row) == columns && hasLayout(value) && layoutOf(value) == rows ? row : Value();
}

std::optional<PaddedRead> describePad(nn::PadOp pad) {
  ArrayRef<int64_t> from = nn::shapeOf(pad.getInput()), to = nn::shapeOf(pad);
  Layout input = layoutOf(pad.getInput());
  std::optional<SmallVector<Runs>> axes = input.splitInto(from);
  if (!axes)
    return std::nullopt;
  SmallVector<PaddedRead::Bound, 1> bounds;
  for (auto [i, before] : llvm::enumerate(pad.getBefore())) {
    if (to[i] == from[i])
      continue;
    if (!resample((*axes)[i], input.offset, -before, to[i], 1))
      return std::nullopt;
    Layout position(
        0,
        {{nn::product(to.take_front(i)), 0}, {to[i], 1}, {nn::product(to.drop_front(i + 1)), 0}});
    bounds.push_back({position, before, before + from[i]});
  }
  return PaddedRead{Layout::join(input.offset, *axes), bounds};
}

} // namespace gpipe
