// The descriptors that are emulated, and their attributes.

#pragma once

#include "emulator/graphs/Graph.h"

namespace gpipe::emulator::graphs {

inline constexpr cudnnBackendAttributeType_t kLink = CUDNN_TYPE_BACKEND_DESCRIPTOR;

struct Field {
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type = kLink;
  int64_t most = 1;
};

/// Throws a `Rejection` for any other type.
const std::vector<Field> &fieldsOf(cudnnBackendDescriptorType_t type);

/// Where one of the three convolutions has its parameters, and its tensors by `Result`.
struct ConvolutionFields {
  Convolution::Result result;
  cudnnBackendAttributeName_t slide, alpha, beta;
  std::array<cudnnBackendAttributeName_t, 3> tensors;
};

inline constexpr ConvolutionFields kForward{Convolution::Output,
                                            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                                            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                                            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                                            {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                                             CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                                             CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y}},
    kInputGradient{Convolution::Input,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                   CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                   {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY}},
    kFilterGradient{Convolution::Weights,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                    {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY}};

} // namespace gpipe::emulator::graphs
