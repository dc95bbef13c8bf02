// Reads a matrix of 4 or 8 bits.

#pragma once

#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {

struct FloatsOfAnyType {
  const void *elements;
  gpipe_type type;

  // Loading and widening are apart, so that a kernel can start all its loads before it waits.

  __device__ uint32_t bitsAt(gpipe_int index) const {
    bool isWide = type == GPIPE_F32;
    uint32_t wide = elements && isWide ? static_cast<const uint32_t *>(elements)[index] : 0;
    return elements && !isWide ? static_cast<const uint16_t *>(elements)[index] : wide;
  }

  __device__ float widen(uint32_t bits) const {
    uint32_t wide = type == GPIPE_BF16 ? bits << 16U : bits;
    float value = 0;
    memcpy(&value, &wide, sizeof wide);
    return type == GPIPE_F16 ? float(__half(__half_raw{static_cast<uint16_t>(bits)})) : value;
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

  struct StoredGroup {
    uint32_t scale, zero;
  };
  struct Group {
    float scale, zero;
  };

  __device__ Group widen(StoredGroup group) const {
    return {scales.widen(group.scale),
            zeroPoints.elements ? zeroPoints.widen(group.zero) : 1 << (Bits - 1)};
  }

  __device__ StoredGroup groupOf(gpipe_int row, unsigned octet) const {
    gpipe_int group = row * groups + octet / groupOctets;
    return {scales.bitsAt(group), zeroPoints.bitsAt(group)};
  }

  __device__ Pack<float, 8> read(gpipe_int row, unsigned octet) const {
    return decode(codes[row * octets + octet], widen(groupOf(row, octet)));
  }

  __device__ static Pack<float, 8> decode(Octet words, Group group) {
    Pack<float, 8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Under the power of two that makes its lowest bit worth 1, which is quicker than a
      // conversion, and mostly needs no shift.
      unsigned place = i * Bits % 16, half = words[i * Bits / 32] >> (i * Bits % 32 - place);
      uint32_t bits = (127 + 23 - place) << 23U | (half & ((1U << Bits) - 1) << place);
      float shifted = 0;
      memcpy(&shifted, &bits, sizeof bits);
      values[i] = (shifted - static_cast<float>(1 << (23 - place)) - group.zero) * group.scale;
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
