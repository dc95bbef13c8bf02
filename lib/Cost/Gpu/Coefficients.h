// The numbers that devtools/gpipe_fit fits to measurements, and writes to `coefficients.json`.

#pragma once

#include "Cost/Devices/Collectives.h"

#include <optional>

namespace gpipe {

/// GEMMs on one kind of unit: tensor cores, or those for float32.
struct GemmCoefficients {
  /// The share of its peak that an SM reaches within a large tile.
  double efficiency;
  /// What an SM loads in a microsecond, if it has 1 TFLOP/s, and how that grows with its peak.
  double smBytesPerUs, smBytesExponent;
  /// The time that a tile's first load takes, that each tile takes beyond its loop, and that each
  /// step of 64 along the sum takes at least.
  double startUs, tileUs, stepUs;
  /// The steps that it takes to fill a block's pipeline of loads.
  double fillSteps;
  /// How much longer an SM takes to store a byte than to load one.
  double storeCost;
  /// The share of an incomplete last wave's idle SMs that stay idle.
  double waveLoss;
  /// The second kernel that adds the parts of a split sum, and what a split slows the first by.
  double splitUs, splitCost;
  /// What each part of a split sum adds, since the second kernel reads them in turn.
  double partUs;
  /// The length of a sum below which the library is slow to split it.
  double shortSum;
  /// The share of the memory's peak that a GEMM reaches.
  double memoryEfficiency;
  /// What it costs to bring the memory up to speed, and to let it drain.
  double rampUs;
  /// The share of L2 that keeps operands from launch to launch.
  double cacheShare;
  /// The share of L2 that takes results, which are written back after the launch.
  double resultCacheShare;
  /// The time of a byte in L2, over that of one in memory.
  double cacheCost;
  /// The share of each wave's operands that comes from memory again, where they exceed L2.
  double rereads;
  /// How much of the shorter of two overlapped times still shows, where they are equal.
  double exposure;
  /// What a board of 7 nm sustains, and how that grows as the process shrinks.
  double tflopsPerWatt, processExponent;
  /// About how long a board runs at full clock before it slows down to its power limit.
  double burstUs;
};

/// Convolutions on one kind of unit, relative to the GEMMs that they amount to.
struct ConvolutionCoefficients {
  double forwardCost, inputGradientCost, filterGradientCost;
  /// The slowdown of an input gradient for each position that a stride skips.
  double strideCost;
  /// The products of Winograd's method, with its transforms inside the kernel or around it.
  double fusedWinogradCost, winogradCost;
  /// How often the transforms around it move each transformed byte.
  double transformCost;
  /// The same for the transform of the filter, which reads it with a stride.
  double filterCost;
  /// The elements of the smallest tile, whose one block takes the whole sum.
  double leastTile;
};

struct KernelCoefficients {
  double launchUs, memoryEfficiency;
  /// The share of L2 that keeps operands from launch to launch, and the time of a byte there
  /// over that of one in memory.
  double cacheShare, cacheCost;
  /// The share of a row that each later pass reads from memory again, and the length at which that
  /// has doubled.
  double rereads, longRow;
  /// What one pass over one row costs an SM, for its barriers and shuffles.
  double rowUs;
  /// The instructions that sm_70 to sm_80 issue for each one that their float32 units take.
  double dualIssue;
  double exposure;
};

/// Factors on a 16-bit GEMM's time, for where a measured GPU's library chooses better or worse
/// kernels than the model does. They are for m, n and k of 8, 64, 512, 4096 and 32768.
inline constexpr size_t kCorrectionSides = 5;
using Corrections = std::array<double, kCorrectionSides * kCorrectionSides * kCorrectionSides>;

struct GpuCoefficients {
  GemmCoefficients tensor, plain;
  ConvolutionCoefficients tensorConvolution, plainConvolution;
  KernelCoefficients kernel;
  Corrections corrections;

  /// Each number, with its path in the file, as in "tensor/efficiency".
  std::vector<std::pair<std::string, double *>> named();
};

/// Those of the catalogue's GPU `name`, where it was measured, and else those that fit any GPU.
const GpuCoefficients &coefficientsOf(const std::string &name);

/// The link of the catalogue's fabric `name`, if it was measured.
std::optional<Link> fittedLink(const std::string &name);

/// The ring of the least count from `ranks` up that was measured on that fabric, or the largest.
std::optional<Ring> fittedRing(const std::string &name, int ranks);

} // namespace gpipe
