#include "emulator/graphs/Descriptor.h"

#include "emulator/graphs/Engine.h"
#include "emulator/graphs/Fields.h"
#include "emulator/graphs/Interpreter.h"

#include <algorithm>

namespace gpipe::emulator::graphs {
namespace {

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
  case CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR:
    checkSlide();
    break;
  case CUDNN_BACKEND_MATMUL_DESCRIPTOR:
    require(scalar<cudnnDataType_t>(CUDNN_ATTR_MATMUL_COMP_TYPE) == CUDNN_DATA_FLOAT, kLacking,
            "only matmuls that sum in float32 are emulated");
    break;
  case CUDNN_BACKEND_POINTWISE_DESCRIPTOR:
    require(isInterpreted(scalar<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE)), kLacking,
            "this pointwise mode is not emulated");
    require(scalar<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE) != CUDNN_POINTWISE_RELU_FWD ||
                scalar<cudnnNanPropagation_t>(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION,
                                              CUDNN_NOT_PROPAGATE_NAN) == CUDNN_PROPAGATE_NAN,
            kLacking, "a ReLU that may lose a NaN is not emulated");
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
  case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: {
    const Descriptor &config =
        linked(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    graph = config.graph;
    engine = config.engine;
    require(engine.plans, kLacking, "this engine makes no plan");
    define(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, engine.workspaceBytes);
    break;
  }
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
  std::ranges::copy_n(bytes, sizeof(value), std::back_inserter(attributes[name].bytes));
}

/// Heuristics that find nothing still succeed.
void Descriptor::findEngines() {
  graph =
      linked(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR).graph;
  std::vector<Engine> engines;
  try {
    engines = enginesFor(*graph);
  } catch (const Rejection &rejection) {
    lastError() = rejection.reason;
  }
  for (const Engine &offered : engines) {
    Descriptor own(CUDNN_BACKEND_ENGINE_DESCRIPTOR), config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    own.finalized = config.finalized = true;
    own.graph = config.graph = graph;
    config.engine = offered;
    own.define(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, offered.number);
    for (cudnnBackendNumericalNote_t note : offered.notes)
      own.define(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, note);
    config.define(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, offered.workspaceBytes);
    config.define(CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED, int32_t{0});
    config.attributes[CUDNN_ATTR_ENGINECFG_ENGINE].descriptors = {own};
    attributes[CUDNN_ATTR_ENGINEHEUR_RESULTS].descriptors.push_back(config);
  }
}

std::string &lastError() {
  thread_local std::string text;
  return text;
}

} // namespace gpipe::emulator::graphs
