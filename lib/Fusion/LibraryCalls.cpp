#include "Fusion/LibraryCalls.h"

#include "Views/Layout.h"
#include "nn/Collectives.h"
#include "nn/Numbers.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// cuBLASLt strides over one level of batch, and the runtime loops over a second.
constexpr size_t kBatchLevels = 2;

/// A batch of matrices as BLAS sees it.
struct Matrices {
  Layout batch;
  bool transposed;
  int64_t leadingDimension;
};

std::optional<Matrices> asMatrices(Value operand) {
  Layout layout = layoutOf(operand);
  ArrayRef<int64_t> shape = shapeOf(operand);
  int64_t rows = shape.drop_back().back(), columns = shape.back();
  std::optional<SmallVector<Runs>> axes =
      layout.splitInto({product(shape.drop_back(2)), rows, columns});
  if (!axes || (*axes)[1].size() > 1 || (*axes)[2].size() > 1 ||
      llvm::any_of(layout.runs, [](Run run) { return run.stride < 0; }))
    return std::nullopt;
  Layout batch(layout.offset, (*axes)[0]);
  int64_t rowStride = rows == 1 ? 0 : (*axes)[1].front().stride;
  int64_t columnStride = columns == 1 ? 0 : (*axes)[2].front().stride;
  if ((columns == 1 || columnStride == 1) && (rows == 1 || rowStride >= columns))
    return Matrices{batch, false, std::max(rowStride, columns)};
  if ((rows == 1 || rowStride == 1) && columnStride >= rows)
    return Matrices{batch, true, columnStride};
  return std::nullopt;
}

/// The loop nest over the matrices of `operands`, if it has few enough levels.
std::optional<Shape> batchLevels(ValueRange operands) {
  Space space(product(shapeOf(operands.front()).drop_back(2)));
  for (Value operand : operands) {
    std::optional<Matrices> matrices = asMatrices(operand);
    if (!matrices || !space.refine(matrices->batch))
      return std::nullopt;
  }
  Shape levels = space.shape();
  if (levels.size() > kBatchLevels)
    return std::nullopt;
  levels.insert(levels.begin(), kBatchLevels - levels.size(), 1);
  return levels;
}

/// The offset and the three outer strides of a tensor of four axes, if its rows are contiguous.
std::optional<Shape> asHeads(Value operand) {
  Layout layout = layoutOf(operand);
  std::optional<SmallVector<Runs>> axes = layout.splitInto(shapeOf(operand));
  if (!axes || llvm::any_of(*axes, [](const Runs &axis) { return axis.size() > 1; }) ||
      llvm::any_of(layout.runs, [](Run run) { return run.stride < 0; }))
    return std::nullopt;
  Shape strides = layout.stridesOver(shapeOf(operand));
  if (strides.pop_back_val() != 1 && shapeOf(operand).back() > 1)
    return std::nullopt;
  strides.insert(strides.begin(), layout.offset);
  return strides;
}

/// Has a `describe` for each op that is a library call.
class CallBuilder {
public:
  CallBuilder(Operation *op, bool accumulates)
      : context(op->getContext()), accumulates(accumulates), tf32(kTf32.isOn(op)) {}

  DescribedCall describe(MatmulOp op) const { return gemm(op, /*bias=*/false, /*gelu=*/false); }
  DescribedCall describe(LinearOp op) const {
    return gemm(op, op.getBias() != nullptr, op.getActivation() == Activation::Gelu);
  }
  DescribedCall describe(Fp8LinearOp op) const {
    return gemm(op, op.getBias() != nullptr, op.getActivation() == Activation::Gelu);
  }
  DescribedCall describe(QuantizedMatmulOp op) const {
    int64_t k = shapeOf(op.getLhs()).back(), length = op.getRowLength();
    int64_t experts = op.getExperts() ? shapeOf(op.getCodes()).front() / op.getMatrixRows() : 0;
    return {
        pipe::GemmAttr::get(context, shapeOf(op).front(), shapeOf(op).back(), k,
                            pipe::MatricesAttr::get(context, k, false, 0, 0, 0),
                            pipe::MatricesAttr::get(context, length, op.getTransposed(), 0, 0,
                                                    experts > 0 ? op.getMatrixRows() * length : 0),
                            1, 1, false, false, false, tf32, op.getBitsAttr().getInt(),
                            length / shapeOf(op.getScales()).back(), op.getZeroPoints() != nullptr,
                            experts, false, false, false),
        2 * sizeOf(op) * k};
  }
  DescribedCall describe(RoutedMatmulOp op) const {
    ArrayRef<int64_t> stack = shapeOf(op.getRhs());
    Matrices b = asMatrices(op.getRhs()).value();
    return routed(sizeOf(op.getExperts()), stack[2], stack[1], rowsOf(op.getLhs(), false),
                  pipe::MatricesAttr::get(context, b.leadingDimension, b.transposed, b.batch.offset,
                                          0, b.batch.stridesOver({stack[0]}).front()),
                  stack[0]);
  }
  DescribedCall describe(RoutedOuterOp op) const {
    return routed(shapeOf(op)[1], shapeOf(op)[2], sizeOf(op.getExperts()),
                  rowsOf(op.getLhs(), true), rowsOf(op.getRhs(), false), shapeOf(op)[0]);
  }
  DescribedCall describe(SortOp op) const {
    return rowPass(pipe::RowPassKind::Sort, op.getInput(), shapeOf(op).back(), op.getDescending());
  }
  DescribedCall describe(ScanOp op) const {
    return rowPass(pipe::RowPassKind::Scan, op, shapeOf(op).back());
  }
  DescribedCall describe(SuppressOp op) const {
    return rowPass(pipe::RowPassKind::Suppress, op, op.getMostAttr().getInt(), false,
                   op.getThresholdAttr());
  }
  DescribedCall describe(AttentionOp op) const {
    Value statistics = op.getStatistics();
    return attention(
        op, statistics.use_empty() ? nullptr : dyn_cast<AttentionGradOp>(*statistics.user_begin()));
  }
  DescribedCall describe(AttentionGradOp op) const { return attention(op, op); }
  DescribedCall describe(CachedAttentionOp op) const {
    ArrayRef<int64_t> query = shapeOf(op.getQuery()), value = shapeOf(op.getValue());
    auto attention = pipe::AttentionAttr::get(
        context, op.getScores(), query[2], value[2], query[3], value[3], headsOf(op.getQuery()),
        headsOf(op.getKey()), headsOf(op.getValue()), headsOf(op.getBias()), headsOf(op.getMask()),
        op.getSegments() != nullptr, query[1], value[1], false, false, false);
    return {pipe::CachedAttentionAttr::get(context, attention, op.getCross()),
            2 * (sizeOf(op.getQuery()) + sizeOf(op)) * op.getScores().getKeys()};
  }
  DescribedCall describe(SampleOp op) const {
    return {pipe::SamplerAttr::get(context, sizeOf(op), shapeOf(op.getLogits()).back())};
  }
  DescribedCall describe(ConvOp op) const {
    return convolution(pipe::ConvolutionPass::Forward, op, op.getInput(), op.getFilter(), op);
  }
  DescribedCall describe(ConvReluOp op) const {
    return convolution(pipe::ConvolutionPass::Forward, op, op.getInput(), op.getFilter(), op);
  }
  DescribedCall describe(ConvInputGradOp op) const {
    return convolution(pipe::ConvolutionPass::InputGradient, op, op, op.getFilter(),
                       op.getOutput());
  }
  DescribedCall describe(ConvFilterGradOp op) const {
    return convolution(pipe::ConvolutionPass::FilterGradient, op, op.getInput(), op,
                       op.getOutput());
  }
  DescribedCall describe(PoolOp op) const { return pool(op, op, /*gradient=*/false); }
  DescribedCall describe(PoolGradOp op) const {
    return pool(op, op.getGradient(), /*gradient=*/true);
  }
  DescribedCall describe(GatherOp op) const {
    return lookup(op, op.getTable(), /*scatters=*/false);
  }
  DescribedCall describe(ScatterAddOp op) const { return lookup(op, op, /*scatters=*/true); }

  DescribedCall describe(CollectiveOp op) const {
    CollectiveKind kind = op.getCall().getKind();
    bool hasParts = takesAllParts(kind) || givesAllParts(kind);
    return {pipe::CollectiveCallAttr::get(context, op.getCall(), hasParts ? shapeOf(op).front() : 1,
                                          hasParts ? shapeOf(op).back() : sizeOf(op))};
  }

private:
  pipe::MatricesAttr rowsOf(Value rows, bool transposed) const {
    return pipe::MatricesAttr::get(context, shapeOf(rows).back(), transposed, 0, 0, 0);
  }

  DescribedCall routed(int64_t m, int64_t n, int64_t k, pipe::MatricesAttr a, pipe::MatricesAttr b,
                       int64_t experts) const {
    return {pipe::GemmAttr::get(context, m, n, k, a, b, 1, 1, accumulates, false, false, tf32, 0, 0,
                                false, experts, false, false, false),
            2 * m * n * k};
  }

  DescribedCall rowPass(pipe::RowPassKind kind, Value rows, int64_t count, bool descending = false,
                        FloatAttr threshold = {}) const {
    return {pipe::RowPassAttr::get(context, kind, product(shapeOf(rows).drop_back()),
                                   shapeOf(rows).back(), count, descending, threshold)};
  }

  pipe::HeadsAttr headsOf(Value operand) const {
    if (!operand)
      return {};
    Shape at = asHeads(operand).value();
    return pipe::HeadsAttr::get(context, at[0], at[1], at[2], at[3]);
  }

  template <typename Op>
  DescribedCall gemm(Op op, bool bias, bool gelu) const {
    Shape levels = batchLevels(op->getOperands().take_front(2)).value();
    auto matricesOf = [&](Value operand) {
      Matrices matrices = asMatrices(operand).value();
      Shape strides = matrices.batch.stridesOver(levels);
      return pipe::MatricesAttr::get(context, matrices.leadingDimension, matrices.transposed,
                                     matrices.batch.offset, strides[0], strides[1]);
    };
    int64_t k = shapeOf(op.getLhs()).back();
    auto fp8 = dyn_cast<Fp8LinearOp>(op.getOperation());
    return {pipe::GemmAttr::get(context, shapeOf(op).drop_back().back(), shapeOf(op).back(), k,
                                matricesOf(op.getLhs()), matricesOf(op.getRhs()), levels[0],
                                levels[1], accumulates, bias, gelu, tf32, 0, 0, false, 0,
                                fp8 != nullptr, fp8 && fp8.getLhsIsGradient(),
                                fp8 && fp8.getRhsIsGradient()),
            2 * sizeOf(op) * k};
  }

  template <typename Op>
  DescribedCall attention(Op op, AttentionGradOp gradient) const {
    constexpr bool kIsGradient = std::is_same_v<Op, AttentionGradOp>;
    ArrayRef<int64_t> query = shapeOf(op.getQuery()), value = shapeOf(op.getValue());
    int64_t heads = query[2], depth = query[3], valueDepth = value[3];
    ScoresAttr scores = op.getScores();
    bool trains = !op.getStatistics().use_empty();
    int64_t seen = std::min(scores.getKeys(), scores.getBehind() + scores.getAhead() + 1);
    if (scores.getAhead() == 0)
      seen -= seen * seen / (2 * scores.getKeys());
    // The gradient computes the scores again, and then four GEMMs of its own.
    int64_t depths = kIsGradient ? 3 * depth + 2 * valueDepth : depth + valueDepth;
    return {pipe::AttentionAttr::get(
                context, scores, heads, value[2], depth, valueDepth, headsOf(op.getQuery()),
                headsOf(op.getKey()), headsOf(op.getValue()), headsOf(op.getBias()),
                headsOf(op.getMask()), op.getSegments() != nullptr,
                op.getQuerySpans() ? query[1] : 0, op.getKeySpans() ? value[1] : 0, trains,
                gradient && gradient.getBiasGradient(), kIsGradient),
            2 * scores.getSamples() * heads * scores.getQueries() * seen * depths};
  }

  pipe::ImagesAttr images(Value input, Value output, WindowAttr window) const {
    return pipe::ImagesAttr::get(context, DenseI64ArrayAttr::get(context, shapeOf(input)),
                                 DenseI64ArrayAttr::get(context, shapeOf(output)), window);
  }

  template <typename Op>
  DescribedCall convolution(pipe::ConvolutionPass pass, Op op, Value input, Value filter,
                            Value output) const {
    return {pipe::ConvolutionAttr::get(context, pass, images(input, output, op.getWindow()),
                                       static_cast<int64_t>(op.getGroups()), tf32,
                                       std::is_same_v<Op, ConvReluOp>),
            2 * sizeOf(output) * product(shapeOf(filter).drop_front())};
  }

  template <typename Op>
  DescribedCall pool(Op op, Value output, bool gradient) const {
    return {pipe::PoolAttr::get(context, images(op.getInput(), output, op.getWindow()),
                                op.getKind() == Reduction::Max, gradient)};
  }

  template <typename Op>
  DescribedCall lookup(Op op, Value table, bool scatters) const {
    ArrayRef<int64_t> shape = shapeOf(table);
    SmallVector<StringRef> nodes = nodeNames(op.getLoc());
    IntegerAttr extent = kTableExtent.of(op);
    return {pipe::LookupAttr::get(context, product(shape.take_front(op.getAxis())),
                                  shape[op.getAxis()], product(shape.drop_front(op.getAxis() + 1)),
                                  sizeOf(op.getIndices()), bytesOf(storageOf(table)),
                                  StringAttr::get(context, nodes.empty() ? "" : nodes.front()),
                                  scatters, accumulates, extent ? extent.getInt() : 0)};
  }

  MLIRContext *context;
  bool accumulates, tf32;
};

/// It does not compile if one of `Ops` is a library call that `CallBuilder` lacks.
template <typename... Ops>
DescribedCall describeOneOf(Operation *op, const CallBuilder &builder) {
  DescribedCall call;
  auto tryAs = [&]<typename Op>() {
    if constexpr (Op::template hasTrait<traits::LibraryCall>())
      if (auto typed = dyn_cast<Op>(op))
        call = builder.describe(typed);
  };
  (tryAs.template operator()<Ops>(), ...);
  return call;
}

} // namespace

bool isReadableByLibrary(OpOperand &operand) {
  Value value = operand.get(), tensor = viewedTensor(value);
  if (tensor.getDefiningOp<IotaOp>() || uniformValue(tensor))
    return false; // These have no buffer.
  Operation *op = operand.getOwner();
  unsigned number = operand.getOperandNumber();
  if (isa<MatmulOp, LinearOp, Fp8LinearOp>(op) && number < 2)
    return batchLevels(op->getOperands().take_front(number + 1)).has_value();
  if (isa<RoutedMatmulOp>(op) && number == 1) {
    std::optional<Shape> levels = batchLevels(value);
    return levels && levels->front() == 1;
  }
  // The gradient's last three operands are the forward op's results and the gradient of one.
  if (isFloat(value) && (isa<AttentionOp, CachedAttentionOp>(op) ||
                         (isa<AttentionGradOp>(op) && number + 3 < op->getNumOperands())))
    return asHeads(value).has_value();
  return sizeOf(value) == sizeOf(tensor) && layoutOf(value) == Layout::contiguous(sizeOf(value));
}

bool canAccumulateInPlace(Operation *op) {
  if (auto fp8 = dyn_cast<Fp8LinearOp>(op))
    return !fp8.getBias() && fp8.getActivation() == Activation::None;
  return isa<MatmulOp, RoutedOuterOp, ScatterAddOp>(op);
}

DescribedCall describeLibraryCall(Operation *op, bool accumulates) {
  return describeOneOf<
#define GET_OP_LIST
#include "nn/Ops.cpp.inc"
      >(op, CallBuilder(op, accumulates));
}

} // namespace gpipe
