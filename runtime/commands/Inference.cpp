// The commands that change no weights.

#include "comm/Processes.h"
#include "commands/OutputArchive.h"
#include "commands/StepLog.h"
#include "commands/Weights.h"
#include "formats/Error.h"

#include <cmath>
#include <iostream>

namespace gpipe::runtime {
namespace {

void printPorts(const char *title, std::span<const gpipe_port> ports) {
  for (const gpipe_port &port : ports) {
    if (port.source != GPIPE_DATA)
      continue;
    std::cout << "  " << title << " " << quote(port.tensor.name) << ": "
              << declaredTypeOf(port).name() << formatPortShape(port)
              << (port.fallback == GPIPE_REQUIRED ? "" : ", if the data has it") << "\n";
  }
}

} // namespace

void infer(const gpipe_program &program, const CommonOptions &options, const fs::path &output) {
  withRun(program, names::kInfer, options, [&](const Run &run) {
    std::optional<OutputArchive> archive;
    if (isLeader())
      archive.emplace(output, run);
    run.executor.load(weightsFrom(program, options.weights, options.ownWeights));
    StepLog log(options.log);
    Feed feed = feedWithKeys(run.pipeline, run.data, run.seed);
    feed.write = [&](int port, MicroBatch microBatch, const std::byte *tensor) {
      archive->write(port, microBatch, tensor);
    };
    run.executor.stream(run.pipeline, run.data.batchesInEpoch(), feed,
                        [&](int64_t batch) { log.record(batch + 1, log.lap()); });
    if (archive)
      archive->commit();
  });
}

void evaluate(const gpipe_program &program, const CommonOptions &options) {
  withRun(program, names::kEval, options, [&](const Run &run) {
    run.executor.load(weightsFrom(program, options.weights, options.ownWeights));
    LossSums sums = sumLosses(run);
    float loss = sums.mean();
    if (!std::isfinite(loss))
      throw Error("the loss is ", loss, "; look for NaN or infinity in the data and the weights");
    if (!isLeader())
      return;
    std::cout << "{\"loss\": " << formatExactly(loss) << ", \"samples\": " << run.data.samples()
              << (sums.correct ? ", \"accuracy\": " + formatExactly(sums.accuracy()) : "") << "}\n";
    flushOutput(std::cout);
  });
}

void printInfo(const gpipe_program &program, const CommonOptions &options) {
  if (!isLeader())
    return;
  if (!options.trace.empty())
    Trace(options.trace, {}).commit();
  std::cout << program.description;
  for (const gpipe_pipeline &pipeline : items(program.pipelines)) {
    std::cout << "\n" << pipeline.name << "\n";
    if (generates(pipeline))
      std::cout << "  reads " << quote(pipeline.generation.prompt) << ": int64[samples, up to "
                << pipeline.generation.context << "]\n";
    printPorts("reads", items(pipeline.inputs));
    if (pipeline.name == names::kInfer)
      printPorts("writes", items(pipeline.outputs));
  }
}

} // namespace gpipe::runtime
