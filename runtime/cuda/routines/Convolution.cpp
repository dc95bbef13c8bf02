// Channels-last convolutions, through cuDNN's descriptor interface.

#include "cuda/Libraries.h"
#include "cuda/routines/Routines.h"

#include <array>
#include <utility>

namespace gpipe::runtime::cuda {
namespace {

constexpr float kOne = 1, kZero = 0;

/// A convolution as cuDNN is asked for it, which need not be in the type of the routine's buffers.
struct Request {
  const gpipe_window &window;
  gpipe_type type;
  bool tf32;
  size_t workspaceLimit;

  /// cuDNN has no 1-D convolutions, so those are 2-D.
  int axes() const { return window.spatial_axes == 3 ? 3 : 2; }

  cudnnDataType_t dnnType() const {
    if (type == GPIPE_F32)
      return CUDNN_DATA_FLOAT;
    return type == GPIPE_BF16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_HALF;
  }

  /// The default would round float32 to TF32.
  cudnnMathType_t math() const {
    return is16Bit(type) || tf32 ? CUDNN_TENSOR_OP_MATH : CUDNN_FMA_MATH;
  }

  /// The heuristics say which math each algorithm is meant for, whatever they were asked. That must
  /// not cost float32 more of its precision than the program allows.
  cudnnMathType_t mathFor(cudnnMathType_t suggested) const {
    bool allowed = math() != CUDNN_FMA_MATH && suggested != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION;
    return allowed ? suggested : math();
  }

  std::vector<int> dims(std::vector<gpipe_int> leading, const gpipe_int *spatial) const {
    leading.insert(leading.end(), spatial + 3 - axes(), spatial + 3);
    for (gpipe_int size : leading)
      if (!std::in_range<int>(size))
        throw Unsupported("a convolution has an axis of ", size, ", which is too long for cuDNN");
    return {leading.begin(), leading.end()};
  }

  Owned<cudnnTensorDescriptor_t> images(gpipe_int channels, const gpipe_int *extents) const {
    if (!std::in_range<int>(window.samples * channels * extents[0] * extents[1] * extents[2]))
      throw Unsupported("cuDNN needs tensors of fewer than 2^31 elements");
    auto tensor = own(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
    check(cudnnSetTensorNdDescriptorEx(tensor.get(), CUDNN_TENSOR_NHWC, dnnType(), axes() + 2,
                                       dims({window.samples, channels}, extents).data()));
    return tensor;
  }

  Owned<cudnnFilterDescriptor_t> filter() const {
    auto filter = own(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
    check(cudnnSetFilterNdDescriptor(
        filter.get(), dnnType(), CUDNN_TENSOR_NHWC, axes() + 2,
        dims({window.output_channels, window.input_channels / window.groups}, window.size).data()));
    return filter;
  }

  /// Sums are float32 whatever the tensors hold.
  Owned<cudnnConvolutionDescriptor_t> convolution(cudnnMathType_t mathType) const {
    auto convolution = own(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
    check(cudnnSetConvolutionNdDescriptor(
        convolution.get(), axes(), dims({}, window.padding).data(), dims({}, window.strides).data(),
        dims({}, window.dilations).data(), CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    check(cudnnSetConvolutionGroupCount(convolution.get(), static_cast<int>(window.groups)));
    check(cudnnSetConvolutionMathType(convolution.get(), mathType));
    return convolution;
  }
};

/// cuDNN's three convolutions share one pattern: two inputs and a result. `filterFirst` says that
/// cuDNN takes the routine's inputs in the other order. Returns the algorithms that may be used, as
/// the heuristics rank them.
template <typename Ranked, typename First, typename Second, typename Result>
std::vector<Routine> findAlgorithms(Libraries &libraries, const Request &request, First first,
                                    Second second, Result result, auto rank, auto measureWorkspace,
                                    auto convolve, bool filterFirst = false) {
  cudnnHandle_t handle = libraries.dnn();
  std::array<Ranked, 32> ranking{};
  int found = 0;
  check(rank(handle, first.get(), second.get(), request.convolution(request.math()).get(),
             result.get(), ranking.size(), &found, ranking.data()));
  std::vector<Routine> routines;
  for (const Ranked &ranked : std::span(ranking).first(found)) {
    if (ranked.status != CUDNN_STATUS_SUCCESS ||
        (ranked.determinism != CUDNN_DETERMINISTIC && !libraries.options.autotune))
      continue;
    auto convolution = request.convolution(request.mathFor(ranked.mathType));
    size_t bytes = 0;
    if (measureWorkspace(handle, first.get(), second.get(), convolution.get(), result.get(),
                         ranked.algo, &bytes) != CUDNN_STATUS_SUCCESS ||
        bytes > request.workspaceLimit)
      continue;
    routines.push_back({[=, algorithm = ranked.algo](void *const *buffers, std::byte *workspace) {
                          check(convolve(handle, &kOne, first.get(), buffers[filterFirst ? 1 : 0],
                                         second.get(), buffers[filterFirst ? 0 : 1],
                                         convolution.get(), algorithm, workspace, bytes, &kZero,
                                         result.get(), buffers[2]));
                        },
                        bytes, concat("cuDNN algorithm ", ranked.algo)});
  }
  return routines;
}

std::vector<Routine> findAlgorithms(Libraries &libraries, gpipe_function function,
                                    const Request &request) try {
  auto input = request.images(request.window.input_channels, request.window.input);
  auto output = request.images(request.window.output_channels, request.window.output);
  auto filter = request.filter();
  if (function == GPIPE_CONV)
    return findAlgorithms<cudnnConvolutionFwdAlgoPerf_t>(
        libraries, request, input, filter, output, cudnnGetConvolutionForwardAlgorithm_v7,
        cudnnGetConvolutionForwardWorkspaceSize, cudnnConvolutionForward);
  if (function == GPIPE_CONV_INPUT_GRAD)
    return findAlgorithms<cudnnConvolutionBwdDataAlgoPerf_t>(
        libraries, request, filter, output, input, cudnnGetConvolutionBackwardDataAlgorithm_v7,
        cudnnGetConvolutionBackwardDataWorkspaceSize, cudnnConvolutionBackwardData,
        /*filterFirst=*/true);
  return findAlgorithms<cudnnConvolutionBwdFilterAlgoPerf_t>(
      libraries, request, input, output, filter, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
      cudnnGetConvolutionBackwardFilterWorkspaceSize, cudnnConvolutionBackwardFilter);
} catch (const Unsupported &) {
  return {};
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
  std::vector<Routine> candidates = findAlgorithms(
      libraries, routine.function,
      {routine.window, type, routine.window.tf32 != 0, libraries.options.workspaceLimit});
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
