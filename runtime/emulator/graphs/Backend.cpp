// Stands in for cuDNN's handles, and the entry points of its graph interface.

#include "emulator/Library.h"
#include "emulator/Settings.h"
#include "emulator/graphs/Descriptor.h"
#include "emulator/graphs/Interpreter.h"
#include "emulator/libraries/Numerics.h"

#include <cstdio>

using namespace gpipe::emulator;
using namespace gpipe::emulator::graphs;

// NOLINTNEXTLINE(readability-identifier-naming): cuDNN's headers name this type.
struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace {

template <typename Call>
cudnnStatus_t statusOf(Call call) {
  try {
    call();
    return CUDNN_STATUS_SUCCESS;
  } catch (const Rejection &rejection) {
    lastError() = rejection.reason;
    return rejection.status;
  }
}

Descriptor &unwrap(cudnnBackendDescriptor_t descriptor) {
  require(descriptor, CUDNN_STATUS_BAD_PARAM, "a descriptor is null");
  return *static_cast<Descriptor *>(descriptor);
}

void execute(cudaStream_t stream, const Descriptor &plan, const Descriptor &pack) {
  std::shared_ptr<const Graph> graph = plan.graph;
  auto ids = pack.list<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  auto addresses = pack.list<void *>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  std::map<int64_t, void *> pointers;
  for (size_t i = 0; i < ids.size(); ++i)
    require(pointers.emplace(ids[i], addresses[i]).second, CUDNN_STATUS_BAD_PARAM, "tensor ",
            ids[i], " has two pointers");

  auto *workspace = pack.scalar<void *>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  auto workspaceBytes = static_cast<size_t>(plan.engine.workspaceBytes);
  std::vector<Touch> touches{{workspace, workspaceBytes, true}};
  // Tensors by value are read now, as the arguments of a launch are.
  auto copies = std::make_shared<std::map<int64_t, int64_t>>();
  for (bool writes : {false, true})
    for (const Tensor &tensor : writes ? graph->written : graph->read) {
      void *&pointer = pointers[tensor.id];
      require(pointer, CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "tensor ", tensor.id,
              " has no pointer");
      if (tensor.isByValue) {
        pointer = std::memcpy(&(*copies)[tensor.id], pointer, tensor.elementBytes());
        continue;
      }
      // The frontend puts float32 tensors of its own end to end in its workspace.
      int64_t alignment = writes && !tensor.has16Bits() ? tensor.elementBytes() : tensor.alignment;
      require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0,
              CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER, "tensor ", tensor.id, " is misaligned");
      touches.push_back(
          {pointer, static_cast<size_t>(tensor.span() * tensor.elementBytes()), writes});
    }

  enqueueCall(stream, "cudnnBackendExecute", std::move(touches),
              [graph, engine = plan.engine, pointers, copies, workspace, workspaceBytes] {
                count(graph->operations.front().kind == Kind::Convolution ? "convolution"
                                                                          : "cudnn-graph");
                spoil(workspace, workspaceBytes);
                interpret(*graph, engine, pointers);
              });
}

} // namespace

size_t cudnnGetVersion() {
  int release = cudnnRelease();
  return release > 0 ? release : CUDNN_VERSION;
}

void cudnnGetLastErrorString(char *message, size_t size) {
  std::snprintf(message, size, "%s", lastError().c_str());
  lastError().clear();
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
  return CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED ? "not supported"
                                                                     : "bad parameter";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  checkDeviceMayWait("a cuDNN handle is created");
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *streamId) {
  *streamId = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor) {
  return statusOf([&] { *descriptor = new Descriptor(descriptorType); });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete static_cast<Descriptor *>(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t elementCount, const void *arrayOfElements) {
  return statusOf(
      [&] { unwrap(descriptor).set(attributeName, attributeType, elementCount, arrayOfElements); });
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t *elementCount,
                                       void *arrayOfElements) {
  return statusOf([&] {
    int64_t found = unwrap(descriptor)
                        .get(attributeName, attributeType, requestedElementCount, arrayOfElements);
    if (elementCount)
      *elementCount = found;
  });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return statusOf([&] {
    // A plan compiles and loads its kernels.
    if (unwrap(descriptor).type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      checkDeviceMayWait("building a plan of cuDNN's");
    unwrap(descriptor).finalize();
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  return statusOf([&] {
    unwrap(executionPlan).expect(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    unwrap(variantPack).expect(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    execute(handle->stream, unwrap(executionPlan), unwrap(variantPack));
  });
}

// cudnn-frontend links these, for convolutions in 8 bits.

cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t *) { return kLacking; }
cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t) { return kLacking; }
cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t, cudnnDataType_t,
                                         cudnnTensorFormat_t, int, const int *) {
  return kLacking;
}
cudnnStatus_t cudnnReorderFilterAndBias(cudnnHandle_t, cudnnFilterDescriptor_t, cudnnReorderType_t,
                                        const void *, void *, int, const void *, void *) {
  return kLacking;
}
