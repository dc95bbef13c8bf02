#include "Fusion/LoopBuilder.h"

#include "nn/Loops.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace gpipe {
namespace {

/// Null unless the step's sum over the micro-batches is all that reads the total.
nn::AccumulateOp accumulatorOf(nn::TotalOp total) {
  SmallVector<OpOperand *> readers = nn::readersOf(total);
  if (readers.size() != 1 || layoutOf(readers[0]->get()) != Layout::contiguous(nn::sizeOf(total)))
    return {};
  return dyn_cast<nn::AccumulateOp>(readers[0]->getOwner());
}

template <typename Op>
SmallVector<Op> edgesIn(ArrayRef<OpCluster> clusters) {
  SmallVector<Op> edges;
  for (const OpCluster &cluster : clusters)
    if (auto edge = dyn_cast<Op>(cluster.ops.back()))
      edges.push_back(edge);
  return edges;
}

} // namespace

BuiltRoutine buildLoop(ArrayRef<OpCluster> clusters, nn::LoopAttr loop, RoutineTable &routines) {
  auto steps = edgesIn<nn::StepOp>(clusters);
  auto advances = edgesIn<nn::AdvanceOp>(clusters);
  auto stacks = edgesIn<nn::StackOp>(clusters);
  auto totals = edgesIn<nn::TotalOp>(clusters);
  // A launch has one accumulator, which is its last result. The largest gains most from being that.
  std::ranges::stable_sort(totals, {},
                           [](nn::TotalOp x) { return accumulatorOf(x) ? nn::sizeOf(x) : 0; });
  nn::AccumulateOp accumulator = totals.empty() ? nullptr : accumulatorOf(totals.back());

  OpBuilder b(loop.getContext());
  auto unnumbered = nn::LoopAttr::get(b.getContext(), 0, loop.getLength(), loop.getChunk(),
                                      loop.getReverse(), loop.getExtent(), loop.getExperts());
  auto op = b.create<pipe::LoopOp>(b.getUnknownLoc(), "loop", unnumbered, steps.size(),
                                   advances.size(), stacks.size(), accumulator != nullptr);
  BuiltRoutine built{op.getOperation()};
  Block *body = b.createBlock(&op.getBodyRegion());
  IRMapping buffers;
  auto addArgument = [&](Value inside, Value outside) {
    buffers.map(inside, body->addArgument(nn::storedTypeOf(inside), b.getUnknownLoc()));
    built.inputs.push_back(nn::viewedTensor(outside));
  };
  auto bufferOf = [&](Value value) {
    if (Value tensor = nn::viewedTensor(value); !buffers.contains(tensor))
      addArgument(tensor, tensor);
    return buffers.lookup(nn::viewedTensor(value));
  };
  for (nn::StepOp step : steps)
    addArgument(step, step.getInput());
  for (nn::AdvanceOp advance : advances)
    addArgument(nn::carryOf(advance), nn::carryOf(advance).getInput());
  for (const OpCluster &cluster : clusters) {
    if (isa<nn::LoopEdge>(cluster.ops.back()) && !isa<nn::TotalOp>(cluster.ops.back()))
      continue;
    BuiltRoutine own = buildRoutine(cluster);
    SmallVector<Value> results = own.results;
    buffers.map(results,
                routines.launch(b, b.getUnknownLoc(), nn::Phase::Forward, std::move(own), bufferOf)
                    .getResults());
  }

  SmallVector<Value> yielded;
  auto addResult = [&](Value outside, Value inside) {
    built.results.push_back(outside);
    yielded.push_back(bufferOf(inside));
  };
  for (nn::AdvanceOp advance : advances)
    addResult(advance, advance.getNext());
  for (nn::StackOp stack : stacks)
    addResult(stack, stack.getInput());
  for (nn::TotalOp total : totals)
    addResult(accumulator && total == totals.back() ? accumulator.getResult() : total.getResult(),
              total);
  b.create<pipe::YieldOp>(b.getUnknownLoc(), yielded);
  return built;
}

} // namespace gpipe
