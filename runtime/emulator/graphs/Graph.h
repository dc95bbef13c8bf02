// An operation graph of cuDNN's, as plain data.

#pragma once

#include "emulator/graphs/Convolution.h"
#include "formats/Error.h"

#include <algorithm>
#include <array>
#include <cudnn.h>
#include <map>
#include <vector>

namespace gpipe::emulator::graphs {

/// A status for the caller, and the text for `cudnnGetLastErrorString`.
struct Rejection {
  cudnnStatus_t status;
  std::string reason;
};

inline constexpr cudnnStatus_t kBad = CUDNN_STATUS_BAD_PARAM, kLacking = CUDNN_STATUS_NOT_SUPPORTED;

template <typename... Parts>
void require(bool condition, cudnnStatus_t status, const Parts &...parts) {
  if (!condition)
    throw Rejection{status, concat(parts...)};
}

/// Tensors have four axes. Of images with five, the first two spatial ones count as one.
using Axes = std::array<int64_t, 4>;

struct Tensor {
  int64_t id;
  cudnnDataType_t type;
  Axes sizes, strides;
  int64_t alignment;
  /// A virtual tensor is in no memory, and one by value is in the host's.
  bool isVirtual, isByValue;

  int64_t elements() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
  /// The elements from the first to the last, with the gaps.
  int64_t span() const;
  int64_t elementBytes() const;
  bool has16Bits() const { return type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16; }
};

/// `Attention` takes q, k, v and perhaps a scale, and gives the output and perhaps statistics.
enum class Kind : uint8_t { Matmul, Pointwise, Reduction, Reshape, Attention, Convolution };

struct Operation {
  Kind kind;
  std::vector<Tensor> inputs, outputs;
  cudnnPointwiseMode_t pointwise = CUDNN_POINTWISE_IDENTITY;
  int64_t axis = 0;
  cudnnReduceTensorOp_t reduction = CUDNN_REDUCE_TENSOR_ADD;
  /// Tensors that give each sample its own m, n or k, by that order. Attention's are its queries
  /// and its keys.
  std::map<int, Tensor> overrides;
  Convolution convolution;
};

/// Throws a `Rejection` unless the operation's shapes fit each other.
void checkShapes(const Operation &operation);

/// One way to run a graph.
struct Engine {
  int64_t number = 0, workspaceBytes = 0;
  /// Whether it makes a plan, which not all do that the heuristics offer.
  bool plans = true;
  std::vector<cudnnBackendNumericalNote_t> notes;

  bool has(cudnnBackendNumericalNote_t note) const { return std::ranges::count(notes, note) > 0; }
};

struct Graph {
  /// Sorts the operations so that each follows those that feed it.
  explicit Graph(std::vector<Operation> unsorted);

  std::vector<Operation> operations;
  /// The tensors that are not virtual.
  std::vector<Tensor> read, written;
};

} // namespace gpipe::emulator::graphs
