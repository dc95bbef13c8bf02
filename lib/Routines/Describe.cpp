#include "Routines/Describe.h"

#include "Routines/CpuLoops.h"
#include "Routines/RowPasses.h"
#include "pipe/LibraryCalls.h"

using namespace mlir;

namespace gpipe {
namespace {

std::array<int64_t, 3> spatial(const gpipe_int (&sizes)[3]) { return std::to_array(sizes); }

/// The arithmetic of a call whose first input has this type.
Arithmetic arithmeticOf(Type element, bool tf32 = false) {
  if (isa_and_present<BFloat16Type>(element))
    return Arithmetic::Bf16;
  if (isa_and_present<Float16Type>(element))
    return Arithmetic::F16;
  return tf32 ? Arithmetic::Tf32 : Arithmetic::F32;
}

Workload costOf(pipe::GemmAttr call, Type element) {
  MatmulWork work{.m = call.getM(),
                  .n = call.getN(),
                  .k = std::max<int64_t>(call.getK(), 1),
                  .batch = call.getOuterBatch() * call.getInnerBatch(),
                  .calls = std::min(call.getOuterBatch(), call.getInnerBatch()),
                  .transposedA = call.getA().getTransposed(),
                  .transposedB = call.getB().getTransposed(),
                  .accumulates = call.getAccumulate(),
                  .arithmetic =
                      call.getFp8() ? Arithmetic::Fp8 : arithmeticOf(element, call.getTf32()),
                  .weightBits = static_cast<uint8_t>(call.getBBits())};
  // As if the routing were even.
  if (call.getExperts() > 0) {
    int64_t &rows = work.transposedA ? work.k : work.m;
    work.batch = std::min(call.getExperts(), rows);
    rows = llvm::divideCeilSigned(rows, work.batch);
  }
  return work;
}

Workload costOf(pipe::ConvolutionAttr call, Type element) {
  gpipe_window w = forRuntime(call);
  return ConvolutionWork{.pass = static_cast<ConvolutionWork::Pass>(call.getPass()),
                         .samples = w.samples,
                         .inputChannels = std::max<int64_t>(w.input_channels, 1),
                         .outputChannels = w.output_channels,
                         .groups = w.groups,
                         .input = spatial(w.input),
                         .output = spatial(w.output),
                         .size = spatial(w.size),
                         .strides = spatial(w.strides),
                         .arithmetic = arithmeticOf(element, call.getTf32()),
                         .isDilated = nn::product(w.dilations) > 1};
}

Workload costOf(pipe::AttentionAttr call, Type element) {
  gpipe_attention a = forRuntime(call);
  runtime::cuda::AttentionShape shape = runtime::cuda::shapeOf(a);
  bool hasWindow = isBanded(a) && !isCausal(a);
  return AttentionWork{.samples = a.samples,
                       .heads = a.heads,
                       .keyHeads = a.key_heads,
                       .queries = a.queries,
                       .keys = a.keys,
                       .depth = a.depth,
                       .valueDepth = a.value_depth,
                       .gradient = call.getGradient(),
                       .causal = a.ahead == 0,
                       .biased = shape.biased,
                       .arithmetic = arithmeticOf(element),
                       .trains = shape.trains,
                       .window = hasWindow ? static_cast<double>(a.behind + a.ahead + 1) : 0,
                       .drops = a.dropout.matrices > 0,
                       .isUnusual = shape.isUnusual,
                       .isStaged = runtime::cuda::needsStaging(a),
                       .altersScores = runtime::cuda::altersScores(a)};
}

/// For rows whose requests have had half their context.
Workload costOf(pipe::CachedAttentionAttr call, Type element) {
  gpipe_attention a = forRuntime(call);
  return describeCachedAttention(a, a.query_rows, call.getCross() ? a.keys : a.keys / 2 + 1,
                                 nn::bytesOf(element));
}

/// As two passes over the logits, which is what a greedy choice takes.
Workload costOf(pipe::SamplerAttr call, Type element) {
  int64_t logits = call.getRows() * call.getWords();
  return KernelWork{.points = logits,
                    .rowLength = call.getWords(),
                    .passes = 2,
                    .bytesRead = static_cast<double>(logits * nn::bytesOf(element))};
}

/// Sorting takes a comparison for each halving of a row, and suppression one for each box it keeps.
Workload costOf(pipe::RowPassAttr call, Type element) {
  constexpr double kComparisonOps = 32;
  int64_t points = call.getRows() * call.getLength();
  auto bytes = static_cast<double>(points * nn::bytesOf(element));
  std::array comparisons{int64_t{llvm::Log2_64_Ceil(call.getCount()) + 1}, int64_t{0},
                         std::min(call.getCount(), call.getLength())};
  return KernelWork{
      .points = points,
      .rowLength = call.getLength(),
      .bytesRead = bytes,
      .bytesWritten = bytes,
      .operations = kComparisonOps *
                    static_cast<double>(points * comparisons[static_cast<size_t>(call.getKind())])};
}

Workload costOf(pipe::PoolAttr call, Type element) {
  gpipe_window w = forRuntime(call);
  int64_t planes = w.samples * w.input_channels;
  return PoolWork{.gradient = call.getGradient(),
                  .maximum = call.getMaximum(),
                  .taps = nn::product(w.size),
                  .inputElements = planes * nn::product(w.input),
                  .outputElements = planes * nn::product(w.output),
                  .arithmetic = arithmeticOf(element)};
}

Workload costOf(pipe::LookupAttr call, Type) {
  int64_t rowBytes = call.getInner() * call.getElementBytes();
  return LookupWork{.scatters = call.getScatters(),
                    .accumulates = call.getAccumulate(),
                    .rows = call.getOuter() * std::max<int64_t>(call.getIndices(), 1),
                    .rowBytes = rowBytes,
                    .tableBytes =
                        call.getOuter() * std::max<int64_t>(call.getEntries(), 1) * rowBytes};
}

/// As a copy within the device. What links add is the planner's to know.
Workload costOf(pipe::CollectiveCallAttr call, Type element) {
  int64_t elements = call.getOuter() * call.getElements();
  auto bytes = static_cast<double>(elements * nn::bytesOf(element));
  bool pads = call.getCall().getKind() == nn::CollectiveKind::PadPart;
  return KernelWork{.points = elements,
                    .bytesRead = bytes,
                    .bytesWritten =
                        bytes * static_cast<double>(pads ? call.getCall().getRanks() + 1 : 1)};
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

Workload describeCachedAttention(const gpipe_attention &a, int64_t rows, int64_t keys,
                                 int64_t elementBytes) {
  // Both targets multiply in float32, and a narrow cache has that much less to move.
  return MatmulWork{.m = a.heads / a.key_heads,
                    .n = std::clamp<int64_t>(a.behind + a.ahead + 1, 1, keys),
                    .k = std::max<int64_t>((a.depth + a.value_depth) * elementBytes / 4, 1),
                    .batch = rows * a.key_heads};
}

Workload describeLaunch(pipe::LaunchOp launch, pipe::Routine routine) {
  if (auto kernel = dyn_cast<pipe::KernelOp>(*routine))
    return describeKernel(kernel);
  if (auto loop = dyn_cast<pipe::LoopOp>(*routine)) {
    double bytes = 0;
    for (Value value : loop.getBody()->getArguments().take_front(loop.getStepped()))
      bytes += static_cast<double>(nn::bytesOf(value));
    for (Value value : loop.getYielded().take_front(loop.getCarried() + loop.getStacked()))
      bytes += static_cast<double>(nn::bytesOf(value));
    return KernelWork{
        .points = static_cast<int64_t>(bytes) / 4 + 1, .bytesRead = bytes, .bytesWritten = bytes};
  }
  Type element = launch.getInputs().empty() ? Type() : nn::elementOf(launch.getInputs().front());
  return std::visit([&](auto call) { return costOf(call, element); },
                    callOf(cast<pipe::LibraryOp>(*routine)));
}

} // namespace gpipe
