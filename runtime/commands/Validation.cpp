#include "commands/Validation.h"

#include "commands/Weights.h"
#include "formats/Scratch.h"
#include "formats/Shards.h"

namespace gpipe::runtime {

/// A copy that outlives the ranks.
static ArrayFile copyOut(const std::vector<LazyArray> &tensors) {
  std::vector<uint64_t> offsets{0};
  for (const LazyArray &tensor : tensors)
    offsets.push_back(offsets.back() + tensor.type.byteCount());
  Scratch scratch(offsets.back());
  for (size_t index = 0; index < tensors.size(); ++index)
    scratch.writeAt(offsets[index], tensors[index].fetch().span);
  Bytes all = scratch.contents();
  ArrayFile::Loaders loaders;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const ArrayType &type = tensors[index].type;
    loaders[tensors[index].name] =
        [array = Array{type, all.slice(offsets[index], type.byteCount())}] { return array; };
  }
  return {"the trained weights", std::move(loaders)};
}

Validation::Validation(const gpipe_program &program, const PlatformOptions &options,
                       std::span<const fs::path> paths)
    : program(program), pipeline(findPipeline(program, "eval")), options(options),
      data(openShards(paths), pipeline), platform(openPlatform(worldSize(pipeline), options)) {
  checkData(data);
}

LossSums Validation::evaluate(Stepper &stepper, Executor &training) {
  ArrayFile weights = overlay(copyOut(stepper.trainedWeights()), stepper.loadedWeights());
  LossSums sums;
  training.whileClosed(weights, [&] {
    Observers none;
    Session session{program, pipeline, *platform, options, none, /*measuresGradients=*/false};
    Executor executor(session);
    executor.load(weights);
    sums = sumLosses({pipeline, data, executor});
  });
  return sums;
}

} // namespace gpipe::runtime
