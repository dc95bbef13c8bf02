#include "Onnx/Weights/PublishedMatrix.h"

#include "Onnx/GraphIndex.h"
#include "formats/Error.h"
#include "gpipe/contract.h"

#include <numeric>

namespace gpipe {
namespace {

bool hasFourBits(const OnnxFile &file, const std::string &name) {
  return gpipe::hasFourBits(*file.storedTensors().at(name));
}

/// The first `count` integers of each of the array's `rows`, from the low bits of a byte up.
std::vector<uint8_t> unpack(const Array &array, int64_t rows, int64_t count, int bits) {
  std::vector<uint8_t> values(rows * count);
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte *bytes = array.bytes.data() + array.bytes.size() / rows * row;
    for (int64_t i = 0; i < count; ++i)
      values[row * count + i] =
          static_cast<unsigned>(bytes[i * bits >> 3U]) >> (i * bits & 7U) & ((1U << bits) - 1);
  }
  return values;
}

} // namespace

std::optional<PublishedMatrix>
PublishedMatrix::readBy(const onnx::NodeProto &node, const OnnxFile &file,
                        const std::function<std::string(const std::string &)> &stored) {
  bool isMicrosofts = node.domain() == "com.microsoft";
  bool multiplies = isMicrosofts && node.op_type() == "MatMulNBits";
  bool gathers = isMicrosofts && node.op_type() == "GatherBlockQuantized";
  if (!multiplies && !gathers && !isOneOf(&node, {"DequantizeLinear"}))
    return std::nullopt;
  int first = multiplies || gathers ? 2 : 1;
  auto input = [&](int index) { return stored(inputOf(&node, index).str()); };
  PublishedMatrix matrix;
  matrix.codes = input(multiplies ? 1 : 0);
  matrix.scales = input(first);
  matrix.zeroPoints = input(first + 1);
  bool isStored = !matrix.codes.empty() && !matrix.scales.empty() &&
                  matrix.zeroPoints.empty() == inputOf(&node, first + 1).empty();
  if (!multiplies && !gathers)
    return isStored && matrix.codes == node.input(0) && node.output_size() == 1 &&
                   matrix.describeElements(node, file, integerAttribute(node, "axis", 1)) &&
                   matrix.encoding()
               ? std::optional(matrix)
               : std::nullopt;

  if (!isStored || node.output_size() != 1)
    throw Error("it needs one output, and stored weights, scales and zero points");
  if (multiplies && !inputOf(&node, 4).empty())
    throw Error("g_idx is not supported; quantise the model without reordering its activations");
  if (multiplies || !hasFourBits(file, matrix.codes))
    matrix.describeBlocks(node, file);
  else if (!matrix.describeElements(node, file, integerAttribute(node, "quantize_axis", 1)))
    throw Error("its table must be a matrix, with a scale for each block");
  matrix.checkSizes(file);
  return matrix;
}

PublishedMatrix PublishedMatrix::ofExperts(const onnx::NodeProto &node, const OnnxFile &file,
                                           std::string codes, std::string scales,
                                           std::string zeroPoints) {
  int64_t bits = integerAttribute(node, "expert_weight_bits", 4);
  ArrayType bytes = file.typeOf(codes);
  if ((bits != 4 && bits != 8) || scales.empty() || bytes.shape.size() != 3 ||
      bytes.elementCount() == 0)
    throw Error("it needs a matrix of 4 or 8 bits for each expert, with scales");
  PublishedMatrix stack;
  stack.isInBytes = true;
  stack.bits = static_cast<int>(bits);
  stack.rows = bytes.shape[0] * bytes.shape[1];
  stack.length = bytes.shape[2] * 8 / bits;
  int64_t block = integerAttribute(node, "block_size", 0);
  stack.block = block > 0 && file.typeOf(scales).shape.size() == 3 ? block : stack.length;
  stack.type = {file.typeOf(scales).element, {bytes.shape[0], bytes.shape[1], stack.length}};
  if (!zeroPoints.empty())
    stack.zeroPointType = file.typeOf(zeroPoints).element;
  std::tie(stack.codes, stack.scales, stack.zeroPoints) =
      std::tuple(std::move(codes), std::move(scales), std::move(zeroPoints));
  stack.checkSizes(file);
  return stack;
}

void PublishedMatrix::describeBlocks(const onnx::NodeProto &node, const OnnxFile &file) {
  constexpr int64_t kLongest = int64_t{1} << 30;
  isInBytes = true;
  int64_t width = integerAttribute(node, "bits", 4);
  if (width != 2 && width != 4 && width != 8)
    throw Error("it has ", width, " bits; 2, 4 and 8 are supported");
  bits = static_cast<int>(width);
  block = integerAttribute(node, "block_size", 128);
  ArrayType scaleType = file.typeOf(scales);
  if (node.op_type() == "MatMulNBits") {
    rows = integerAttribute(node, "N", 0);
    length = integerAttribute(node, "K", 0);
  } else if (std::abs(integerAttribute(node, "quantize_axis", 1)) == 1 &&
             file.typeOf(codes).shape.size() >= 2) {
    ArrayType bytes = file.typeOf(codes);
    rows = bytes.shape.front();
    length = static_cast<int64_t>(bytes.elementCount()) / std::max<int64_t>(rows, 1) * 8 / bits;
  }
  if (std::min({rows, length, block}) < 1 || std::max({rows, length, block}) > kLongest)
    throw Error("it needs a matrix of positive sizes, with blocks along its rows");
  type = {scaleType.element, {rows, length}};
  if (!zeroPoints.empty())
    zeroPointType = file.typeOf(zeroPoints).element;
}

bool PublishedMatrix::describeElements(const onnx::NodeProto &node, const OnnxFile &file,
                                       int64_t axis) {
  constexpr uint64_t kFewestElements = 4096;
  bool gathers = node.op_type() != "DequantizeLinear";
  ArrayType own = file.typeOf(codes), scaleType = file.typeOf(scales);
  if (own.shape.size() != 2 || own.element.bytes != 1 || own.element.kind == 'b' || axis < -2 ||
      axis > 1 || own.elementCount() <= (gathers ? 0 : kFewestElements) ||
      !scaleType.element.isFloat() || integerAttribute(node, "output_dtype", 0) != 0)
    return false;
  type = {scaleType.element, own.shape};
  bits = hasFourBits(file, codes) ? 4 : 8;
  block = integerAttribute(node, "block_size", gathers ? 128 : 0);
  hasOneScale = scaleType.elementCount() == 1;
  // Blocks run along the axis. Without them, each position on it has a scale for all the rest.
  isTransposed = !hasOneScale && (axis % 2 == 0) == (block > 0);
  rows = own.shape[isTransposed];
  length = own.shape[!isTransposed];
  bool hasBlocks = block > 0 && !hasOneScale;
  block = hasBlocks ? std::min(block, length) : length;
  std::vector<int64_t> shape{rows};
  if (hasBlocks)
    shape.insert(shape.begin() + !isTransposed, blocks());
  // Signed codes are moved up to start at 0, which takes a zero point of 0 to the middle.
  if (!zeroPoints.empty() || own.element.kind == 'u')
    zeroPointType = own.element;
  return (hasOneScale || scaleType.shape == shape) &&
         (zeroPoints.empty() ||
          (file.typeOf(zeroPoints).element == own.element &&
           file.typeOf(zeroPoints).elementCount() == scaleType.elementCount()));
}

void PublishedMatrix::checkSizes(const OnnxFile &file) const {
  if (!isInBytes)
    return;
  auto check = [&](const std::string &name, bool holdsFloats,
                   std::initializer_list<int64_t> inRow) {
    ArrayType own = file.typeOf(name);
    auto count = static_cast<int64_t>(own.elementCount());
    if ((holdsFloats ? !own.element.isFloat() : own.element != ElementType{'u', 1}) ||
        count % rows != 0 || !llvm::is_contained(inRow, count / rows))
      throw Error("tensor ", quote(name), " is ", own.name(), ", which does not suit ", rows,
                  " by ", length, " elements of ", bits, " bits in blocks of ", block);
  };
  check(codes, false, {(blocks() * block * bits + 7) / 8, (length * bits + 7) / 8});
  check(scales, true, {blocks()});
  if (zeroPointType)
    check(zeroPoints, zeroPointType->isFloat(),
          {zeroPointType->isFloat() ? blocks() : (blocks() * bits + 7) / 8});
}

Encoding PublishedMatrix::anyEncoding() const {
  auto narrowed = [](ElementType element) {
    return ElementType{element.kind, std::min(element.bytes, 4)};
  };
  Encoding own{std::max(bits, 4), std::gcd(length, block), isTransposed, narrowed(type.element)};
  // Bfloat16 holds every byte exactly.
  if (zeroPointType || bits == 2)
    own.zeroPoints =
        zeroPointType && zeroPointType->isFloat() ? narrowed(*zeroPointType) : ElementType{'B', 2};
  return own;
}

std::optional<Encoding> PublishedMatrix::encoding() const {
  Encoding own = anyEncoding();
  return own.group % kGroupQuantum == 0 ? std::optional(own) : std::nullopt;
}

QuantizedMatrix PublishedMatrix::read(const OnnxFile &file) const {
  auto asHeld = [&](const std::string &name) {
    Array array = file.read(name);
    return isTransposed && array.type.shape.size() == 2 ? transpose(array, kSwap) : array;
  };
  int middle = 1 << (bits - 1);
  auto integersOf = [&](const std::string &name, int64_t count) {
    Array array = asHeld(name);
    if (isInBytes)
      return unpack(array, rows, count, bits);
    std::vector<uint8_t> values = unpack(array, 1, std::ssize(array.bytes.span), 8);
    for (uint8_t &value : values)
      value += array.type.element.kind == 'i' ? middle : 0;
    return values;
  };
  QuantizedMatrix matrix{anyEncoding(), rows, length, integersOf(codes, length)};
  std::vector<float> ownScales = floatsOf(asHeld(scales));
  std::vector<float> ownZeros(ownScales.size(), static_cast<float>(isInBytes ? middle : 0));
  if (!zeroPoints.empty() && file.typeOf(zeroPoints).element.isFloat())
    ownZeros = floatsOf(file.read(zeroPoints));
  else if (!zeroPoints.empty())
    llvm::copy(integersOf(zeroPoints, blocks()), ownZeros.begin());

  // A block that the row's end cuts short makes the groups shorter than the blocks.
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t first = 0; first < length; first += matrix.encoding.group) {
      int64_t from = hasOneScale ? 0 : row * blocks() + first / block;
      matrix.scales.push_back(ownScales[from]);
      if (matrix.encoding.zeroPoints)
        matrix.zeroPoints.push_back(ownZeros[from]);
    }
  return matrix;
}

} // namespace gpipe
