// The GEMM is cut along its longest axis, into as few blocks as let each one's copies fit.

#include "cuda/routines/Padding.h"

#include "cuda/routines/Routines.h"
#include "gpipe/contract/CudaLimits.h"

#include <algorithm>
#include <array>

namespace gpipe::runtime::cuda {
namespace {

enum Axis : uint8_t { M, N, K };
enum Role : uint8_t { A, B, C };
using Sizes = std::array<gpipe_int, 3>;

constexpr std::array kRoles{A, B, C};
constexpr std::array kMatrices{&Gemm::a, &Gemm::b, &Gemm::c};

Sizes sizesOf(const Gemm &p) {
  return {p.c.rows, p.c.columns, p.a.transposed ? p.a.rows : p.a.columns};
}

/// The axes of a matrix's rows and columns, as it is stored.
std::array<Axis, 2> axesOf(const Gemm &p, Role role) {
  auto [rows, columns] = std::array<std::array<Axis, 2>, 3>{{{M, K}, {K, N}, {M, N}}}[role];
  return (p.*kMatrices[role]).transposed ? std::array{columns, rows} : std::array{rows, columns};
}

gpipe_int roundUp(gpipe_int size, gpipe_int unit) { return (size + unit - 1) / unit * unit; }

bool isAligned(const Matrices &matrix) {
  return (matrix.offset | matrix.leading | matrix.columns) * bytesOfFloat(matrix.type) % 16 == 0;
}

/// The part of a GEMM from `first` on along one axis.
struct Block {
  Block(const Gemm &whole, Axis cut, gpipe_int first, gpipe_int length)
      : inPlace(whole), padded(whole) {
    Sizes sizes = sizesOf(whole), starts{};
    bool splitsSum = cut == K && length < sizes[K];
    startsSum = !splitsSum || first == 0;
    endsSum = !splitsSum || first + length >= sizes[K];
    padded.accumulate = whole.accumulate || !startsSum;
    starts[cut] = first;
    sizes[cut] = std::min(length, sizes[cut] - first);
    Sizes rounded = sizes;
    for (Role role : kRoles) {
      Axis columns = axesOf(whole, role)[1];
      rounded[columns] = roundUp(sizes[columns], 8);
    }
    // The result comes first, so that it stays where it is while the blocks of a sum go by.
    for (Role role : {C, A, B}) {
      auto [rows, columns] = axesOf(whole, role);
      Matrices &original = inPlace.*kMatrices[role], &copy = padded.*kMatrices[role];
      original.offset += starts[rows] * original.leading + starts[columns];
      original.rows = sizes[rows];
      original.columns = sizes[columns];
      copy = original;
      gpipe_type type = role == C && splitsSum ? GPIPE_F32 : original.type;
      if (isAligned(original) && type == original.type && rounded[rows] == sizes[rows] &&
          rounded[columns] == sizes[columns])
        continue;
      copy = {.type = type,
              .rows = rounded[rows],
              .columns = rounded[columns],
              .leading = rounded[columns],
              .transposed = original.transposed};
      copies[role] = bytes;
      bytes += alignedPart(copy.rows * copy.columns * bytesOfFloat(type));
    }
  }

  Gemm inPlace, padded;
  /// Where in the workspace each matrix's copy is, if it has one.
  std::array<std::optional<size_t>, 3> copies;
  size_t bytes = 0;
  bool startsSum, endsSum;
};

std::vector<Block> cutToFit(const Gemm &whole, size_t bytes) {
  constexpr gpipe_int kTile = 128;
  Sizes sizes = sizesOf(whole);
  auto cut = static_cast<Axis>(std::ranges::max_element(sizes) - sizes.begin());
  for (gpipe_int count = 1; (count - 1) * kTile < sizes[cut]; ++count) {
    gpipe_int length = roundUp((sizes[cut] + count - 1) / count, kTile);
    std::vector<Block> blocks;
    for (gpipe_int first = 0; first < sizes[cut]; first += length)
      blocks.emplace_back(whole, cut, first, length);
    if (std::ranges::max(blocks, {}, &Block::bytes).bytes <= bytes)
      return blocks;
  }
  return {};
}

Routine prepareBlock(Libraries &libraries, const Block &block, int resultBuffer) {
  GemmPlan plan(libraries, block.padded, 1, libraries.options.workspaceLimit - block.bytes);
  auto extentOf = [](const Gemm &p, Role role) {
    const Matrices &matrix = p.*kMatrices[role];
    return MatrixExtent{matrix.type, matrix.rows, matrix.columns, matrix.leading};
  };
  std::array<Conversion, 3> copyIn;
  for (Role role : kRoles)
    if (block.copies[role] && (role != C || (block.startsSum && block.inPlace.accumulate)))
      copyIn[role] = prepareMatrixCopy(libraries.stream, extentOf(block.inPlace, role),
                                       extentOf(block.padded, role));
  Conversion copyOut;
  if (block.copies[C] && block.endsSum)
    copyOut =
        prepareMatrixCopy(libraries.stream, extentOf(block.padded, C), extentOf(block.inPlace, C));

  return {[=](void *const *buffers, std::byte *workspace) {
            std::array<std::byte *, 3> originals{}, used{};
            for (Role role : kRoles) {
              originals[role] =
                  (block.inPlace.*kMatrices[role]).locate(buffers[role == C ? resultBuffer : role]);
              used[role] = block.copies[role] ? workspace + *block.copies[role] : originals[role];
              if (copyIn[role])
                copyIn[role](originals[role], used[role]);
            }
            plan.run(0, used[A], used[B], /*bias=*/nullptr, used[C], workspace + block.bytes);
            if (copyOut)
              copyOut(used[C], originals[C]);
          },
          block.bytes + plan.workspaceBytes(0)};
}

} // namespace

bool gainsFromPadding(const Gemm &p) {

  Sizes sizes = sizesOf(p);
  return (is16Bit(p.a.type) || p.tf32) && !(isAligned(p.a) && isAligned(p.b) && isAligned(p.c)) &&
         isWorthPadding(sizes[M], sizes[N], sizes[K]);
}

std::optional<Routine> preparePadded(Libraries &libraries, const Gemm &gemm, int resultBuffer) {
  // An eighth of the workspace is left for cuBLASLt.
  std::vector<Routine> blocks;
  for (const Block &block : cutToFit(gemm, libraries.options.workspaceLimit / 8 * 7))
    blocks.push_back(prepareBlock(libraries, block, resultBuffer));
  if (blocks.empty())
    return std::nullopt;
  return inSequence(blocks, "cuBLASLt, padded");
}

} // namespace gpipe::runtime::cuda
