// GEMMs whose rows each have their own expert's matrix.

#include "cpu/Instructions.h"
#include "cpu/Routines.h"
#include "formats/Half.h"
#include "gpipe/contract/Routed.h"

#include <numeric>
#include <omp.h>

namespace gpipe::runtime::cpu {
namespace {

/// A buffer of any float type.
struct Floats {
  void read(gpipe_int first, gpipe_int count, float *to) const {
    const auto *halves = static_cast<const uint16_t *>(elements) + first;
    if (type == GPIPE_F32)
      std::copy_n(static_cast<const float *>(elements) + first, count, to);
    else if (type == GPIPE_BF16)
      std::transform(halves, halves + count, to, [](uint16_t x) { return fromBfloat16(x); });
    else
      std::transform(halves, halves + count, to, [](uint16_t x) { return fromFloat16(x); });
  }

  void write(gpipe_int first, gpipe_int count, const float *from) const {
    auto *halves = static_cast<uint16_t *>(elements) + first;
    if (type == GPIPE_F32)
      std::copy_n(from, count, static_cast<float *>(elements) + first);
    else if (type == GPIPE_BF16)
      std::transform(from, from + count, halves, [](float x) { return toBfloat16(x); });
    else
      std::transform(from, from + count, halves, [](float x) { return toFloat16(x); });
  }

  std::byte *at(gpipe_int index) const {
    return static_cast<std::byte *>(elements) + index * bytesOfFloat(type);
  }

  void *elements;
  gpipe_type type;
};

/// Its blocks follow from the shapes and the routing alone, so threads do not change its bits.
class RoutedProduct {
public:
  RoutedProduct(const gpipe_routine &routine, void *const *buffers, int *routing)
      : routine(routine), p(routine.matmul), buffers(buffers), a(floatsIn(0)), b(floatsIn(1)),
        c(floatsIn(routine.operands.count - 1)), order(routing), starts(routing + routedRowsOf(p)) {
    groupRows(Buffer{buffers[routine.operands.count - 2]});
  }

  /// Takes blocks until no thread finds one left.
  void work(float *scratch) {
    gpipe_int number = 0, mine = next++;
    for (gpipe_int expert = 0; expert < p.experts + (p.a_transposed ? 0 : 1); ++expert) {
      std::span rows(order + starts[expert], order + starts[expert + 1]);
      gpipe_int height = p.a_transposed ? p.m : std::ssize(rows);
      // Equal blocks, so that none packs a matrix for a few rows.
      gpipe_int blocks = countOf(height, p.a_transposed ? kRoutedColumns : kRoutedRows);
      for (gpipe_int column = 0; column < p.n; column += kRoutedColumns)
        for (gpipe_int block = 0; block < blocks; ++block) {
          if (number++ != mine)
            continue;
          gpipe_int first = height * block / blocks, count = height * (block + 1) / blocks - first;
          Range columns{column, std::min(kRoutedColumns, p.n - column)};
          if (p.a_transposed)
            addOuterProducts(expert, rows, {first, count}, columns, scratch);
          else
            multiply(expert, rows.subspan(first, count), columns, scratch);
          mine = next++;
        }
    }
  }

private:
  struct Range {
    gpipe_int first, count;
  };

  Floats floatsIn(int buffer) const { return {buffers[buffer], typeOfBuffer(routine, buffer)}; }

  void groupRows(const int64_t *experts) const {
    auto groupOf = [&](int row) {
      return experts[row] >= 0 && experts[row] < p.experts ? experts[row] : p.experts;
    };
    std::fill_n(starts, p.experts + 3, 0);
    for (int row = 0; row < routedRowsOf(p); ++row)
      ++starts[groupOf(row) + 2];
    std::partial_sum(starts, starts + p.experts + 3, starts);
    for (int row = 0; row < routedRowsOf(p); ++row)
      order[starts[groupOf(row) + 1]++] = row;
  }

  static void gather(Floats from, gpipe_int width, std::span<const int> rows, Range columns,
                     float *to) {
    for (size_t i = 0; i < rows.size(); ++i)
      from.read(rows[i] * width + columns.first, columns.count, to + i * columns.count);
  }

  void multiply(gpipe_int expert, std::span<const int> rows, Range columns, float *scratch) const {
    gpipe_int m = std::ssize(rows);
    float *left = scratch, *sums = left + m * p.k;
    float *rest = scratch + countOf(m * (p.k + p.n), kLine) * kLine;
    if (expert == p.experts) {
      for (int row : rows)
        std::fill(c.at(row * p.n + columns.first), c.at(row * p.n + columns.first + columns.count),
                  std::byte{});
      return;
    }
    gather(a, p.k, rows, {0, p.k}, left);
    gpipe_int matrix = p.b_offset + expert * p.b_batch_strides[1];
    if (p.b_bits > 0)
      multiplyCodes(matrix, m, left, columns, sums, rest);
    else
      multiplyFloats(matrix, m, left, columns, sums, rest);
    for (gpipe_int i = 0; i < m; ++i)
      c.write(rows[i] * p.n + columns.first, columns.count, sums + i * p.n + columns.first);
  }

  void multiplyCodes(gpipe_int matrix, gpipe_int m, const float *left, Range columns, float *sums,
                     float *scratch) const {
    gpipe_matmul shape = p;
    shape.m = m;
    auto groupsIn = [&](int buffer) {
      return Vector{floatsIn(buffer).at(matrix / p.b_group), typeOfBuffer(routine, buffer)};
    };
    simdKernels().multiplyQuantized(
        {shape, left, static_cast<const unsigned char *>(b.elements) + matrix * p.b_bits / 8,
         groupsIn(2), p.b_zero_points ? groupsIn(3) : Vector{}, sums},
        columns.first, columns.first + columns.count, scratch);
  }

  void multiplyFloats(gpipe_int matrix, gpipe_int m, const float *left, Range columns, float *sums,
                      float *scratch) const {
    bool widens = is16Bit(b.type), transposed = p.b_transposed != 0;
    for (gpipe_int inner = 0, depth = 0; inner < p.k; inner += depth) {
      depth = widens ? std::min(kRoutedDepth, p.k - inner) : p.k;
      Range down{inner, depth}, across = columns;
      if (transposed)
        std::swap(down, across);
      gpipe_int corner = matrix + down.first * p.b_leading + across.first;
      float *tile = scratch + kMatmulScratchFloats;
      for (gpipe_int line = 0; widens && line < down.count; ++line)
        b.read(corner + line * p.b_leading, across.count, tile + line * across.count);
      simdKernels().multiplyMatrices({m, columns.count, depth, left + inner,
                                      widens ? tile : Buffer{b.at(corner)}, sums + columns.first,
                                      p.k, widens ? across.count : p.b_leading, p.n, false,
                                      transposed, inner > 0},
                                     scratch);
    }
  }

  void addOuterProducts(gpipe_int expert, std::span<const int> rows, Range lines, Range columns,
                        float *scratch) const {
    float *sums = Buffer{c.at((expert * p.m + lines.first) * p.n + columns.first)};
    for (gpipe_int line = 0; rows.empty() && !p.accumulate && line < lines.count; ++line)
      std::fill_n(sums + line * p.n, columns.count, 0.0F);
    for (size_t first = 0; first < rows.size(); first += kRoutedRows) {
      std::span some = rows.subspan(first, std::min<size_t>(kRoutedRows, rows.size() - first));
      float *left = scratch + kMatmulScratchFloats, *right = left + some.size() * lines.count;
      gather(a, p.m, some, lines, left);
      gather(b, p.n, some, columns, right);
      simdKernels().multiplyMatrices({lines.count, columns.count, std::ssize(some), left, right,
                                      sums, lines.count, columns.count, p.n, true, false,
                                      p.accumulate || first > 0},
                                     scratch);
    }
  }

  const gpipe_routine &routine;
  const gpipe_matmul &p;
  void *const *buffers;
  Floats a, b, c;
  int *order, *starts;
  std::atomic<gpipe_int> next = 0;
};

} // namespace

Routine prepareRoutedMatmul(const gpipe_routine &routine, Exchange &exchange,
                            size_t workspaceLimit) {
  constexpr gpipe_int kFewestProducts = 1 << 18;
  const gpipe_matmul &p = routine.matmul;
  size_t routingBytes = alignedPart(sizeof(int) * routingIntegers(p));
  size_t partBytes =
      alignedPart(sizeof(float) * (kMatmulScratchFloats +
                                   routedScratchFloats(p, is16Bit(typeOfBuffer(routine, 0)))));
  // A lone thread has two parts, so that a waiting rank can help.
  size_t most = p.m * p.n * p.k < kFewestProducts ? 1 : std::max(omp_get_max_threads(), 2);
  auto parts = static_cast<int>(std::clamp<size_t>(
      (workspaceLimit - std::min(workspaceLimit, routingBytes)) / partBytes, 1, most));
  auto run = [=, &routine, &exchange](void *const *buffers, std::byte *workspace) {
    RoutedProduct product(routine, buffers, Buffer{workspace});
    auto runPart = [&](int part) {
      product.work(Buffer{workspace + routingBytes + part * partBytes});
    };
    runParts(parts, exchange, std::cref(runPart));
  };
  return {run, routingBytes + parts * partBytes, "grouped by expert"};
}

} // namespace gpipe::runtime::cpu
