#include "Codegen/Host/Loops.h"

#include "Codegen/Host/CText.h"
#include "Routines/FusedLaunches.h"
#include "Routines/LoopScratch.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace gpipe {

std::string describeLoop(pipe::LoopOp loop) {
  LoopScratch scratch(loop);
  auto arguments = loop.getBody()->getArguments();
  OperandRange yielded = loop.getYielded();
  auto sliceOf = [&](size_t buffer, Value value) {
    return formatv("{{{0}, {1}, {2}}", buffer, scratch.offsets.at(value), nn::bytesOf(value)).str();
  };
  auto placeOf = [&](Value value) -> std::string {
    if (scratch.offsets.contains(value))
      return formatv("{{-1, {0}}", scratch.offsets.at(value));
    auto argument = dyn_cast<BlockArgument>(value);
    return formatv("{{{0}}",
                   argument ? argument.getArgNumber()
                            : arguments.size() + (llvm::find(yielded, value) - yielded.begin()));
  };

  std::vector<std::string> calls, stepped, stacked, carries;
  SmallVector<int64_t> totals;
  for (auto launch : loop.getOps<pipe::LaunchOp>())
    calls.push_back(formatv("{{{0}, {1}}", launch.getRoutine(),
                            cList("gpipe_place", llvm::map_to_vector(buffersOf(launch), placeOf))));
  for (BlockArgument step : arguments.take_front(loop.getStepped()))
    stepped.push_back(sliceOf(step.getArgNumber(), step));
  for (auto [number, value] : llvm::enumerate(yielded)) {
    size_t buffer = arguments.size() + number, first = loop.getStepped() + number;
    if (std::cmp_less(number, loop.getCarried()))
      carries.push_back(formatv("{{{0}, {1}, {2}}", sliceOf(buffer, arguments[first]), first,
                                scratch.offsets.at(value)));
    else if (std::cmp_less(number, loop.getCarried() + loop.getStacked()))
      stacked.push_back(sliceOf(buffer, value));
    else if (!loop.getAccumulates() || number + 1 < yielded.size())
      totals.push_back(static_cast<int64_t>(buffer));
  }
  nn::LoopAttr steps = loop.getSteps();
  return formatv(
      "GPIPE_LOOP, .loop = {{.length = {0}, .chunk = {1}, .reverse = {2}, .scratch_bytes = {3},\n"
      " .calls = {4},\n .stepped = {5},\n .stacked = {6},\n .carries = {7},\n .totals = {8}{9}}",
      steps.getLength(), steps.getChunk(), int{steps.getReverse()}, scratch.bytes,
      cList("gpipe_call", calls), cList("gpipe_slice", stepped), cList("gpipe_slice", stacked),
      cList("gpipe_carry", carries), cList(totals),
      steps.getExperts() > 0 ? formatv(", .experts = {0}", steps.getExperts()).str() : "");
}

} // namespace gpipe
