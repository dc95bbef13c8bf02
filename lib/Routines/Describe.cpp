#include "Routines/Describe.h"

#include "Routines/CpuLoops.h"
#include "Routines/RowPasses.h"

using namespace mlir;

namespace gpipe {
namespace {

/// A library call's parameters, by their names in `program.h`. Like there, a missing one is zero.
class Parameters {
public:
  explicit Parameters(pipe::LibraryOp call) : values(call.getParameters()) {}

  int64_t operator[](StringRef name) const {
    auto number = values.getAs<IntegerAttr>(name);
    return number ? number.getInt() : 0;
  }
  bool has(StringRef name) const { return (*this)[name] != 0; }
  int64_t size(StringRef name) const { return std::max<int64_t>((*this)[name], 1); }

  template <size_t Length>
  std::array<int64_t, Length> sizes(StringRef name) const {
    std::array<int64_t, Length> list;
    list.fill(1);
    if (auto given = values.getAs<DenseI64ArrayAttr>(name))
      llvm::copy(given.asArrayRef().take_front(Length), list.begin());
    return list;
  }

private:
  DictionaryAttr values;
};

Arithmetic arithmeticOf(pipe::LaunchOp launch, const Parameters &call) {
  if (launch.getInputs().empty())
    return Arithmetic::F32;
  Type element = nn::elementOf(launch.getInputs().front());
  if (element.isBF16())
    return Arithmetic::Bf16;
  if (element.isF16())
    return Arithmetic::F16;
  return call.has("tf32") ? Arithmetic::Tf32 : Arithmetic::F32;
}

MatmulWork describeMatmul(const Parameters &call, Arithmetic arithmetic) {
  auto [outer, inner] = call.sizes<2>("batch");
  return {.m = call.size("m"),
          .n = call.size("n"),
          .k = call.size("k"),
          .batch = outer * inner,
          .calls = std::min(outer, inner),
          .transposedA = call.has("a_transposed"),
          .transposedB = call.has("b_transposed"),
          .accumulates = call.has("accumulate"),
          .arithmetic = arithmetic};
}

ConvolutionWork describeConvolution(StringRef function, const Parameters &call,
                                    Arithmetic arithmetic) {
  using Pass = ConvolutionWork::Pass;
  return {.pass = function == "conv"              ? Pass::Forward
                  : function == "conv_input_grad" ? Pass::InputGradient
                                                  : Pass::FilterGradient,
          .samples = call.size("samples"),
          .inputChannels = call.size("input_channels"),
          .outputChannels = call.size("output_channels"),
          .groups = call.size("groups"),
          .input = call.sizes<3>("input"),
          .output = call.sizes<3>("output"),
          .size = call.sizes<3>("size"),
          .strides = call.sizes<3>("strides"),
          .arithmetic = arithmetic,
          .isDilated = nn::product(call.sizes<3>("dilations")) > 1};
}

AttentionWork describeAttention(bool gradient, const Parameters &call, Arithmetic arithmetic) {
  return {.samples = call.size("samples"),
          .heads = call.size("heads"),
          .keyHeads = call.size("key_heads"),
          .queries = call.size("queries"),
          .keys = call.size("keys"),
          .depth = call.size("depth"),
          .valueDepth = call.size("value_depth"),
          .gradient = gradient,
          .causal = call.has("causal"),
          .biased = call.has("biased"),
          .arithmetic = arithmetic,
          .trains = call.has("trains")};
}

PoolWork describePool(bool gradient, const Parameters &call, Arithmetic arithmetic) {
  int64_t planes = call.size("samples") * call.size("input_channels");
  return {.gradient = gradient,
          .maximum = call.has("maximum"),
          .taps = nn::product(call.sizes<3>("size")),
          .inputElements = planes * nn::product(call.sizes<3>("input")),
          .outputElements = planes * nn::product(call.sizes<3>("output")),
          .arithmetic = arithmetic};
}

LookupWork describeLookup(bool scatters, const Parameters &call) {
  int64_t rowBytes = call.size("inner") * call.size("element_bytes");
  return {.scatters = scatters,
          .accumulates = call.has("accumulate"),
          .rows = call.size("outer") * call.size("indices"),
          .rowBytes = rowBytes,
          .tableBytes = call.size("outer") * call.size("entries") * rowBytes};
}

Workload describeLibraryCall(pipe::LaunchOp launch, pipe::LibraryOp library) {
  Parameters call(library);
  Arithmetic arithmetic = arithmeticOf(launch, call);
  StringRef function = library.getFunction();
  if (function == "matmul")
    return describeMatmul(call, arithmetic);
  if (function.starts_with("conv"))
    return describeConvolution(function, call, arithmetic);
  if (function.starts_with("attention"))
    return describeAttention(function.ends_with("grad"), call, arithmetic);
  if (function.starts_with("pool"))
    return describePool(function.ends_with("grad"), call, arithmetic);
  return describeLookup(function == "scatter_add", call);
}

/// The bytes of its buffer that a load or a store touches.
int64_t bytesTouched(pipe::KernelOp kernel, Operation *access, MemRefType buffer) {
  int64_t elements = 1;
  for (auto [size, stride] : llvm::zip(kernel.getSpace(), pipe::accessOf(access).getStrides()))
    elements *= stride == 0 ? 1 : size;
  // A guarded load reads nothing where it is outside its buffer.
  return std::min(elements, buffer.getNumElements()) * nn::bytesOf(buffer.getElementType());
}

KernelWork describeKernel(pipe::KernelOp kernel) {
  auto sweeps = [](const RowPass &pass) { return !pass.each.empty(); };
  KernelWork work{.points = nn::product(kernel.getSpace()),
                  .rowLength = nn::product(kernel.getRowSpace()),
                  .passes = std::max<int64_t>(llvm::count_if(planRowPasses(kernel), sweeps), 1),
                  .acrossRows = kernel.getRowRank() > 0 && readsAcrossRows(kernel),
                  .operations = kernel.getWork().pointwiseOps,
                  .cpu = countCpuLoops(kernel)};
  // Neighbouring threads take neighbouring points on this axis.
  size_t axis = (work.acrossRows ? kernel.getParallelSpace() : kernel.getSpace()).size() - 1;
  DenseMap<Value, int64_t> unread;
  for (Operation &op : *kernel.getBody()) {
    if (!isa<pipe::LoadOp, pipe::StoreOp>(op))
      continue;
    bool loads = isa<pipe::LoadOp>(op);
    Value buffer = op.getOperand(loads ? 0 : 1);
    auto type = cast<MemRefType>(buffer.getType());
    int64_t bytes = bytesTouched(kernel, &op, type);
    if (loads) {
      // What several loads read of one buffer comes from memory only once.
      int64_t whole = type.getNumElements() * nn::bytesOf(type.getElementType());
      int64_t &left = unread.try_emplace(buffer, whole).first->second;
      bytes = std::min(bytes, left);
      left -= bytes;
    }
    (loads ? work.bytesRead : work.bytesWritten) += static_cast<double>(bytes);
    ArrayRef<int64_t> strides = pipe::accessOf(&op).getStrides();
    if (axis < strides.size() && std::abs(strides[axis]) > 2)
      work.stridedBytes += static_cast<double>(bytes);
  }
  return work;
}

} // namespace

Workload describeLaunch(pipe::LaunchOp launch, pipe::Routine routine) {
  if (auto kernel = dyn_cast<pipe::KernelOp>(*routine))
    return describeKernel(kernel);
  return describeLibraryCall(launch, cast<pipe::LibraryOp>(*routine));
}

} // namespace gpipe
