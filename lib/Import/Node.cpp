#include "Import/Node.h"

#include "Import/Types.h"
#include "Onnx/GraphIndex.h"
#include "Onnx/OnnxFile.h"
#include "nn/Numbers.h"

#include <onnx/defs/attr_proto_util.h>
#include <onnx/onnx_pb.h>

using namespace mlir;
using onnx::AttributeProto;

namespace gpipe {

Node::Node(const OnnxFile &file, const onnx::NodeProto &proto, nn::Builder &b,
           std::vector<GraphValue> inputs)
    : b(b), outputs(std::max(proto.output_size(), 1)), file(file), proto(proto),
      inputs(std::move(inputs)) {}

Value Node::input(size_t index) const {
  if (!hasInput(index))
    throw Error("input ", index, " is missing, or is not a tensor");
  return inputs[index].tensor;
}

ElementType Node::declaredType(size_t index) const {
  return anyInput(index).element.value_or(elementTypeOf(input(index)));
}

const GraphValue &Node::anyInput(size_t index) const {
  if (index >= inputs.size() || (!inputs[index].tensor && !inputs[index].sequence))
    throw Error("input ", index, " is missing");
  return inputs[index];
}

Value Node::floatInput(size_t index) const {
  if (!nn::isFloat(input(index)))
    throw Error("input ", index, " must hold floats");
  return input(index);
}

Value Node::inputOfRank(size_t index, int64_t rank) const {
  if (nn::rankOf(input(index)) < rank)
    throw Error("input ", index, " has shape ", formatShape(nn::shapeOf(input(index))),
                ", and needs a rank of at least ", rank);
  return input(index);
}

SmallVector<Value> Node::allInputs() const {
  SmallVector<Value> all{input(0)};
  for (size_t index = 1; index < inputs.size(); ++index)
    all.push_back(input(index));
  return all;
}

ArrayRef<Value> Node::sequenceInput(size_t index) const {
  if (index < inputs.size())
    if (const auto &sequence = inputs[index].sequence)
      return *sequence;
  throw Error("input ", index, " is not a sequence");
}

static SmallVector<nn::Number> knownNumbers(Value tensor, size_t index) {
  constexpr int64_t kLongestList = 1 << 20;
  auto constant = tensor.getDefiningOp<nn::ConstantOp>();
  if (!constant || nn::sizeOf(tensor) > kLongestList)
    throw Error("input ", index, " decides a shape, so it must be known at compile time");
  SmallVector<nn::Number> numbers = nn::toNumbers(cast<DenseElementsAttr>(constant.getValue()));
  numbers.resize(nn::sizeOf(tensor), numbers.empty() ? nn::Number{} : numbers.front());
  return numbers;
}

nn::Shape Node::knownIntegers(size_t index) const {
  if (nn::isFloat(input(index)))
    throw Error("input ", index, " must hold integers");
  return llvm::map_to_vector(knownNumbers(input(index), index),
                             [](nn::Number number) { return number.integer; });
}

SmallVector<float> Node::knownReals(size_t index) const {
  return llvm::map_to_vector(knownNumbers(floatInput(index), index),
                             [](nn::Number number) { return number.real; });
}

int64_t Node::knownInteger(size_t index) const {
  knownScalar(index); // Checks that there is one element.
  return knownIntegers(index).front();
}

double Node::knownScalar(size_t index) const {
  SmallVector<nn::Number> numbers = knownNumbers(input(index), index);
  if (numbers.size() != 1)
    throw Error("input ", index, " must have one element");
  return nn::isFloat(input(index)) ? numbers[0].real : static_cast<double>(numbers[0].integer);
}

std::optional<nn::Shape> Node::integersFrom(const char *attribute, size_t index) const {
  return hasInput(index) ? knownIntegers(index) : integers(attribute);
}

const AttributeProto *Node::find(const char *name) const {
  for (const AttributeProto &attribute : proto.attribute())
    if (attribute.name() == name)
      return &attribute;
  return nullptr;
}

const AttributeProto *Node::find(const char *name, int type) const {
  const AttributeProto *attribute = find(name);
  if (attribute && attribute->has_type() && attribute->type() != type)
    throw Error("attribute ", quote(name), " must have type ",
                AttributeProto::AttributeType_Name(type));
  return attribute;
}

int64_t Node::integer(const char *name, std::optional<int64_t> fallback) const {
  if (const AttributeProto *attribute = find(name, AttributeProto::INT))
    return attribute->i();
  if (!fallback)
    throw Error("attribute ", quote(name), " is missing");
  return *fallback;
}

float Node::real(const char *name, float fallback) const {
  const AttributeProto *attribute = find(name, AttributeProto::FLOAT);
  return attribute ? attribute->f() : fallback;
}

std::string Node::text(const char *name, const char *fallback) const {
  const AttributeProto *attribute = find(name, AttributeProto::STRING);
  return attribute ? attribute->s() : fallback;
}

std::vector<std::string> Node::texts(const char *name) const {
  if (const AttributeProto *attribute = find(name, AttributeProto::STRINGS))
    return {attribute->strings().begin(), attribute->strings().end()};
  return {};
}

std::optional<nn::Shape> Node::integers(const char *name) const {
  if (const AttributeProto *attribute = find(name, AttributeProto::INTS))
    return nn::Shape(attribute->ints().begin(), attribute->ints().end());
  return std::nullopt;
}

SmallVector<float> Node::reals(const char *name) const {
  const AttributeProto *attribute = find(name, AttributeProto::FLOATS);
  return attribute ? llvm::to_vector(attribute->floats()) : SmallVector<float>{};
}

Value Node::tensor(const char *name) const {
  const AttributeProto *attribute = find(name, AttributeProto::TENSOR);
  if (!attribute)
    return {};
  return inlineTensor(b, file.read(attribute->t(), name));
}

Type Node::elementType(const char *name) const {
  return toTensorType(b.builder.getContext(), {elementTypeFromOnnx(integer(name))})
      .getElementType();
}

Value Node::call(const char *op, ArrayRef<Value> operands, ArrayRef<Attribute> attributes) const {
  onnx::NodeProto other;
  for (const auto &[name, value] : attributes)
    *other.add_attribute() = std::visit(
        [name](auto x) {
          if constexpr (std::is_pointer_v<decltype(x)>)
            return onnx::MakeAttribute(name, std::string(x));
          else
            return onnx::MakeAttribute(name, x);
        },
        value);
  std::vector<GraphValue> values;
  for (Value operand : operands)
    values.push_back({operand});
  Node node(file, other, b, std::move(values));
  return HandlerTable::get().byOp.at(op).rbegin()->second.import(node);
}

int64_t resolveAxis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank)
    throw Error("axis ", axis, " is out of range for rank ", rank);
  return axis < 0 ? axis + rank : axis;
}

nn::Shape resolveAxes(nn::Shape axes, int64_t rank) {
  std::vector<bool> seen(rank);
  for (int64_t &axis : axes) {
    axis = resolveAxis(axis, rank);
    if (seen[axis])
      throw Error("axis ", axis, " is named twice");
    seen[axis] = true;
  }
  return axes;
}

nn::Shape commonShape(ArrayRef<int64_t> lhs, ArrayRef<int64_t> rhs) {
  std::optional<nn::Shape> shape = nn::broadcastShapes(lhs, rhs);
  if (!shape)
    throw Error("shapes ", formatShape(lhs), " and ", formatShape(rhs), " do not broadcast");
  return checkedShape(*shape);
}

Value inlineTensor(nn::Builder &b, const Array &array) {
  constexpr uint64_t kMostElements = 1 << 22;
  if (array.type.elementCount() > kMostElements)
    throw Error("a tensor of ", array.type.name(),
                " is too large for a constant; weights must be "
                "initializers of the main graph");
  return b.constant(toConstant(b.builder.getContext(), array));
}

nn::Shape checkedShape(nn::Shape shape) {
  ArrayType{.shape = {shape.begin(), shape.end()}}.elementCount();
  return shape;
}

const HandlerTable &HandlerTable::get() {
  static const HandlerTable table = [] {
    HandlerTable all;
    for (auto addFamily : {addTypeHandlers,       addSequenceHandlers,    addFusedAttentionHandlers,
                           addFusedLayerHandlers, addElementwiseHandlers, addShapeHandlers,
                           addIndexingHandlers,   addReductionHandlers,   addTrigonometricHandlers,
                           addEinsumHandlers,     addDetHandlers,         addScatterHandlers,
                           addTopKHandlers,       addPoolingHandlers,     addGridSampleHandlers,
                           addRecurrentHandlers,  addLayerHandlers,       addResizeHandlers,
                           addTrainingHandlers,   addGpipeHandlers,       addIntegerHandlers,
                           addRandomHandlers,     addExpertHandlers,      addSelectionHandlers,
                           addFourierHandlers,    addSamplingHandlers,    addCtcHandlers})
      addFamily(all);
    return all;
  }();
  return table;
}

const Handler *HandlerTable::find(const std::string &op, int64_t opset) const {
  auto versions = byOp.find(op);
  if (versions == byOp.end())
    return nullptr;
  auto later = versions->second.upper_bound(opset);
  return later == versions->second.begin() ? nullptr : &std::prev(later)->second;
}

bool Node::hasFurtherOutputs() const { return gpipe::hasFurtherOutputs(proto); }

} // namespace gpipe
