#include "cuda/attention/Frontend.h"

#ifndef GPIPE_HAS_CUDNN_FRONTEND

namespace gpipe::runtime::cuda {

GraphPlan planGraph(cudnnHandle_t, const GraphRequest &) {
  throw Unsupported("the runtime was built without cudnn-frontend or NVRTC's header");
}

} // namespace gpipe::runtime::cuda

#else

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

// Only its experimental engines call these, and no program asks for those. So none must link them.
#pragma weak cudaGetDriverEntryPointByVersion
#pragma weak cudaKernelSetAttributeForDevice
#pragma weak cudaLibraryGetKernel
#pragma weak cudaLibraryLoadData
#pragma weak cudaLibraryUnload
#pragma weak nvrtcCompileProgram
#pragma weak nvrtcCreateProgram
#pragma weak nvrtcDestroyProgram
#pragma weak nvrtcGetCUBIN
#pragma weak nvrtcGetCUBINSize
#pragma weak nvrtcGetPTX
#pragma weak nvrtcGetPTXSize
#pragma weak nvrtcGetProgramLog
#pragma weak nvrtcGetProgramLogSize

namespace gpipe::runtime::cuda {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

class GraphBuilder {
public:
  GraphBuilder(fe::graph::Graph &graph, const GraphRequest &request)
      : graph(graph), request(request) {}

  void addPass() {
    graph.set_io_data_type(request.bfloat16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (has(Role::OutputGrad))
      addBackward();
    else
      addForward();
  }

private:
  void addForward() {
    auto options = makeOptions<fe::graph::SDPA_attributes>();
    options.set_generate_stats(has(Role::Statistics));
    auto [output, statistics] = graph.sdpa(input(Role::Q), input(Role::K), input(Role::V), options);
    describe(*output, Role::Output).set_output(true);
    if (has(Role::Statistics))
      describe(*statistics, Role::Statistics).set_output(true);
  }

  void addBackward() {
    auto options = makeOptions<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(request.deterministic);
    auto [qGrad, kGrad, vGrad] =
        graph.sdpa_backward(input(Role::Q), input(Role::K), input(Role::V), input(Role::Output),
                            input(Role::OutputGrad), input(Role::Statistics), options);
    describe(*qGrad, Role::QGrad).set_output(true);
    describe(*kGrad, Role::KGrad).set_output(true);
    describe(*vGrad, Role::VGrad).set_output(true);
  }

  template <typename Options>
  Options makeOptions() {
    Options options;
    options.set_name("attention").set_attn_scale(request.scale).set_causal_mask(request.causal);
    if (has(Role::Bias))
      options.set_bias(input(Role::Bias));
    if (has(Role::KeyCounts))
      options.set_padding_mask(true)
          .set_seq_len_q(input(Role::QueryCounts))
          .set_seq_len_kv(input(Role::KeyCounts));
    return options;
  }

  bool has(Role role) const { return request.tensors.contains(role); }

  Tensor input(Role role) {
    fe::graph::Tensor_attributes tensor;
    return graph.tensor(describe(tensor, role));
  }

  fe::graph::Tensor_attributes &describe(fe::graph::Tensor_attributes &tensor, Role role) const {
    const auto &[sizes, strides] = request.tensors.at(role);
    if (role == Role::Statistics)
      tensor.set_data_type(fe::DataType_t::FLOAT);
    if (role == Role::QueryCounts || role == Role::KeyCounts)
      tensor.set_data_type(fe::DataType_t::INT32);
    return tensor.set_uid(static_cast<int64_t>(role))
        .set_name(concat("tensor ", static_cast<int>(role)))
        .set_dim({sizes.begin(), sizes.end()})
        .set_stride({strides.begin(), strides.end()});
  }

  fe::graph::Graph &graph;
  const GraphRequest &request;
};

/// The first line of what cuDNN says: it goes on to list each engine's objection.
void require(fe::error_t status) {
  if (status.is_bad())
    throw Unsupported("cuDNN says: ", status.err_msg.substr(0, status.err_msg.find('\n')));
}

} // namespace

GraphPlan planGraph(cudnnHandle_t handle, const GraphRequest &request) {
  auto graph = std::make_shared<fe::graph::Graph>();
  GraphBuilder(*graph, request).addPass();
  try {
    require(graph->validate());
    require(graph->build_operation_graph(handle));
    if (fe::error_t status = graph->create_execution_plans({fe::HeurMode_t::A}); status.is_bad())
      throw Unsupported(status.err_msg.find("PREREQUISITE_MISSING") == std::string::npos
                            ? "cuDNN finds no engine"
                            : "cuDNN cannot load NVRTC or the driver, to compile its kernels");
    graph->deselect_workspace_greater_than(
        static_cast<int64_t>(std::min<size_t>(request.workspaceLimit, INT64_MAX)));
    if (graph->check_support().is_bad())
      throw TooLarge("cuDNN needs more workspace than the limit");
    require(graph->build_plans(fe::BuildPlanPolicy_t::HEURISTICS_CHOICE));
  } catch (const fe::cudnnException &error) {
    throw Unsupported("cuDNN says: ", error.what());
  }

  // The frontend adds to what the engine asked for.
  GraphPlan plan{.workspaceBytes = static_cast<size_t>(graph->get_workspace_size())};
  if (plan.workspaceBytes > request.workspaceLimit)
    throw TooLarge("cuDNN needs more workspace than the limit");
  require(graph->get_plan_name(plan.engine));
  plan.execute = [graph, handle](const std::map<Role, void *> &pointers, void *workspace) {
    std::unordered_map<int64_t, void *> byNumber;
    for (auto [role, pointer] : pointers)
      byNumber[static_cast<int64_t>(role)] = pointer;
    if (fe::error_t status = graph->execute(handle, byNumber, workspace); status.is_bad())
      throw Error("cuDNN's fused attention failed: ", status.get_message());
  };
  return plan;
}

} // namespace gpipe::runtime::cuda

#endif
