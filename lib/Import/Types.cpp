#include "Import/Types.h"

#include "Onnx/OnnxFile.h"
#include "formats/Error.h"

#include <cmath>
#include <onnx/onnx_pb.h>

using namespace mlir;
using onnx::TensorProto;

namespace gpipe {

static constexpr std::pair<int, ElementType> kOnnxTypes[] = {
    {TensorProto::FLOAT, {'f', 4}},    {TensorProto::FLOAT16, {'f', 2}},
    {TensorProto::BFLOAT16, {'B', 2}}, {TensorProto::DOUBLE, {'f', 8}},
    {TensorProto::BOOL, {'b', 1}},     {TensorProto::INT8, {'i', 1}},
    {TensorProto::INT16, {'i', 2}},    {TensorProto::INT32, {'i', 4}},
    {TensorProto::INT64, {'i', 8}},    {TensorProto::UINT8, {'u', 1}},
    {TensorProto::UINT16, {'u', 2}},   {TensorProto::UINT32, {'u', 4}},
    {TensorProto::UINT64, {'u', 8}}};

ElementType elementTypeFromOnnx(int64_t dataType) {
  for (auto [number, type] : kOnnxTypes)
    if (number == dataType)
      return type;
  auto number = static_cast<int>(dataType);
  throw Error(
      "element type ",
      TensorProto::DataType_IsValid(number) ? TensorProto::DataType_Name(number)
                                            : std::to_string(dataType),
      " is not supported; booleans, integers of 8 bits or more and floats of 16 or more are");
}

int toOnnx(ElementType type) {
  return llvm::find_if(kOnnxTypes, [&](auto entry) { return entry.second == type; })->first;
}

ElementType computedAs(ElementType declared) {
  if (declared.isFloat())
    return {'f', 4};
  if (declared.kind == 'b')
    return declared;
  return {'i', declared.bytes < 4 || declared == ElementType{'i', 4} ? 4 : 8};
}

ElementType elementTypeOf(Value tensor) {
  Type element = nn::elementOf(tensor);
  if (element.isInteger(1))
    return {'b', 1};
  return {nn::isFloat(tensor) ? 'f' : 'i', static_cast<int>(nn::bytesOf(element))};
}

Value wrapTo(nn::Builder &b, Value tensor, ElementType declared) {
  if (declared.isFloat() || declared.bytes == computedAs(declared).bytes)
    return tensor;
  double range = std::ldexp(1, 8 * declared.bytes), lowest = declared.kind == 'i' ? -range / 2 : 0;
  Value bits = b.binary(nn::BinaryKind::And, b.add(tensor, -lowest), b.fullLike(tensor, range - 1));
  return b.add(bits, lowest);
}

Value roundToHalf(nn::Builder &b, Value x, bool isBrain) {
  using nn::Predicate;
  const int digits = isBrain ? 8 : 11;
  const double largest = isBrain ? 0x1.ffp127 : 0x1.ffep15,
               leastNormal = isBrain ? 0x1p-126 : 0x1p-14;
  // Veltkamp's splitting rounds to the even neighbour. The scale keeps it from overflowing.
  Value size = b.unary(nn::UnaryKind::Abs, x), isLarge = b.compare(Predicate::Gt, size, 1);
  Value scale = b.select(isLarge, b.fullLike(x, 0x1p-32), b.fullLike(x, 1)),
        scaled = b.mul(x, scale);
  Value wide = b.mul(scaled, std::ldexp(1, 24 - digits) + 1);
  Value rounded = b.div(b.sub(wide, b.sub(wide, scaled)), scale);
  Value spacing = b.fullLike(x, std::ldexp(leastNormal, 1 - digits));
  Value subnormal = b.mul(b.unary(nn::UnaryKind::Round, b.div(x, spacing)), spacing);
  rounded = b.select(b.compare(Predicate::Lt, size, leastNormal), subnormal, rounded);
  rounded = b.select(b.compare(Predicate::Ge, size, largest), b.mul(x, INFINITY), rounded);
  return b.make<nn::DetachOp>(rounded, x);
}

StringAttr declaredTypeName(MLIRContext *context, ElementType declared) {
  if (declared == computedAs(declared))
    return {};
  return StringAttr::get(context, concat(declared.kind, declared.bytes));
}

void setEncoding(nn::WeightOp weight, const Encoding &encoding) {
  mlir::Builder b(weight);
  auto typeOf = [&](ElementType element) -> Type {
    if (element.bytes > 2)
      return b.getF32Type();
    return element.kind == 'B' ? b.getBF16Type() : b.getF16Type();
  };
  nn::kEncoding.set(
      weight,
      nn::EncodingAttr::get(b.getContext(), encoding.bits, encoding.group, typeOf(encoding.scales),
                            encoding.zeroPoints ? typeOf(*encoding.zeroPoints) : nullptr,
                            encoding.isTransposed));
}

RankedTensorType toTensorType(MLIRContext *context, const ArrayType &type) {
  type.elementCount(); // Throws on a shape that MLIR cannot hold.
  if (type.element.isFloat())
    return RankedTensorType::get(type.shape, Float32Type::get(context));
  unsigned width = type.element.kind == 'b' ? 1 : computedAs(type.element).bytes * 8;
  return RankedTensorType::get(type.shape, IntegerType::get(context, width));
}

DenseElementsAttr toConstant(MLIRContext *context, const Array &stored) {
  ElementType element = computedAs(stored.type.element);
  Array array = element.isFloat() ? roundFloats(stored, element) : convert(stored, element);
  RankedTensorType type = toTensorType(context, array.type);
  StringRef bytes = array.bytes.text();
  if (array.type.element.kind != 'b')
    return DenseElementsAttr::getFromRawBuffer(type, {bytes.data(), bytes.size()});
  auto flags = llvm::map_to_vector(bytes, [](char byte) { return byte != 0; });
  return DenseElementsAttr::get(type, ArrayRef<bool>(flags));
}

} // namespace gpipe
