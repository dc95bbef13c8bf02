#include "commands/Validation.h"

#include "commands/WeightCopies.h"
#include "commands/Weights.h"
#include "formats/Shards.h"

namespace gpipe::runtime {

Validation::Validation(const gpipe_program &program, const PlatformOptions &options,
                       std::span<const fs::path> paths)
    : program(program), pipeline(findPipeline(program, names::kEval)), options(options),
      data(openShards(paths), pipeline), platform(openPlatform(pipeline, options)) {
  checkData(data);
}

LossSums Validation::evaluate(Stepper &stepper, Executor &training) {
  // What can fail in one process alone comes first, while all can still save.
  std::vector<LazyArray> trained = stepper.trainedWeights();
  std::optional<Scratch> scratch;
  failTogether([&] {
    for (const std::string &name : frozenWeightsOf(program))
      if (stepper.loadedWeights().contains(name))
        stepper.loadedWeights().typeOf(name); // Throws if its file has changed.
    scratch.emplace(totalBytes(trained));
  });
  ArrayFile weights =
      overlay(copyInto(*scratch, trained, "the trained weights"), stepper.loadedWeights());
  LossSums sums;
  training.whileClosed(weights, [&] {
    Observers none;
    Session session{program,
                    pipeline,
                    *platform,
                    options,
                    none,
                    /*measuresGradients=*/false,
                    /*survivesBadData=*/true};
    Executor executor(session);
    executor.load(weights);
    try {
      sums = sumLosses({pipeline, data, executor});
    } catch (const BadIndex &error) {
      throw SharedError("in the data of --validate, ", error.what());
    }
  });
  return sums;
}

} // namespace gpipe::runtime
