#include "Cost/Gpu/GpuModel.h"

#include "gpipe/contract.h"
#include <cmath>
#include <limits>

namespace gpipe {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kFlopsPerUsPerTflops = 1e6, kBytesPerUsPerGbPerS = 1e3, kMib = 1 << 20;

// No measurement stands behind these. They follow from how the kernels are written.

/// The share of the float32 units' peak that a generated kernel issues.
constexpr double kIssueEfficiency = 0.8;
/// The extra traffic of accesses that use only part of each 32-byte sector before L1 drops it.
constexpr double kStridedCost = 2;
/// How much slower tensor cores are on rows that do not start at multiples of 16 bytes.
constexpr double kUnalignedCost = 2;
/// What one block, alone on its row, moves in a microsecond.
constexpr double kBlockBytesPerUs = 50e3;
/// The instructions that fused attention spends on a score, forward and backward.
constexpr double kScoreOperations = 7, kScoreGradientOperations = 14;
constexpr double kRandomWordOperations = 12;
/// The share of a plain GEMM's rate that cuDNN's attention reaches, and gpipe's own kernels: in
/// float32, and on tensor cores. The last is an estimate.
constexpr double kFusedAttentionEfficiency = 0.85, kTiledAttentionEfficiency = 0.3,
                 kTensorTileEfficiency = 0.25;
/// The instructions of one tap of a pool or of a depthwise convolution, with its addressing.
constexpr double kTapOperations = 6;
/// The kernels that sort a scatter's indices, so that its sums have a fixed order.
constexpr double kSortLaunches = 12;

/// A block of cuDNN's loads its own tile before its loop, and stores one after it, beside no
/// products.
constexpr double kTilesAround = 2;
/// What is left of its rate where the blocks of a gradient take turns to add to the queries', so
/// that the sums have a fixed order.
constexpr double kOrderedGradientShare = 0.8;

/// In a step the board is hot and leaks more, and its memory and links draw on the same power
/// limit. That leaves this share of what it computes for a watt in bursts, as published runs show.
/// Its clock follows the whole step, so a short GEMM is no faster than a long one.
constexpr double kHotShare = 0.85;

struct Tile {
  double rows, columns;
};

/// The shapes that the libraries choose among.
constexpr Tile kTiles[] = {{256, 128}, {128, 256}, {128, 128}, {128, 64}, {64, 128},
                           {64, 64},   {128, 32},  {32, 128},  {64, 32},  {32, 64},
                           {32, 32},   {64, 16},   {16, 64},   {64, 8},   {8, 64}};
constexpr double kStep = 64, kMostSplits = 256;

double real(int64_t size) { return static_cast<double>(size); }
double roundUp(double size, double unit) { return std::ceil(size / unit) * unit; }
double volume(const std::array<int64_t, 3> &axes) {
  return real(axes[0]) * real(axes[1]) * real(axes[2]);
}

/// Two things that run at once take the longer time, and part of the shorter if it comes close.
double overlap(double a, double b, double exposure) {
  auto [shorter, longer] = std::minmax(a, b);
  return longer == 0 ? 0 : longer + exposure * shorter * shorter / longer;
}

/// The rounds that `blocks` take on `sms`, of which the last may be incomplete.
double wavesOf(double blocks, double sms, double waveLoss) {
  double waves = std::max(blocks / sms, 1.0);
  return waves + waveLoss * (std::ceil(waves) - waves);
}

/// The process that a generation was made in, which decides what it computes for a watt.
double nanometres(int capability) {
  constexpr std::pair<int, double> kProcesses[] = {{89, 4},  {86, 8},  {80, 7},
                                                   {70, 12}, {60, 16}, {1, 28}};
  for (auto [first, process] : kProcesses)
    if (capability >= first)
      return process;
  return 4;
}

/// The factor at [m, n, k], between those of the eight nearest points of the grid.
double interpolate(const Corrections &grid, const std::array<double, 3> &sides) {
  double factor = 0;
  std::array<double, 3> places{};
  for (size_t axis = 0; axis < 3; ++axis)
    places[axis] = std::clamp(std::log2(sides[axis]) / 3 - 1, 0.0, kCorrectionSides - 1.0);
  for (unsigned corner = 0; corner < 8; ++corner) {
    double weight = 1, index = 0;
    for (size_t axis = 0; axis < 3; ++axis) {
      double point =
          std::min(std::floor(places[axis]), kCorrectionSides - 2.0) + (corner >> axis & 1);
      weight *= 1 - std::abs(places[axis] - point);
      index = index * kCorrectionSides + point;
    }
    factor += weight * grid[static_cast<size_t>(index)];
  }
  return factor;
}

double tensorTflops(const GpuSheet &gpu, Arithmetic arithmetic) {
  bool hasFp8 = gpu.capability == 0 || gpu.capability >= runtime::cuda::kFp8Capability;
  return std::array{0.0, gpu.tf32Tflops, gpu.bf16Tflops, gpu.f16Tflops,
                    hasFp8 ? 2 * gpu.bf16Tflops : 0}[static_cast<size_t>(arithmetic)];
}

} // namespace

bool hasTensorCores(const GpuSheet &gpu, Arithmetic arithmetic) {
  // Before sm_70, a rate for float16 is that of sums in float16, which gpipe does not use.
  return tensorTflops(gpu, arithmetic) > 0 && (gpu.capability == 0 || gpu.capability >= 70);
}

const GemmCoefficients &GpuModel::unitsFor(Arithmetic arithmetic) const {
  return hasTensorCores(sheet, arithmetic) ? coefficients.tensor : coefficients.plain;
}

double GpuModel::peakFlopsPerUs(Arithmetic arithmetic) const {
  return kFlopsPerUsPerTflops *
         (hasTensorCores(sheet, arithmetic) ? tensorTflops(sheet, arithmetic) : sheet.f32Tflops);
}

double GpuModel::memoryUs(double bytes, double efficiency, double cacheShare,
                          double cacheCost) const {
  // The hits fade as the operands outgrow the cache.
  double room = cacheShare * sheet.l2Mib * kMib;
  double hits = room == 0 ? 0 : 1 / (1 + std::pow(bytes / room, 4));
  return bytes * (1 - hits + hits * cacheCost) /
         (efficiency * sheet.memoryGbPerS * kBytesPerUsPerGbPerS);
}

double GpuModel::operationsPerUs() const {
  // The peak counts a multiply-add as two. These generations have half the lanes for floats that
  // others do, and issue integer work beside them.
  bool isNarrow = sheet.capability >= 70 && sheet.capability <= 80;
  return kIssueEfficiency * peakFlopsPerUs(Arithmetic::F32) / 2 *
         (isNarrow ? coefficients.kernel.dualIssue : 1);
}

double GpuModel::streamUs(double bytes, double operations) const {
  const KernelCoefficients &c = coefficients.kernel;

  return c.launchUs + overlap(memoryUs(bytes, c.memoryEfficiency, c.cacheShare, c.cacheCost),
                              operations / operationsPerUs(), c.exposure);
}

double GpuModel::throttledUs(double us, double flops, Arithmetic arithmetic) const {
  if (sheet.watts == 0)
    return us;
  const GemmCoefficients &c = unitsFor(arithmetic);
  double sustained = sheet.watts * c.tflopsPerWatt * kFlopsPerUsPerTflops *
                     std::pow(7 / nanometres(sheet.capability), c.processExponent);
  if (arithmetic == Arithmetic::Tf32 && hasTensorCores(sheet, arithmetic))
    sustained /= 2;
  bool staysHot = duty == Duty::Sustained && hasTensorCores(sheet, arithmetic);
  sustained *= staysHot ? kHotShare : 1;
  // A smooth maximum, since a board lowers its clock gradually as it nears the limit.
  double limited = std::sqrt(std::hypot(us * us, flops * flops / (sustained * sustained)));
  return staysHot ? limited : us + (limited - us) * us / (us + c.burstUs);
}

double GpuModel::gemmUs(const Gemm &gemm) const {
  const auto &[m, n, k, batch, bytes, arithmetic] = gemm;
  const GemmCoefficients &c = unitsFor(arithmetic);
  double element = elementBytes(arithmetic), sms = sheet.sms;
  double smPeak = peakFlopsPerUs(arithmetic) / sms;
  double smBytesPerUs = c.smBytesPerUs * std::pow(smPeak / kFlopsPerUsPerTflops, c.smBytesExponent);
  double loadUs = element / smBytesPerUs;
  double storeUs = element / smBytesPerUs * c.storeCost;

  // The library takes the tile, and the split of the sum among blocks, that are fastest.
  double fastest = kInfinity;
  double narrowest = hasTensorCores(sheet, arithmetic) ? 8 : 32;
  for (auto [rows, columns] : kTiles) {
    if (std::min(rows, columns) < narrowest)
      continue;
    double tiles = batch * std::ceil(m / rows) * std::ceil(n / columns);
    double stepUs =
        overlap(kStep * 2 * rows * columns / (c.efficiency * smPeak),
                kStep * (std::min(rows, m) + std::min(columns, n)) * loadUs, c.exposure);

    double endUs = c.tileUs + std::min(rows, m) * std::min(columns, n) * storeUs;
    for (int splits = 1; splits <= kMostSplits; splits *= 2) {
      double steps = roundUp(k / splits, 8) / kStep;
      double waves = wavesOf(tiles * splits, sms, c.waveLoss);
      // Blocks that share an SM hide each other's latency, but one alone waits at each step.
      double us = overlap(waves * (steps * stepUs + endUs), steps * c.stepUs, c.exposure) +
                  c.fillSteps * stepUs;
      if (splits > 1)
        us += c.splitUs * (1 + c.shortSum / k) + splits * c.partUs +
              c.splitCost * splits * batch * m * n * storeUs / sms;
      fastest = std::min(fastest, us);
      if (tiles * splits >= 2 * sms || steps < 2)
        break;
    }
  }

  // A wave of large tiles covers a square of the result, and reads that square's rows and columns.
  double side = 128 * std::sqrt(sms);
  double again =
      batch * k * element * (m * std::max(n / side - 1, 0.0) + n * std::max(m / side - 1, 0.0));
  double missing = bytes / (bytes + sheet.l2Mib * kMib);
  double results = std::min(batch * m * n * element, bytes);
  double trafficUs = memoryUs(bytes - results + c.rereads * missing * again, c.memoryEfficiency,
                              c.cacheShare, c.cacheCost) +
                     memoryUs(results, c.memoryEfficiency, c.resultCacheShare, c.cacheCost);
  trafficUs += c.rampUs * trafficUs / (trafficUs + 2 * c.rampUs);
  double us =
      throttledUs(overlap(fastest, trafficUs, c.exposure), 2 * batch * m * n * k, arithmetic);
  return us + c.startUs;
}

double GpuModel::timeUs(const MatmulWork &work) const {
  if (work.arithmetic == Arithmetic::Fp8) {
    // A pass rounds each operand. The product then has the bytes and the instructions of half the
    // depth in 16 bits.
    MatmulWork alike = work;
    alike.arithmetic = Arithmetic::Bf16;
    alike.k = (work.k + 15) / 16 * 8;
    double us = timeUs(alike);
    for (double elements : {real(work.m) * real(work.k), real(work.k) * real(work.n)})
      us += streamUs(3 * elements, 2 * elements);
    return us;
  }
  double calls = real(work.calls), bytes = compulsoryBytes(work) / calls;
  auto isAligned = [&](int64_t row) { return row * elementBytes(work.arithmetic) % 16 == 0; };
  Gemm gemm{real(work.m), real(work.n),   real(work.k), real(work.batch) / calls,
            bytes,        work.arithmetic};
  double us = gemmUs(gemm);
  if (!hasTensorCores(sheet, work.arithmetic))
    return calls * us;
  if (work.batch == 1 && work.arithmetic != Arithmetic::Tf32)
    us = std::max(us * interpolate(coefficients.corrections, {gemm.m, gemm.n, gemm.k}),
                  contractionFlops(work) / peakFlopsPerUs(work.arithmetic));
  // A tile's sums are read and written in float32 after its products, and not beside the next's.
  if (work.accumulates)
    us += memoryUs((8 - elementBytes(work.arithmetic)) * gemm.batch * gemm.m * gemm.n, 1, 0, 0);
  // Unaligned rows take slower kernels, unless the runtime multiplies padded copies instead.
  if (!isAligned(work.transposedA ? work.m : work.k) ||
      !isAligned(work.transposedB ? work.k : work.n) || !isAligned(work.n))
    us = std::min(kUnalignedCost * us, us + 2 * streamUs(bytes, 0));
  return calls * us;
}

double GpuModel::oneTileUs(const Gemm &gemm, double elements) const {
  return 2 * elements * gemm.k * sheet.sms / peakFlopsPerUs(gemm.arithmetic);
}

double GpuModel::winogradUs(const ConvolutionWork &work,
                            const ConvolutionCoefficients &costs) const {
  double inputs = real(work.inputChannels), outputs = real(work.outputChannels);
  auto patches = [&](double side) {
    return real(work.samples) * std::ceil(real(work.output[1]) / side) *
           std::ceil(real(work.output[2]) / side);
  };
  auto filterUs = [&](double points) {
    return streamUs(costs.filterCost * points * inputs * outputs * elementBytes(work.arithmetic),
                    0);
  };
  // A patch of 4 x 4 outputs takes 36 products instead of 144, between transforms in memory.
  double transformed =
      36 * (patches(4) * (inputs + outputs) + inputs * outputs) * elementBytes(work.arithmetic);
  Gemm gemm{patches(4), outputs, inputs, 36, transformed, work.arithmetic};
  if (work.pass == ConvolutionWork::Pass::InputGradient)
    std::swap(gemm.n, gemm.k);
  if (work.pass == ConvolutionWork::Pass::FilterGradient)
    std::swap(gemm.m, gemm.k);
  double apart = costs.winogradCost * gemmUs(gemm) +
                 streamUs(costs.transformCost * transformed + compulsoryBytes(work), 0) +
                 filterUs(36);
  if (work.pass == ConvolutionWork::Pass::FilterGradient)
    return apart;
  // One of 2 x 2 takes 16 instead of 36, in one kernel with wide tiles.

  Gemm fused{patches(2), roundUp(gemm.n, 32),   16 * roundUp(gemm.k, 8),
             1,          compulsoryBytes(work), work.arithmetic};
  return std::min(apart, filterUs(16) + overlap(costs.fusedWinogradCost * gemmUs(fused),
                                                oneTileUs(fused, costs.leastTile), 1));
}

double GpuModel::timeUs(const ConvolutionWork &work) const {
  using Pass = ConvolutionWork::Pass;
  bool onTensorCores = hasTensorCores(sheet, work.arithmetic);
  const ConvolutionCoefficients &c =
      onTensorCores ? coefficients.tensorConvolution : coefficients.plainConvolution;
  double groups = real(work.groups), taps = volume(work.size);
  double inputs = real(work.inputChannels) / groups, outputs = real(work.outputChannels) / groups;
  if (work.groups > 1 && inputs == 1)
    return streamUs(compulsoryBytes(work), kTapOperations * contractionFlops(work) / 2);
  if (onTensorCores) {
    inputs = roundUp(inputs, 8);
    outputs = roundUp(outputs, 8);
  }

  // Each pass is a GEMM whose operand is gathered from the image as it is loaded.
  double pixels = real(work.samples) * volume(work.output);
  Gemm gemm{pixels, outputs, inputs * taps, groups, compulsoryBytes(work), work.arithmetic};
  double cost = c.forwardCost;
  if (work.pass == Pass::InputGradient) {
    // With few channels, each tap is a column of its own, and the columns are added afterwards.
    gemm.n = inputs < 8 ? inputs * taps : inputs;
    gemm.k = outputs * taps * inputs / gemm.n;
    cost = c.inputGradientCost * (1 + c.strideCost * (volume(work.strides) - 1));
  } else if (work.pass == Pass::FilterGradient) {
    std::swap(gemm.m, gemm.k);
    cost = c.filterGradientCost;
  }

  double us = cost * gemmUs(gemm);
  if (work.pass != Pass::FilterGradient)
    us = overlap(us, oneTileUs(gemm, c.leastTile), 1);
  if (!onTensorCores && work.groups == 1 && work.size == std::array<int64_t, 3>{1, 3, 3} &&
      volume(work.strides) == 1)
    us = std::min(us, winogradUs(work, c));
  return us;
}

double GpuModel::hopperAttentionUs(const AttentionWork &work) const {
  // Clocks that an H100 took: for a tile of scores at each of the two depths, for its dropout, and
  // to start and end a row of tiles. The instructions beside the products decide those.
  struct Clocks {
    double shallow, deep, dropout, row, products;
  };
  constexpr Clocks kForward{675, 850, 575, 1700, 2}, kGradient{1470, 2700, 2160, 3700, 7};
  constexpr double kSide = 64, kFlopsInClock = 256, kOwners = 2;
  const Clocks &clocks = work.gradient ? kGradient : kForward;
  bool isDeep = real(std::max(work.depth, work.valueDepth)) > kSide;
  double rows = real(work.samples) * real(work.heads) * std::ceil(real(work.queries) / kSide);
  double across = std::ceil(real(work.keys) / kSide);
  across = work.causal ? (across + 1) / 2 : across;
  across = work.window > 0 ? std::min(across, work.window / kSide + 1) : across;

  double flops = rows * across * clocks.products * 2 * kSide * kSide * kSide * (isDeep ? 2 : 1);
  double inRow =
      across * ((isDeep ? clocks.deep : clocks.shallow) + work.drops * clocks.dropout) + clocks.row;
  double us =
      std::max(rows, kOwners * sheet.sms) * inRow * kFlopsInClock / peakFlopsPerUs(Arithmetic::F32);
  const GemmCoefficients &c = unitsFor(work.arithmetic);
  us = std::max({us, flops / (c.efficiency * peakFlopsPerUs(work.arithmetic)),
                 memoryUs(compulsoryBytes(work), c.memoryEfficiency, c.cacheShare, c.cacheCost)});
  return c.startUs + throttledUs(us, flops, work.arithmetic);
}

double GpuModel::timeUs(const AttentionWork &work) const {
  // Both cuDNN and gpipe's tiled kernels use tensor cores in 16 bits, from sm_80 on.
  bool isNarrow = elementBytes(work.arithmetic) == 2 && hasTensorCores(sheet, work.arithmetic) &&
                  (sheet.capability == 0 || sheet.capability >= 80);
  if (isNarrow && sheet.capability == 90 && !work.biased && !work.altersScores &&
      runtime::cuda::hasHopperDepth(work.depth, work.valueDepth))
    return hopperAttentionUs(work);
  bool isFused = isNarrow && !runtime::cuda::whyNotFused(
                                 {work.queries, work.keys, work.depth, work.valueDepth, work.causal,
                                  work.biased, work.trains || work.gradient, work.isUnusual});
  Arithmetic arithmetic = isNarrow ? work.arithmetic : Arithmetic::F32;
  const GemmCoefficients &c = unitsFor(arithmetic);
  bool spills = isFused && sheet.capability == 90;
  double efficiency = isNarrow ? kTensorTileEfficiency : kTiledAttentionEfficiency;
  double flopsPerUs =
      (isFused ? kFusedAttentionEfficiency * (work.gradient && !spills ? kOrderedGradientShare : 1)
               : efficiency) *
      c.efficiency * peakFlopsPerUs(arithmetic);

  // A block takes 128 queries, or in the gradient 128 keys, and walks along the others. With a
  // causal mask it skips the tiles above the diagonal.
  constexpr double kTile = 128;
  double queries = roundUp(real(work.queries), kTile / 2),
         keys = roundUp(real(work.keys), kTile / 2);
  double heads = real(work.samples) * real(work.heads);
  double scores = heads * queries * (work.causal ? std::min(keys, (keys + kTile) / 2) : keys);
  scores = work.window > 0 ? std::min(scores, heads * queries * (work.window + kTile / 2)) : scores;
  double flops =
      2 * scores *
      real(work.gradient ? 3 * work.depth + 2 * work.valueDepth : work.depth + work.valueDepth);
  double operations = (work.gradient ? kScoreGradientOperations : kScoreOperations) +
                      2 * work.biased + kRandomWordOperations * work.drops;
  double softmaxUs = 2 * scores * operations / peakFlopsPerUs(Arithmetic::F32);
  double blocks = heads * std::ceil((work.gradient ? keys : queries) / kTile);
  double idling = wavesOf(blocks, sheet.sms, c.waveLoss) * sheet.sms / blocks;
  // Before sm_90 a warp waits for its own products, so its softmax does not run beside them.
  bool isSerial = isFused && sheet.capability != 0 && sheet.capability < 90;
  double loopUs =
      isSerial ? flops / flopsPerUs + softmaxUs : overlap(flops / flopsPerUs, softmaxUs, 1);
  double computeUs =
      idling * loopUs * (1 + (isFused ? kTilesAround * blocks * kTile * kTile / scores : 0));

  double bytes = compulsoryBytes(work);
  double us = overlap(computeUs, memoryUs(bytes, c.memoryEfficiency, c.cacheShare, c.cacheCost),
                      c.exposure);
  // The gradient has a kernel before it for the rows' sums. So that its sums have a fixed order,
  // cuDNN on sm_90 writes the scores' gradients out, and another kernel reads them.
  double spilled = spills ? 2 * scores * elementBytes(work.arithmetic) : 0;
  double aroundUs = work.gradient ? streamUs(bytes / 4, 0) + streamUs(bytes / 4 + spilled, 0) : 0;
  aroundUs += isFused && work.isStaged ? 2 * streamUs(bytes, 0) : 0;
  return c.startUs + throttledUs(us, flops, arithmetic) + aroundUs;
}

double GpuModel::timeUs(const KernelWork &work) const {
  const KernelCoefficients &c = coefficients.kernel;
  double bytes = compulsoryBytes(work) + kStridedCost * work.stridedBytes;
  if (work.rowLength == 1)
    return streamUs(bytes, work.operations);
  // Blocks share each column, and the last of them to finish adds their parts.
  if (work.acrossRows)
    return streamUs(bytes, work.operations) + c.launchUs;

  double length = real(work.rowLength), rows = real(work.points) / length;
  double later = real(work.passes - 1);
  bytes += later * work.bytesRead * std::min(c.rereads * (1 + length / c.longRow), 1.0);
  // Short rows share a warp.
  double rowsUs = real(work.passes) * c.rowUs * rows * std::min(length / 128, 1.0) / sheet.sms;
  double oneRowUs = c.launchUs + bytes / rows / kBlockBytesPerUs;
  return std::max(overlap(streamUs(bytes, work.operations), rowsUs, c.exposure), oneRowUs);
}

double GpuModel::timeUs(const PoolWork &work) const {
  // The gradient of a maximum searches each window again, and then spreads the result.
  double sweeps = work.gradient && work.maximum ? 2 : 1;
  return streamUs(compulsoryBytes(work),
                  sweeps * kTapOperations * real(work.taps) * real(work.outputElements));
}

double GpuModel::timeUs(const LookupWork &work) const {
  constexpr double kSector = 32;
  double wasted = real(work.rows) * std::max(kSector - real(work.rowBytes), 0.0);
  double sortUs = work.scatters ? kSortLaunches * streamUs(16 * real(work.rows), 0) : 0;
  return sortUs + streamUs(compulsoryBytes(work) + wasted, 0);
}

} // namespace gpipe
