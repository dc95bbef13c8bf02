// What the compiler must know of each runtime. Pipe.h includes this.

#pragma once

#include <array>
#include <string_view>

namespace gpipe::pipe {

struct TargetInfo {
  Target target;
  /// As `--target` spells it.
  std::string_view name;
  /// Whether kernels are CUDA source, and library calls go to NVIDIA's libraries. If not, they are
  /// object code, and go to oneDNN.
  bool isCuda;

  /// Whether a GEMM can end in a bias and an activation.
  bool hasEpilogues() const { return isCuda; }
  /// Whether independent kernels gain from sharing a launch.
  bool fusesHorizontally() const { return isCuda; }
  /// Whether a kernel can make partial sums of columns beside its other work.
  bool hasPartialSums() const { return isCuda; }
  /// Whether convolutions that are GEMMs run faster as such.
  bool prefersGemms() const { return !isCuda; }
  /// Whether a device has its own copy of the step's inputs.
  bool copiesInputs() const { return isCuda; }
};

inline constexpr std::array<TargetInfo, 3> kTargets{
    {{Target::Cpu, "cpu", false},
     {Target::Cuda, "cuda", true},
     {Target::CudaEmulated, "cuda-emulated", true}}};

inline const TargetInfo &infoOf(Target target) { return kTargets[static_cast<size_t>(target)]; }

} // namespace gpipe::pipe
