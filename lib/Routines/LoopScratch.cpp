#include "Routines/LoopScratch.h"

#include "Support/Offsets.h"

using namespace mlir;

namespace gpipe {

LoopScratch::LoopScratch(pipe::LoopOp loop) {
  DenseMap<Operation *, int64_t> positions;
  for (Operation &op : *loop.getBody())
    positions.try_emplace(&op, positions.size());
  SmallVector<Value> values(
      loop.getBody()->getArguments().take_front(loop.getStepped() + loop.getCarried()));
  std::vector<Lifetime> lifetimes;
  for (Value argument : values)
    lifetimes.push_back({nn::bytesOf(argument), 0, positions.size()});
  for (auto launch : loop.getOps<pipe::LaunchOp>())
    for (Value result : launch.getResults()) {
      if (pipe::isAccumulated(result))
        continue;
      values.push_back(result);
      Lifetime &life = lifetimes.emplace_back(
          Lifetime{nn::bytesOf(result), positions[launch], positions[launch]});
      for (Operation *user : result.getUsers())
        life.last = std::max(life.last, positions[user]);
    }
  Offsets placed = assignOffsets(lifetimes);
  for (auto [value, offset] : llvm::zip_equal(values, placed.offsets))
    offsets[value] = offset;
  bytes = alignBuffer(placed.bytes);
}

pipe::Routine routineInLoop(pipe::LaunchOp launch) {
  return SymbolTable::lookupNearestSymbolFrom<pipe::Routine>(launch, launch.getRoutineAttr());
}

} // namespace gpipe
