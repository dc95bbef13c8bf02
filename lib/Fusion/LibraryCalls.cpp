#include "Fusion/LibraryCalls.h"

#include "Views/Layout.h"
#include "nn/Numbers.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
namespace {

using namespace nn;

/// cuBLASLt strides over one level of batch, and the runtime loops over a second.
constexpr size_t kBatchLevels = 2;
constexpr size_t kSpatialAxes = 3;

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

class CallBuilder {
public:
  explicit CallBuilder(MLIRContext *context) : attributes(context) {}

  template <typename Op>
  LibraryCall matmul(Op op) {
    Shape levels = batchLevels(op->getOperands().take_front(2)).value();
    set("m", shapeOf(op).drop_back().back());
    set("n", shapeOf(op).back());
    set("k", shapeOf(op.getLhs()).back());
    set("batch", levels);
    for (auto [name, operand] : {std::pair{"a", op.getLhs()}, std::pair{"b", op.getRhs()}}) {
      Matrices matrices = asMatrices(operand).value();
      set(Twine(name) + "_offset", matrices.batch.offset);
      set(Twine(name) + "_transposed", matrices.transposed);
      set(Twine(name) + "_leading", matrices.leadingDimension);
      set(Twine(name) + "_batch_strides", matrices.batch.stridesOver(levels));
    }
    return finish("matmul", 2 * sizeOf(op) * shapeOf(op.getLhs()).back());
  }

  template <typename Op>
  LibraryCall attention(StringRef function, Op op, bool trains) {
    ArrayRef<int64_t> query = shapeOf(op.getQuery()), value = shapeOf(op.getValue());
    for (auto [name, number] :
         std::initializer_list<std::pair<StringRef, int64_t>>{{"samples", query[0]},
                                                              {"queries", query[1]},
                                                              {"heads", query[2]},
                                                              {"depth", query[3]},
                                                              {"keys", value[1]},
                                                              {"key_heads", value[2]},
                                                              {"value_depth", value[3]},
                                                              {"causal", op.getCausal()},
                                                              {"safe", op.getSafe()},
                                                              {"biased", op.getBias() != nullptr},
                                                              {"trains", trains}})
      set(name, number);
    call.parameters.set("scale", op.getScaleAttr());
    for (auto [name, heads] :
         std::initializer_list<std::pair<StringRef, Value>>{{"q", op.getQuery()},
                                                            {"k", op.getKey()},
                                                            {"v", op.getValue()},
                                                            {"bias", op.getBias()}})
      if (heads)
        set(name, asHeads(heads).value());
    int64_t scores = query[0] * query[1] * query[2] * value[1] / (op.getCausal() ? 2 : 1);
    // The gradient computes the scores again, and then four GEMMs of its own.
    int64_t depths = isa<AttentionOp>(op) ? query[3] + value[3] : 3 * query[3] + 2 * value[3];
    return finish(function, 2 * scores * depths);
  }

  template <typename Op>
  LibraryCall convolution(StringRef function, Op op, Value input, Value filter, Value output) {
    setWindow(op.getWindow(), input, output);
    set("groups", static_cast<int64_t>(op.getGroups()));
    return finish(function, 2 * sizeOf(output) * product(shapeOf(filter).drop_front()));
  }

  template <typename Op>
  LibraryCall pool(StringRef function, Op op, Value output) {
    setWindow(op.getWindow(), op.getInput(), output);
    set("maximum", op.getKind() == Reduction::Max);
    return finish(function, 0);
  }

  template <typename Op>
  LibraryCall lookup(StringRef function, Op op, Value table) {
    ArrayRef<int64_t> shape = shapeOf(table);
    set("outer", product(shape.take_front(op.getAxis())));
    set("entries", shape[op.getAxis()]);
    set("inner", product(shape.drop_front(op.getAxis() + 1)));
    set("indices", sizeOf(op.getIndices()));
    set("element_bytes", bytesOf(storageOf(table)));
    SmallVector<StringRef> names = nodeNames(op.getLoc());
    call.parameters.set("node", attributes.getStringAttr(names.empty() ? "" : names.front()));
    return finish(function, 0);
  }

  void set(const Twine &name, int64_t value) {
    call.parameters.set(name.str(), attributes.getI64IntegerAttr(value));
  }

private:
  void set(const Twine &name, ArrayRef<int64_t> values) {
    call.parameters.set(name.str(), attributes.getDenseI64ArrayAttr(values));
  }

  /// The runtime always sees three spatial axes; those that are missing come first.
  void setSpatial(StringRef name, ArrayRef<int64_t> values, int64_t filler) {
    Shape all(kSpatialAxes - values.size(), filler);
    llvm::append_range(all, values);
    set(name, all);
  }

  void setWindow(WindowAttr window, Value input, Value output) {
    set("samples", shapeOf(input).front());
    set("input_channels", shapeOf(input).back());
    set("output_channels", shapeOf(output).back());
    set("spatial_axes", std::ssize(window.getSize()));
    setSpatial("input", shapeOf(input).drop_front().drop_back(), 1);
    setSpatial("output", shapeOf(output).drop_front().drop_back(), 1);
    setSpatial("size", window.getSize(), 1);
    setSpatial("strides", window.getStrides(), 1);
    setSpatial("dilations", window.getDilations(), 1);
    setSpatial("padding", window.getPadding(), 0);
  }

  LibraryCall finish(StringRef function, int64_t flops) {
    call.function = function;
    call.flops = flops;
    return call;
  }

  mlir::Builder attributes;
  LibraryCall call;
};

} // namespace

bool isReadableByLibrary(OpOperand &operand) {
  Value value = operand.get(), tensor = viewedTensor(value);
  if (tensor.getDefiningOp<IotaOp>() || uniformValue(tensor))
    return false; // These have no buffer.
  Operation *op = operand.getOwner();
  unsigned number = operand.getOperandNumber();
  if (isa<MatmulOp, LinearOp>(op) && number < 2)
    return batchLevels(op->getOperands().take_front(number + 1)).has_value();
  // The gradient's last three operands are the forward op's results and the gradient of one.
  if (isa<AttentionOp>(op) || (isa<AttentionGradOp>(op) && number + 3 < op->getNumOperands()))
    return asHeads(value).has_value();
  return sizeOf(value) == sizeOf(tensor) && layoutOf(value) == Layout::contiguous(sizeOf(value));
}

bool canAccumulateInPlace(Operation *op) { return isa<MatmulOp, ScatterAddOp>(op); }

LibraryCall describeLibraryCall(Operation *op, bool accumulates) {
  CallBuilder call(op->getContext());
  if (accumulates)
    call.set("accumulate", 1);
  if (op->hasAttr(kTf32) && !isa<AttentionOp, AttentionGradOp>(op))
    call.set("tf32", 1);
  return TypeSwitch<Operation *, LibraryCall>(op)
      .Case([&](MatmulOp op) { return call.matmul(op); })
      .Case([&](LinearOp op) {
        call.set("bias", op.getBias() != nullptr);
        call.set("activation", static_cast<int64_t>(op.getActivation()));
        return call.matmul(op);
      })
      .Case([&](AttentionOp op) {
        return call.attention("attention", op, !op.getStatistics().use_empty());
      })
      .Case([&](AttentionGradOp op) { return call.attention("attention_grad", op, true); })
      .Case([&](ConvOp op) {
        return call.convolution("conv", op, op.getInput(), op.getFilter(), op);
      })
      .Case([&](ConvInputGradOp op) {
        return call.convolution("conv_input_grad", op, op, op.getFilter(), op.getOutput());
      })
      .Case([&](ConvFilterGradOp op) {
        return call.convolution("conv_filter_grad", op, op.getInput(), op, op.getOutput());
      })
      .Case([&](PoolOp op) { return call.pool("pool", op, op); })
      .Case([&](PoolGradOp op) { return call.pool("pool_grad", op, op.getGradient()); })
      .Case([&](GatherOp op) { return call.lookup("gather", op, op.getTable()); })
      .Case([&](ScatterAddOp op) { return call.lookup("scatter_add", op, op); });
}

} // namespace gpipe
