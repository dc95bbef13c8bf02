#include "emulator/graphs/Descriptor.h"

#include "emulator/graphs/Engine.h"
#include "emulator/graphs/Interpreter.h"

#include <algorithm>
#include <bit>
#include <climits>

namespace gpipe::emulator::graphs {
namespace {

constexpr cudnnStatus_t kBad = CUDNN_STATUS_BAD_PARAM, kLacking = CUDNN_STATUS_NOT_SUPPORTED;
constexpr cudnnBackendAttributeType_t kLink = CUDNN_TYPE_BACKEND_DESCRIPTOR;

struct Field {
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type = kLink;
  int64_t most = 1;
};

/// The descriptors that are emulated, and their attributes.
const std::vector<Field> &fieldsOf(cudnnBackendDescriptorType_t type) {
  static const std::map<cudnnBackendDescriptorType_t, std::vector<Field>> kFields{
      {CUDNN_BACKEND_TENSOR_DESCRIPTOR,
       {{CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, CUDNN_DIM_MAX},
        {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, CUDNN_DIM_MAX},
        {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN},
        {CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN}}},
      {CUDNN_BACKEND_MATMUL_DESCRIPTOR,
       {{CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_MATMUL_PADDING_VALUE, CUDNN_TYPE_DOUBLE}}},
      {CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
       {{CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE},
        {CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE},
        {CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64}}},
      {CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
       {{CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE},
        {CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE},
#if CUDNN_VERSION >= 91100
        {CUDNN_ATTR_REDUCTION_IS_DETERMINISTIC, CUDNN_TYPE_BOOLEAN}
#endif
       }},
      {CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATION_MATMUL_DESC},
        {CUDNN_ATTR_OPERATION_MATMUL_ADESC},
        {CUDNN_ATTR_OPERATION_MATMUL_BDESC},
        {CUDNN_ATTR_OPERATION_MATMUL_CDESC},
        {CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC},
        {CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC},
        {CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC}}},
      {CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR},
        {CUDNN_ATTR_OPERATION_POINTWISE_XDESC},
        {CUDNN_ATTR_OPERATION_POINTWISE_BDESC},
        {CUDNN_ATTR_OPERATION_POINTWISE_TDESC},
        {CUDNN_ATTR_OPERATION_POINTWISE_YDESC},
        {CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_TYPE_FLOAT},
        {CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, CUDNN_TYPE_FLOAT}}},
      {CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATION_REDUCTION_DESC},
        {CUDNN_ATTR_OPERATION_REDUCTION_XDESC},
        {CUDNN_ATTR_OPERATION_REDUCTION_YDESC}}},
      {CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATION_RESHAPE_XDESC}, {CUDNN_ATTR_OPERATION_RESHAPE_YDESC}}},
#if CUDNN_VERSION >= 91301
      {CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC},
#if CUDNN_VERSION >= 91500
        {CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC},
#endif
        {CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC},
        {CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC}}},
#endif
      {CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
       {{CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE},
        {CUDNN_ATTR_OPERATIONGRAPH_OPS, kLink, INT_MAX}}},
      {CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
       {{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH},
        {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE},
        {CUDNN_ATTR_ENGINEHEUR_RESULTS}}},
      {CUDNN_BACKEND_ENGINE_DESCRIPTOR,
       {{CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE},
        {CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE}}},
      {CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, {}},
      {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
       {{CUDNN_ATTR_ENGINECFG_ENGINE},
        {CUDNN_ATTR_ENGINECFG_KNOB_CHOICES},
        {CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_TYPE_INT64},
        {CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED, CUDNN_TYPE_INT32}}},
      {CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
       {{CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG},
        {CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64}}},
      {CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
       {{CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, INT_MAX},
        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, INT_MAX},
        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR}}}};
  auto found = kFields.find(type);
  require(found != kFields.end(), kLacking, "descriptors of type ", type, " are not emulated");
  return found->second;
}

const Field &findField(cudnnBackendDescriptorType_t owner, cudnnBackendAttributeName_t name,
                       cudnnBackendAttributeType_t as) {
  const std::vector<Field> &fields = fieldsOf(owner);
  auto field = std::ranges::find(fields, name, &Field::name);
  require(field != fields.end(), kBad, "attribute ", name,
          " is not emulated in descriptors of type ", owner);
  require(field->type == as, CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE, "attribute ", name,
          " does not have type ", as);
  return *field;
}

size_t bytesOf(cudnnBackendAttributeType_t type) {
  switch (type) {
  case CUDNN_TYPE_BOOLEAN:
    return sizeof(bool);
  case CUDNN_TYPE_INT64:
  case CUDNN_TYPE_DOUBLE:
  case CUDNN_TYPE_VOID_PTR:
  case CUDNN_TYPE_HANDLE:
    return 8;
  default:
    return 4;
  }
}

} // namespace

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) : type(type) { fieldsOf(type); }

void Descriptor::set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t as,
                     int64_t count, const void *elements) {
  require(!finalized, kBad, "a finalized descriptor cannot change");
  int64_t most = findField(type, name, as).most;
  require(elements && count > 0 && count <= most, kBad, "attribute ", name, " cannot take ", count,
          " elements");
  Attribute &attribute = attributes[name] = {};
  const auto *bytes = static_cast<const std::byte *>(elements);
  if (as != kLink)
    attribute.bytes.assign(bytes, bytes + count * bytesOf(as));
  for (int64_t i = 0; as == kLink && i < count; ++i) {
    const auto *other = static_cast<const Descriptor *>(static_cast<void *const *>(elements)[i]);
    require(other, kBad, "attribute ", name, " names no descriptor");
    attribute.descriptors.push_back(*other);
  }
}

int64_t Descriptor::get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t as,
                        int64_t capacity, void *elements) const {
  require(finalized, CUDNN_STATUS_NOT_INITIALIZED, "the descriptor is not finalized");
  findField(type, name, as);
  if (!attributes.contains(name))
    return 0;
  const auto &[bytes, descriptors] = find(name);
  auto count = static_cast<int64_t>(descriptors.size() + bytes.size() / bytesOf(as));
  if (!elements)
    return count;
  count = std::min(count, capacity);
  if (as != kLink)
    std::memcpy(elements, bytes.data(), count * bytesOf(as));
  // The caller has made the descriptors, and they are filled in.
  for (int64_t i = 0; as == kLink && i < count; ++i) {
    auto *other = static_cast<Descriptor *>(static_cast<void **>(elements)[i]);
    require(other && other->type == descriptors[i].type, kBad, "attribute ", name,
            " needs descriptors of type ", descriptors[i].type);
    *other = descriptors[i];
  }
  return count;
}

void Descriptor::finalize() {
  require(!finalized, kBad, "the descriptor is finalized already");
  switch (type) {
  case CUDNN_BACKEND_TENSOR_DESCRIPTOR:
    checkTensor();
    break;
  case CUDNN_BACKEND_MATMUL_DESCRIPTOR:
    require(scalar<cudnnDataType_t>(CUDNN_ATTR_MATMUL_COMP_TYPE) == CUDNN_DATA_FLOAT, kLacking,
            "only matmuls that sum in float32 are emulated");
    break;
  case CUDNN_BACKEND_POINTWISE_DESCRIPTOR:
    require(isInterpreted(scalar<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE)), kLacking,
            "this pointwise mode is not emulated");
    break;
  case CUDNN_BACKEND_REDUCTION_DESCRIPTOR:
    require(isInterpreted(scalar<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR)), kLacking,
            "this reduction is not emulated");
    break;
  case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR: {
    require(scalar<cudnnHandle_t>(CUDNN_ATTR_OPERATIONGRAPH_HANDLE), kBad,
            "a graph needs a handle");
    std::vector<Operation> operations;
    for (const Descriptor &operation : find(CUDNN_ATTR_OPERATIONGRAPH_OPS).descriptors) {
      operation.expect(operation.type);
      operations.push_back(operation.readOperation());
    }
    graph = std::make_shared<Graph>(std::move(operations));
    break;
  }
  case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR:
    findEngines();
    break;
  case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
    graph =
        linked(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).graph;
    define(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, workspaceBytesOf(*graph));
    break;
  case CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR:
    require(list<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS).size() ==
                list<void *>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).size(),
            kBad, "a variant pack needs a pointer for each id");
    break;
  default:
    checkShapes(readOperation());
  }
  finalized = true;
}

void Descriptor::expect(cudnnBackendDescriptorType_t expected) const {
  require(type == expected, kBad, "a descriptor has type ", type, " instead of ", expected);
  require(finalized, CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "a descriptor is not finalized");
}

const Descriptor::Attribute &Descriptor::find(cudnnBackendAttributeName_t name) const {
  auto found = attributes.find(name);
  require(found != attributes.end(), kBad, "attribute ", name, " is not set");
  return found->second;
}

const Descriptor &Descriptor::linked(cudnnBackendAttributeName_t name,
                                     cudnnBackendDescriptorType_t expected) const {
  const Descriptor &other = find(name).descriptors.at(0);
  other.expect(expected);
  return other;
}

template <typename T>
void Descriptor::define(cudnnBackendAttributeName_t name, T value) {
  const auto *bytes = reinterpret_cast<const std::byte *>(&value);
  attributes[name].bytes.assign(bytes, bytes + sizeof(value));
}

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

/// Heuristics that find nothing still succeed.
void Descriptor::findEngines() {
  graph =
      linked(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR).graph;
  try {
    checkEngineSupports(*graph);
  } catch (const Rejection &rejection) {
    lastError() = rejection.reason;
    return;
  }
  Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR), config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  engine.finalized = config.finalized = true;
  engine.graph = config.graph = graph;
  engine.define(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, int64_t{0});
  config.define(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, workspaceBytesOf(*graph));
  config.define(CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED, int32_t{0});
  config.attributes[CUDNN_ATTR_ENGINECFG_ENGINE].descriptors = {engine};
  attributes[CUDNN_ATTR_ENGINEHEUR_RESULTS].descriptors = {config};
}

std::string &lastError() {
  thread_local std::string text;
  return text;
}

} // namespace gpipe::emulator::graphs
