// The arithmetic and the memory traffic that a workload cannot avoid.

#include "Cost/Workload.h"

namespace gpipe {
namespace {

/// In floating point, since no size of a valid model then overflows.
template <typename... Sizes>
double product(Sizes... sizes) {
  return (static_cast<double>(sizes) * ...);
}

double volume(const std::array<int64_t, 3> &axes) { return product(axes[0], axes[1], axes[2]); }

double filterElements(const ConvolutionWork &work) {
  return product(work.outputChannels, work.inputChannels / work.groups, volume(work.size));
}

double flopsOf(const MatmulWork &work) { return product(2, work.batch, work.m, work.n, work.k); }

double flopsOf(const ConvolutionWork &work) {
  return product(2, work.samples, volume(work.output), filterElements(work));
}

double flopsOf(const AttentionWork &work) {
  // The gradient computes the scores again, and then four GEMMs of its own.
  int64_t depths =
      work.gradient ? 3 * work.depth + 2 * work.valueDepth : work.depth + work.valueDepth;
  double keys = product(work.causal ? 0.5 : 1, work.keys);
  return product(2, work.samples, work.heads, work.queries,
                 work.window > 0 ? std::min(keys, work.window) : keys, depths);
}

template <typename Work>
double flopsOf(const Work &) {
  return 0;
}

double bytesOf(const MatmulWork &work) {
  int input = elementBytes(work.arithmetic);
  size_t result = work.accumulates ? 2 * sizeof(float) : input;
  return product(work.batch, work.m + work.n, work.k, input) +
         product(work.batch, work.m, work.n, result);
}

double bytesOf(const ConvolutionWork &work) {
  return elementBytes(work.arithmetic) *
         (product(work.samples, volume(work.input), work.inputChannels) + filterElements(work) +
          product(work.samples, volume(work.output), work.outputChannels));
}

double bytesOf(const AttentionWork &work) {
  double rows = product(work.heads, work.queries) + product(work.keyHeads, work.keys);
  return product(work.gradient ? 2 : 1, work.samples, rows, work.depth + work.valueDepth,
                 elementBytes(work.arithmetic));
}

double bytesOf(const KernelWork &work) { return work.bytesRead + work.bytesWritten; }

double bytesOf(const PoolWork &work) {
  // The gradient of a maximum also reads the input, to find where that was.
  double inputs = product(work.gradient && work.maximum ? 2 : 1, work.inputElements);
  return (inputs + product(work.outputElements)) * elementBytes(work.arithmetic);
}

double bytesOf(const LookupWork &work) {
  // A scatter reads and writes each entry, and clears the table first unless that is a sum.
  return product(work.scatters ? 3 : 2, work.rows, work.rowBytes) +
         product(work.scatters && !work.accumulates, work.tableBytes);
}

} // namespace

double contractionFlops(const Workload &workload) {
  return std::visit([](const auto &work) { return flopsOf(work); }, workload);
}

double compulsoryBytes(const Workload &workload) {
  return std::visit([](const auto &work) { return bytesOf(work); }, workload);
}

} // namespace gpipe
