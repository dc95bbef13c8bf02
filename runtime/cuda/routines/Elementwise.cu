// The passes over a tensor that stand in where a library lacks an epilogue, a type or an
// alignment.

#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

enum class Activation : uint8_t { None, Gelu, Relu };

__device__ float activate(float x, Activation activation) {
  if (activation == Activation::Gelu)
    return 0.5F * x * (1 + tanhf(0.7978845608F * (x + 0.044715F * x * x * x)));
  return activation == Activation::Relu && x < 0 ? 0 : x;
}

/// `bias` may be null.
template <typename P>
__global__ void applyEpilogue(const P *__restrict__ bias, P *__restrict__ result, gpipe_int rows,
                              gpipe_int packs, Activation activation) {
  forEachItem(rows * packs, [&](gpipe_int item) {
    Floats<P> values = convert<float>(result[item]);
    if (gpipe_int row = item; bias)
      values += bias[peel(row, packs)];
    for (float &value : values.elements)
      value = activate(value, activation);
    result[item] = convert<ElementOf<P>>(values);
  });
}

template <typename From, typename To>
__global__ void convertAll(const From *__restrict__ from, To *__restrict__ to, gpipe_int packs) {
  forEachItem(packs, [&](gpipe_int item) { to[item] = convert<ElementOf<To>>(from[item]); });
}

template <typename From, typename To>
Conversion loadConversion(cudaStream_t stream, gpipe_int count) {
  gpipe_int packs = count / kWidthOf<From>;
  auto launch = loadKernel(convertAll<From, To>, packs, stream);
  return [=](const void *from, void *to) { launch(Buffer{from}, Buffer{to}, packs); };
}

/// Rows need not be aligned, so instead of a pack each lane of a warp takes every 32nd element of
/// a segment. It issues all its loads before its first store.
constexpr int kLanes = 32, kSegment = 8 * kLanes;

template <typename From, typename To>
__global__ void copyMatrix(const From *__restrict__ source, To *__restrict__ target,
                           MatrixExtent from, MatrixExtent to, gpipe_int segments) {
  forEachItem(to.rows * segments * kLanes, [&](gpipe_int item) {
    gpipe_int row = item / kLanes, first = peel(row, segments) * kSegment + item % kLanes;
    From values[kSegment / kLanes] = {};
    for (int i = 0; i < kSegment / kLanes; ++i)
      if (row < from.rows && first + i * kLanes < from.columns)
        values[i] = source[row * from.leading + first + i * kLanes];
    for (int i = 0; i < kSegment / kLanes; ++i)
      if (first + i * kLanes < to.columns)
        target[row * to.leading + first + i * kLanes] = static_cast<To>(values[i]);
  });
}

template <typename From, typename To>
Conversion loadMatrixCopy(cudaStream_t stream, MatrixExtent from, MatrixExtent to) {
  gpipe_int segments = (to.columns + kSegment - 1) / kSegment;
  auto launch = loadKernel(copyMatrix<From, To>, to.rows * segments * kLanes, stream);
  return [=](const void *source, void *target) {
    launch(Buffer{source}, Buffer{target}, from, to, segments);
  };
}

} // namespace

Routine prepareEpilogue(cudaStream_t stream, const gpipe_routine &routine) {
  bool isGemm = routine.function == GPIPE_MATMUL, hasBias = !isGemm || routine.matmul.bias;
  Activation activation = Activation::Relu;
  if (isGemm)
    activation = routine.matmul.activation == GPIPE_GELU ? Activation::Gelu : Activation::None;
  gpipe_int columns = isGemm ? routine.matmul.n : routine.window.output_channels;
  const gpipe_int *pixels = routine.window.output;
  gpipe_int rows = isGemm ? routine.matmul.batch[0] * routine.matmul.batch[1] * routine.matmul.m
                          : routine.window.samples * pixels[0] * pixels[1] * pixels[2];
  return withPack(typeOfResult(routine), columns, [&]<typename P>(P) -> Routine {
    gpipe_int packs = columns / kWidthOf<P>;
    auto launch = loadKernel(applyEpilogue<P>, rows * packs, stream);
    return {[=, result = routine.operands.count - 1](void *const *buffers, std::byte *) {
      launch(Buffer{hasBias ? buffers[2] : nullptr}, Buffer{buffers[result]}, rows, packs,
             activation);
    }};
  });
}

Conversion prepareConversion(cudaStream_t stream, gpipe_type from, gpipe_type to, gpipe_int count) {
  return withPack(is16Bit(from) ? from : to, count, [&]<typename P>(P) {
    return is16Bit(from) ? loadConversion<P, Floats<P>>(stream, count)
                         : loadConversion<Floats<P>, P>(stream, count);
  });
}

Conversion prepareMatrixCopy(cudaStream_t stream, MatrixExtent from, MatrixExtent to) {
  if (is16Bit(from.type))
    return loadMatrixCopy<uint16_t, uint16_t>(stream, from, to);
  return withFloat(to.type,
                   [&]<typename T>(T) { return loadMatrixCopy<float, T>(stream, from, to); });
}

} // namespace gpipe::runtime::cuda
