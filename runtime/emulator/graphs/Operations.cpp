// The part of a descriptor that reads tensors and operations from its attributes.

#include "emulator/graphs/Descriptor.h"
#include "emulator/graphs/Fields.h"

#include <bit>
#include <span>

namespace gpipe::emulator::graphs {

void Descriptor::checkTensor() const {
  auto sizes = list<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS),
       strides = list<int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
  require(sizes.size() == strides.size() && std::ranges::min(sizes) >= 0 &&
              std::ranges::min(strides) >= 0,
          kBad, "a tensor needs a size and a stride for each axis, and none negative");
  auto alignment = scalar<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT);
  require(alignment > 0 && std::has_single_bit(static_cast<uint64_t>(alignment)), kBad,
          "a tensor's alignment must be a power of two");
  require(!scalar<uint8_t>(CUDNN_ATTR_TENSOR_IS_BY_VALUE, 0) || std::ranges::max(sizes) == 1, kBad,
          "a tensor by value must be a scalar");
}

Tensor Descriptor::tensorAt(cudnnBackendAttributeName_t name) const {
  const Descriptor &from = linked(name, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  auto sizes = from.list<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS),
       strides = from.list<int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
  Tensor tensor{.id = from.scalar<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID),
                .type = from.scalar<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE),
                .sizes = {1, 1, 1, 1},
                .strides = {1, 1, 1, 1},
                .alignment = from.scalar<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT),
                .isVirtual = from.scalar<uint8_t>(CUDNN_ATTR_TENSOR_IS_VIRTUAL, 0) != 0,
                .isByValue = from.scalar<uint8_t>(CUDNN_ATTR_TENSOR_IS_BY_VALUE, 0) != 0};
  if (tensor.isByValue)
    return tensor;
  if (sizes.size() == 5 && strides[2] == sizes[3] * strides[3]) {
    sizes[3] *= sizes[2];
    sizes.erase(sizes.begin() + 2);
    strides.erase(strides.begin() + 2);
  }
  require(sizes.size() == tensor.sizes.size() && std::ranges::min(sizes) > 0, kLacking,
          "only tensors with four axes and some elements are emulated");
  std::ranges::copy(sizes, tensor.sizes.begin());
  std::ranges::copy(strides, tensor.strides.begin());
  return tensor;
}

std::vector<Tensor>
Descriptor::tensorsAt(std::vector<cudnnBackendAttributeName_t> required,
                      const std::vector<cudnnBackendAttributeName_t> &optional) const {
  std::ranges::copy_if(optional, std::back_inserter(required),
                       [&](auto name) { return attributes.contains(name); });
  std::vector<Tensor> tensors(required.size());
  std::ranges::transform(required, tensors.begin(), [&](auto name) { return tensorAt(name); });
  return tensors;
}

std::map<int, Tensor>
Descriptor::overridesAt(const std::vector<cudnnBackendAttributeName_t> &names) const {
  std::map<int, Tensor> overrides;
  for (int number = 0; number < std::ssize(names); ++number)
    if (attributes.contains(names[number]))
      overrides.emplace(number, tensorAt(names[number]));
  return overrides;
}

Operation Descriptor::readOperation() const {
  switch (type) {
  case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
    return readMatmul();
  case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
    return readPointwise();
  case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
    return readConvolution(kForward);
  case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
    return readConvolution(kInputGradient);
  case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
    return readConvolution(kFilterGradient);
  case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
    return {.kind = Kind::Reduction,
            .inputs = tensorsAt({CUDNN_ATTR_OPERATION_REDUCTION_XDESC}),
            .outputs = tensorsAt({CUDNN_ATTR_OPERATION_REDUCTION_YDESC}),
            .reduction =
                linked(CUDNN_ATTR_OPERATION_REDUCTION_DESC, CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                    .scalar<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR)};
  case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
    return {Kind::Reshape, tensorsAt({CUDNN_ATTR_OPERATION_RESHAPE_XDESC}),
            tensorsAt({CUDNN_ATTR_OPERATION_RESHAPE_YDESC})};
#if CUDNN_VERSION >= 91301
  case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR: {
    Operation attention{
        Kind::Attention,
        tensorsAt({CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC,
                   CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC},
                  {CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC}),
        tensorsAt({CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC},
                  {CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC})};
#if CUDNN_VERSION >= 91500
    attention.overrides = overridesAt({CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC,
                                       CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC});
#endif
    return attention;
  }
#endif
  default:
    throw Rejection{kLacking, concat("a descriptor of type ", type, " is no emulated operation")};
  }
}

Operation Descriptor::readMatmul() const {
  linked(CUDNN_ATTR_OPERATION_MATMUL_DESC, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  Operation matmul{
      Kind::Matmul,
      tensorsAt({CUDNN_ATTR_OPERATION_MATMUL_ADESC, CUDNN_ATTR_OPERATION_MATMUL_BDESC}),
      tensorsAt({CUDNN_ATTR_OPERATION_MATMUL_CDESC})};
  matmul.overrides = overridesAt({CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
                                  CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
                                  CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC});
  return matmul;
}

Operation Descriptor::readPointwise() const {
  for (auto name : {CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2})
    require(scalar<float>(name, 1) == 1, kLacking, "scaled pointwise inputs are not emulated");
  const Descriptor &how =
      linked(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  return {Kind::Pointwise,
          tensorsAt({CUDNN_ATTR_OPERATION_POINTWISE_XDESC},
                    {CUDNN_ATTR_OPERATION_POINTWISE_BDESC, CUDNN_ATTR_OPERATION_POINTWISE_TDESC}),
          tensorsAt({CUDNN_ATTR_OPERATION_POINTWISE_YDESC}),
          how.scalar<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE),
          how.scalar<int64_t>(CUDNN_ATTR_POINTWISE_AXIS, 0)};
}

void Descriptor::checkSlide() const {
  require(scalar<cudnnConvolutionMode_t>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) ==
                  CUDNN_CROSS_CORRELATION &&
              scalar<cudnnDataType_t>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) == CUDNN_DATA_FLOAT &&
              list<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS) ==
                  list<int64_t>(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS),
          kLacking, "only cross-correlations in float32 with even padding are emulated");
  for (auto [name, least] : {std::pair{CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0},
                             {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1},
                             {CUDNN_ATTR_CONVOLUTION_DILATIONS, 1}})
    require(std::ssize(list<int64_t>(name)) ==
                    scalar<int64_t>(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS) &&
                std::ranges::min(list<int64_t>(name)) >= least,
            kBad, "attribute ", name, " needs at least ", least, " for each spatial axis");
}

Operation Descriptor::readConvolution(const ConvolutionFields &fields) const {
  require(scalar<float>(fields.alpha) == 1 && scalar<float>(fields.beta) == 0, kLacking,
          "scaled convolutions are not emulated");
  auto extentsOf = [](std::span<const int64_t> values, int64_t filler) {
    require(values.size() == 2 || values.size() == 3, kLacking, "images need 2 or 3 spatial axes");
    Extents extents{filler, filler, filler};
    std::ranges::copy_backward(values, extents.end());
    return extents;
  };
  Operation operation{Kind::Convolution};
  std::vector<Stack> stacks;
  for (auto name : fields.tensors) {
    Tensor tensor = tensorAt(name);
    auto [count, channels, height, width] = tensor.sizes;
    require(tensor.strides == Axes{height * width * channels, 1, width * channels, channels},
            kLacking, "only dense images with their channels last are emulated");
    auto sizes =
        linked(name, CUDNN_BACKEND_TENSOR_DESCRIPTOR).list<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
    stacks.push_back({count, channels, extentsOf(std::span(sizes).subspan(2), 1)});
    (name == fields.tensors[fields.result] ? operation.outputs : operation.inputs)
        .push_back(tensor);
  }
  const Descriptor &slide = linked(fields.slide, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  operation.convolution = {fields.result,
                           stacks[0],
                           stacks[1],
                           stacks[2],
                           extentsOf(slide.list<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS), 0),
                           extentsOf(slide.list<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES), 1),
                           extentsOf(slide.list<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS), 1)};
  return operation;
}

} // namespace gpipe::emulator::graphs
