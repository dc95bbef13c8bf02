#include "Routines/ExampleLengths.h"

#include <cmath>

using namespace mlir;

namespace gpipe {

ExampleLengths::ExampleLengths(ModuleOp module) {
  auto lengths = nn::kExampleLengths.of(module);
  auto longest = nn::kSequenceLength.of(module);
  for (int64_t length : lengths &&longest ? lengths.asArrayRef() : ArrayRef<int64_t>())
    shares.push_back(std::min(static_cast<double>(std::max<int64_t>(length, 1)) /
                                  static_cast<double>(longest.getInt()),
                              1.0));
  if (shares.empty())
    shares.push_back(1);
}

double ExampleLengths::share(double power) const {
  double sum = 0;
  for (double own : shares)
    sum += std::pow(own, power);
  return sum / static_cast<double>(shares.size());
}

double ExampleLengths::shareOfWork(Operation *routine) const {
  auto library = dyn_cast<pipe::LibraryOp>(routine);
  if (auto attention = library ? dyn_cast<pipe::AttentionAttr>(library.getParameters()) : nullptr)
    return share(int{attention.getQueryRows() > 0} + int{attention.getKeyRows() > 0});
  pipe::BoundAttr bound = pipe::kBound.of(routine);
  return bound && bound.getExtent() != kChunkExtent && !isa<pipe::LoopOp>(routine) ? share() : 1;
}

double ExampleLengths::predictUs(Workload workload, Operation *routine,
                                 const Device &device) const {
  double own = shareOfWork(routine);
  auto *gemm = std::get_if<MatmulWork>(&workload);
  if (!gemm || own == 1)
    return own * gpipe::predictUs(workload, device);
  // A GEMM of few rows is bound by its weights.
  pipe::Cut cut = pipe::kBound.of(routine).getCut();
  int64_t &size = cut == pipe::Cut::Batch ? gemm->batch : (cut == pipe::Cut::M ? gemm->m : gemm->k);
  size = std::min<int64_t>(size, std::llround(own * static_cast<double>(size)) + kRowQuantum / 2);
  return gpipe::predictUs(workload, device);
}

double ExampleLengths::stepsOf(pipe::LoopOp loop, pipe::ProgramOp program) const {
  double steps = loop.getStepCount();
  if (!pipe::kBound.isOn(loop) || loop.getSteps().getChunk() > 1)
    return pipe::kBound.isOn(loop) ? steps * share() : steps;
  // It runs for as long as its micro-batch's longest sample.
  double sum = 0, groups = 0;
  for (ArrayRef<double> rest = shares; !rest.empty(); ++groups) {
    ArrayRef<double> group = rest.take_front(program.getMicroBatchSize());
    sum += *llvm::max_element(group);
    rest = rest.drop_front(group.size());
  }
  return steps * sum / groups;
}

} // namespace gpipe
