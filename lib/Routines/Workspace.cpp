// The libraries do not say what they need until the program runs, so these are allowances: enough
// for their fast algorithms, and in proportion to the operands.

#include "Routines/Workspace.h"

#include "Routines/CudaMapping.h"
#include "Routines/FusedLaunches.h"
#include "Support/Offsets.h"
#include "gpipe/contract.h"
#include "pipe/LibraryCalls.h"

#include "Routines/LoopScratch.h"
#include <bit>

using namespace mlir;

namespace gpipe {
namespace {

constexpr int64_t kKiB = 1024, kMiB = 1024 * kKiB, kFloatBytes = 4, kIntegerBytes = 4;

int64_t roundUp(int64_t size, int64_t unit) { return llvm::divideCeilSigned(size, unit) * unit; }

/// What float32 copies of a launch's 16-bit buffers take.
int64_t widenedBytesOf(pipe::LaunchOp launch) {
  int64_t bytes = 0;
  for (Value buffer : buffersOf(launch))
    if (Type element = nn::elementOf(buffer); element.isBF16() || element.isF16())
      bytes += alignBuffer(2 * nn::bytesOf(buffer));
  return bytes;
}

/// One matrix of each operand in float32, with all sides rounded up.
int64_t matrixBytes(const gpipe_matmul &p, int64_t unit) {
  int64_t m = roundUp(p.m, unit), n = roundUp(p.n, unit), k = roundUp(p.k, unit);
  return (m * k + k * n + m * n) * kFloatBytes;
}

/// A convolution's filter, and one sample's images, in float32 with channels rounded up.
struct ConvolutionBytes {
  ConvolutionBytes(const gpipe_window &w, int64_t unit) {
    int64_t groups = w.groups, inputs = w.input_channels, outputs = w.output_channels;
    bool isDepthwise = groups > 1 && groups == inputs && groups == outputs;
    int64_t pairs = isDepthwise
                        ? roundUp(groups, unit)
                        : groups * roundUp(inputs / groups, unit) * roundUp(outputs / groups, unit);
    filter = pairs * nn::product(w.size) * kFloatBytes;
    input = nn::product(w.input) * roundUp(inputs, unit) * kFloatBytes;
    output = nn::product(w.output) * roundUp(outputs, unit) * kFloatBytes;
  }

  int64_t filter, input, output;
};

struct CpuWorkspace {
  int64_t operator()(pipe::GemmAttr call) const {
    gpipe_matmul p = forRuntime(call);
    constexpr int64_t kThreads = 8;
    if (p.experts > 0)
      return alignBuffer(kIntegerBytes * routingIntegers(p)) +
             kThreads * alignBuffer(kFloatBytes *
                                    (runtime::cpu::kMatmulScratchFloats +
                                     runtime::cpu::routedScratchFloats(p, widenedBytes > 0)));
    if (p.b_bits > 0)
      return widenedBytes +
             kThreads * alignBuffer(kFloatBytes * (runtime::cpu::kMatmulScratchFloats +
                                                   runtime::cpu::quantizedScratchFloats(p)));
    if (hasBytes)
      return kThreads * 1536 * kKiB;
    // The runtime may repack a matrix, once for each piece.
    int64_t pieces = p.a_transposed || p.m >= 4 * p.n || nn::product(p.batch) > 1 ? 2 : 1;
    int64_t packed = roundUp(p.k, 16) * roundUp(p.n, 128) * kFloatBytes;
    return widenedBytes + (runtime::cpu::gainsFromPacking(p) ? pieces * packed : 0) +
           threadScratch(matrixBytes(p, 16));
  }

  int64_t operator()(pipe::ConvolutionAttr call) const {
    gpipe_window w = forRuntime(call);
    return widenedBytes +
           std::max(direct(w, call.getPass() == pipe::ConvolutionPass::FilterGradient),
                    winograd(w, call.getPass()));
  }

  int64_t operator()(pipe::AttentionAttr call) const {
    constexpr int64_t kThreads = 8, kAmple = 12 * kMiB;
    int64_t part = alignBuffer(kFloatBytes * runtime::cpu::attentionScratchFloats(
                                                 call.getScores().getKeys(), call.getDepth(),
                                                 call.getValueDepth(), call.getGradient()));
    int64_t heads =
        call.getScores().getSamples() * (call.getGradient() ? call.getKeyHeads() : call.getHeads());
    return part * std::min(heads, std::max(kThreads, kAmple / part));
  }

  int64_t operator()(pipe::CachedAttentionAttr call) const {
    constexpr int64_t kThreads = 64;
    return kThreads *
           alignBuffer(kFloatBytes * runtime::cpu::cachedScratchFloats(forRuntime(call)));
  }
  int64_t operator()(pipe::SamplerAttr call) const {
    constexpr int64_t kThreads = 8;
    return std::min(kThreads, call.getRows()) * alignBuffer(kFloatBytes * call.getWords());
  }

  int64_t operator()(pipe::RowPassAttr call) const {
    constexpr int64_t kThreads = 8;
    return std::min(kThreads, call.getRows()) * alignBuffer(kIntegerBytes * call.getLength());
  }

  int64_t operator()(pipe::PoolAttr) const { return widenedBytes; }
  int64_t operator()(pipe::CollectiveCallAttr) const { return 0; }
  int64_t operator()(pipe::LookupAttr call) const { return call.getScatters() ? widenedBytes : 0; }

  /// oneDNN gives each thread blocks of the operands. Where more threads than these would not fit,
  /// a routine uses fewer.
  static int64_t threadScratch(int64_t operandBytes) {
    constexpr int64_t kThreads = 8;
    return kThreads * std::min(operandBytes + 8 * kKiB, 1536 * kKiB);
  }

  int64_t direct(const gpipe_window &w, bool ofFilter) const {
    auto [filter, input, output] = ConvolutionBytes(w, 16);
    int64_t bytes = filter + threadScratch(input + output);
    if (nn::product(w.strides) > 1)
      bytes += 2 * std::max(input, output);
    // oneDNN's direct kernels leave out some windows, and more of them for the filter's gradient.
    bool isUnusual = w.spatial_axes == 3 || nn::product(w.dilations) > 1, isWide = false;
    for (auto [size, extent] : llvm::zip(w.size, w.input)) {
      isUnusual |= ofFilter && size > 1 && size >= extent;
      isWide |= ofFilter && size > 3;
    }
    int64_t taps = nn::product(w.size);
    // Each channel then takes a block of its own, and in 16 bits a second for its sums.
    if (w.groups == w.input_channels && (isUnusual || isWide))
      bytes += (widenedBytes > 0 ? 2 : 1) * w.groups * 16 * 16 * taps * kFloatBytes;
    if (!ofFilter)
      return bytes;
    if (isUnusual) // As a GEMM, with one plane's windows laid out as columns.
      bytes += 3 * filter + input +
               w.input_channels / w.groups * taps * w.output[1] * w.output[2] * kFloatBytes;
    return bytes + filter;
  }

  /// Nothing for a convolution that Winograd's method does not suit.
  int64_t winograd(const gpipe_window &w, pipe::ConvolutionPass pass) const {
    if (!runtime::cpu::suitsWinograd(w))
      return 0;
    int64_t channels =
        pass == pipe::ConvolutionPass::FilterGradient
            ? runtime::cpu::kWide
            : (pass == pipe::ConvolutionPass::Forward ? w.input_channels : w.output_channels);
    int64_t part = alignBuffer(runtime::cpu::winogradScratchFloats(channels) * kFloatBytes);
    return part * std::max<int64_t>(2, 16 * kMiB / part);
  }

  int64_t widenedBytes;
  bool hasBytes;
};

struct CudaWorkspace {
  /// What NVIDIA recommends for cuBLASLt on Hopper.
  static constexpr int64_t kAmple = 32 * kMiB;
  static constexpr int64_t kLeast = 16 * kKiB, kMost = 256 * kMiB;

  int64_t operator()(pipe::GemmAttr call) const {
    gpipe_matmul p = forRuntime(call);
    if (p.experts > 0)
      return kIntegerBytes * routingIntegers(p);
    if (p.b_bits > 0) {
      int64_t bytes = has16Bits ? 2 : kFloatBytes;
      return alignBuffer(runtime::cuda::widenedColumns(p, bytes) * p.k * bytes) +
             std::clamp(matrixBytes(p, 1), kLeast, kAmple);
    }
    if (p.fp8)
      return runtime::cuda::roundedBytes(p.m, p.k) + runtime::cuda::roundedBytes(p.n, p.k) +
             std::clamp(matrixBytes(p, 1), kLeast, kAmple);
    // The runtime pads large operands with unaligned rows, a block at a time.
    bool isUnaligned = (p.a_offset | p.a_leading | p.b_offset | p.b_leading | p.n | p.k |
                        (p.a_transposed ? p.m : 0)) %
                           8 !=
                       0;
    if ((has16Bits || p.tf32) && isUnaligned && runtime::cuda::isWorthPadding(p.m, p.n, p.k))
      return std::min(2 * matrixBytes(p, 8), kMost);
    return std::clamp(nn::product(p.batch) * matrixBytes(p, 1), kLeast, kAmple);
  }

  /// cuDNN may copy all operands into another layout, and split the sum of a filter's gradient.
  int64_t operator()(pipe::ConvolutionAttr call) const {
    gpipe_window w = forRuntime(call);
    auto [filter, input, output] = ConvolutionBytes(w, 8);
    int64_t copies = filter + w.samples * (input + output);
    return std::min(copies + std::clamp(8 * filter, kLeast, kAmple), kMost);
  }

  /// The forward pass of training gets as much as its gradient, since both must take the same path.
  int64_t operator()(pipe::AttentionAttr call) const {
    gpipe_attention a = forRuntime(call);
    int64_t heads = a.samples * a.heads;
    int64_t tiled = a.trains ? runtime::cuda::tiledWorkspaceFloats(a) * kFloatBytes : 0;
    if (has16Bits && a.masked && runtime::cuda::suitsHopperKernels(a))
      tiled += a.samples * runtime::cuda::kStagedSampleBytes;
    if (!has16Bits || runtime::cuda::whyNotFused(runtime::cuda::shapeOf(a)))
      return tiled;
    // cuDNN takes the bias in 16 bits, and keeps the scores' gradients and float32 sums.
    int64_t queries = roundUp(a.queries, 128), keys = roundUp(a.keys, 128);
    int64_t scores = (a.biased + a.trains) * queries * keys * 2;
    int64_t sums = a.trains * (queries + keys) * (a.depth + a.value_depth + 1);
    int64_t direct = kLeast + heads * (scores + sums * kFloatBytes);
    // A staged pass adds copies of the operands: all of them, or those of one head of keys.
    int64_t staged = runtime::cuda::stagedBytesOfKeyHead(a);
    // Few long heads fit in little room, and leave the GPU idle: on an H100, 32 heads of 4,096
    // tokens go back in 0.6 ms together, and in 1.1 ms eight at a time.
    constexpr int64_t kLong = 2048;
    int64_t most = a.trains && queries * keys > kLong * kLong ? 5 * kMost : kMost;
    if (!runtime::cuda::needsStaging(a) && (a.biased || direct / a.samples / a.key_heads <= most))
      return std::max(tiled, std::min(direct, most));
    return alignBuffer(tiled) + std::min(direct + a.samples * a.key_heads * staged, most + staged);
  }

  int64_t operator()(pipe::PoolAttr call) const {
    if (!call.getGradient() || !call.getMaximum())
      return 0;
    // Where each maximum lies, for at least one sample.
    gpipe_window w = forRuntime(call);
    int64_t sample = nn::product(w.output) * w.output_channels * kFloatBytes;
    return std::max(sample, std::min(sample * w.samples, 16 * kMiB));
  }

  int64_t operator()(pipe::LookupAttr call) const {
    if (!call.getScatters())
      return 0;
    // Two arrays of keys to sort, and a sum for each chunk, of which there are about the root.
    int64_t indices = call.getIndices();
    int64_t chunks = indices >> (llvm::Log2_64(indices | 1) / 2);
    return alignBuffer(16 * indices) + call.getOuter() * chunks * call.getInner() * kFloatBytes;
  }

  int64_t operator()(pipe::CachedAttentionAttr call) const {
    return kFloatBytes * runtime::cuda::cachedWorkspaceFloats(forRuntime(call));
  }

  int64_t operator()(pipe::CollectiveCallAttr) const { return 0; }
  int64_t operator()(pipe::SamplerAttr) const { return 0; }
  int64_t operator()(pipe::RowPassAttr call) const {
    return kIntegerBytes * runtime::cuda::sortIntegers(forRuntime(call));
  }

  bool has16Bits;
};

} // namespace

int64_t workspaceReserve(pipe::LaunchOp launch, pipe::Routine routine,
                         const pipe::TargetInfo &target) {
  if (auto kernel = dyn_cast<pipe::KernelOp>(*routine))
    return target.isCuda && kernel.getRowRank() > 0 ? Mapping(kernel).partials() * kFloatBytes : 0;
  if (auto loop = dyn_cast<pipe::LoopOp>(*routine)) {
    int64_t most = 0;
    for (auto inner : loop.getOps<pipe::LaunchOp>())
      most = std::max(most, workspaceReserve(inner, routineInLoop(inner), target));
    return LoopScratch(loop).bytes + most;
  }
  pipe::LibraryCall call = callOf(cast<pipe::LibraryOp>(*routine));
  int64_t widenedBytes = widenedBytesOf(launch);
  int64_t elementBytes = nn::bytesOf(nn::elementOf(buffersOf(launch).front()));
  return alignBuffer(target.isCuda
                         ? std::visit(CudaWorkspace{elementBytes == 2}, call)
                         : std::visit(CpuWorkspace{widenedBytes, elementBytes == 1}, call));
}

int64_t rankWorkspace(pipe::ProgramOp program, int rank, SymbolTable &routines) {

  DenseMap<StringRef, int64_t> reserves;
  int64_t most = 0, fused = 0;
  for (auto fragment : program.getOps<pipe::FragmentOp>()) {
    if (fragment.getRank() != rank)
      continue;
    for (auto launch : fragment.getOps<pipe::LaunchOp>()) {
      auto [entry, isNew] = reserves.try_emplace(launch.getRoutine());
      if (isNew)
        entry->second = workspaceReserve(
            launch, routines.lookup<pipe::Routine>(launch.getRoutine()), program.getTarget());
      fused = (launch.getJoins() ? fused : 0) + entry->second;
      most = std::max(most, fused);
    }
  }
  for (auto actions : program.getOps<pipe::RankOp>())
    if (actions.getRank() == rank && llvm::any_of(actions.getOps<pipe::RunOp>(),
                                                  [](pipe::RunOp run) { return run.getPaired(); }))
      return 2 * alignBuffer(most);
  return most;
}

} // namespace gpipe
