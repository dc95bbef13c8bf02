#include "commands/Run.h"

#include "comm/Processes.h"
#include "formats/Error.h"
#include "formats/Shards.h"

#include <cstring>
#include <iostream>
#include <utility>

namespace gpipe::runtime {

const gpipe_pipeline &findPipeline(const gpipe_program &program, std::string_view command) {
  if (const gpipe_pipeline *found = tryFindPipeline(program, command))
    return *found;
  if (command == names::kGenerate)
    throw Error("to generate, compile the model with --generate");
  throw Error("this program can only infer; to ", command, ", compile the model with --loss");
}

void checkData(DataSet &data) {
  agreeOn("number of samples", concat(data.samples()));
  // Processes that see the same files divide the work. Copies must each be read.
  Processes *processes = Processes::current();
  bool isShared = processes && allAgree(data.origin());
  int part = isShared ? processes->world().rank() : 0;
  int parts = isShared ? processes->world().size() : 1;
  uint32_t checksum = 0;
  failTogether([&] {
    data.checkValues(part, parts);
    data.checkIndices(part, parts);
    checksum = processes && !isShared ? data.checksum() : 0;
  });
  agreeOn("data", concat("checksum ", std::hex, checksum));
}

Feed feedOf(DataSet &data) {
  return {.read = std::bind_front(&DataSet::read, &data),
          .checkReads = std::bind_front(&DataSet::checkUnchanged, &data),
          .extentsOf = std::bind_front(&DataSet::extentsOf, &data),
          .sampleIn = std::bind_front(&DataSet::sampleIn, &data)};
}

void withExecutor(const gpipe_program &program, const Pipelines &pipelines,
                  const CommonOptions &options, const std::function<void()> &openData,
                  const std::function<void(Executor &)> &takeSteps, StepCare care) {
  const gpipe_pipeline &pipeline = *pipelines.front();
  PlatformOptions choices = options.platform;
  choices.timesRoutines = !options.profile.empty();
  choices.timesWork = choices.timesRoutines || options.printsTimings || !options.trace.empty();

  std::unique_ptr<Platform> platform = openPlatform(pipelines, choices);
  openData();

  deferSignals(); // From here on, there are files to finish or to remove.
  Observers observers;
  std::optional<OutputFile> profileFile;
  if (!options.trace.empty())
    observers.trace.emplace(options.trace, pipeline);
  if (choices.timesWork)
    observers.profile.emplace(program, pipeline, *platform);
  if (choices.timesRoutines && isLeader())
    profileFile.emplace(options.profile);

  std::exception_ptr interruption;
  try {
    Session session{program,
                    pipeline,
                    *platform,
                    choices,
                    observers,
                    care.measuresGradients,
                    care.survivesBadData};
    Executor executor(session, pipelines);
    if (options.verbose)
      executor.printMethods(std::cerr);
    takeSteps(executor);
  } catch (const Interrupted &) {
    interruption = std::current_exception();
  }

  if (observers.trace)
    observers.trace->commit();
  if (profileFile) {
    profileFile->append(observers.profile->formatJson());
    profileFile->commit();
  }
  if (options.printsTimings && isLeader())
    std::cerr << observers.profile->formatTable();
  if (interruption)
    std::rethrow_exception(interruption);
}

void withRun(const gpipe_program &program, std::string_view command, const CommonOptions &options,
             const std::function<void(const Run &)> &takeSteps, StepCare care) {
  const gpipe_pipeline &pipeline = findPipeline(program, command);
  Pipelines pipelines{&pipeline};
  if (care.validates)
    pipelines.push_back(&findPipeline(program, names::kEval));
  std::unique_ptr<DataSet> data;
  withExecutor(
      program, pipelines, options,
      [&] { checkData(*(data = std::make_unique<DataSet>(openShards(options.data), pipeline))); },
      [&](Executor &executor) { takeSteps({pipeline, *data, executor}); }, care);
}

void LossSums::add(const gpipe_port &output, const std::byte *tensor) {
  std::string_view name = output.tensor.name;
  if (name != names::kLossSum && name != names::kLossCount && name != names::kCorrectSum)
    return;
  float value = 0;
  std::memcpy(&value, tensor, sizeof(value));
  if (name == names::kCorrectSum)
    correct = correct.value_or(0) + value;
  else
    (name == names::kLossSum ? sum : count) += value;
}

LossSums sumLosses(const Run &run) {
  LossSums sums;
  Feed feed = feedOf(run.data);
  feed.write = [&](int output, MicroBatch, const std::byte *tensor) {
    sums.add(run.pipeline.outputs.items[output], tensor);
  };
  run.executor.stream(run.pipeline, run.data.batchesInEpoch(), feed, [](int64_t) {});
  return sums;
}

} // namespace gpipe::runtime
