#include "emulator/graphs/Graph.h"

#include <algorithm>
#include <set>

namespace gpipe::emulator::graphs {
namespace {

void requireShape(bool condition, const char *what) {
  require(condition, CUDNN_STATUS_BAD_PARAM, "the shapes of ", what, " do not fit");
}

/// A factor may have one head for each group of the result's.
bool feedsBatch(const Tensor &factor, const Tensor &result) {
  return (factor.sizes[0] == 1 || factor.sizes[0] == result.sizes[0]) &&
         result.sizes[1] % factor.sizes[1] == 0;
}

bool broadcastsTo(const Tensor &from, const Tensor &to) {
  return std::ranges::equal(from.sizes, to.sizes,
                            [](int64_t size, int64_t full) { return size == 1 || size == full; });
}

} // namespace

int64_t Tensor::span() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    last += (sizes[axis] - 1) * strides[axis];
  return last + 1;
}

int64_t Tensor::elementBytes() const { return has16Bits() ? 2 : 4; }

void checkShapes(const Operation &operation) {
  const std::vector<Tensor> &in = operation.inputs;
  const Tensor &out = operation.outputs[0];
  switch (operation.kind) {
  case Kind::Matmul:
    return requireShape(feedsBatch(in[0], out) && feedsBatch(in[1], out) &&
                            in[0].sizes[2] == out.sizes[2] && in[0].sizes[3] == in[1].sizes[2] &&
                            in[1].sizes[3] == out.sizes[3],
                        "a matmul");
  case Kind::Pointwise:
    for (const Tensor &input : in)
      requireShape(broadcastsTo(input, out), "a pointwise operation");
    return;
  case Kind::Reduction:
    return requireShape(std::ranges::equal(in[0].sizes, out.sizes,
                                           [](int64_t from, int64_t to) { return from % to == 0; }),
                        "a reduction");
  case Kind::Reshape:
    return requireShape(in[0].elements() == out.elements() && in[0].span() == out.span(),
                        "a reshape");
  case Kind::Convolution:
    return requireShape(operation.convolution.hasFittingShapes(), "a convolution");
  case Kind::Attention:
    return requireShape(feedsBatch(in[0], out) && feedsBatch(in[1], out) &&
                            feedsBatch(in[2], out) && in[0].sizes[2] == out.sizes[2] &&
                            in[0].sizes[3] == in[1].sizes[3] && in[1].sizes[2] == in[2].sizes[2] &&
                            in[2].sizes[3] == out.sizes[3],
                        "attention");
  }
}

Graph::Graph(std::vector<Operation> unsorted) {
  std::set<int64_t> pending, listed;
  for (const Operation &operation : unsorted)
    for (const Tensor &output : operation.outputs) {
      require(pending.insert(output.id).second, CUDNN_STATUS_BAD_PARAM,
              "two operations write tensor ", output.id);
      listed.insert(output.id);
      if (!output.isVirtual)
        written.push_back(output);
    }

  auto noteInput = [&](const Tensor &input) {
    if (!listed.insert(input.id).second)
      return;
    require(!input.isVirtual, CUDNN_STATUS_BAD_PARAM, "nothing writes virtual tensor ", input.id);
    read.push_back(input);
  };
  while (!unsorted.empty()) {
    auto next = std::ranges::find_if(unsorted, [&](const Operation &operation) {
      return std::ranges::none_of(operation.inputs,
                                  [&](const Tensor &input) { return pending.contains(input.id); });
    });
    require(next != unsorted.end(), CUDNN_STATUS_BAD_PARAM, "the operations form a cycle");
    std::ranges::for_each(next->inputs, noteInput);
    for (const auto &override : next->overrides)
      noteInput(override.second);
    for (const Tensor &output : next->outputs)
      pending.erase(output.id);
    operations.push_back(std::move(*next));
    unsorted.erase(next);
  }
}

} // namespace gpipe::emulator::graphs
