// One call of cuBLASLt: a strided batch of GEMMs.

#pragma once

#include "core/Operands.h"
#include "cuda/Libraries.h"

#include <optional>
#include <vector>

namespace gpipe::runtime::cuda {

/// A batch of matrices as they are stored: row-major, with distances in elements.
struct Matrices {
  gpipe_type type;
  gpipe_int offset, rows, columns, leading;
  /// From one matrix to the next: within a call, and from call to call.
  gpipe_int stride, loopStride;
  /// Whether the GEMM reads their transposes.
  bool transposed;
  /// Instead of `type`, for a contiguous matrix of 8-bit floats.
  std::optional<cudaDataType_t> fp8;

  std::byte *locate(void *buffer, gpipe_int loop = 0, gpipe_int matrix = 0) const {
    return static_cast<std::byte *>(buffer) +
           (offset + loop * loopStride + matrix * stride) * bytesOfFloat(type);
  }
};

/// c = activation(a b + bias), or c += a b, for `count` matrices.
struct Gemm {
  Matrices a, b, c;
  gpipe_int count;
  bool accumulate, tf32, bias;
  gpipe_activation activation;

  bool hasEpilogue() const { return bias || activation != GPIPE_NO_ACTIVATION; }
};

class GemmPlan {
public:
  /// Asks the heuristics for up to `algorithms`, best first.
  GemmPlan(Libraries &libraries, const Gemm &gemm, int algorithms, size_t workspaceLimit);

  /// How many they found. With none, `run` leaves the choice to cuBLASLt, without a workspace.
  int algorithms() const { return static_cast<int>(ranked.size()); }

  // In these two, an `algorithm` beyond the last stands for the last.

  size_t workspaceBytes(int algorithm) const;
  void run(int algorithm, const void *a, const void *b, const void *bias, void *c,
           std::byte *workspace) const;

  /// For matrices of 8-bit floats: the floats on the device that they are to be multiplied by.
  void setScales(const void *a, const void *b) const;

private:
  const cublasLtMatmulHeuristicResult_t *find(int algorithm) const;

  cublasLtHandle_t handle;
  cudaStream_t stream;
  Gemm gemm;
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> aLayout, bLayout, cLayout;
  std::vector<cublasLtMatmulHeuristicResult_t> ranked;
};

/// Follows a routine that computes only the GEMM with the matmul's epilogue, if it has one.
Routine withEpilogue(Libraries &libraries, const gpipe_routine &routine, const Routine &gemm);

} // namespace gpipe::runtime::cuda
