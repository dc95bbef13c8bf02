// Channels-last convolutions, as graphs of cuDNN's.

#include "cuda/routines/DnnGraph.h"
#include "cuda/routines/Routines.h"

namespace gpipe::runtime::cuda {
namespace {

/// A convolution as cuDNN is asked for it, which need not be in the type of the routine's buffers.
struct Request {
  const gpipe_window &window;
  gpipe_type type;
  bool tf32;
  size_t workspaceLimit;

  /// cuDNN has no 1-D convolutions, so those are 2-D.
  int64_t axes() const { return window.spatial_axes == 3 ? 3 : 2; }

  std::vector<int64_t> sizes(std::vector<int64_t> leading, const gpipe_int *spatial) const {
    leading.insert(leading.end(), spatial + 3 - axes(), spatial + 3);
    return leading;
  }

  Descriptor input(int buffer) const {
    return describeImages(buffer, type,
                          sizes({window.samples, window.input_channels}, window.input));
  }
  Descriptor filter(int buffer) const {
    return describeImages(
        buffer, type,
        sizes({window.output_channels, window.input_channels / window.groups}, window.size));
  }
  Descriptor output(int buffer, gpipe_type own) const {
    return describeImages(buffer, own,
                          sizes({window.samples, window.output_channels}, window.output));
  }

  /// Sums are float32 whatever the tensors hold.
  Descriptor slide() const {
    return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
        .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, std::vector{CUDNN_DATA_FLOAT})
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
             std::vector{CUDNN_CROSS_CORRELATION})
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {axes()})
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, sizes({}, window.padding))
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, sizes({}, window.padding))
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, sizes({}, window.strides))
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, sizes({}, window.dilations))
        .finalize();
  }

  Descriptor forward(const Descriptor &result) const {
    return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, {slide()})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, {input(0)})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, {filter(1)})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, {result})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, std::vector{1.0F})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, std::vector{0.0F})
        .finalize();
  }

  Descriptor inputGradient() const {
    return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, {slide()})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, {output(0, type)})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, {filter(1)})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, {input(2)})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_TYPE_FLOAT, std::vector{1.0F})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, CUDNN_TYPE_FLOAT, std::vector{0.0F})
        .finalize();
  }

  Descriptor filterGradient() const {
    return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR)
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, {slide()})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, {input(0)})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, {output(1, type)})
        .link(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, {filter(2)})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, CUDNN_TYPE_FLOAT, std::vector{1.0F})
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, CUDNN_TYPE_FLOAT, std::vector{0.0F})
        .finalize();
  }

  /// Tensor cores would round float32 to TF32.
  EngineLimits limits() const { return {workspaceLimit, is16Bit(type) || tf32}; }
};

std::vector<Routine> findAlgorithms(Libraries &libraries, gpipe_function function,
                                    const Request &request) try {
  Descriptor operation = function == GPIPE_CONV ? request.forward(request.output(2, request.type))
                         : function == GPIPE_CONV_INPUT_GRAD ? request.inputGradient()
                                                             : request.filterGradient();
  return findEngines(libraries, {operation}, 3, request.limits());
} catch (const Unsupported &) {
  return {};
}

Descriptor pointwise(cudnnPointwiseMode_t mode, const std::vector<Descriptor> &inputs,
                     const Descriptor &result) {
  Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, std::vector{mode})
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, std::vector{CUDNN_DATA_FLOAT});
  if (mode == CUDNN_POINTWISE_RELU_FWD)
    function.set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION,
                 std::vector{CUDNN_PROPAGATE_NAN});
  function.finalize();
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  constexpr std::array kNames{CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                              CUDNN_ATTR_OPERATION_POINTWISE_BDESC};
  for (size_t i = 0; i < inputs.size(); ++i)
    operation.link(kNames[i], {inputs[i]});
  return operation.link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {function})
      .link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, {result})
      .finalize();
}

std::vector<Routine> findFused(Libraries &libraries, const Request &request) try {
  // Some of NVIDIA's ReLUs turn NaN into 0. These have been seen to keep it when asked.
  constexpr int kHopper = 90;
  if (currentCapability() != kHopper || !is16Bit(request.type))
    return {};
  constexpr std::array<gpipe_int, 3> kOnePixel{1, 1, 1};
  Descriptor sums = request.output(-1, GPIPE_F32), biased = request.output(-2, GPIPE_F32),
             result = request.output(3, request.type);
  Descriptor bias = describeImages(
      2, request.type, request.sizes({1, request.window.output_channels}, kOnePixel.data()));
  std::vector operations{request.forward(sums),
                         pointwise(CUDNN_POINTWISE_ADD, {sums, bias}, biased),
                         pointwise(CUDNN_POINTWISE_RELU_FWD, {biased}, result)};
  std::vector<Routine> routines = findEngines(libraries, operations, 4, request.limits());
  for (Routine &routine : routines)
    routine.method += ", fused epilogue";
  return routines;
} catch (const Unsupported &) {
  return {};
}

Routine prepareWithEpilogue(Libraries &libraries, const gpipe_routine &routine,
                            const Request &request) {
  if (std::vector<Routine> fused = findFused(libraries, request); !fused.empty())
    return chooseAmong(libraries, routine, fused);
  std::span all = items(routine.operands);
  std::array operands{all[0], all[1], all[3]};
  gpipe_routine plain = routine;
  plain.window.bias_relu = 0;
  plain.operands = {operands.data(), operands.size()};
  Routine convolution = prepareConvolution(libraries, plain);
  convolution.run = [run = convolution.run](void *const *buffers, std::byte *workspace) {
    run(std::array{buffers[0], buffers[1], buffers[3]}.data(), workspace);
  };
  return inSequence({convolution, prepareEpilogue(libraries.stream, routine)},
                    convolution.method + ", separate epilogue");
}

} // namespace

std::optional<Routine> prepareWidenedConvolution(Libraries &libraries,
                                                 const gpipe_routine &routine) {
  size_t limit = libraries.options.workspaceLimit, copies = widenedBytes(routine);
  if (copies > limit)
    return std::nullopt;
  // TF32 holds both 16-bit types exactly.
  std::vector<Routine> candidates = findAlgorithms(
      libraries, routine.function, {routine.window, GPIPE_F32, /*tf32=*/true, limit - copies});
  if (candidates.empty())
    return std::nullopt;
  for (Routine &candidate : candidates)
    candidate = widened(routine, candidate, std::bind_front(prepareConversion, libraries.stream));
  return chooseAmong(libraries, routine, candidates);
}

Routine prepareConvolution(Libraries &libraries, const gpipe_routine &routine) {
  gpipe_type type = typeOfResult(routine);
  Request request{routine.window, type, routine.window.tf32 != 0, libraries.options.workspaceLimit};
  if (routine.window.bias_relu)
    return prepareWithEpilogue(libraries, routine, request);
  std::vector<Routine> candidates = findAlgorithms(libraries, routine.function, request);
  if (std::optional<Routine> own =
          prepareDepthwise(libraries.stream, routine, libraries.options.workspaceLimit))
    candidates.insert(candidates.begin(), *own);
  if (!candidates.empty())
    return chooseAmong(libraries, routine, candidates);
  if (is16Bit(type))
    if (std::optional<Routine> wide = prepareWidenedConvolution(libraries, routine))
      return *wide;
  return prepareDirectConvolution(libraries.stream, routine);
}

} // namespace gpipe::runtime::cuda
