#include "cuda/routines/DnnGraph.h"

#include "core/Operands.h"

#include <algorithm>
#include <numeric>

namespace gpipe::runtime::cuda {
namespace {

std::vector<cudnnBackendDescriptor_t> handlesOf(const std::vector<Descriptor> &descriptors) {
  std::vector<cudnnBackendDescriptor_t> handles(descriptors.size());
  std::ranges::transform(descriptors, handles.begin(), &Descriptor::get);
  return handles;
}

/// An engine that compiles its kernel takes over half a second for each shape, and is no faster.
bool isAllowed(const Descriptor &engine, const EngineLimits &limits, bool autotunes) {
  auto forbids = [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !limits.tensorCores) ||
           (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC && !autotunes);
  };
  auto behaviors = engine.list<cudnnBackendBehaviorNote_t>(
      CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  return std::ranges::none_of(engine.list<cudnnBackendNumericalNote_t>(
                                  CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                  CUDNN_NUMERICAL_NOTE_TYPE_COUNT),
                              forbids) &&
         std::ranges::count(behaviors, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0;
}

/// Heuristics also offer engines that then refuse to make a plan, with any status.
std::optional<Routine> plan(cudnnHandle_t handle, const Descriptor &configuration, int buffers) {
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, std::vector{handle})
      .link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {configuration});
  if (cudnnBackendFinalize(plan.get()) != CUDNN_STATUS_SUCCESS)
    return std::nullopt;
  std::vector<int64_t> numbers(buffers);
  std::iota(numbers.begin(), numbers.end(), 0);
  auto run = [=](void *const *pointers, std::byte *workspace) {
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, numbers)
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
             std::vector<void *>(pointers, pointers + buffers))
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, std::vector<void *>{workspace})
        .finalize();
    check(cudnnBackendExecute(handle, plan.get(), pack.get()));
  };
  return Routine{
      run,
      static_cast<size_t>(
          plan.list<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64).at(0))};
}

} // namespace

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t made = nullptr;
  check(cudnnBackendCreateDescriptor(type, &made));
  handle = {made, cudnnBackendDestroyDescriptor};
}

Descriptor &Descriptor::link(cudnnBackendAttributeName_t name,
                             const std::vector<Descriptor> &others) {
  named.insert(named.end(), others.begin(), others.end());
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handlesOf(others));
}

Descriptor &Descriptor::finalize(Where where) {
  check(cudnnBackendFinalize(get()), where);
  return *this;
}

std::vector<Descriptor> Descriptor::linked(cudnnBackendAttributeName_t name,
                                           cudnnBackendDescriptorType_t type, int64_t most) const {
  std::vector<Descriptor> others;
  while (std::ssize(others) < most)
    others.emplace_back(type).named = {*this};
  check(cudnnBackendGetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &most,
                                 static_cast<void *>(handlesOf(others).data())));
  others.erase(others.begin() + std::min(most, std::ssize(others)), others.end());
  return others;
}

Descriptor describeImages(int buffer, gpipe_type type, const std::vector<int64_t> &sizes) {
  // The most that any engine asks for.
  constexpr int64_t kAlignment = 32, kFirstVirtual = 100;
  std::vector<int64_t> strides(sizes.size(), 1);
  int64_t elements = sizes[1];
  for (size_t axis = sizes.size(); axis-- > 0;)
    if (axis != 1)
      strides[axis] = std::exchange(elements, elements * sizes[axis]);
  if (!std::in_range<int>(elements))
    throw Unsupported("cuDNN needs tensors of fewer than 2^31 elements");
  cudnnDataType_t own = CUDNN_DATA_FLOAT;
  if (is16Bit(type))
    own = type == GPIPE_BF16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_HALF;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, std::vector{own})
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, {buffer < 0 ? kFirstVirtual - buffer : buffer})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {kAlignment})
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, std::vector<uint8_t>{buffer < 0})
      .finalize();
}

std::vector<Routine> findEngines(Libraries &libraries, const std::vector<Descriptor> &operations,
                                 int buffers, EngineLimits limits) {
  constexpr int64_t kMostRanked = 64;
  constexpr size_t kTimedEngines = 8;
  cudnnHandle_t handle = libraries.dnn();
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, std::vector{handle})
      .link(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)
      .finalize();
  std::vector<Routine> routines;
  // Mode A is quicker to ask, and picks worse for few channels.
  for (cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_B, CUDNN_HEUR_MODE_FALLBACK}) {
    Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristics.link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {graph})
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, std::vector{mode})
        .finalize();
    for (const Descriptor &configuration : heuristics.linked(
             CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMostRanked)) {
      Descriptor engine =
          configuration.linked(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
              .at(0);
      if (!isAllowed(engine, limits, libraries.options.autotune))
        continue;
      std::optional<Routine> routine = plan(handle, configuration, buffers);
      if (!routine || routine->workspaceBytes > limits.workspace)
        continue;
      routine->method =
          concat("cuDNN engine ",
                 engine.list<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64).at(0));
      routines.push_back(*routine);
      if (!libraries.options.autotune || routines.size() == kTimedEngines)
        return routines;
    }
    if (!routines.empty())
      break;
  }
  return routines;
}

} // namespace gpipe::runtime::cuda
