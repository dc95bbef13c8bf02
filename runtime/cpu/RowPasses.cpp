// Sorting rows, their running sums, and non-maximum suppression.

#include "core/RowPasses.h"
#include "cpu/Routines.h"

#include <numeric>
#include <omp.h>

namespace gpipe::runtime::cpu {
namespace {

/// `pass` gets a row's number, and scratch memory of `bytes`.
template <typename Pass>
Routine forEachRow(const gpipe_row_pass &p, size_t bytes, size_t workspaceLimit, Pass pass) {
  size_t partBytes = alignedPart(bytes);
  gpipe_int threads = p.rows * p.length < kParallelFrom ? 1 : omp_get_max_threads();
  auto parts = static_cast<int>(std::clamp<size_t>(workspaceLimit / std::max<size_t>(partBytes, 1),
                                                   1, std::min(threads, p.rows)));
  return {[=](void *const *buffers, std::byte *workspace) {
#pragma omp parallel for num_threads(parts) if (parts > 1)
            for (int part = 0; part < parts; ++part)
              for (gpipe_int row = p.rows * part / parts; row < p.rows * (part + 1) / parts; ++row)
                pass(buffers, row, workspace + part * partBytes);
          },
          parts * partBytes};
}

template <typename T>
void sortRow(const gpipe_row_pass &p, const T *row, std::span<int> order, int64_t *result) {
  auto before = [&](int a, int b) { return sortsBefore(row, a, b, p.descending != 0); };
  std::iota(order.begin(), order.end(), 0);
  std::ranges::nth_element(order, order.begin() + p.count, before);
  std::ranges::sort(order.first(p.count), before);
  std::ranges::copy(order.first(p.count), result);
}

/// Floats add up in double, as in PyTorch, and integers wrap around.
template <typename T>
void scanRow(const T *row, gpipe_int length, T *result) {
  std::conditional_t<std::is_floating_point_v<T>, double, uint64_t> sum = 0;
  for (gpipe_int i = 0; i < length; ++i)
    result[i] = static_cast<T>(sum += row[i]);
}

void suppressRow(const gpipe_row_pass &p, const float *boxes, const uint8_t *candidates, int *kept,
                 uint8_t *result) {
  for (int box = 0, count = 0; box < p.length; ++box) {
    result[box] =
        candidates[box] != 0 && count < p.count &&
        std::none_of(
            kept, kept + count,
            [&](int other) { return overlaps(boxes + 4 * other, boxes + 4 * box, p.threshold); });
    if (result[box] != 0)
      kept[count++] = box;
  }
}

} // namespace

Routine prepareRowPass(const gpipe_routine &routine, size_t workspaceLimit) {
  const gpipe_row_pass &p = routine.row_pass;
  if (routine.function == GPIPE_SUPPRESS)
    return forEachRow(p, p.length * sizeof(int), workspaceLimit,
                      [p](void *const *b, gpipe_int row, std::byte *scratch) {
                        gpipe_int first = row * p.length;
                        suppressRow(p, static_cast<float *>(b[0]) + 4 * first,
                                    static_cast<uint8_t *>(b[1]) + first, Buffer{scratch},
                                    static_cast<uint8_t *>(b[2]) + first);
                      });
  return withNumber(typeOfBuffer(routine, 0), [&]<typename T>(T) {
    if (routine.function == GPIPE_SCAN)
      return forEachRow(p, 0, workspaceLimit, [p](void *const *b, gpipe_int row, std::byte *) {
        scanRow(static_cast<T *>(b[0]) + row * p.length, p.length,
                static_cast<T *>(b[1]) + row * p.length);
      });
    return forEachRow(p, p.length * sizeof(int), workspaceLimit,
                      [p](void *const *b, gpipe_int row, std::byte *scratch) {
                        sortRow(p, static_cast<T *>(b[0]) + row * p.length,
                                std::span(reinterpret_cast<int *>(scratch), p.length),
                                static_cast<int64_t *>(b[1]) + row * p.count);
                      });
  });
}

} // namespace gpipe::runtime::cpu
