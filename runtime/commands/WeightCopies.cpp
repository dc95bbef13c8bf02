#include "commands/WeightCopies.h"

#include "commands/Weights.h"
#include "formats/Pages.h"

namespace gpipe::runtime {

static uint64_t totalBytes(const std::vector<LazyArray> &tensors) {
  uint64_t total = 0;
  for (const LazyArray &tensor : tensors)
    total += tensor.type.byteCount();
  return total;
}

/// `scratch` has room for their `totalBytes`. Errors call the result `name`.
static ArrayFile copyInto(Scratch &scratch, const std::vector<LazyArray> &tensors,
                          const fs::path &name) {
  uint64_t offset = 0;
  for (const LazyArray &tensor : tensors)
    forEachSlab(tensor.fetch(), [&](std::span<const std::byte> slab) {
      scratch.writeAt(std::exchange(offset, offset + slab.size()), slab);
    });
  ArrayFile::Loaders loaders;
  Bytes rest = scratch.contents();
  for (const LazyArray &tensor : tensors) {
    uint64_t size = tensor.type.byteCount();
    loaders[tensor.name] = [array = Array{tensor.type, rest.slice(0, size)}] { return array; };
    rest = rest.slice(size, rest.size() - size);
  }
  return {name, std::move(loaders)};
}

ArrayFile owningSavedWeights(const gpipe_program &program, const ArrayFile &weights,
                             const fs::path &folder) {
  std::vector<LazyArray> frozen = frozenWeightsToSave(program, weights);
  Scratch scratch(totalBytes(frozen), folder);
  return overlay(copyInto(scratch, frozen, weights.path()), weights);
}

} // namespace gpipe::runtime
