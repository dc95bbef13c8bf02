// A quantised GEMM of few rows on tensor cores. The matrix is the left factor, so that 16 of its
// rows fill an instruction. A sum may take its terms in any order, so a lane decodes 16 bytes of
// codes straight into its fragments, and loads the same columns of the rows.

#include "cuda/attention/TensorTiles.cuh"
#include "cuda/attention/Tiled.h"
#include "cuda/routines/QuantizedMatrix.cuh"
#include "gpipe/contract/Quantized.h"

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::kBlockThreads;
using gpipe::cuda::kWarpThreads;
using gpipe::cuda::minimum;
using tiles::TensorTiles;

constexpr int kWarps = kBlockThreads / kWarpThreads, kSide = 16;
static_assert(kMostDirectRows == kSide && kSide * kSide == kBlockThreads);

using Pairs = Pack<uint32_t, 4>;

template <typename T>
__device__ __forceinline__ Pairs pairsOf(Pack<T, 8> elements) {
  Pairs pairs;
  memcpy(&pairs, &elements, sizeof pairs);
  return pairs;
}

/// What a lane has of one step along the sum: a piece of two rows of the matrix, and of two rows of
/// the other factor.
template <typename T, int Bits>
struct Step {
  using Matrix = QuantizedMatrix<Bits>;
  static constexpr int kOctets = 16 / Bits;

  __device__ __forceinline__ Step(const Pack<T, 8> *a, const Matrix &b, int m, int n,
                                  unsigned first) {
    unsigned octet = first < b.octets ? first : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int row = 8 * half + TensorTiles::lane() / 4;
      gpipe_int column = minimum(static_cast<int>(blockIdx.x) * kSide + row, n - 1);
      pieces[half] = gpipe::cuda::load<kOctets>(b.codes + column * b.octets + octet);
      groups[half] = b.groupOf(column, octet);
#pragma unroll
      for (int i = 0; i < kOctets; ++i)
        rows[half][i] = first < b.octets && row < m
                            ? reinterpret_cast<const Pairs *>(a)[row * b.octets + octet + i]
                            : Pairs{};
    }
  }

  __device__ __forceinline__ void multiply(TensorTiles::Share &sums, const Matrix &b) const {
    typename Matrix::Group wide[]{b.widen(groups[0]), b.widen(groups[1])};
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      Pairs upper = pairsOf(convert<T>(Matrix::decode(pieces[0][i], wide[0]))),
            lower = pairsOf(convert<T>(Matrix::decode(pieces[1][i], wide[1])));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        int half = j % 2, pair = j / 2 * 2;
        TensorTiles::multiplyAdd<T>(sums, 2 * half,
                                    {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]},
                                    rows[half][i][pair], rows[half][i][pair + 1]);
      }
    }
  }

  Pack<typename Matrix::Octet, kOctets> pieces[2];
  Matrix::StoredGroup groups[2];
  Pairs rows[2][kOctets];
};

/// A block has 16 columns of the result. Its warps share the sum, and each loads two steps before
/// it waits for the first.
template <typename T, int Bits>
__global__ void __launch_bounds__(kBlockThreads, 2)
    multiplyCodes(const Pack<T, 8> *__restrict__ a, QuantizedMatrix<Bits> b, void *c, bool isWide,
                  int m, int n) {
  __shared__ float parts[kWarps][kSide][kSide + 1];
  constexpr unsigned kOfLane = Step<T, Bits>::kOctets, kOfStep = 4 * kOfLane;
  unsigned warp = threadIdx.x / kWarpThreads, own = TensorTiles::lane() % 4 * kOfLane;
  TensorTiles::Share sums = {};
#pragma unroll 1
  for (unsigned first = 2 * kOfStep * warp; first < b.octets; first += 2 * kOfStep * kWarps) {
    Step<T, Bits> early(a, b, m, n, first + own), late(a, b, m, n, first + kOfStep + own);
    early.multiply(sums, b);
    late.multiply(sums, b);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
    parts[warp][TensorTiles::columnOf(i % 4)][i / 4 * 8 + TensorTiles::lane() / 4] =
        sums[i / 4][i % 4];
  __syncthreads();

  unsigned row = threadIdx.x / kSide, column = blockIdx.x * kSide + threadIdx.x % kSide;
  if (row >= static_cast<unsigned>(m) || column >= static_cast<unsigned>(n))
    return;
  float sum = 0;
  for (const auto &part : parts)
    sum += part[row][threadIdx.x % kSide];
  if (isWide)
    static_cast<float *>(c)[row * n + column] = sum;
  else
    static_cast<T *>(c)[row * n + column] = static_cast<T>(sum);
}

template <typename T, int Bits>
Routine prepare(cudaStream_t stream, const gpipe_routine &routine) {
  auto m = static_cast<int>(routine.matmul.m), n = static_cast<int>(routine.matmul.n);
  auto launch = loadKernel(multiplyCodes<T, Bits>,
                           gpipe_int{(n + kSide - 1) / kSide} * kBlockThreads, stream);
  return {[=, &routine](void *const *buffers, std::byte *) {
            launch(Buffer{buffers[0]}, matrixIn<Bits>(routine, buffers),
                   buffers[routine.operands.count - 1], typeOfResult(routine) == GPIPE_F32, m, n);
          },
          0, "on the codes, with tensor cores"};
}

} // namespace

std::optional<Routine> prepareTensorProduct(cudaStream_t stream, const gpipe_routine &routine) {
  constexpr gpipe_int kPieceBits = 128, kLongestSide = 1 << 24;
  const gpipe_matmul &p = routine.matmul;
  gpipe_type type = typeOfBuffer(routine, 0);
  if (!is16Bit(type) || p.b_group * p.b_bits % kPieceBits != 0 ||
      std::max(p.n, p.k) > kLongestSide || !hasTensorTiles())
    return std::nullopt;
  if (type == GPIPE_BF16)
    return (p.b_bits == 4 ? prepare<__nv_bfloat16, 4> : prepare<__nv_bfloat16, 8>)(stream, routine);
  return (p.b_bits == 4 ? prepare<__half, 4> : prepare<__half, 8>)(stream, routine);
}

} // namespace gpipe::runtime::cuda
