// Sorting rows, their running sums, and non-maximum suppression.

#include "core/RowPasses.h"
#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::kBlockThreads;
using gpipe::cuda::kWarpThreads;
using gpipe::cuda::minimum;

/// An element's place among `kMergedRuns` sorted runs is the number of theirs that come before it.
/// Without `runs`, each is one element, and without `merged` this is the last pass.
template <typename T>
__global__ void mergeRuns(const T *__restrict__ input, const int *__restrict__ runs,
                          int *__restrict__ merged, int64_t *__restrict__ result, gpipe_row_pass p,
                          gpipe_int run) {
  forEachItem(p.rows * p.length, [&](gpipe_int item) {
    gpipe_int row = item, own = peel(row, p.length);
    auto at = [&](gpipe_int place) {
      return runs ? runs[row * p.length + place] : static_cast<int>(place);
    };
    int position = at(own);
    gpipe_int first = own & -(run * kMergedRuns), place = first;
    for (gpipe_int start = first; start < minimum(first + run * kMergedRuns, p.length);
         start += run) {
      gpipe_int low = start, high = minimum(start + run, p.length);
      while (low < high)
        if (gpipe_int middle = (low + high) / 2;
            sortsBefore(input + row * p.length, at(middle), position, p.descending != 0))
          low = middle + 1;
        else
          high = middle;
      place += low - start;
    }
    if (merged)
      merged[row * p.length + place] = position;
    else if (place < p.count)
      result[row * p.count + place] = position;
  });
}

template <typename T>
Routine prepareSort(cudaStream_t stream, const gpipe_row_pass &p) {
  auto launch = loadKernel(mergeRuns<T>, p.rows * p.length, stream);
  return {[=](void *const *buffers, std::byte *workspace) {
            int *runs = nullptr, *first = Buffer{workspace};
            for (gpipe_int run = 1; run == 1 || run < p.length; run *= kMergedRuns) {
              int *merged = runs == first ? first + p.rows * p.length : first;
              launch(Buffer{buffers[0]}, runs, run * kMergedRuns < p.length ? merged : nullptr,
                     Buffer{buffers[1]}, p, run);
              runs = merged;
            }
          },
          sortIntegers(p) * sizeof(int)};
}

/// A block takes a row, and a thread one stretch of it. Integers wrap around.
template <typename T>
__global__ void scanRows(const T *__restrict__ input, T *__restrict__ result, gpipe_row_pass p) {
  using Sum = std::conditional_t<std::is_floating_point_v<T>, double, uint64_t>;
  __shared__ Sum stretches[kBlockThreads];
  gpipe_int each = (p.length + blockDim.x - 1) / blockDim.x;
  for (gpipe_int row = blockIdx.x; row < p.rows; row += gridDim.x) {
    gpipe_int first = row * p.length + threadIdx.x * each,
              end = minimum(first + each, (row + 1) * p.length);
    Sum sum = 0;
    for (gpipe_int i = first; i < end; ++i)
      sum += input[i];
    __syncthreads();
    stretches[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (unsigned thread = 0; thread < threadIdx.x; ++thread)
      sum += stretches[thread];
    for (gpipe_int i = first; i < end; ++i)
      result[i] = static_cast<T>(sum += input[i]);
  }
}

/// A block takes a row. Each box that is kept strikes out those after it that it overlaps.
__global__ void suppressRows(const float *__restrict__ allBoxes,
                             const uint8_t *__restrict__ candidates, uint8_t *result,
                             gpipe_row_pass p) {
  for (gpipe_int row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const float *boxes = allBoxes + 4 * row * p.length;
    uint8_t *kept = result + row * p.length;
    for (gpipe_int box = threadIdx.x; box < p.length; box += blockDim.x)
      kept[box] = candidates[row * p.length + box] != 0 && p.count > 0;
    __syncthreads();
    for (gpipe_int box = 0, count = 0; box < p.length && count < p.count; ++box) {
      if (kept[box] == 0)
        continue;
      ++count;
      __syncthreads();
      for (gpipe_int other = box + 1 + threadIdx.x; other < p.length; other += blockDim.x)
        if (count == p.count || overlaps(boxes + 4 * box, boxes + 4 * other, p.threshold))
          kept[other] = 0;
      __syncthreads();
    }
  }
}

} // namespace

Routine prepareRowPass(cudaStream_t stream, const gpipe_routine &routine) {
  const gpipe_row_pass &p = routine.row_pass;
  unsigned threads = p.length <= 16 * kWarpThreads ? kWarpThreads : kBlockThreads;
  if (routine.function == GPIPE_SUPPRESS) {
    auto launch = loadKernel(suppressRows, p.rows * threads, stream, threads);
    return {
        [=](void *const *b, std::byte *) { launch(Buffer{b[0]}, Buffer{b[1]}, Buffer{b[2]}, p); }};
  }
  return withNumber(typeOfBuffer(routine, 0), [&]<typename T>(T) {
    if (routine.function == GPIPE_SORT)
      return prepareSort<T>(stream, p);
    auto launch = loadKernel(scanRows<T>, p.rows * threads, stream, threads);
    return Routine{[=](void *const *b, std::byte *) { launch(Buffer{b[0]}, Buffer{b[1]}, p); }};
  });
}

} // namespace gpipe::runtime::cuda
