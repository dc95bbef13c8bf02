// Reads a matrix of 4 or 8 bits.

#pragma once

#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {

struct FloatsOfAnyType {
  const void *elements;
  gpipe_type type;

  __device__ float operator[](gpipe_int index) const {
    if (type == GPIPE_F32)
      return static_cast<const float *>(elements)[index];
    return type == GPIPE_BF16 ? float(static_cast<const __nv_bfloat16 *>(elements)[index])
                              : float(static_cast<const __half *>(elements)[index]);
  }
};

/// A matrix as it is held. An octet is eight neighbouring elements, which share a group.
template <int Bits>
struct QuantizedMatrix {
  using Octet = Pack<uint32_t, Bits / 4>;

  const Octet *codes;
  FloatsOfAnyType scales, zeroPoints;
  /// The octets of a row and of a group, and the groups of a row.
  unsigned octets, groupOctets, groups;

  __device__ Pack<float, 8> read(gpipe_int row, unsigned octet) const {
    Octet words = codes[row * octets + octet];
    gpipe_int group = row * groups + octet / groupOctets;
    float scale = scales[group], zero = zeroPoints.elements ? zeroPoints[group] : 1 << (Bits - 1);
    Pack<float, 8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // In the low bits of 2^23, which is quicker than a conversion.
      uint32_t bits = 0x4b000000U | (words[i * Bits / 32] >> i * Bits % 32 & ((1U << Bits) - 1));
      float shifted = 0;
      memcpy(&shifted, &bits, sizeof bits);
      values[i] = (shifted - 0x1p23F - zero) * scale;
    }
    return values;
  }
};

template <int Bits>
QuantizedMatrix<Bits> matrixIn(const gpipe_routine &routine, void *const *buffers) {
  const gpipe_matmul &p = routine.matmul;
  return {Buffer{buffers[1]},
          {buffers[2], typeOfBuffer(routine, 2)},
          {p.b_zero_points ? buffers[3] : nullptr, typeOfBuffer(routine, 3)},
          static_cast<unsigned>(p.b_leading / 8),
          static_cast<unsigned>(p.b_group / 8),
          static_cast<unsigned>(p.b_leading / p.b_group)};
}

} // namespace gpipe::runtime::cuda
