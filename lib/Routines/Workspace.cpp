// The libraries do not say what they need until the program runs, so these are allowances: enough
// for their fast algorithms, and in proportion to the operands.

#include "Routines/Workspace.h"

#include "Routines/CudaMapping.h"
#include "Routines/FusedLaunches.h"
#include "Support/Packing.h"
#include "gpipe/contract.h"

#include <bit>

using namespace mlir;

namespace gpipe {
namespace {

constexpr int64_t kKiB = 1024, kMiB = 1024 * kKiB, kFloatBytes = 4;

int64_t roundUp(int64_t size, int64_t unit) { return llvm::divideCeilSigned(size, unit) * unit; }

/// A library call, in the terms of the runtime's `program.h`.
struct Call {
  Call(pipe::LaunchOp launch, pipe::LibraryOp op)
      : function(op.getFunction()), parameters(op.getParameters()) {
    for (Value buffer : buffersOf(launch))
      if (Type element = nn::elementOf(buffer); element.isBF16() || element.isF16())
        widenedBytes += alignBuffer(2 * nn::bytesOf(buffer));
  }

  int64_t operator[](StringRef name) const {
    auto number = parameters.getAs<IntegerAttr>(name);
    return number ? number.getInt() : 0;
  }
  ArrayRef<int64_t> list(StringRef name) const {
    auto numbers = parameters.getAs<DenseI64ArrayAttr>(name);
    return numbers ? numbers.asArrayRef() : ArrayRef<int64_t>();
  }
  int64_t product(StringRef name) const { return nn::product(list(name)); }
  bool isConvolution() const { return function.starts_with("conv"); }

  StringRef function;
  DictionaryAttr parameters;
  /// What float32 copies of its 16-bit buffers take.
  int64_t widenedBytes = 0;
};

/// One matrix of each operand in float32, with all sides rounded up.
int64_t matrixBytes(const Call &call, int64_t unit) {
  int64_t m = roundUp(call["m"], unit), n = roundUp(call["n"], unit), k = roundUp(call["k"], unit);
  return (m * k + k * n + m * n) * kFloatBytes;
}

/// A convolution's filter, and one sample's images, in float32 with channels rounded up.
struct ConvolutionBytes {
  ConvolutionBytes(const Call &call, int64_t unit) {
    int64_t groups = std::max<int64_t>(call["groups"], 1);
    int64_t inputs = call["input_channels"], outputs = call["output_channels"];
    bool isDepthwise = groups > 1 && groups == inputs && groups == outputs;
    int64_t pairs = isDepthwise
                        ? roundUp(groups, unit)
                        : groups * roundUp(inputs / groups, unit) * roundUp(outputs / groups, unit);
    filter = pairs * call.product("size") * kFloatBytes;
    input = call.product("input") * roundUp(inputs, unit) * kFloatBytes;
    output = call.product("output") * roundUp(outputs, unit) * kFloatBytes;
  }

  int64_t filter, input, output;
};

/// oneDNN gives each thread blocks of the operands. Where more threads than these would not fit, a
/// routine uses fewer.
int64_t threadScratch(int64_t operandBytes) {
  constexpr int64_t kThreads = 8;
  return kThreads * std::min(operandBytes + 8 * kKiB, 1536 * kKiB);
}

int64_t cpuMatmul(const Call &call) {
  // The runtime repacks a matrix whose rows would share a few cache sets, once for each piece.
  auto leading = static_cast<uint64_t>(call["b_leading"]);
  bool packs = !call["b_transposed"] && leading % 512 == 0 && !std::has_single_bit(leading) &&
               call["m"] >= 64 && call["k"] * call["n"] <= 8 * kMiB;
  int64_t pieces =
      call["a_transposed"] || call["m"] >= 4 * call["n"] || call.product("batch") > 1 ? 2 : 1;
  int64_t packed = roundUp(call["k"], 16) * roundUp(call["n"], 128) * kFloatBytes;
  return (packs ? pieces * packed : 0) + threadScratch(matrixBytes(call, 16));
}

int64_t cpuConvolution(const Call &call) {
  auto [filter, input, output] = ConvolutionBytes(call, 16);
  int64_t bytes = filter + threadScratch(input + output);
  if (call.product("strides") > 1)
    bytes += 2 * std::max(input, output);

  // oneDNN's direct kernels leave out some windows, and more of them for the filter's gradient.
  bool ofFilter = call.function == "conv_filter_grad";
  bool isUnusual = call["spatial_axes"] == 3 || call.product("dilations") > 1, isWide = false;
  for (auto [size, extent] : llvm::zip(call.list("size"), call.list("input"))) {
    isUnusual |= ofFilter && size > 1 && size >= extent;
    isWide |= ofFilter && size > 3;
  }
  int64_t groups = call["groups"], taps = call.product("size");
  // Each channel then takes a block of its own, and in 16 bits a second for its sums.
  if (groups == call["input_channels"] && (isUnusual || isWide))
    bytes += (call.widenedBytes > 0 ? 2 : 1) * groups * 16 * 16 * taps * kFloatBytes;
  if (!ofFilter)
    return bytes;
  if (isUnusual) // As a GEMM, with one plane's windows laid out as columns.
    bytes += 3 * filter + input +
             call["input_channels"] / groups * taps *
                 nn::product(call.list("output").drop_front()) * kFloatBytes;
  return bytes + filter;
}

int64_t cpuAttention(const Call &call) {
  bool isGradient = call.function == "attention_grad";
  constexpr int64_t kThreads = 8, kAmple = 12 * kMiB;
  int64_t part =
      alignBuffer(kFloatBytes * runtime::cpu::attentionScratchFloats(
                                    call["keys"], call["depth"], call["value_depth"], isGradient));
  int64_t heads = call["samples"] * call[isGradient ? "key_heads" : "heads"];
  return part * std::min(heads, std::max(kThreads, kAmple / part));
}

/// Nothing for a convolution that Winograd's method does not suit.
int64_t cpuWinograd(const Call &call) {
  gpipe_window w{.input_channels = call["input_channels"],
                 .output_channels = call["output_channels"],
                 .groups = call["groups"],
                 .spatial_axes = call["spatial_axes"]};
  for (auto [name, field] : {std::pair{"output", w.output},
                             {"size", w.size},
                             {"strides", w.strides},
                             {"dilations", w.dilations},
                             {"padding", w.padding}})
    llvm::copy(call.list(name).take_front(3), field);
  if (call.widenedBytes > 0 || !runtime::cpu::suitsWinograd(w))
    return 0;
  int64_t channels = call.function == "conv_filter_grad"
                         ? runtime::cpu::kWide
                         : (call.function == "conv" ? w.input_channels : w.output_channels);
  int64_t part = alignBuffer(runtime::cpu::winogradScratchFloats(channels) * kFloatBytes);
  return part * std::max<int64_t>(2, 16 * kMiB / part);
}

int64_t cpuReserve(const Call &call) {
  if (call.function == "gather")
    return 0;
  if (call.function.starts_with("attention"))
    return cpuAttention(call);
  if (call.function == "matmul")
    return call.widenedBytes + cpuMatmul(call);
  return call.widenedBytes +
         (call.isConvolution() ? std::max(cpuConvolution(call), cpuWinograd(call)) : 0);
}

/// What NVIDIA recommends for cuBLASLt on Hopper.
constexpr int64_t kAmpleWorkspace = 32 * kMiB;
constexpr int64_t kLeastWorkspace = 16 * kKiB, kMostWorkspace = 256 * kMiB;

int64_t cudaMatmul(const Call &call) {
  // The runtime pads large operands with unaligned rows, a block at a time.
  bool isUnaligned = (call["a_offset"] | call["a_leading"] | call["b_offset"] | call["b_leading"] |
                      call["n"] | call["k"] | (call["a_transposed"] ? call["m"] : 0)) %
                         8 !=
                     0;
  bool pads = (call.widenedBytes > 0 || call["tf32"]) && isUnaligned &&
              call["m"] * call["n"] * call["k"] >= 1024 * kMiB;
  if (pads)
    return std::min(2 * matrixBytes(call, 8), kMostWorkspace);
  return std::clamp(call.product("batch") * matrixBytes(call, 1), kLeastWorkspace, kAmpleWorkspace);
}

/// cuDNN may copy all operands into another layout, and split the sum of a filter's gradient.
int64_t cudaConvolution(const Call &call) {
  auto [filter, input, output] = ConvolutionBytes(call, 8);
  int64_t copies = filter + call["samples"] * (input + output);
  return std::min(copies + std::clamp(8 * filter, kLeastWorkspace, kAmpleWorkspace),
                  kMostWorkspace);
}

/// The forward pass of training gets as much as its gradient, since both must take the same path.
int64_t cudaAttention(const Call &call) {
  int64_t heads = call["samples"] * call["heads"];
  int64_t tiled = call["trains"] ? heads * call["queries"] * kFloatBytes : 0;
  if (call.widenedBytes == 0)
    return tiled;
  // cuDNN takes the bias in 16 bits, and keeps the scores' gradients and float32 sums.
  int64_t queries = roundUp(call["queries"], 128), keys = roundUp(call["keys"], 128);
  int64_t scores = (call["biased"] + call["trains"]) * queries * keys * 2;
  int64_t sums = call["trains"] * (queries + keys) * (call["depth"] + call["value_depth"] + 1);
  int64_t fused = kLeastWorkspace + heads * (scores + sums * kFloatBytes);
  return std::max(tiled, std::min(fused, kMostWorkspace));
}

int64_t cudaReserve(const Call &call) {
  if (call.function == "matmul")
    return cudaMatmul(call);
  if (call.isConvolution())
    return cudaConvolution(call);
  if (call.function.starts_with("attention"))
    return cudaAttention(call);
  if (call.function == "pool_grad" && call["maximum"]) {
    // Where each maximum lies, for at least one sample.
    int64_t sample = call.product("output") * call["output_channels"] * kFloatBytes;
    return std::max(sample, std::min(sample * call["samples"], 16 * kMiB));
  }
  if (call.function == "scatter_add") {
    // Two arrays of keys to sort, and a sum for each chunk, of which there are about the root.
    int64_t indices = call["indices"];
    int64_t chunks = indices >> (llvm::Log2_64(indices | 1) / 2);
    return alignBuffer(16 * indices) + call["outer"] * chunks * call["inner"] * kFloatBytes;
  }
  return 0;
}

} // namespace

int64_t workspaceReserve(pipe::LaunchOp launch, pipe::Routine routine, bool forCuda) {
  if (auto kernel = dyn_cast<pipe::KernelOp>(*routine))
    return forCuda && kernel.getRowRank() > 0 ? Mapping(kernel).partials() * kFloatBytes : 0;
  Call call(launch, cast<pipe::LibraryOp>(*routine));
  return alignBuffer(forCuda ? cudaReserve(call) : cpuReserve(call));
}

int64_t rankWorkspace(pipe::ProgramOp program, int rank, SymbolTable &routines) {
  bool forCuda = program.getDevice() == "gpu";
  DenseMap<StringRef, int64_t> reserves;
  int64_t most = 0, fused = 0;
  for (auto fragment : program.getOps<pipe::FragmentOp>()) {
    if (fragment.getRank() != rank)
      continue;
    for (auto launch : fragment.getOps<pipe::LaunchOp>()) {
      auto [entry, isNew] = reserves.try_emplace(launch.getRoutine());
      if (isNew)
        entry->second =
            workspaceReserve(launch, routines.lookup<pipe::Routine>(launch.getRoutine()), forCuda);
      fused = (launch.getJoins() ? fused : 0) + entry->second;
      most = std::max(most, fused);
    }
  }
  return most;
}

} // namespace gpipe
