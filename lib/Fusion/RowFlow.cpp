#include "Fusion/RowFlow.h"
#include "nn/Collectives.h"

using namespace mlir;

namespace gpipe {
namespace {

using pipe::Cut;

constexpr RowFlow kUnsound{.isSound = false};

/// Whether a loop runs once over a buffer's rows, and over nothing outside them.
bool spansRows(int64_t size, int64_t stride, const BufferRows &rows) {
  return size % rows.capacity == 0 && size * stride == rows.stride * rows.capacity;
}

/// For a buffer that a loop of `size` writes with `stride`.
BufferRows rowsAlong(const BufferRows &along, int64_t size, int64_t stride) {
  return {along.extent, along.capacity, size / along.capacity * stride};
}

RowFlow followRoutedRows(pipe::GemmAttr gemm, const BufferRows &along, RowsOfBuffers &rows) {
  bool isOuter = gemm.getA().getTransposed();
  int64_t count = isOuter ? gemm.getK() : gemm.getM();
  auto spans = [&](const std::optional<BufferRows> &own, int64_t width) {
    return !own || spansRows(count, width, *own);
  };
  if (!spans(rows[0], gemm.getA().getLeading()) || !spans(rows[rows.size() - 2], 1) ||
      !spans(rows[1], isOuter ? gemm.getN() : 0))
    return kUnsound;
  if (!isOuter)
    rows.back() = rowsAlong(along, count, gemm.getN());
  return {isOuter ? Cut::K : Cut::M};
}

} // namespace

RowFlow followRows(pipe::KernelOp kernel, const BufferRows &along, RowsOfBuffers &rows) {
  ArrayRef<int64_t> space = kernel.getSpace();
  auto rowsOf = [&](Value buffer) -> auto & {
    return rows[cast<BlockArgument>(buffer).getArgNumber()];
  };
  auto axes = llvm::seq(space.size());
  auto found = llvm::find_if(axes, [&](size_t axis) {
    return llvm::all_of(kernel.getOps<pipe::LoadOp>(), [&](pipe::LoadOp load) {
      const std::optional<BufferRows> &own = rowsOf(load.getBuffer());
      return !own || spansRows(space[axis], load.getAccess().getStrides()[axis], *own);
    });
  });
  size_t parallelRank = kernel.getParallelSpace().size();
  if (found == axes.end() || *found > parallelRank)
    return kUnsound;
  for (auto store : kernel.getOps<pipe::StoreOp>())
    if (int64_t stride = store.getAccess().getStrides()[*found]; stride != 0)
      rowsOf(store.getBuffer()) = rowsAlong(along, space[*found], stride);
  // Partial sums must leave out the rows that are not live.
  if (kernel.getSumRows() > 0 && *found < space.size() - kernel.getColumnSpace().size())
    return nn::product(space.take_front(*found)) == 1 ? RowFlow{Cut::Row} : kUnsound;
  if (kernel.getSumRows() > 0)
    return {.isSound = *found < parallelRank};
  if (*found == parallelRank)
    return {Cut::Row};
  return {nn::product(space.take_front(*found)) == 1 ? Cut::Items : Cut::Uncut};
}

RowFlow followRows(pipe::GemmAttr gemm, const BufferRows &along, RowsOfBuffers &rows) {
  if (gemm.getExperts() > 0)
    return followRoutedRows(gemm, along, rows);
  int64_t m = gemm.getM(), n = gemm.getN(), k = gemm.getK();
  int64_t outer = gemm.getOuterBatch(), inner = gemm.getInnerBatch();
  // For the strides of a loop in the two operands.
  auto spans = [&](int64_t size, int64_t inA, int64_t inB) {
    return (!rows[0] || spansRows(size, inA, *rows[0])) &&
           (!rows[1] || spansRows(size, inB, *rows[1]));
  };
  auto down = [](pipe::MatricesAttr x) { return x.getTransposed() ? 1 : x.getLeading(); };
  auto across = [](pipe::MatricesAttr x) { return x.getTransposed() ? x.getLeading() : 1; };
  pipe::MatricesAttr a = gemm.getA(), b = gemm.getB();
  if (outer > 1 ? spans(outer, a.getOuterStride(), b.getOuterStride())
                : spans(inner, a.getInnerStride(), b.getInnerStride())) {
    rows.back() = rowsAlong(along, outer * inner, m * n);
    return {Cut::Batch};
  }
  if (spans(m, down(a), 0)) {
    rows.back() = rowsAlong(along, m, n);
    return {outer * inner == 1 ? Cut::M : Cut::Uncut};
  }
  if (spans(k, across(a), down(b)))
    return {Cut::K};
  if (!spans(n, 0, across(b)))
    return kUnsound;
  rows.back() = rowsAlong(along, n, 1);
  return {};
}

RowFlow followRows(pipe::ConvolutionAttr convolution, const BufferRows &along,
                   RowsOfBuffers &rows) {
  ArrayRef<int64_t> input = convolution.getImages().getInput(),
                    output = convolution.getImages().getOutput();
  if (input.size() != 3 || input[0] != 1 || input[1] % along.capacity != 0 ||
      input.drop_back() != output.drop_back())
    return kUnsound;
  if (convolution.getPass() != pipe::ConvolutionPass::FilterGradient)
    rows.back() = rowsAlong(
        along, input[1],
        (convolution.getPass() == pipe::ConvolutionPass::Forward ? output : input).back());
  return {Cut::Length};
}

RowFlow followRows(pipe::CollectiveCallAttr collective, const BufferRows &along,
                   RowsOfBuffers &rows) {
  nn::CollectiveAttr call = collective.getCall();
  int64_t part = collective.getElements(), spanned = along.stride * along.capacity;
  if (call.getJoins() == nn::Joins::None) {
    auto pieceOf = [&](bool hasAll) { return hasAll ? part * call.getRanks() : part; };
    if (int64_t outer = collective.getOuter();
        outer > 1 && spansRows(outer, pieceOf(nn::takesAllParts(call.getKind())), along)) {
      rows.back() = rowsAlong(along, outer, pieceOf(nn::givesAllParts(call.getKind())));
      return {};
    }
    rows.back() = along;
    bool hasParts = nn::takesAllParts(call.getKind()) || nn::givesAllParts(call.getKind());
    return part % spanned != 0 ? kUnsound
                               : RowFlow{part == spanned && !hasParts ? Cut::Length : Cut::Uncut};
  }
  bool scatters = call.getJoins() == nn::Joins::Input;
  rows.back() = rowsAlong(along, scatters ? part : part * call.getRanks(), 1);
  return spanned == (scatters ? part * call.getRanks() : part) ? RowFlow{Cut::Length} : kUnsound;
}

RowFlow followRows(pipe::RowPassAttr pass, const BufferRows &along, RowsOfBuffers &rows) {
  if (pass.getKind() == pipe::RowPassKind::Suppress)
    return kUnsound;
  bool isAcross = spansRows(pass.getRows(), pass.getLength(), along);
  if (!isAcross && (pass.getRows() > 1 || pass.getCount() < pass.getLength() ||
                    !spansRows(pass.getLength(), 1, along)))
    return kUnsound;
  rows.back() = rowsAlong(along, pass.getRows() * pass.getCount(), 1);
  return {isAcross ? Cut::Batch : Cut::Length};
}

RowFlow followRows(pipe::LookupAttr lookup, const BufferRows &along, RowsOfBuffers &rows) {
  int64_t outer = lookup.getOuter(), inner = lookup.getInner(), count = lookup.getIndices();
  bool scatters = lookup.getScatters();
  const std::optional<BufferRows> &data = rows[0], &indices = rows[1];
  if (outer > 1) {
    if (indices || !data ||
        !spansRows(outer, (scatters ? count : lookup.getEntries()) * inner, *data))
      return kUnsound;
    rows.back() = rowsAlong(along, outer, (scatters ? lookup.getEntries() : count) * inner);
    return {Cut::Batch};
  }
  if ((indices && !spansRows(count, 1, *indices)) || (data && !spansRows(count, inner, *data)))
    return kUnsound;
  if (!scatters)
    rows.back() = rowsAlong(along, count, inner);
  return {Cut::Length};
}

} // namespace gpipe
