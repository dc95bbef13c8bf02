// Turns a matmul into calls of cuBLASLt, and finishes what those leave undone.

#include "cuda/routines/Padding.h"
#include "cuda/routines/Routines.h"

#include <algorithm>
#include <array>

namespace gpipe::runtime::cuda {
namespace {

/// A matmul's batch has two levels. cuBLASLt strides over the longer, and a loop over the other.
int stridedLevel(const gpipe_matmul &p) { return p.batch[0] > p.batch[1] ? 0 : 1; }

/// The GEMMs of the strided level, without the epilogue.
Gemm gemmOf(const gpipe_routine &routine) {
  const gpipe_matmul &p = routine.matmul;
  int level = stridedLevel(p);
  auto describe = [&](int buffer, gpipe_int rows, gpipe_int columns, gpipe_int transposed,
                      gpipe_int leading, gpipe_int offset, const gpipe_int *strides) {
    return Matrices{.type = typeOfBuffer(routine, buffer),
                    .offset = offset,
                    .rows = transposed ? columns : rows,
                    .columns = transposed ? rows : columns,
                    .leading = leading,
                    .stride = p.batch[level] > 1 ? strides[level] : 0,
                    .loopStride = p.batch[1 - level] > 1 ? strides[1 - level] : 0,
                    .transposed = transposed != 0};
  };
  std::array resultStrides{p.batch[1] * p.m * p.n, p.m * p.n};
  return {.a = describe(0, p.m, p.k, p.a_transposed, p.a_leading, p.a_offset, p.a_batch_strides),
          .b = describe(1, p.k, p.n, p.b_transposed, p.b_leading, p.b_offset, p.b_batch_strides),
          .c = describe(routine.operands.count - 1, p.m, p.n, 0, p.n, 0, resultStrides.data()),
          .count = p.batch[level],
          .accumulate = p.accumulate != 0,
          .tf32 = p.tf32 != 0};
}

/// A routine for each algorithm that the heuristics find, best first. If they find none, there is
/// still one for a GEMM without an epilogue.
std::vector<Routine> findAlgorithms(Libraries &libraries, const gpipe_routine &routine,
                                    const Gemm &whole) {
  // Some of cuBLASLt's kernels give each matrix a layer of the grid.
  constexpr gpipe_int kMostMatrices = 65535;
  constexpr int kTimedAlgorithms = 8;
  std::vector<GemmPlan> plans;
  for (gpipe_int first = 0; first < whole.count; first += kMostMatrices) {
    Gemm part = whole;
    part.count = std::min(whole.count - first, kMostMatrices);
    plans.emplace_back(libraries, part, libraries.options.autotune ? kTimedAlgorithms : 1,
                       libraries.options.workspaceLimit);
    if (whole.hasEpilogue() && plans.back().algorithms() == 0)
      return {};
  }

  gpipe_int loops = routine.matmul.batch[1 - stridedLevel(routine.matmul)];
  int result = routine.operands.count - 1;
  std::vector<Routine> routines;
  for (int algorithm = 0; algorithm < std::max(plans[0].algorithms(), 1); ++algorithm) {
    auto run = [=](void *const *buffers, std::byte *workspace) {
      for (gpipe_int loop = 0; loop < loops; ++loop)
        for (gpipe_int first = 0; first < whole.count; first += kMostMatrices)
          plans[first / kMostMatrices].run(algorithm, whole.a.locate(buffers[0], loop, first),
                                           whole.b.locate(buffers[1], loop, first),
                                           /*bias=*/buffers[2],
                                           whole.c.locate(buffers[result], loop, first), workspace);
    };
    // All plans but the last are alike.
    routines.push_back(
        {run, std::max(plans[0].workspaceBytes(algorithm), plans.back().workspaceBytes(algorithm)),
         whole.hasEpilogue() ? "cuBLASLt, fused epilogue" : "cuBLASLt", loops * plans.size()});
  }
  return routines;
}

} // namespace

Routine withEpilogue(Libraries &libraries, const gpipe_routine &routine, const Routine &gemm) {
  if (!routine.matmul.bias && routine.matmul.activation == GPIPE_NO_ACTIVATION)
    return gemm;
  return inSequence({gemm, prepareEpilogue(libraries.stream, routine)},
                    gemm.method + ", separate epilogue");
}

std::optional<Routine> preparePaddedMatmul(Libraries &libraries, const gpipe_routine &routine) {
  std::optional<Routine> padded =
      preparePadded(libraries, gemmOf(routine), routine.operands.count - 1);
  return padded ? withEpilogue(libraries, routine, *padded) : padded;
}

Routine prepareMatmul(Libraries &libraries, const gpipe_routine &routine) {
  if (routine.matmul.b_bits > 0)
    return prepareQuantizedMatmul(libraries, routine);
  if (routine.matmul.fp8)
    return prepareFp8Matmul(libraries, routine);
  if (typeOfResult(routine) == GPIPE_I32)
    return prepareByteMatmul(libraries.stream, routine.matmul);
  Gemm plain = gemmOf(routine), fused = plain;
  fused.bias = routine.matmul.bias != 0;
  fused.activation = static_cast<gpipe_activation>(routine.matmul.activation);
  std::vector<Routine> candidates = findAlgorithms(libraries, routine, fused);
  if (candidates.empty())
    for (const Routine &gemm : findAlgorithms(libraries, routine, plain))
      candidates.push_back(withEpilogue(libraries, routine, gemm));
  if (plain.count == 1 && gainsFromPadding(plain))
    if (std::optional<Routine> padded = preparePaddedMatmul(libraries, routine))
      candidates.insert(candidates.begin(), *padded);
  return chooseAmong(libraries, routine, candidates);
}

} // namespace gpipe::runtime::cuda
