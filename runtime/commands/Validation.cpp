#include "commands/Validation.h"

#include "formats/Shards.h"

namespace gpipe::runtime {

Validation::Validation(const gpipe_program &program, Executor &executor,
                       std::span<const fs::path> paths)
    : pipeline(findPipeline(program, names::kEval)), data(openShards(paths), pipeline),
      executor(executor) {
  checkData(data);
  executor.open(pipeline);
}

LossSums Validation::evaluate() try {
  return sumLosses({pipeline, data, executor});
} catch (const BadIndex &error) {
  throw SharedError("in the data of --validate, ", error.what());
}

} // namespace gpipe::runtime
