// The shape and type rules of `nn` ops that TableGen's constraints cannot state.

#include "gpipe/contract.h"
#include "nn/Builder.h"
#include "nn/Collectives.h"
#include "nn/Loops.h"

using namespace mlir;

namespace gpipe::nn {
namespace {

using Ints = ArrayRef<int64_t>;

LogicalResult verifyShape(Operation *op, StringRef what, Value tensor, Ints expected) {
  if (shapeOf(tensor) == expected)
    return success();
  return op->emitOpError() << "expects " << what << " of shape [" << expected << "], not ["
                           << shapeOf(tensor) << "]";
}

LogicalResult verifyAxis(Operation *op, std::optional<uint64_t> axis, Value tensor) {
  if (!axis || *axis < shapeOf(tensor).size())
    return success();
  return op->emitOpError() << "has axis " << static_cast<int64_t>(*axis) << " for a tensor of rank "
                           << rankOf(tensor);
}

/// Checks that the input, the result and each of `lists` have one entry an axis.
LogicalResult verifyRanks(Operation *op, std::initializer_list<Ints> lists = {}) {
  size_t rank = shapeOf(op->getOperand(0)).size();
  if (shapeOf(op->getResult(0)).size() != rank)
    return op->emitOpError("must keep the rank");
  if (llvm::any_of(lists, [&](Ints list) { return list.size() != rank; }))
    return op->emitOpError("needs one entry for each axis");
  return success();
}

/// Checks that `small` is `large` with some axes cut to size 1.
LogicalResult verifyCollapses(Operation *op, Value large, Value small) {
  if (failed(verifyRanks(op)))
    return failure();
  for (auto [from, to] : llvm::zip(shapeOf(large), shapeOf(small)))
    if (to != from && to != 1)
      return op->emitOpError() << "cannot relate shapes [" << shapeOf(op->getOperand(0))
                               << "] and [" << shapeOf(op->getResult(0)) << "]";
  return success();
}

LogicalResult verifyPermutation(Operation *op, Ints permutation, int64_t rank) {
  Shape sorted(permutation);
  llvm::sort(sorted);
  if (!llvm::equal(sorted, llvm::seq<int64_t>(rank)))
    return op->emitOpError("must name each axis once");
  return success();
}

LogicalResult verifyIsStored(Operation *op, Value tensor) {
  auto weight = tensor.getDefiningOp<WeightOp>();
  if (!weight || weight.getRole() == WeightRole::Frozen)
    return op->emitOpError("can only change a weight that is not frozen");
  return success();
}

LogicalResult verifyLookup(Operation *op, Value table, Value indices, uint64_t axis,
                           Value entries) {
  if (failed(verifyAxis(op, axis, table)))
    return failure();
  Shape shape(shapeOf(table).take_front(axis));
  llvm::append_range(shape, shapeOf(indices));
  llvm::append_range(shape, shapeOf(table).drop_front(axis + 1));
  return verifyShape(op, "entries", entries, shape);
}

LogicalResult verifyWindow(Operation *op, WindowAttr window, Value input, Value output) {
  size_t axes = window.getSize().size();
  if (axes < 1 || axes > 3 || shapeOf(input).size() != axes + 2 || rankOf(output) != rankOf(input))
    return op->emitOpError("needs 1 to 3 spatial axes, in its window and its tensors alike");
  if (window.getStrides().size() != axes || window.getDilations().size() != axes ||
      window.getPadding().size() != axes)
    return op->emitOpError("needs a stride, a dilation and a padding for each spatial axis");
  for (size_t axis = 0; axis < axes; ++axis)
    if (window.getSize()[axis] < 1 || window.getStrides()[axis] < 1 ||
        window.getDilations()[axis] < 1 || window.getPadding()[axis] < 0)
      return op->emitOpError(
          "needs positive sizes, strides and dilations, and no negative padding");
  return success();
}

template <typename Op>
LogicalResult verifyConvolution(Op op, Value input, Value filter, Value output) {
  WindowAttr window = op.getWindow();
  if (failed(verifyWindow(op, window, input, output)))
    return failure();
  auto groups = static_cast<int64_t>(op.getGroups());
  int64_t inputs = shapeOf(input).back(), outputs = shapeOf(output).back();
  if (groups < 1 || inputs % groups != 0 || outputs % groups != 0)
    return op.emitOpError() << "cannot divide " << inputs << " input and " << outputs
                            << " output channels into " << groups << " groups";
  Shape filterShape{outputs}, outputShape{shapeOf(input).front()};
  for (auto [axis, size] : llvm::enumerate(window.getSize())) {
    int64_t slack = shapeOf(input)[axis + 1] + 2 * window.getPadding()[axis] -
                    (size - 1) * window.getDilations()[axis] - 1;
    if (slack < 0)
      return op.emitOpError("has a window larger than its padded input");
    filterShape.push_back(size);
    outputShape.push_back(slack / window.getStrides()[axis] + 1);
  }
  filterShape.push_back(inputs / groups);
  outputShape.push_back(outputs);
  return success(succeeded(verifyShape(op, "a filter", filter, filterShape)) &&
                 succeeded(verifyShape(op, "an output", output, outputShape)));
}

template <typename Op>
LogicalResult verifyPool(Op op, Value output) {
  Value input = op.getInput();
  if (failed(verifyWindow(op, op.getWindow(), input, output)))
    return failure();
  if (op.getKind() == Reduction::Min)
    return op.emitOpError("takes sums and maxima only");
  if (shapeOf(input).front() != shapeOf(output).front() ||
      shapeOf(input).back() != shapeOf(output).back())
    return op.emitOpError("must keep the batch and the channels");
  return success();
}

template <typename Op>
LogicalResult verifyProduct(Op op) {
  Ints lhs = shapeOf(op.getLhs()), rhs = shapeOf(op.getRhs());
  if (lhs.size() < 2 || rhs.size() != lhs.size() || lhs.drop_back(2) != rhs.drop_back(2) ||
      lhs.back() != rhs.drop_back().back())
    return op.emitOpError() << "cannot multiply [" << lhs << "] by [" << rhs << "]";
  Shape shape(lhs);
  shape.back() = rhs.back();
  return verifyShape(op, "a result", op.getResult(), shape);
}

template <typename Op>
LogicalResult verifyAttention(Op op, Value output) {
  Ints query = shapeOf(op.getQuery()), value = shapeOf(op.getValue());
  if (query.size() != 4 || value.size() != 4 || value[2] < 1 || query[2] % value[2] != 0)
    return op.emitOpError("needs tensors of four axes, and key heads that divide the query's");
  ScoresAttr scores = op.getScores();
  int64_t samples = scores.getSamples(), queries = scores.getQueries(), keys = scores.getKeys();
  int64_t heads = query[2];
  auto rowsOf = [&](Value spans, Ints tensor, int64_t length, int64_t headCount, int64_t depth) {
    return spans ? Shape{1, tensor[1], headCount, depth} : Shape{samples, length, headCount, depth};
  };
  auto has = [&](const char *what, Value tensor, Ints shape) {
    return !tensor || succeeded(verifyShape(op, what, tensor, shape));
  };
  DropoutAttr dropout = scores.getDropout();
  if (!dropout != !op.getDropoutKeys() || (dropout && dropout.getMatrices() < 1))
    return op.emitOpError("needs both dropout and its keys, or neither");
  Value querySpans = op.getQuerySpans(), keySpans = op.getKeySpans();
  return success(
      has("a query", op.getQuery(), rowsOf(querySpans, query, queries, heads, query[3])) &&
      has("a key", op.getKey(), rowsOf(keySpans, value, keys, value[2], query[3])) &&
      has("a value", op.getValue(), rowsOf(keySpans, value, keys, value[2], value[3])) &&
      has("an output", output, rowsOf(querySpans, query, queries, heads, value[3])) &&
      has("statistics", op.getStatistics(), {2, samples, heads, queries}) &&
      has("a bias", op.getBias(),
          scores.getRelative() ? Shape{samples, 1, heads, queries + keys - 1}
                               : Shape{samples, queries, heads, keys}) &&
      has("a mask", op.getMask(), {samples, 2, heads, keys}) &&
      has("segments", op.getSegments(), {samples, queries + keys}) &&
      has("keys", op.getDropoutKeys(),
          {samples * heads / (dropout ? dropout.getMatrices() : 1), 2}) &&
      has("spans", querySpans, {samples + 1, 3}) && has("spans", keySpans, {samples + 1, 3}));
}

/// Checks that `part` is one step's rows of `whole`.
LogicalResult verifyStepOf(LoopEdge op, Value whole, Value part) {
  int64_t length = op.getLoop().getLength(), chunk = op.getLoop().getChunk();
  if (chunk < 1 || length < 1 || (length % chunk != 0 && op.getLoop().getExperts() == 0) ||
      rankOf(whole) == 0 || shapeOf(whole).front() != length)
    return op.emitOpError("needs a first axis of the loop's length, which its chunks divide");
  Shape shape(shapeOf(whole));
  shape.front() = chunk;
  return verifyShape(op, "a step", part, shape);
}

/// Checks that each of `perRow` has one element for each row of `rows`.
LogicalResult verifyRows(Operation *op, Value rows, ValueRange perRow) {
  if (rankOf(rows) == 0)
    return op->emitOpError("needs at least one axis");
  Shape shape(shapeOf(rows));
  shape.back() = 1;
  return success(llvm::all_of(perRow, [&](Value value) {
    return succeeded(verifyShape(op, "a value for each row,", value, shape));
  }));
}

} // namespace

LogicalResult WeightOp::verify() {
  DenseI64ArrayAttr permutation = getPermutationAttr();
  return permutation ? verifyPermutation(*this, permutation,
                                         std::ssize(wholeShapeOf(*this, shapeOf(*this))))
                     : success();
}

LogicalResult InputOp::verify() {
  if (getEntries().has_value() != getLookup().has_value())
    return emitOpError("needs both entries and their lookup, or neither");
  return verifyAxis(*this, getBatchAxis(), getResult());
}
LogicalResult OutputOp::verify() { return verifyAxis(*this, getBatchAxis(), getValue()); }

LogicalResult AccumulateOp::verify() {
  for (OpOperand *reader : readersOf(getResult()))
    if (phaseOf(reader->getOwner()) != Phase::Update)
      return emitOpError("is used before the update phase, when the sum is not complete");
  return success();
}

LogicalResult DropoutOp::verify() {
  double ratio = getRatio().convertToDouble();
  return ratio >= 0 && ratio <= 1 ? success() : emitOpError("needs a ratio from 0 to 1");
}

LogicalResult BatchNormOp::verify() {
  OperandRange statistics = getRunning().take_front(2);
  if (rankOf(getInput()) < 2 || statistics.size() == 1 || getRunning().size() > 3 ||
      statistics.getTypes() != getNext().getTypes())
    return emitOpError("needs an axis of channels, and both running statistics or neither");
  return success(llvm::all_of(statistics, [&](Value vector) {
    return succeeded(verifyShape(*this, "statistics", vector, shapeOf(getInput())[1]));
  }));
}

LogicalResult CustomGradientOp::verify() {
  if (getValues().getTypes() != getResultTypes() || getSeeds().getTypes() != getResultTypes())
    return emitOpError("needs a value and a seed like each result");
  if (getInputs().getTypes() != getGradients().getTypes())
    return emitOpError("needs a gradient like each input");
  if (!llvm::all_of(getSeeds(), [](Value x) { return x.getDefiningOp<IncomingGradientOp>(); }))
    return emitOpError("has a seed that is no incoming gradient");
  return success();
}

LogicalResult DescendOp::verify() { return verifyIsStored(*this, getWeight()); }

LogicalResult AssignOp::verify() {
  if (getWeights().empty() || getNumOperands() % 2 != 0)
    return emitOpError("needs one value for each weight");
  return success(llvm::all_of(
      getWeights(), [&](Value weight) { return succeeded(verifyIsStored(*this, weight)); }));
}

LogicalResult UnaryOp::verify() {
  using enum UnaryKind;
  Type element = elementOf(getResult());
  bool takesIntegers = llvm::is_contained({Neg, Abs, Relu}, getKind()) && !element.isInteger(1);
  if (getKind() == Copy || isFloat(getResult()) || takesIntegers)
    return success();
  return emitOpError() << "cannot apply " << stringifyEnum(getKind()) << " to " << element;
}

LogicalResult BinaryOp::verify() {
  using enum BinaryKind;
  Type element = elementOf(getResult());
  bool bitwise = llvm::is_contained({And, Or, Xor}, getKind());
  bool needsFloats = getKind() == Pow || getKind() == Rem;
  if (isFloat(getResult()) ? !bitwise : bitwise || (!needsFloats && !element.isInteger(1)))
    return success();
  return emitOpError() << "cannot apply " << stringifyEnum(getKind()) << " to " << element;
}

LogicalResult ReshapeOp::verify() {
  if (sizeOf(getInput()) == sizeOf(getResult()))
    return success();
  return emitOpError() << "cannot make shape [" << shapeOf(getResult()) << "] from ["
                       << shapeOf(getInput()) << "]";
}

LogicalResult TransposeOp::verify() {
  if (failed(verifyPermutation(*this, getPermutation(), rankOf(getInput()))))
    return failure();
  return verifyShape(*this, "a result", getResult(),
                     permute(shapeOf(getInput()), getPermutation()));
}

LogicalResult BroadcastOp::verify() { return verifyCollapses(*this, getResult(), getInput()); }

LogicalResult ReduceOp::verify() {
  if (elementOf(getInput()).isInteger(1))
    return emitOpError("cannot reduce booleans");
  return verifyCollapses(*this, getInput(), getResult());
}

LogicalResult PartialSumsOp::verify() {
  if (rankOf(getInput()) != 2 || rankOf(getResult()) != 2 ||
      shapeOf(getInput()).back() != shapeOf(getResult()).back())
    return emitOpError("needs two matrices with the same columns");
  return success();
}

LogicalResult SliceOp::verify() {
  if (failed(verifyRanks(*this, {getStarts(), getSteps()})))
    return failure();
  for (auto [from, size, start, step] :
       llvm::zip(shapeOf(getInput()), shapeOf(getResult()), getStarts(), getSteps())) {
    int64_t last = start + (size - 1) * step;
    if (size > 0 && (step == 0 || std::min(start, last) < 0 || std::max(start, last) >= from))
      return emitOpError("reaches outside its input");
  }
  return success();
}

LogicalResult PadOp::verify() {
  if (failed(verifyRanks(*this, {getBefore()})))
    return failure();
  for (auto [from, to, before] : llvm::zip(shapeOf(getInput()), shapeOf(getResult()), getBefore()))
    if (before < 0 || before + from > to)
      return emitOpError("must hold all of its input");
  return success();
}

LogicalResult ConcatOp::verify() {
  if (failed(verifyAxis(*this, getAxis(), getResult())))
    return failure();
  Shape shape(shapeOf(getResult()));
  int64_t total = 0;
  for (Value input : getInputs()) {
    if (rankOf(input) == rankOf(getResult()))
      shape[getAxis()] = shapeOf(input)[getAxis()];
    if (failed(verifyShape(*this, "an input", input, shape)))
      return failure();
    total += shape[getAxis()];
  }
  shape[getAxis()] = total;
  return verifyShape(*this, "a result", getResult(), shape);
}

LogicalResult GatherOp::verify() {
  return verifyLookup(*this, getTable(), getIndices(), getAxis(), getResult());
}

LogicalResult ScatterAddOp::verify() {
  return verifyLookup(*this, getResult(), getIndices(), getAxis(), getUpdates());
}

LogicalResult MatmulOp::verify() { return verifyProduct(*this); }

LogicalResult RoutedMatmulOp::verify() {
  if (rankOf(getRhs()) != 3 || rankOf(getExperts()) != 1 || sizeOf(getRhs()) == 0)
    return emitOpError("needs a stack of matrices with elements, and a vector of experts");
  int64_t rows = sizeOf(getExperts());
  return success(
      succeeded(verifyShape(*this, "rows", getLhs(), {rows, shapeOf(getRhs())[1]})) &&
      succeeded(verifyShape(*this, "a result", getResult(), {rows, shapeOf(getRhs())[2]})));
}

LogicalResult RoutedOuterOp::verify() {
  if (rankOf(getResult()) != 3 || rankOf(getExperts()) != 1 || sizeOf(getResult()) == 0)
    return emitOpError("gives a stack of matrices with elements, for a vector of experts");
  int64_t rows = sizeOf(getExperts());
  return success(succeeded(verifyShape(*this, "rows", getLhs(), {rows, shapeOf(getResult())[1]})) &&
                 succeeded(verifyShape(*this, "rows", getRhs(), {rows, shapeOf(getResult())[2]})));
}

LogicalResult SortOp::verify() {
  Ints rows = shapeOf(getInput()), chosen = shapeOf(getResult());
  if (rows.empty() || chosen.empty() || rows.drop_back() != chosen.drop_back() ||
      chosen.back() > rows.back() || rows.back() > std::numeric_limits<int32_t>::max())
    return emitOpError("gives at most as many positions as a row has, which is below 2^31");
  return success();
}

LogicalResult ScanOp::verify() { return verifyRows(*this, getInput(), {}); }

LogicalResult SuppressOp::verify() {
  Ints rows = shapeOf(getCandidates());
  if (rows.size() != 2)
    return emitOpError("needs a matrix of candidates");
  return verifyShape(*this, "boxes", getBoxes(), {rows[0], rows[1], 4});
}

LogicalResult QuantizedMatmulOp::verify() {
  if (!llvm::all_of(getOperands().drop_back(getExperts() ? 1 : 0),
                    [](Value x) { return rankOf(x) == 2 && sizeOf(x) > 0; }) ||
      (getBits() != 4 && getBits() != 8))
    return emitOpError("needs matrices with elements, and codes of 4 or 8 bits");
  Shape matrix{shapeOf(getCodes()).front(), getRowLength()};
  Ints groups = shapeOf(getScales());
  if (groups[0] != matrix[0] || matrix[1] % (groups[1] * kGroupQuantum) != 0 ||
      (getZeroPoints() && shapeOf(getZeroPoints()) != groups))
    return emitOpError(
        "needs a scale, and a zero point or none, for each group of a multiple of 8");
  if (getExperts() && rankOf(getResult()) == 2 && getMatrixRows() > 0 &&
      matrix[0] % getMatrixRows() == 0)
    matrix[0] = getMatrixRows();
  if (getExperts() &&
      failed(verifyShape(*this, "experts", getExperts(), shapeOf(getLhs()).front())))
    return failure();
  if (shapeOf(getLhs()).back() != matrix[getTransposed()])
    return emitOpError() << "cannot multiply [" << shapeOf(getLhs()) << "] by its matrix";
  return verifyShape(*this, "a result", getResult(),
                     {shapeOf(getLhs()).front(), matrix[!getTransposed()]});
}

template <typename Op>
static LogicalResult verifyLinear(Op op) {
  if (failed(verifyProduct(op)))
    return failure();
  return op.getBias() ? verifyShape(op, "a bias", op.getBias(), shapeOf(op).back()) : success();
}

LogicalResult LinearOp::verify() { return verifyLinear(*this); }
LogicalResult Fp8LinearOp::verify() { return verifyLinear(*this); }

LogicalResult AttentionOp::verify() { return verifyAttention(*this, getResult()); }
LogicalResult AttentionGradOp::verify() { return verifyAttention(*this, getOutput()); }

LogicalResult CachedAttentionOp::verify() {
  Ints query = shapeOf(getQuery()), value = shapeOf(getValue());
  if (query.size() != 4 || value.size() != 4 || value[2] < 1 || query[2] % value[2] != 0)
    return emitOpError("needs tensors of four axes, and key heads that divide the query's");
  ScoresAttr scores = getScores();
  int64_t queries = scores.getQueries(), keys = scores.getKeys(), rows = query[1], heads = query[2];
  if (scores.getSamples() != 1 || scores.getDropout() || (!getCross() && scores.getAhead() > 0))
    return emitOpError(
        "needs the scores of one sample, without dropout, and causal ones unless it is `cross`");
  if (getCache() && (rankOf(getCache()) != 2 || !getCache().hasOneUse()))
    return emitOpError("needs a cache of its own, with a row for each page");
  int64_t keyRows = getCross() ? keys : rows;
  auto has = [&](const char *what, Value tensor, Ints shape) {
    return !tensor || succeeded(verifyShape(*this, what, tensor, shape));
  };
  return success(has("a query", getQuery(), {1, rows, heads, query[3]}) &&
                 has("a key", getKey(), {1, keyRows, value[2], query[3]}) &&
                 has("a value", getValue(), {1, keyRows, value[2], value[3]}) &&
                 has("an output", getResult(), {1, rows, heads, value[3]}) &&
                 has("a bias", getBias(),
                     scores.getRelative() ? Shape{1, 1, heads, queries + keys - 1}
                                          : Shape{1, queries, heads, keys}) &&
                 has("a mask", getMask(), {1, keyRows, heads, 1}) &&
                 has("segments", getSegments(), {1, queries + keys}) &&
                 has("slots", getSlots(), rows) && has("positions", getPositions(), rows) &&
                 has("pages", getPages(),
                     getCross() ? Shape{1}
                                : Shape{sizeOf(getPages()) / pagesFor(std::max<int64_t>(keys, 1)),
                                        pagesFor(keys)}));
}

LogicalResult SampleOp::verify() {
  if (rankOf(getLogits()) != 2 || sizeOf(getLogits()) == 0)
    return emitOpError("needs a matrix of logits");
  int64_t rows = shapeOf(getLogits()).front();
  return success(succeeded(verifyShape(*this, "draws", getDraws(), {rows, kDrawWords})) &&
                 succeeded(verifyShape(*this, "a result", getResult(), rows)));
}

LogicalResult StepOp::verify() { return verifyStepOf(*this, getInput(), getResult()); }
LogicalResult StackOp::verify() { return verifyStepOf(*this, getResult(), getInput()); }

LogicalResult AdvanceOp::verify() {
  CarryOp carry = carryOf(*this);
  return carry && carry.getLoop() == getLoop() ? success()
                                               : emitOpError("needs a carry of its own loop");
}

LogicalResult ConvOp::verify() {
  return verifyConvolution(*this, getInput(), getFilter(), getResult());
}

LogicalResult ConvReluOp::verify() {
  return success(succeeded(verifyConvolution(*this, getInput(), getFilter(), getResult())) &&
                 succeeded(verifyShape(*this, "a bias", getBias(), shapeOf(getResult()).back())));
}

LogicalResult ConvInputGradOp::verify() {
  return verifyConvolution(*this, getResult(), getFilter(), getOutput());
}

LogicalResult ConvFilterGradOp::verify() {
  return verifyConvolution(*this, getInput(), getResult(), getOutput());
}

LogicalResult CollectiveOp::verify() {
  CollectiveAttr call = getCall();
  bool takesAll = takesAllParts(call.getKind()), givesAll = givesAllParts(call.getKind());
  if (call.getGroup() == Group::Self ? call.getRanks() != 1 || involvesOthers(call.getKind())
                                     : call.getRanks() < 2)
    return emitOpError("needs a group of several ranks, unless it only copies");
  if ((call.getJoins() == Joins::Input && !takesAll) ||
      (call.getJoins() == Joins::Result && !givesAll))
    return emitOpError("can join rows only in a tensor that has all parts");
  Ints input = shapeOf(getInput());
  if (!takesAll && !givesAll)
    return verifyShape(*this, "a result", getResult(), input);
  if (input.size() != 3)
    return emitOpError("needs tensors of [outer, parts, part]");
  auto withParts = [&](bool all) { return Shape{input[0], all ? call.getRanks() : 1, input[2]}; };
  return success(succeeded(verifyShape(*this, "an input", getInput(), withParts(takesAll))) &&
                 succeeded(verifyShape(*this, "a result", getResult(), withParts(givesAll))));
}

LogicalResult PoolOp::verify() { return verifyPool(*this, getResult()); }
LogicalResult PoolGradOp::verify() { return verifyPool(*this, getGradient()); }

LogicalResult SoftmaxOp::verify() { return verifyRows(*this, getInput(), {}); }
LogicalResult NormalizeOp::verify() { return verifyRows(*this, getInput(), getScale()); }

LogicalResult CrossEntropyOp::verify() {
  return verifyRows(*this, getLogits(), {getLabels(), getLoss()});
}

} // namespace gpipe::nn
