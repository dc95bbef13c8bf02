// The time of a launch on a CPU: a sum of counts, each times its price.

#pragma once

#include "Cost/Workload.h"

namespace gpipe {

/// The things that have a price. CpuCounts.cpp says what each one counts.
enum class CpuItem : uint8_t {
  Launch,
  TeamStart,
  // GEMMs
  GemmCall,
  GemmFlop,
  LeftByte,
  TransposedLeftByte,
  RightByte,
  TransposedRightByte,
  ResultByte,
  SumByte,
  // Convolutions
  ConvolutionFlop,
  InputGradientFlop,
  FilterGradientFlop,
  FilterByte,
  FilterGradientByte,
  ImageByte,
  StridedImageByte,
  SavedImageByte,
  DepthwiseFlop,
  UnrolledGroup,
  UnrolledElement,
  WinogradFlop,
  WinogradTile,
  WinogradFilter,
  // Both, in 16 bits
  Bf16Flop,
  F16Flop,
  // Fused kernels
  Operation,
  Division,
  Polynomial,
  LibraryCall,
  LaneReduction,
  Gather,
  Scatter,
  Conflict,
  Jump,
  NearByte,
  FarByte,
  // Attention
  AttentionFlop,
  AttentionScore,
  AttentionByte,
  // Pools and lookups
  PoolTap,
  PoolGradientTap,
  LookupRow,
  LookupByte,
  /// Of inference's outputs, on their way into a file.
  OutputByte,
  WidenedElement,
};
inline constexpr size_t kCpuItems = static_cast<size_t>(CpuItem::WidenedElement) + 1;

/// By `CpuItem`, how much of each falls to the busiest of `threads` threads.
std::vector<double> countCpuItems(const Workload &workload, int threads);

/// Whether the runtime computes it in two halves, of which a waiting rank may take one.
bool isHalved(const Workload &workload, const Device &device);

/// As in device files.
std::string_view nameOf(CpuItem item);

/// By `CpuItem`, in microseconds. They are nominal unless the host was calibrated.
std::vector<double> pricesOf(const CpuModel &cpu);

double predictCpuUs(const Workload &workload, const CpuModel &cpu);

} // namespace gpipe
