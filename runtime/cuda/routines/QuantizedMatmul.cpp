// A GEMM with a quantised matrix: on its codes for few rows, and else through cuBLASLt.

#include "cuda/routines/Gemm.h"
#include "cuda/routines/Routines.h"
#include "gpipe/contract/Quantized.h"

namespace gpipe::runtime::cuda {
namespace {

/// Widens what `width` columns of the result need, and multiplies by that.
Routine prepareColumns(Libraries &libraries, const gpipe_routine &routine, gpipe_int first,
                       gpipe_int width) {
  const gpipe_matmul &p = routine.matmul;
  Tile tile = p.b_transposed ? Tile{first, 0, width, p.k} : Tile{0, first, p.k, width};
  Routine widening = prepareWidening(libraries.stream, routine, tile);
  gpipe_type type = typeOfBuffer(routine, 0);
  Gemm gemm{.a = {.type = type, .rows = p.m, .columns = p.k, .leading = p.k},
            .b = {.type = type,
                  .rows = tile.rows,
                  .columns = tile.columns,
                  .leading = tile.columns,
                  .transposed = p.b_transposed != 0},
            .c = {typeOfResult(routine), first, p.m, width, p.n},
            .count = 1,
            .tf32 = p.tf32 != 0};
  size_t limit = libraries.options.workspaceLimit, tileBytes = widening.workspaceBytes;
  GemmPlan plan(libraries, gemm, 1, limit - std::min(limit, tileBytes));
  return {[=, result = routine.operands.count - 1](void *const *buffers, std::byte *workspace) {
            widening.run(buffers, workspace);
            plan.run(0, buffers[0], workspace, nullptr, gemm.c.locate(buffers[result]),
                     workspace + tileBytes);
          },
          tileBytes + plan.workspaceBytes(0), "", 2};
}

} // namespace

Routine prepareQuantizedMatmul(Libraries &libraries, const gpipe_routine &routine) {
  const gpipe_matmul &p = routine.matmul;
  if (p.m <= kMostDirectRows && p.b_transposed) {
    std::optional<Routine> quick = prepareTensorProduct(libraries.stream, routine);
    return quick ? *quick : prepareDirectProduct(libraries.stream, routine);
  }
  std::vector<Routine> tiles;
  gpipe_int width = widenedColumns(p, bytesOfFloat(typeOfBuffer(routine, 0)));
  for (gpipe_int first = 0; first < p.n; first += width)
    tiles.push_back(prepareColumns(libraries, routine, first, std::min(width, p.n - first)));
  return inSequence(tiles, "cuBLASLt, on widened tiles");
}

} // namespace gpipe::runtime::cuda
