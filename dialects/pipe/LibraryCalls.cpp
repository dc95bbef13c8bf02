#include "pipe/LibraryCalls.h"
#include "nn/Collectives.h"

using namespace mlir;

namespace gpipe::pipe {
namespace {

using EmitError = function_ref<InFlightDiagnostic()>;

template <typename... Kinds>
std::optional<LibraryCall> asCall(Attribute attribute, std::type_identity<std::variant<Kinds...>>) {
  std::optional<LibraryCall> call;
  ((isa<Kinds>(attribute) ? void(call = cast<Kinds>(attribute)) : void()), ...);
  return call;
}

gpipe_function functionFor(GemmAttr) { return GPIPE_MATMUL; }
gpipe_function functionFor(AttentionAttr call) {
  return call.getGradient() ? GPIPE_ATTENTION_GRAD : GPIPE_ATTENTION;
}
gpipe_function functionFor(ConvolutionAttr call) {
  constexpr std::array kByPass{GPIPE_CONV, GPIPE_CONV_INPUT_GRAD, GPIPE_CONV_FILTER_GRAD};
  return kByPass[static_cast<size_t>(call.getPass())];
}
gpipe_function functionFor(PoolAttr call) {
  return call.getGradient() ? GPIPE_POOL_GRAD : GPIPE_POOL;
}
gpipe_function functionFor(LookupAttr call) {
  return call.getScatters() ? GPIPE_SCATTER_ADD : GPIPE_GATHER;
}

gpipe_function functionFor(CollectiveCallAttr) { return GPIPE_COLLECTIVE; }

gpipe_function functionFor(CachedAttentionAttr call) {
  return call.getCross() ? GPIPE_CROSS_ATTENTION : GPIPE_CACHED_ATTENTION;
}
gpipe_function functionFor(SamplerAttr) { return GPIPE_SAMPLE; }

gpipe_function functionFor(RowPassAttr call) {
  constexpr std::array kByKind{GPIPE_SORT, GPIPE_SCAN, GPIPE_SUPPRESS};
  return kByKind[static_cast<size_t>(call.getKind())];
}

gpipe_heads headsOf(HeadsAttr heads) {
  if (!heads)
    return {};
  return {heads.getOffset(), heads.getSampleStride(), heads.getPositionStride(),
          heads.getHeadStride()};
}

gpipe_window windowOf(ImagesAttr images) {
  ArrayRef<int64_t> input = images.getInput(), output = images.getOutput();
  nn::WindowAttr window = images.getWindow();
  gpipe_window result{.samples = input.front(),
                      .input_channels = input.back(),
                      .output_channels = output.back(),
                      .spatial_axes = std::ssize(window.getSize())};
  // The runtime always sees three spatial axes; those that are missing come first.
  auto set = [](gpipe_int(&field)[3], ArrayRef<int64_t> values, int64_t filler) {
    llvm::copy(values, std::fill_n(field, std::size(field) - values.size(), filler));
  };
  set(result.input, input.drop_front().drop_back(), 1);
  set(result.output, output.drop_front().drop_back(), 1);
  set(result.size, window.getSize(), 1);
  set(result.strides, window.getStrides(), 1);
  set(result.dilations, window.getDilations(), 1);
  set(result.padding, window.getPadding(), 0);
  return result;
}

LogicalResult verifySizes(EmitError emitError, ArrayRef<int64_t> sizes) {
  if (llvm::all_of(sizes, [](int64_t size) { return size > 0; }))
    return success();
  return emitError() << "a library call needs positive sizes, not [" << sizes << "]";
}

} // namespace

bool isLibraryCallAttr(Attribute attribute) {
  return asCall(attribute, std::type_identity<LibraryCall>()).has_value();
}

LibraryCall callOf(LibraryOp op) {
  return asCall(op.getParameters(), std::type_identity<LibraryCall>()).value();
}

gpipe_function functionOf(const LibraryCall &call) {
  return std::visit([](auto typed) { return functionFor(typed); }, call);
}

StringRef nameOf(gpipe_function function) {
  switch (function) {
  case GPIPE_KERNEL:
    return "kernel";
  case GPIPE_MATMUL:
    return "matmul";
  case GPIPE_CONV:
    return "conv";
  case GPIPE_CONV_INPUT_GRAD:
    return "conv_input_grad";
  case GPIPE_CONV_FILTER_GRAD:
    return "conv_filter_grad";
  case GPIPE_POOL:
    return "pool";
  case GPIPE_POOL_GRAD:
    return "pool_grad";
  case GPIPE_GATHER:
    return "gather";
  case GPIPE_SCATTER_ADD:
    return "scatter_add";
  case GPIPE_ATTENTION:
    return "attention";
  case GPIPE_ATTENTION_GRAD:
    return "attention_grad";
  case GPIPE_COLLECTIVE:
    return "collective";
  case GPIPE_LOOP:
    return "loop";
  case GPIPE_CACHED_ATTENTION:
    return "cached_attention";
  case GPIPE_CROSS_ATTENTION:
    return "cross_attention";
  case GPIPE_SAMPLE:
    return "sample";
  case GPIPE_SORT:
    return "sort";
  case GPIPE_SCAN:
    return "scan";
  case GPIPE_SUPPRESS:
    return "suppress";
  }
  llvm_unreachable("not a gpipe_function");
}

gpipe_matmul forRuntime(GemmAttr call) {
  MatricesAttr a = call.getA(), b = call.getB();
  return {.m = call.getM(),
          .n = call.getN(),
          .k = call.getK(),
          .batch = {call.getOuterBatch(), call.getInnerBatch()},
          .accumulate = call.getAccumulate(),
          .bias = call.getBias(),
          .activation = call.getGelu() ? GPIPE_GELU : GPIPE_NO_ACTIVATION,
          .tf32 = call.getTf32(),
          .a_offset = a.getOffset(),
          .a_transposed = a.getTransposed(),
          .a_leading = a.getLeading(),
          .a_batch_strides = {a.getOuterStride(), a.getInnerStride()},
          .b_offset = b.getOffset(),
          .b_transposed = b.getTransposed(),
          .b_leading = b.getLeading(),
          .b_batch_strides = {b.getOuterStride(), b.getInnerStride()},
          .b_bits = call.getBBits(),
          .b_group = call.getBGroup(),
          .b_zero_points = call.getBZeroPoints(),
          .experts = call.getExperts(),
          .fp8 = call.getFp8(),
          .a_is_gradient = call.getAIsGradient(),
          .b_is_gradient = call.getBIsGradient()};
}

gpipe_attention forRuntime(AttentionAttr call) {
  auto real = [](FloatAttr x) { return x ? static_cast<float>(x.getValueAsDouble()) : 0; };
  nn::ScoresAttr scores = call.getScores();
  gpipe_attention a{.samples = scores.getSamples(),
                    .heads = call.getHeads(),
                    .key_heads = call.getKeyHeads(),
                    .queries = scores.getQueries(),
                    .keys = scores.getKeys(),
                    .depth = call.getDepth(),
                    .value_depth = call.getValueDepth(),
                    .behind = scores.getBehind(),
                    .ahead = scores.getAhead(),
                    .safe = scores.getSafe(),
                    .biased = call.getBias() != nullptr,
                    .masked = call.getMask() != nullptr,
                    .segmented = call.getSegmented(),
                    .leaks = scores.getLeaks(),
                    .fills = scores.getFills(),
                    .trains = call.getTrains(),
                    .trains_bias = call.getTrainsBias(),
                    .query_rows = call.getQueryRows(),
                    .key_rows = call.getKeyRows(),
                    .scale = real(scores.getScale()),
                    .cap = real(scores.getCap()),
                    .q = headsOf(call.getQ()),
                    .k = headsOf(call.getK()),
                    .v = headsOf(call.getV()),
                    .bias = headsOf(call.getBias()),
                    .mask = headsOf(call.getMask())};
  if (scores.getRelative()) {
    a.bias.offset += a.queries - 1;
    a.bias.position_stride = -1;
  }
  if (nn::DropoutAttr dropout = scores.getDropout())
    a.dropout = {dropout.getMatrices(), dropout.getStream(), dropout.getThreshold(),
                 real(dropout.getScale())};
  return a;
}

gpipe_attention forRuntime(CachedAttentionAttr call) { return forRuntime(call.getAttention()); }
gpipe_sampler forRuntime(SamplerAttr call) { return {call.getRows(), call.getWords()}; }

gpipe_row_pass forRuntime(RowPassAttr call) {
  return {call.getRows(), call.getLength(), call.getCount(), call.getDescending(),
          call.getThreshold() ? call.getThreshold().getValue().convertToFloat() : 0};
}

gpipe_window forRuntime(ConvolutionAttr call) {
  gpipe_window window = windowOf(call.getImages());
  window.groups = call.getGroups();
  window.tf32 = call.getTf32();
  window.bias_relu = call.getBiasRelu();
  return window;
}

gpipe_window forRuntime(PoolAttr call) {
  gpipe_window window = windowOf(call.getImages());
  window.maximum = call.getMaximum();
  return window;
}

gpipe_lookup forRuntime(LookupAttr call) {
  return {call.getOuter(),        call.getEntries(),    call.getInner(),      call.getIndices(),
          call.getElementBytes(), call.getAccumulate(), call.getNode().data()};
}

gpipe_collective_call forRuntime(CollectiveCallAttr call) {
  nn::CollectiveAttr own = call.getCall();
  return {nn::forRuntime(own.getKind()),
          nn::forRuntime(own.getGroup()),
          static_cast<gpipe_combiner>(own.getReduction()),
          static_cast<gpipe_joins>(own.getJoins()),
          call.getOuter(),
          call.getElements()};
}

LogicalResult GemmAttr::verify(EmitError emitError, int64_t m, int64_t n, int64_t k, MatricesAttr a,
                               MatricesAttr b, int64_t outerBatch, int64_t innerBatch,
                               bool accumulate, bool bias, bool gelu, bool, int64_t bits,
                               int64_t group, bool, int64_t experts, bool fp8, bool aIsGradient,
                               bool bIsGradient) {
  if (fp8 && (outerBatch * innerBatch > 1 || bits != 0 || experts != 0 || n % 16 != 0 ||
              (aIsGradient && bIsGradient)))
    return emitError() << "a GEMM in fp8 is a plain one, with a multiple of 16 columns and at most "
                          "one gradient";
  if (experts < 0 || (experts > 0 && (outerBatch * innerBatch > 1 || bias || gelu)))
    return emitError() << "a routed GEMM has no batch and no epilogue";
  if (bits != 0 && ((bits != 4 && bits != 8) || group < 1 || b.getLeading() % group != 0 ||
                    outerBatch * innerBatch > 1 || accumulate || bias || gelu))
    return emitError() << "a quantised GEMM is a plain one, with whole groups of 4 or 8 bits";
  if (accumulate && (bias || gelu))
    return emitError() << "a GEMM that accumulates has no epilogue";
  if (k < 0 || a.getLeading() < 0 || b.getLeading() < 0)
    return emitError() << "a GEMM cannot have a negative inner size or leading dimension";
  return verifySizes(emitError, {m, n, outerBatch, innerBatch});
}

LogicalResult AttentionAttr::verify(EmitError emitError, nn::ScoresAttr scores, int64_t heads,
                                    int64_t keyHeads, int64_t depth, int64_t valueDepth, HeadsAttr,
                                    HeadsAttr, HeadsAttr, HeadsAttr, HeadsAttr, bool, int64_t,
                                    int64_t, bool trains, bool, bool gradient) {
  if (failed(verifySizes(emitError, {scores.getSamples(), heads, keyHeads, scores.getQueries(),
                                     scores.getKeys(), depth, valueDepth})))
    return failure();
  if (heads % keyHeads != 0 || (gradient && !trains))
    return emitError()
           << "attention needs key heads that divide the query's, and `trains` for a gradient";
  return success();
}

LogicalResult ImagesAttr::verify(EmitError emitError, DenseI64ArrayAttr input,
                                 DenseI64ArrayAttr output, nn::WindowAttr window) {
  size_t axes = window.getSize().size();
  if (axes < 1 || axes > 3 ||
      !llvm::all_equal({axes, input.asArrayRef().size() - 2, output.asArrayRef().size() - 2,
                        window.getStrides().size(), window.getDilations().size(),
                        window.getPadding().size()}))
    return emitError() << "images need 1 to 3 spatial axes, in their window and their shapes alike";
  return verifySizes(emitError, output);
}

LogicalResult ConvolutionAttr::verify(EmitError emitError, ConvolutionPass pass, ImagesAttr,
                                      int64_t groups, bool, bool biasRelu) {
  if (biasRelu && pass != ConvolutionPass::Forward)
    return emitError() << "a convolution's gradient has no epilogue";
  return verifySizes(emitError, groups);
}

LogicalResult LookupAttr::verify(EmitError emitError, int64_t outer, int64_t entries, int64_t inner,
                                 int64_t indices, int64_t elementBytes, StringAttr, bool scatters,
                                 bool accumulate, int64_t) {
  if (entries < 0 || indices < 0 || (accumulate && !scatters))
    return emitError()
           << "a lookup needs counts that are not negative, and only a scatter accumulates";
  return verifySizes(emitError, {outer, inner, elementBytes});
}

} // namespace gpipe::pipe
