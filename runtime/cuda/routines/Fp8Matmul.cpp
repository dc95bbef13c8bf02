// A GEMM on copies of its operands in 8 bits, which cuBLASLt takes only with the sum along their
// rows. Each scale comes from the operand itself, so no plan and no earlier step can change it.

#include "cuda/routines/Gemm.h"
#include "cuda/routines/Routines.h"
#include "gpipe/contract/CudaLimits.h"

namespace gpipe::runtime::cuda {
namespace {

struct Operand {
  Operand(cudaStream_t stream, gpipe_int rows, gpipe_int depth, bool sumsAlongRows,
          gpipe_int leading, gpipe_int offset, bool isGradient)
      : rounded{.type = GPIPE_BF16,
                .rows = rows,
                .columns = roundedDepth(depth),
                .leading = roundedDepth(depth),
                .fp8 = isGradient ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3},
        offset(offset), bytes(roundedBytes(rows, depth)) {
    MatrixExtent stored{GPIPE_BF16, sumsAlongRows ? rows : depth, sumsAlongRows ? depth : rows,
                        leading};
    round = prepareFp8Rounding(stream, stored, (offset | leading | stored.columns) % 8 == 0,
                               !sumsAlongRows, isGradient);
  }

  void roundInto(void *buffer, const void *largest, std::byte *copy) const {
    round(static_cast<uint16_t *>(buffer) + offset, largest, copy);
  }

  Matrices rounded;
  gpipe_int offset;
  size_t bytes;
  Fp8Rounding round;
};

} // namespace

Routine prepareFp8Matmul(Libraries &libraries, const gpipe_routine &routine) {
  if (currentCapability() < kFp8Capability)
    throw Error("--precision fp8 needs a GPU of compute capability 8.9 or later; use bf16");
  const gpipe_matmul &p = routine.matmul;
  Operand a(libraries.stream, p.m, p.k, !p.a_transposed, p.a_leading, p.a_offset,
            p.a_is_gradient != 0);
  Operand b(libraries.stream, p.n, p.k, p.b_transposed != 0, p.b_leading, p.b_offset,
            p.b_is_gradient != 0);
  b.rounded.transposed = true;
  size_t copies = a.bytes + b.bytes, limit = libraries.options.workspaceLimit;
  limit -= std::min(limit, copies);

  Gemm plain{a.rounded, b.rounded, {typeOfResult(routine), 0, p.m, p.n, p.n}, 1, p.accumulate != 0};
  Gemm fused = plain;
  fused.bias = p.bias != 0;
  fused.activation = static_cast<gpipe_activation>(p.activation);
  // Beside a float32 result, cuBLASLt would take the bias for bfloat16.
  GemmPlan plan(libraries, is16Bit(plain.c.type) ? fused : plain, 1, limit);
  bool isFused = is16Bit(plain.c.type) && plan.algorithms() > 0;
  if (!isFused)
    plan = GemmPlan(libraries, plain, 1, limit);

  auto run = [=, result = routine.operands.count - 1](void *const *buffers, std::byte *workspace) {
    std::byte *left = workspace, *right = workspace + a.bytes;
    a.roundInto(buffers[0], buffers[result - 2], left);
    b.roundInto(buffers[1], buffers[result - 1], right);
    plan.setScales(left, right);
    plan.run(0, left + kScaleBytes, right + kScaleBytes, buffers[2], buffers[result],
             workspace + copies);
  };
  Routine gemm{run, copies + plan.workspaceBytes(0), "cuBLASLt, in fp8", 3};
  return isFused ? gemm : withEpilogue(libraries, routine, gemm);
}

} // namespace gpipe::runtime::cuda
