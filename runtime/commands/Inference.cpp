// The commands that change no weights.

#include "comm/Processes.h"
#include "commands/Run.h"
#include "commands/StepLog.h"
#include "commands/Weights.h"
#include "formats/Error.h"
#include "formats/Npy.h"
#include "formats/Zip.h"

#include <cmath>
#include <iostream>

namespace gpipe::runtime {
namespace {

Bytes asDeclared(const gpipe_port &port, std::span<const std::byte> piece) {
  ElementType from = typeOf(port.tensor).element, to = declaredTypeOf(port);
  Array array{{from, {std::ssize(piece) / from.bytes}}, {nullptr, piece}};
  if (from.bytes == to.bytes)
    return array.bytes;
  return (to.isFloat() ? roundFloats(array, to) : convert(array, to)).bytes;
}

/// Writes each micro-batch's outputs to their places in an .npz file.
class OutputArchive {
public:
  OutputArchive(const fs::path &path, const Run &run) : archive(path), run(run) {
    for (const gpipe_port &port : items(run.pipeline.outputs)) {
      ArrayType type = layouts.emplace_back(port, run.pipeline).typeFor(run.data.samples());
      type.element = declaredTypeOf(port);
      std::string header = npyHeader(type);
      size_t member =
          archive.add(concat(port.tensor.name, ".npy"), header.size() + type.byteCount());
      archive.write(member, 0, std::as_bytes(std::span(header)));
      headerBytes.push_back(header.size());
    }
  }

  void write(int output, MicroBatch microBatch, const std::byte *tensor) {
    const PortStrides &layout = layouts[output];
    auto put = [&](size_t from, size_t to, size_t bytes) {
      size_t elements = to / layout.port.tensor.element_bytes;
      Bytes piece = asDeclared(layout.port, {tensor + from, bytes});
      std::scoped_lock lock(mutex);
      archive.write(output, headerBytes[output] + elements * declaredTypeOf(layout.port).bytes,
                    piece.span);
    };
    run.data.forEachOutputPiece(layout, microBatch, put);
  }

  void commit() { archive.commit(); }

private:
  ZipWriter archive;
  const Run &run;
  std::vector<PortStrides> layouts;
  std::vector<size_t> headerBytes;
  std::mutex mutex;
};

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
    Feed feed = feedOf(run.data);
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
