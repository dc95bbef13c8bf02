#include "Plan/GrowCaches.h"

#include "pipe/LibraryCalls.h"

using namespace mlir;

namespace gpipe {

static bool isPaged(pipe::LaunchOp launch, const SymbolTable &symbols) {
  return pipe::cacheOf(launch, symbols) &&
         pipe::functionOf(callOf(symbols.lookup<pipe::LibraryOp>(launch.getRoutine()))) ==
             GPIPE_CACHED_ATTENTION;
}

std::vector<CacheBytes> cacheBytesOf(pipe::ProgramOp program) {
  SymbolTable symbols(program->getParentOp());
  std::vector<CacheBytes> bytes(program.getStageCount());
  for (auto fragment : program.getOps<pipe::FragmentOp>())
    for (auto launch : fragment.getOps<pipe::LaunchOp>())
      if (pipe::UseOp cache = pipe::cacheOf(launch, symbols)) {
        bytes[fragment.getRank()].all += nn::bytesOf(cache);
        bytes[fragment.getRank()].paged += isPaged(launch, symbols) ? nn::bytesOf(cache) : 0;
      }
  return bytes;
}

std::vector<int64_t> peakBytesBesideStore(pipe::ProgramOp program) {
  std::vector<int64_t> peaks;
  pipe::ProgramOp main = pipe::mainProgramOf(program->getParentOfType<ModuleOp>());
  for (auto [own, owner] :
       llvm::zip_equal(program.getOps<pipe::RankOp>(), main.getOps<pipe::RankOp>()))
    peaks.push_back(owner.getPeakBytes() - owner.getTransientBytes() + own.getTransientBytes());
  return peaks;
}

void growCaches(pipe::ProgramOp program, pipe::ProgramOp allocated, ArrayRef<int64_t> caps) {
  nn::GenerationAttr generation = nn::kGeneration.of(program);
  int64_t planned = generation.getPages(),
          pages = generation.getSlots() * pagesFor(generation.getLength());
  for (auto [caches, peak, cap] :
       llvm::zip_equal(cacheBytesOf(allocated), peakBytesBesideStore(allocated), caps))
    if (caches.paged > 0)
      pages =
          std::min(pages, planned + std::max<int64_t>(cap - peak, 0) / (caches.paged / planned));

  nn::kGeneration.set(program, nn::GenerationAttr::get(program.getContext(), generation.getLength(),
                                                       generation.getSlots(), pages,
                                                       generation.getPrompt()));
  SymbolTable symbols(program->getParentOp());
  for (auto launch : program.getOps<pipe::LaunchOp>()) {
    if (!isPaged(launch, symbols))
      continue;
    pipe::UseOp cache = pipe::cacheOf(launch, symbols);
    RankedTensorType type = nn::typeOf(cache).clone({pages, nn::shapeOf(cache).back()});
    cache.getResult().setType(type);
    cache.lookUp(symbols).setType(type);
  }
}

} // namespace gpipe
