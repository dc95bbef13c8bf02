// What one launch asks of a device, and how long that is predicted to take.

#pragma once

#include "Cost/Devices/Cluster.h"

#include <array>
#include <cstdint>
#include <variant>

namespace gpipe {

/// How the inputs of a library call are stored and multiplied. Those of `Fp8` are stored in 16
/// bits.
enum class Arithmetic : uint8_t { F32, Tf32, Bf16, F16, Fp8 };

constexpr int elementBytes(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::F32 || arithmetic == Arithmetic::Tf32 ? 4 : 2;
}

/// `batch` GEMMs of [m, k] and [k, n], which the runtime makes in `calls` calls.
struct MatmulWork {
  int64_t m = 1, n = 1, k = 1, batch = 1, calls = 1;
  bool transposedA = false, transposedB = false;
  /// Whether the result is added to a sum in float32.
  bool accumulates = false;
  Arithmetic arithmetic = Arithmetic::F32;
  /// Of the right operand, if it is quantised.
  uint8_t weightBits = 0;
};

/// In the terms of the forward op. Spatial axes that it lacks come first and have size 1.
struct ConvolutionWork {
  enum class Pass : uint8_t { Forward, InputGradient, FilterGradient };
  Pass pass = Pass::Forward;
  int64_t samples = 1, inputChannels = 1, outputChannels = 1, groups = 1;
  std::array<int64_t, 3> input{1, 1, 1}, output{1, 1, 1}, size{1, 1, 1}, strides{1, 1, 1};
  Arithmetic arithmetic = Arithmetic::F32;
  bool isDilated = false;
};

struct AttentionWork {
  int64_t samples = 1, heads = 1, keyHeads = 1, queries = 1, keys = 1, depth = 1, valueDepth = 1;
  bool gradient = false, causal = false, biased = false;
  Arithmetic arithmetic = Arithmetic::F32;
  /// Whether a forward pass has a backward pass.
  bool trains = false;
  /// If not 0, the most keys that a query sees.
  double window = 0;
  /// The last three are as in `contract/CudaLimits.h`.
  bool drops = false, isUnusual = false, isStaged = false, altersScores = false;
};

/// A generated kernel, whose body holds at each of `points`.
struct KernelWork {
  int64_t points = 1;
  /// The points that each reduction combines, and how often the kernel goes over them.
  int64_t rowLength = 1, passes = 1;
  /// Whether neighbours in memory belong to different rows, as in a sum of columns.
  bool acrossRows = false;
  /// `stridedBytes` are those among the others whose neighbours in memory are far-off points.
  double bytesRead = 0, bytesWritten = 0, stridedBytes = 0;
  /// Over all points. A transcendental function counts as the instructions that approximate it.
  double operations = 0;
  CpuLoops cpu;
};

struct PoolWork {
  bool gradient = false, maximum = false;
  int64_t taps = 1, inputElements = 1, outputElements = 1;
  Arithmetic arithmetic = Arithmetic::F32;
};

/// Gathers `rows` rows of a table, or with `scatters` adds them to it.
struct LookupWork {
  bool scatters = false, accumulates = false;
  int64_t rows = 1, rowBytes = 1, tableBytes = 1;
};

using Workload =
    std::variant<MatmulWork, ConvolutionWork, AttentionWork, KernelWork, PoolWork, LookupWork>;

/// The time of one launch in a replayed graph, in microseconds.
double predictUs(const Workload &workload, const Device &device);

/// Whether a GPU has tensor cores for `arithmetic`. If not, it is predicted to multiply at its rate
/// for float32.
bool hasTensorCores(const GpuSheet &gpu, Arithmetic arithmetic);

/// What a GPU's data sheet says. A CPU has none, so its peak is its rate in a large GEMM.
double peakFlopsPerUs(const Device &device, Arithmetic arithmetic);

/// The operations of GEMMs and convolutions, with a multiply-add as two.
double contractionFlops(const Workload &workload);

/// What a launch moves if it reads each input and writes each result once.
double compulsoryBytes(const Workload &workload);

} // namespace gpipe
