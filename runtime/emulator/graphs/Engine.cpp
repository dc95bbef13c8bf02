#include "emulator/graphs/Engine.h"

#include "emulator/Settings.h"

#include <algorithm>
#include <cuda_runtime_api.h>

namespace gpipe::emulator::graphs {
namespace {

void limit(bool condition, const char *rule) {
  require(condition, CUDNN_STATUS_NOT_SUPPORTED, "fused attention needs ", rule);
}

bool multiplies(const Operation &operation) {
  return operation.kind == Kind::Matmul || operation.kind == Kind::Attention;
}

/// A forward pass has two GEMMs, and a backward pass five.
bool isBackward(const Graph &graph) {
  return std::ranges::count_if(graph.operations, multiplies) > 2;
}

/// [samples, heads, queries, keys], from the first GEMM of two tensors in memory.
Axes scoresOf(const Graph &graph) {
  auto first = std::ranges::find_if(graph.operations, [](const Operation &operation) {
    return multiplies(operation) && !operation.inputs[0].isVirtual &&
           !operation.inputs[1].isVirtual;
  });
  limit(first != graph.operations.end(), "a GEMM of q and k");
  Axes scores = first->outputs[0].sizes;
  if (first->kind == Kind::Attention)
    scores[3] = first->inputs[1].sizes[2];
  return scores;
}

/// For q, k, v, the output and their gradients, which may be transposed.
void checkRows(const Tensor &tensor, int64_t mostDepth) {
  size_t inner = tensor.strides[3] == 1 ? 3 : 2;
  limit(tensor.strides[inner] == 1, "contiguous rows");
  limit(tensor.sizes[inner] % 8 == 0, "a depth that is a multiple of 8");
  limit(tensor.sizes[inner] <= mostDepth, "a smaller depth");
  for (size_t axis = 0; axis < tensor.strides.size(); ++axis)
    limit(axis == inner || (tensor.strides[axis] > 0 && tensor.strides[axis] % 8 == 0),
          "strides that are multiples of 16 bytes");
  limit(tensor.alignment % 16 == 0, "tensors at multiples of 16 bytes");
}

void checkGemm(const Operation &operation, cudnnDataType_t type, int64_t mostDepth) {
  for (size_t i = 0; i < (operation.kind == Kind::Attention ? 3 : 2); ++i)
    if (const Tensor &factor = operation.inputs[i]; !factor.isVirtual) {
      limit(factor.has16Bits() && factor.type == type, "float16 or bfloat16 throughout");
      checkRows(factor, mostDepth);
    }
  if (!operation.outputs[0].isVirtual)
    checkRows(operation.outputs[0], mostDepth);
  limit(operation.overrides.empty() || operation.overrides.size() == 2,
        "both lengths for a padding mask");
}

void checkAttention(const Graph &graph) {
  limit(!injects("no-attention-engine"), "an engine, and a fault was injected");
  int device = 0;
  cudaDeviceProp gpu{};
  cudaGetDevice(&device);
  cudaGetDeviceProperties(&gpu, device);
  limit(gpu.major >= 8, "compute capability 8.0");

  Axes scores = scoresOf(graph);
  bool backward = isBackward(graph);
  limit(!backward || scores[3] > 1, "more than one key for its backward pass");
  cudnnDataType_t type = std::ranges::find_if(graph.operations, multiplies)->inputs[0].type;
  for (const Operation &operation : graph.operations)
    if (multiplies(operation))
      checkGemm(operation, type, backward && gpu.major != 9 ? 128 : 256);
  // Beside the 16-bit tensors, a bias among them, there are only scalars, lengths and statistics.
  for (const Tensor &tensor : graph.read)
    limit(tensor.type == type || (tensor.sizes[3] == 1 && (tensor.type == CUDNN_DATA_FLOAT ||
                                                           tensor.type == CUDNN_DATA_INT32)),
          "a bias of the type of q");
}

/// As on Ampere and Hopper: unless a backward pass adds up q's gradient in float32, in any order,
/// it keeps the gradient of every score.
int64_t workspaceBytesOf(const Graph &graph) {
  constexpr int64_t kBase = 256, kTile = 64;
  bool accumulates = std::ranges::any_of(graph.operations, [](const Operation &operation) {
    const Tensor &result = operation.outputs[0];
    return multiplies(operation) && !result.isVirtual && result.type == CUDNN_DATA_FLOAT;
  });
  if (!isBackward(graph) || accumulates)
    return kBase;
  auto [samples, heads, queries, keys] = scoresOf(graph);
  auto pad = [](int64_t size) { return (size + kTile - 1) / kTile * kTile; };
  return kBase + samples * heads * pad(queries) * pad(keys) * 2;
}

/// Each kind that a program must pass over comes first: one that makes no plan, one that is greedy,
/// one that narrows its inputs, one that may round them, and for a gradient one that does not
/// repeat its bits.
std::vector<Engine> convolutionEngines(const Graph &graph) {
  const Operation &first = graph.operations.front();
  bool has16Bits = first.inputs[0].has16Bits();
  require(!injects("no-convolution-algorithm") && !(has16Bits && injects("no-16-bit-convolution")),
          CUDNN_STATUS_NOT_SUPPORTED, "a fault was injected");
  require(graph.operations.size() == 1 ||
              (first.outputs[0].type == CUDNN_DATA_FLOAT && !injects("no-epilogue")),
          CUDNN_STATUS_NOT_SUPPORTED, "an epilogue needs sums in float32, and no injected fault");
  for (const std::vector<Tensor> &tensors : {graph.read, graph.written})
    for (const Tensor &tensor : tensors)
      require(tensor.type == first.inputs[0].type, CUDNN_STATUS_NOT_SUPPORTED,
              "a convolution needs tensors of one type");
  std::vector<Engine> engines{{5, 0, false},
                              {4, int64_t{1} << 30U},
                              {3, 0, true, {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}},
                              {2, 8192, true, {CUDNN_NUMERICAL_NOTE_TENSOR_CORE}},
                              {0, 4096},
                              {1, 8192}};
  if (first.convolution.result != Convolution::Output)
    engines[4].notes = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
  return engines;
}

} // namespace

std::vector<Engine> enginesFor(const Graph &graph) {
  if (graph.operations.front().kind == Kind::Convolution)
    return convolutionEngines(graph);
  checkAttention(graph);
  return {{0, workspaceBytesOf(graph)}};
}

} // namespace gpipe::emulator::graphs
