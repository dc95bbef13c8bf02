// How long a launch takes on a GPU. docs/cost-model.md explains the formulas.

#pragma once

#include "Cost/Gpu/Coefficients.h"
#include "Cost/Workload.h"

#include <algorithm>

namespace gpipe {

class GpuModel {
public:
  /// Single ops are timed in bursts, on a board that rests between them. In a step its tensor cores
  /// never do.
  enum class Duty : uint8_t { Burst, Sustained };

  GpuModel(const GpuSheet &sheet, const GpuCoefficients &coefficients, Duty duty = Duty::Burst)
      : sheet(sheet), coefficients(coefficients), duty(duty) {}

  double timeUs(const MatmulWork &work) const;
  double timeUs(const ConvolutionWork &work) const;
  double timeUs(const AttentionWork &work) const;
  double timeUs(const KernelWork &work) const;
  double timeUs(const PoolWork &work) const;
  double timeUs(const LookupWork &work) const;

  double peakFlopsPerUs(Arithmetic arithmetic) const;

private:
  /// A batch of GEMMs in one kernel, which moves `bytes` at least.
  struct Gemm {
    double m, n, k, batch, bytes;
    Arithmetic arithmetic;
  };

  double gemmUs(const Gemm &gemm) const;
  /// What one SM takes for `elements` of the result.
  double oneTileUs(const Gemm &gemm, double elements) const;
  double hopperAttentionUs(const AttentionWork &work) const;
  double winogradUs(const ConvolutionWork &work, const ConvolutionCoefficients &costs) const;
  /// The time that `bytes` take at `efficiency`, if `cacheShare` of L2 holds some already.
  double memoryUs(double bytes, double efficiency, double cacheShare, double cacheCost) const;
  /// A kernel that moves `bytes` and executes `operations` instructions.
  double streamUs(double bytes, double operations) const;
  /// `us` at full clock, once the power limit has slowed it down.
  double throttledUs(double us, double flops, Arithmetic arithmetic) const;

  const GemmCoefficients &unitsFor(Arithmetic arithmetic) const;

  double operationsPerUs() const;

  const GpuSheet &sheet;
  const GpuCoefficients &coefficients;
  Duty duty;
};

} // namespace gpipe
