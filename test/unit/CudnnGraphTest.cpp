// The descriptors of cuDNN's graph interface need no GPU, so the stand-ins and the real library
// must both give these answers.

#include <array>
#include <cudnn.h>
#include <gtest/gtest.h>
#include <memory>
#include <vector>

namespace {

using Axes = std::vector<int64_t>;
using Descriptor = std::shared_ptr<void>;

Descriptor create(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t descriptor = nullptr;
  EXPECT_EQ(cudnnBackendCreateDescriptor(type, &descriptor), CUDNN_STATUS_SUCCESS);
  return {descriptor, cudnnBackendDestroyDescriptor};
}

void set(const Descriptor &descriptor, cudnnBackendAttributeName_t name,
         cudnnBackendAttributeType_t type, const void *elements, size_t count = 1) {
  EXPECT_EQ(cudnnBackendSetAttribute(descriptor.get(), name, type, count, elements),
            CUDNN_STATUS_SUCCESS);
}

cudnnStatus_t finalize(const Descriptor &descriptor) {
  return cudnnBackendFinalize(descriptor.get());
}

constexpr cudnnDataType_t kFloat = CUDNN_DATA_FLOAT;

Descriptor makeTensor(const Axes &sizes, const Axes &strides, int64_t alignment = 16,
                      bool byValue = false) {
  static int64_t id = 0;
  Descriptor tensor = create(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  set(tensor, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &kFloat);
  set(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, sizes.data(), sizes.size());
  set(tensor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides.data(), strides.size());
  set(tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &++id);
  set(tensor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &alignment);
  set(tensor, CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &byValue);
  return tensor;
}

cudnnStatus_t finalizeMatmul(const Axes &a, const Axes &b, const Axes &c) {
  Descriptor operation = create(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
  std::vector<Descriptor> parts;
  auto link = [&](cudnnBackendAttributeName_t name, const Descriptor &part) {
    EXPECT_EQ(finalize(part), CUDNN_STATUS_SUCCESS);
    void *raw = parts.emplace_back(part).get();
    set(operation, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, static_cast<const void *>(&raw));
  };
  auto contiguous = [](const Axes &n) {
    return makeTensor(n, {n[1] * n[2] * n[3], n[2] * n[3], n[3], 1});
  };
  Descriptor matmul = create(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  set(matmul, CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &kFloat);
  link(CUDNN_ATTR_OPERATION_MATMUL_DESC, matmul);
  link(CUDNN_ATTR_OPERATION_MATMUL_ADESC, contiguous(a));
  link(CUDNN_ATTR_OPERATION_MATMUL_BDESC, contiguous(b));
  link(CUDNN_ATTR_OPERATION_MATMUL_CDESC, contiguous(c));
  return finalize(operation);
}

/// Of 2 images of 4 channels and 9 by 9 pixels, with a stride of 2.
cudnnStatus_t finalizeConvolution(const Axes &filter, const Axes &output, const Axes &padding) {
  Descriptor slide = create(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  set(slide, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &kFloat);
  set(slide, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &mode);
  for (const auto &[name, values] : {std::pair{CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Axes{2}},
                                     {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding},
                                     {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding},
                                     {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {2, 2}},
                                     {CUDNN_ATTR_CONVOLUTION_DILATIONS, {1, 1}}})
    set(slide, name, CUDNN_TYPE_INT64, values.data(), values.size());
  auto images = [](const Axes &n) {
    return makeTensor(n, {n[1] * n[2] * n[3], 1, n[1] * n[3], n[1]});
  };
  Descriptor operation = create(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
  std::vector<std::pair<cudnnBackendAttributeName_t, Descriptor>> parts{
      {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, slide},
      {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, images({2, 4, 9, 9})},
      {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, images(filter)},
      {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, images(output)}};
  for (const auto &[name, part] : parts) {
    if (cudnnStatus_t status = finalize(part); status != CUDNN_STATUS_SUCCESS)
      return status;
    void *raw = part.get();
    set(operation, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, static_cast<const void *>(&raw));
  }
  float one = 1, zero = 0;
  set(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, &one);
  set(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, &zero);
  return finalize(operation);
}

TEST(CudnnGraphs, CheckTheShapesOfAConvolution) {
  EXPECT_EQ(finalizeConvolution({6, 4, 3, 3}, {2, 6, 5, 4}, {1, 0}), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(finalizeConvolution({6, 2, 3, 3}, {2, 6, 4, 4}, {0, 0}), CUDNN_STATUS_SUCCESS);
  for (cudnnStatus_t status : {finalizeConvolution({6, 4, 3, 3}, {2, 6, 5, 5}, {0, 0}),
                               finalizeConvolution({6, 3, 3, 3}, {2, 6, 4, 4}, {0, 0}),
                               finalizeConvolution({6, 4, 3, 3}, {2, 5, 4, 4}, {0, 0}),
                               finalizeConvolution({6, 4, 3, 3}, {2, 6, 3, 3}, {-1, -1})})
    EXPECT_EQ(CUDNN_STATUS_CATEGORY(status), CUDNN_STATUS_BAD_PARAM);
}

TEST(CudnnGraphs, CheckTensors) {
  Axes sizes{2, 3, 4, 8}, strides{96, 32, 8, 1};
  EXPECT_EQ(finalize(makeTensor(sizes, strides)), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(finalize(makeTensor(sizes, {96, 0, 8, 1})), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(finalize(makeTensor(sizes, {96, -1, 8, 1})), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(finalize(makeTensor(sizes, {32, 8, 1})), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(finalize(makeTensor(sizes, strides, 3)), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(finalize(makeTensor(sizes, strides, 16, /*byValue=*/true)), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(finalize(create(CUDNN_BACKEND_TENSOR_DESCRIPTOR)), CUDNN_STATUS_BAD_PARAM);
}

TEST(CudnnGraphs, CheckAttributes) {
  Descriptor tensor = makeTensor({2, 3, 4, 8}, {96, 32, 8, 1});
  std::array<int64_t, 2> numbers{1, 1};
  int64_t count = 0;
  auto write = [&](cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int size) {
    return cudnnBackendSetAttribute(tensor.get(), name, type, size, numbers.data());
  };
  auto readSizes = [&] {
    return cudnnBackendGetAttribute(tensor.get(), CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64,
                                    numbers.size(), &count, numbers.data());
  };
  EXPECT_EQ(write(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT32, 1),
            CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE);
  EXPECT_EQ(write(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 2), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(write(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, 1), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(readSizes(), CUDNN_STATUS_NOT_INITIALIZED);

  EXPECT_EQ(finalize(tensor), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(finalize(tensor), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(write(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(readSizes(), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(count, 2);
  EXPECT_EQ(numbers[1], 3);
}

TEST(CudnnGraphs, CheckTheShapesOfAMatmul) {
  EXPECT_EQ(finalizeMatmul({2, 4, 5, 8}, {2, 2, 8, 7}, {2, 4, 5, 7}), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(finalizeMatmul({2, 4, 5, 8}, {2, 3, 8, 7}, {2, 4, 5, 7}), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(finalizeMatmul({2, 4, 5, 8}, {2, 4, 9, 7}, {2, 4, 5, 7}), CUDNN_STATUS_BAD_PARAM);
  EXPECT_EQ(finalizeMatmul({2, 4, 5, 8}, {2, 4, 8, 7}, {2, 4, 6, 7}), CUDNN_STATUS_BAD_PARAM);
}

} // namespace
