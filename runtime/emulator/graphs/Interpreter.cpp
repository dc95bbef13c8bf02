#include "emulator/graphs/Interpreter.h"

#include "emulator/Machine.h"
#include "emulator/libraries/Numerics.h"
#include "formats/Half.h"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace gpipe::emulator::graphs {
namespace {

/// A tensor's elements, contiguous.
struct Value {
  explicit Value(const Axes &sizes, float fill = 0)
      : sizes(sizes), elements(sizes[0] * sizes[1] * sizes[2] * sizes[3], fill) {}

  /// The row that feeds, or is fed by, the row at `index` of a tensor of `full` sizes. A shorter
  /// axis has one position for each group of the other's, which covers broadcasting too.
  float *rowFor(const Axes &index, const Axes &full) {
    int64_t row = 0;
    for (size_t axis = 0; axis < 3; ++axis)
      row = row * sizes[axis] + index[axis] / (full[axis] / sizes[axis]);
    return &elements[row * sizes[3]];
  }

  Axes sizes;
  std::vector<float> elements;
};

template <typename Visit>
void forEachRow(const Axes &sizes, Visit visit) {
  for (Axes index{}; index[0] < sizes[0]; ++index[0])
    for (index[1] = 0; index[1] < sizes[1]; ++index[1])
      for (index[2] = 0; index[2] < sizes[2]; ++index[2])
        visit(index);
}

/// Calls `visit(element, offset)` with the place that `strides` give each element.
template <typename Visit>
void forEachPlace(Value &value, const Axes &strides, Visit visit) {
  float *element = value.elements.data();
  forEachRow(value.sizes, [&](const Axes &index) {
    int64_t start = index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2];
    for (int64_t i = 0; i < value.sizes[3]; ++i)
      visit(*element++, start + i * strides[3]);
  });
}

Format formatOf(cudnnDataType_t type) {
  if (type == CUDNN_DATA_BFLOAT16)
    return Format::Bfloat16;
  return type == CUDNN_DATA_HALF ? Format::Float16 : Format::Float32;
}

Value load(const Tensor &tensor, const void *memory) {
  Value value(tensor.sizes);
  forEachPlace(value, tensor.strides, [&](float &element, int64_t offset) {
    if (tensor.type == CUDNN_DATA_INT32)
      element = static_cast<float>(static_cast<const int32_t *>(memory)[offset]);
    else
      loadFloats(formatOf(tensor.type),
                 static_cast<const std::byte *>(memory) + offset * tensor.elementBytes(), 1,
                 &element);
  });
  return value;
}

void store(Value &value, const Tensor &tensor, void *memory) {
  forEachPlace(value, tensor.strides, [&](float &element, int64_t offset) {
    storeFloats(formatOf(tensor.type), &element, 1,
                static_cast<std::byte *>(memory) + offset * tensor.elementBytes());
  });
}

Value round(Value value, cudnnDataType_t type) {
  if (type == CUDNN_DATA_BFLOAT16)
    for (float &element : value.elements)
      element = fromBfloat16(toBfloat16(element));
  if (type == CUDNN_DATA_HALF)
    for (float &element : value.elements)
      element = fromFloat16(toFloat16(element));
  return value;
}

/// Other sizes and strides over the same memory.
Value view(Value &value, const Axes &strides, const Tensor &as) {
  std::vector<float> memory(as.span(), NAN);
  forEachPlace(value, strides, [&](float element, int64_t offset) { memory[offset] = element; });
  Value result(as.sizes);
  forEachPlace(result, as.strides, [&](float &element, int64_t at) { element = memory[at]; });
  return result;
}

Value multiply(Value &a, Value &b, const Axes &sizes) {
  Value result(sizes);
  Axes matrices{sizes[0], sizes[1], 1, 1};
  forEachRow(matrices, [&](const Axes &index) {
    auto matrixOf = [&](Value &value) {
      return Rows{value.rowFor(index, {sizes[0], sizes[1], value.sizes[2]}), value.sizes[3]};
    };
    addProduct(sizes[2], sizes[3], a.sizes[3], matrixOf(a), false, matrixOf(b), matrixOf(result));
  });
  return result;
}

Value reduce(cudnnReduceTensorOp_t reduction, Value &value, const Axes &sizes) {
  bool adds = reduction == CUDNN_REDUCE_TENSOR_ADD;
  Value result(sizes, adds ? 0 : -INFINITY);
  int64_t group = value.sizes[3] / sizes[3];
  const float *from = value.elements.data();
  forEachRow(value.sizes, [&](const Axes &index) {
    float *to = result.rowFor(index, value.sizes);
    for (int64_t i = 0; i < sizes[3]; ++i)
      for (int64_t member = 0; member < group; ++member, ++from)
        to[i] = adds ? to[i] + *from : std::max(to[i], *from);
  });
  return result;
}

/// Calls `use` with a function of three floats for `mode`, and returns whether there is one.
template <typename Use>
bool withFunction(cudnnPointwiseMode_t mode, Use use) {
  auto found = [&](auto function) {
    use(function);
    return true;
  };
  switch (mode) {
  case CUDNN_POINTWISE_IDENTITY:
    return found([](float x, float, float) { return x; });
  case CUDNN_POINTWISE_EXP:
    return found([](float x, float, float) { return std::exp(x); });
  case CUDNN_POINTWISE_RELU_FWD:
    return found([](float x, float, float) { return x < 0 ? 0 : x; });
  case CUDNN_POINTWISE_LOG:
    return found([](float x, float, float) { return std::log(x); });
  case CUDNN_POINTWISE_ADD:
    return found([](float x, float b, float) { return x + b; });
  case CUDNN_POINTWISE_SUB:
    return found([](float x, float b, float) { return x - b; });
  case CUDNN_POINTWISE_MUL:
    return found([](float x, float b, float) { return x * b; });
  case CUDNN_POINTWISE_DIV:
    return found([](float x, float b, float) { return x / b; });
  case CUDNN_POINTWISE_CMP_GE:
    return found([](float x, float b, float) { return x >= b; });
  case CUDNN_POINTWISE_CMP_LT:
    return found([](float x, float b, float) { return x < b; });
  case CUDNN_POINTWISE_LOGICAL_AND:
    return found([](float x, float b, float) { return x != 0 && b != 0; });
  case CUDNN_POINTWISE_BINARY_SELECT:
    return found([](float x, float b, float t) { return t != 0 ? x : b; });
  default:
    return false;
  }
}

Value map(cudnnPointwiseMode_t mode, const std::vector<Value *> &inputs, const Axes &sizes) {
  Value result(sizes);
  withFunction(mode, [&](auto function) {
    float *to = result.elements.data();
    forEachRow(sizes, [&](const Axes &index) {
      std::array<const float *, 3> rows{};
      std::array<int64_t, 3> steps{};
      for (size_t i = 0; i < rows.size(); ++i) {
        Value &input = *inputs[std::min(i, inputs.size() - 1)];
        rows[i] = input.rowFor(index, sizes);
        steps[i] = input.sizes[3] > 1;
      }
      for (int64_t i = 0; i < sizes[3]; ++i)
        *to++ = function(rows[0][i * steps[0]], rows[1][i * steps[1]], rows[2][i * steps[2]]);
    });
  });
  return result;
}

Value generateIndex(int64_t axis, const Axes &sizes) {
  Value result(sizes);
  Axes strides{};
  strides.at(axis) = 1;
  forEachPlace(result, strides,
               [](float &element, int64_t index) { element = static_cast<float>(index); });
  return result;
}

/// Each sample's own sizes, by the numbers of an operation's overrides.
using Lengths = std::map<int, const Value *>;

/// Replaces what lies beyond each sample's length on an axis, if it has lengths.
Value cut(Value value, size_t axis, const Lengths &all, int number, float fill) {
  if (!all.contains(number))
    return value;
  const std::vector<float> &lengths = all.at(number)->elements;
  for (float length : lengths)
    if (length < 1 || length > static_cast<float>(value.sizes[axis]))
      violation("cuDNN is given a length of ", length, " on an axis of ", value.sizes[axis]);
  float *element = value.elements.data();
  forEachRow(value.sizes, [&](Axes index) {
    for (; index[3] < value.sizes[3]; ++index[3], ++element)
      *element = static_cast<float>(index[axis]) < lengths[index[0]] ? *element : fill;
  });
  return value;
}

/// cuDNN promises nothing of what it leaves in memory beyond a length.
Value multiplyWithin(const Lengths &lengths, const Value &a, const Value &b, const Tensor &result) {
  Value left = cut(a, 3, lengths, 2, 0), right = cut(b, 2, lengths, 2, 0);
  float fill = result.isVirtual ? 0 : NAN;
  return cut(cut(multiply(left, right, result.sizes), 2, lengths, 0, fill), 3, lengths, 1, fill);
}

/// The output, and the log-sum-exp of each row of scores.
std::vector<Value> attend(const Operation &operation, const std::vector<Value *> &in,
                          const Lengths &lengths) {
  const Tensor &k = operation.inputs[1], &output = operation.outputs[0];
  Tensor transposed = k;
  std::swap(transposed.sizes[2], transposed.sizes[3]);
  std::swap(transposed.strides[2], transposed.strides[3]);
  Axes all = output.sizes, rows = output.sizes;
  all[3] = k.sizes[2];
  rows[3] = 1;

  Value keys = view(*in[1], k.strides, transposed), scores = multiply(*in[0], keys, all);
  if (in.size() > 3)
    scores = map(CUDNN_POINTWISE_MUL, {&scores, in[3]}, all);
  scores = cut(cut(std::move(scores), 3, lengths, 1, -INFINITY), 2, lengths, 0, NAN);
  Value maxima = reduce(CUDNN_REDUCE_TENSOR_MAX, scores, rows);
  scores = map(CUDNN_POINTWISE_SUB, {&scores, &maxima}, all);
  scores = map(CUDNN_POINTWISE_EXP, {&scores}, all);
  Value sums = reduce(CUDNN_REDUCE_TENSOR_ADD, scores, rows);
  scores = round(map(CUDNN_POINTWISE_DIV, {&scores, &sums}, all), k.type);
  sums = map(CUDNN_POINTWISE_LOG, {&sums}, rows);
  return {multiply(scores, *in[2], output.sizes), map(CUDNN_POINTWISE_ADD, {&maxima, &sums}, rows)};
}

Value compute(const Operation &operation, const std::vector<Value *> &in, const Lengths &lengths) {
  const Tensor &output = operation.outputs[0];
  switch (operation.kind) {
  case Kind::Matmul:
    return multiplyWithin(lengths, *in[0], *in[1], output);
  case Kind::Reduction:
    return reduce(operation.reduction, *in[0], output.sizes);
  case Kind::Reshape:
    return view(*in[0], operation.inputs[0].strides, output);
  default:
    return operation.pointwise == CUDNN_POINTWISE_GEN_INDEX
               ? generateIndex(operation.axis, output.sizes)
               : map(operation.pointwise, in, output.sizes);
  }
}

/// Its result, in the order of memory.
std::vector<float> convolve(const Operation &operation, const Engine &engine,
                            const std::map<int64_t, void *> &pointers) {
  static std::atomic<int64_t> unorderedRuns = 0;
  if (engine.has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS))
    violation("a convolution lets cuDNN narrow its tensors");
  auto read = [&](const Tensor &tensor) {
    bool rounds = !tensor.has16Bits() && engine.has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    std::vector<float> elements(tensor.elements());
    loadFloats(rounds ? Format::Tf32 : formatOf(tensor.type), pointers.at(tensor.id),
               tensor.elements(), elements.data());
    return elements;
  };
  return operation.convolution.run(
      read(operation.inputs[0]), read(operation.inputs[1]),
      engine.has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) ? ++unorderedRuns : 0);
}

} // namespace

bool isInterpreted(cudnnPointwiseMode_t mode) {
  return mode == CUDNN_POINTWISE_GEN_INDEX || withFunction(mode, [](auto) {});
}

bool isInterpreted(cudnnReduceTensorOp_t reduction) {
  return reduction == CUDNN_REDUCE_TENSOR_ADD || reduction == CUDNN_REDUCE_TENSOR_MAX;
}

void interpret(const Graph &graph, const Engine &engine,
               const std::map<int64_t, void *> &pointers) {
  // Most graphs of convolutions need no `Value`, which is slow to load.
  if (const Operation &first = graph.operations.front();
      first.kind == Kind::Convolution && graph.operations.size() == 1) {
    const Tensor &result = first.outputs[0];
    return storeFloats(formatOf(result.type), convolve(first, engine, pointers).data(),
                       result.elements(), pointers.at(result.id));
  }
  std::map<int64_t, Value> values;
  std::map<int64_t, const Operation *> lastReaders;
  for (const Tensor &tensor : graph.read)
    values.emplace(tensor.id, load(tensor, pointers.at(tensor.id)));
  for (const Operation &operation : graph.operations)
    for (const Tensor &input : operation.inputs)
      lastReaders[input.id] = &operation;

  for (const Operation &operation : graph.operations) {
    Lengths lengths;
    for (const auto &[number, tensor] : operation.overrides)
      lengths[number] = &values.at(tensor.id);
    std::vector<Value *> inputs;
    inputs.reserve(operation.inputs.size());
    for (const Tensor &input : operation.inputs)
      inputs.push_back(&values.at(input.id));
    std::vector<Value> results;
    if (operation.kind == Kind::Attention)
      results = attend(operation, inputs, lengths);
    else if (operation.kind == Kind::Convolution)
      results.push_back(load(operation.outputs[0], convolve(operation, engine, pointers).data()));
    else
      results.push_back(compute(operation, inputs, lengths));

    for (size_t i = 0; i < operation.outputs.size(); ++i) {
      const Tensor &output = operation.outputs[i];
      Value &value =
          values.emplace(output.id, round(std::move(results[i]), output.type)).first->second;
      if (!output.isVirtual)
        store(value, output, pointers.at(output.id));
    }
    for (const Tensor &input : operation.inputs)
      if (input.isVirtual && lastReaders[input.id] == &operation)
        values.erase(input.id);
  }
}

} // namespace gpipe::emulator::graphs
