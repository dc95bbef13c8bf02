#include "Onnx/Weights/QuantizedMatrix.h"

#include "formats/Error.h"
#include "gpipe/contract.h"

#include "llvm/Support/Parallel.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>

namespace gpipe {
namespace {

constexpr ElementType kFloat32{'f', sizeof(float)};
constexpr int64_t kGroup = 32;
/// The models that have such rows bear the most rounding, and need the memory.
constexpr int64_t kLongRow = 8192, kLongestGroup = 64;

float toBfloat16(float x) {
  auto bits = std::bit_cast<uint32_t>(x);
  return std::bit_cast<float>((bits + 0x7fffU + (bits >> 16U & 1U)) & 0xffff0000U);
}

/// One group, over its largest element.
class Group {
public:
  Group(std::span<const float> elements, int bits)
      : size(elements.size()), half(static_cast<float>(1 << (bits - 1))) {
    for (float x : elements)
      largest = std::abs(x) > std::abs(largest) ? x : largest;
    if (std::abs(largest) >= FLT_MIN * half)
      std::ranges::transform(elements, relative.begin(), [&](float x) { return x / largest; });
  }

  /// The largest element goes to the longer, negative side. Clipping it a little, or falling short
  /// of that end, often fits the others better.
  float findScale() const {
    constexpr int kTriesEachWay = 5;
    constexpr float kStep = 0.2F;
    float bestScale = 0, bestGain = 0;
    for (int offset = -kTriesEachWay; offset <= kTriesEachWay; ++offset) {
      // Products and squares of the steps, in lanes that a vector can add in this order.
      std::array<float, 4> products{}, squares{};
      float factor = -half + kStep * static_cast<float>(offset);
      for (size_t first = 0; first < size; first += products.size())
        for (size_t lane = 0; lane < products.size(); ++lane) {
          float step = stepOf(relative[first + lane] * factor);
          products[lane] += step * relative[first + lane];
          squares[lane] += step * step;
        }
      float product = products[0] + products[1] + products[2] + products[3];
      float scale = product / std::max(squares[0] + squares[1] + squares[2] + squares[3], 1.0F);
      if (scale * product > bestGain) {
        bestGain = scale * product;
        bestScale = scale;
      }
    }
    return toBfloat16(bestScale * largest);
  }

  void writeCodes(float scale, std::span<uint8_t> codes) const {
    float factor = scale == 0 ? 0 : largest / scale;
    for (size_t i = 0; i < codes.size(); ++i)
      codes[i] = static_cast<uint8_t>(stepOf(relative[i] * factor) + half);
  }

private:
  float stepOf(float x) const {
    constexpr float kRounder = 0x1.8p23F;
    return std::min(std::max(x, -half), half - 1) + kRounder - kRounder;
  }

  size_t size;
  float half, largest = 0;
  std::array<float, kLongestGroup> relative{};
};

Bytes bytesOf(const std::vector<float> &values, ElementType type) {
  return Bytes::make(values.size() * type.bytes, [&](std::byte *output) {
    convertInto(kFloat32, std::as_bytes(std::span(values)), type, output);
  });
}

} // namespace

std::vector<float> floatsOf(const Array &array) {
  std::vector<float> values(array.type.elementCount());
  convertInto(array.type.element, array.bytes.span, kFloat32,
              reinterpret_cast<std::byte *>(values.data()));
  return values;
}

std::optional<Encoding> Encoding::choose(int bits, int64_t length, bool isTransposed) {
  if (length == 0 || length % kGroupQuantum != 0)
    return std::nullopt;
  return Encoding{bits, std::gcd(length, length >= kLongRow ? kLongestGroup : kGroup),
                  isTransposed};
}

QuantizedMatrix QuantizedMatrix::round(const Array &weight, const Encoding &encoding) {
  Array held = encoding.isTransposed ? transpose(weight, kSwap) : weight;
  std::vector<float> values = floatsOf(held);
  if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); }))
    throw Error("it has an element that is not finite");
  QuantizedMatrix matrix{encoding, std::ssize(values) / held.type.shape.back(),
                         held.type.shape.back(), std::vector<uint8_t>(values.size()),
                         std::vector<float>(values.size() / encoding.group)};
  llvm::parallelFor(0, matrix.scales.size(), [&](size_t number) {
    size_t first = number * encoding.group;
    Group group{std::span(values).subspan(first, encoding.group), encoding.bits};
    matrix.scales[number] = group.findScale();
    group.writeCodes(matrix.scales[number], std::span(matrix.codes).subspan(first, encoding.group));
  });
  return matrix;
}

Bytes QuantizedMatrix::values() const {
  std::vector<float> floats(codes.size());
  auto middle = static_cast<float>(1 << (encoding.bits - 1));
  for (size_t group = 0, i = 0; group < scales.size(); ++group)
    for (size_t end = i + encoding.group; i < end; ++i)
      floats[i] =
          (static_cast<float>(codes[i]) - (zeroPoints.empty() ? middle : zeroPoints[group])) *
          scales[group];
  Array held{{kFloat32, {rows, columns}}, bytesOf(floats, kFloat32)};
  return (encoding.isTransposed ? transpose(held, kSwap) : held).bytes;
}

Bytes QuantizedMatrix::part(const std::string &name) const {
  if (name == PartName::kValues)
    return values();
  if (name == PartName::kScales)
    return bytesOf(scales, encoding.scales);
  if (name == PartName::kZeroPoints)
    return bytesOf(zeroPoints, encoding.zeroPoints.value_or(kFloat32));
  return Bytes::make(codes.size() * encoding.bits / 8, [&](std::byte *output) {
    if (encoding.bits == 8)
      std::memcpy(output, codes.data(), codes.size());
    else
      for (size_t i = 0; i < codes.size(); i += 2)
        output[i / 2] = static_cast<std::byte>(codes[i] | codes[i + 1] << 4U);
  });
}

ArrayType typeOfPart(const std::string &name, const Encoding &encoding, const ArrayType &weight) {
  if (name == PartName::kValues)
    return {kFloat32, weight.shape};
  int64_t columns = encoding.isTransposed ? weight.shape.front() : weight.shape.back(),
          rows = static_cast<int64_t>(weight.elementCount()) / columns;
  if (name == PartName::kCodes)
    return {{'u', 1}, {rows, columns * encoding.bits / 8}};
  return {name == PartName::kScales ? encoding.scales : encoding.zeroPoints.value_or(kFloat32),
          {rows, columns / encoding.group}};
}

} // namespace gpipe
