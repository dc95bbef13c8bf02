#include "Import/Bounded/BoundedNode.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// Follows bounded axes through the ops of one node, by their strides, which no reshape changes.
class AxisFollower {
public:
  void start(const GraphValue &input) {
    for (auto [axis, size] : llvm::enumerate(Sizes::of(input)))
      if (size.count)
        add(input.tensor, {innerSize(input.tensor, static_cast<int64_t>(axis)), size});
  }

  void visit(Operation *op) {
    for (OpOperand &operand : op->getOpOperands()) {
      if (mixed.contains(operand.get()))
        mixed.insert_range(op->getResults());
      for (Axis own : axes.lookup(operand.get())) {
        mixed.insert_range(op->getResults().drop_front());
        if (std::optional<int64_t> stride = strideAfter(operand, own))
          add(op->getResult(0), {*stride, own.size});
        else
          mixed.insert_range(op->getResults());
      }
    }
  }

  /// Nothing unless each bounded axis is the slowest part of one of the tensor's.
  std::optional<AxisSizes> sizesOf(Sizes &sizes, Value tensor) const {
    AxisSizes all = Sizes::of({tensor});
    if (mixed.contains(tensor))
      return std::nullopt;
    for (auto [stride, size] : axes.lookup(tensor)) {
      std::optional<int64_t> axis = axisOf(tensor, {stride, size});
      if (!axis || innerSize(tensor, *axis - 1) != stride * size.bound)
        return std::nullopt;
      if (int64_t bound = all[*axis].bound, times = bound / std::max<int64_t>(size.bound, 1);
          bound != size.bound)
        size = sizes.found(sizes.b.mul(size.count, static_cast<double>(times)),
                           static_cast<double>(bound));
      all[*axis] = size;
    }
    return all;
  }

  bool reaches(Value tensor) const { return axes.contains(tensor) || mixed.contains(tensor); }

private:
  struct Axis {
    int64_t stride;
    AxisSize size;
  };

  void add(Value tensor, Axis axis) {
    SmallVector<Axis, 2> &own = axes[tensor];
    if (llvm::none_of(own, [&](Axis x) { return x.stride == axis.stride; }))
      own.push_back(axis);
  }

  static std::optional<int64_t> axisOf(Value tensor, Axis own) {
    for (int64_t axis = 0; axis < rankOf(tensor) && sizeOf(tensor) > 0 && own.stride > 0; ++axis)
      if (own.stride % innerSize(tensor, axis) == 0 &&
          innerSize(tensor, axis - 1) % (own.stride * own.size.bound) == 0)
        return axis;
    return std::nullopt;
  }

  static std::optional<int64_t> strideAfter(OpOperand &operand, Axis own) {
    DimensionRule rule = dimensionRuleOf(operand.getOwner());
    if (rule.keepsPositions)
      return own.stride;
    std::optional<int64_t> axis = axisOf(operand.get(), own);
    std::optional<int64_t> moved =
        axis ? rule.axisInResult(operand.getOperandNumber(), *axis) : std::nullopt;
    if (!axis || !moved)
      return std::nullopt;
    return own.stride / innerSize(operand.get(), *axis) *
           innerSize(operand.getOwner()->getResult(0), *moved);
  }

  DenseMap<Value, SmallVector<Axis, 2>> axes;
  DenseSet<Value> mixed;
};

} // namespace

void BoundedNode::resize(size_t input, ArrayRef<AxisSize> own) {
  GraphValue resized = sizes.bounded(node.input(input), own), &value = node.editInput(input);
  value.tensor = resized.tensor;
  value.counts = resized.counts;
}

void BoundedNode::ignore(size_t input, int64_t axis) {
  if (auto &counts = node.editInput(input).counts; !counts.empty())
    counts[axis] = nullptr;
}

void BoundedNode::give(Value tensor, ArrayRef<AxisSize> own, size_t output) {
  GraphValue result = sizes.bounded(tensor, own);
  node.outputs[output].tensor = result.tensor;
  node.outputs[output].counts = result.counts;
}

Value BoundedNode::runPlain() {
  if (Value first = handler.import(node))
    node.outputs.front().tensor = first;
  return node.outputs.front().tensor;
}

void BoundedNode::runAndFollow() {
  AxisFollower follower;
  for (size_t input = 0; input < node.inputCount(); ++input)
    if (node.hasInput(input))
      follower.start(node.anyInput(input));
  Block &block = *b.builder.getInsertionBlock();
  Operation *last = &block.back();
  // Folding could reach behind an input, to ops that have not been followed.
  for (size_t input = 0; input < node.inputCount(); ++input)
    if (node.hasInput(input) && !node.anyInput(input).counts.empty() &&
        isView(node.input(input).getDefiningOp())) {
      replace(input, b.create<UnaryOp>(UnaryKind::Copy, node.input(input)));
      follower.start(node.anyInput(input));
      last = &block.back();
    }
  runPlain();
  for (Operation &op : llvm::make_range(std::next(last->getIterator()), block.end()))
    follower.visit(&op);
  for (auto [number, output] : llvm::enumerate(node.outputs)) {
    if (!output.tensor && !output.sequence)
      continue;
    std::optional<AxisSizes> own =
        output.tensor ? follower.sizesOf(sizes, output.tensor) : std::nullopt;
    // Such as a mask of all ones.
    if (own && !follower.reaches(output.tensor) && node.hasInput(0) &&
        shapeOf(output.tensor) == shapeOf(node.input(0)))
      own = sizesOf(0);
    if (!own)
      throw Error("it works along an axis whose size depends on the data, which is not supported");
    give(output.tensor, *own, number);
  }
}

bool involvesSizes(const std::string &op, const Node &node) {
  static const std::map<std::string, std::vector<size_t>> shapeInputs{
      {"ConstantOfShape", {0}}, {"Expand", {1}},   {"Range", {0, 1}},
      {"Reshape", {1}},         {"Slice", {1, 2}}, {"TopK", {1}}};
  for (size_t input = 0; input < node.inputCount(); ++input)
    if (node.hasInput(input) && !node.anyInput(input).counts.empty())
      return true;
  auto found = shapeInputs.find(op);
  return found != shapeInputs.end() && llvm::any_of(found->second, [&](size_t input) {
           return node.hasInput(input) && !node.input(input).getDefiningOp<ConstantOp>();
         });
}

void importBounded(const std::string &op, Node &node, const Handler &handler) {
  static const BoundedHandlers table = [] {
    BoundedHandlers all;
    for (auto addFamily :
         {addBoundedShapeHandlers, addBoundedMathHandlers, addBoundedIndexingHandlers})
      addFamily(all);
    // These look at their inputs' sizes themselves.
    for (const char *own : {"NonZero", "Compress", "Unique", "NonMaxSuppression"})
      all[own] = [](BoundedNode &n) { n.runPlain(); };
    return all;
  }();
  BoundedNode bounded{node, handler, *node.sizes, node.b};
  auto special = table.find(op);
  special != table.end() ? special->second(bounded) : bounded.runAndFollow();
}

} // namespace gpipe
