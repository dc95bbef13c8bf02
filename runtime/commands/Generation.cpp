// The command that generates.

#include "comm/Processes.h"
#include "commands/Run.h"
#include "commands/StepLog.h"
#include "commands/Weights.h"
#include "formats/Npy.h"
#include "formats/Shards.h"
#include "formats/Zip.h"
#include "generation/Generator.h"
#include "generation/Prompts.h"

namespace gpipe::runtime {
namespace {

/// Writes each request's row of an .npz file once that has ended.
class TokenArchive {
public:
  TokenArchive(const fs::path &path, int64_t samples, int64_t width) : archive(path), width(width) {
    ArrayType type{{'i', sizeof(int64_t)}, {samples, width}};
    std::string header = npyHeader(type);
    member = archive.add(concat(names::kNewTokens, ".npy"), header.size() + type.byteCount());
    archive.write(member, 0, std::as_bytes(std::span(header)));
    headerBytes = header.size();
  }

  void add(const NewToken &token) {
    std::vector<int64_t> &row = rows[token.request];
    row.push_back(token.token);
    if (token.ending == Ending::None)
      return;
    row.resize(width, -1);
    archive.write(member, headerBytes + token.request * width * sizeof(int64_t),
                  std::as_bytes(std::span(row)));
    rows.erase(token.request);
  }

  void commit() { archive.commit(); }

private:
  ZipWriter archive;
  int64_t width;
  size_t member, headerBytes;
  std::map<int64_t, std::vector<int64_t>> rows;
};

/// Calls `take` with each new token. Requests are made only shortly before they start.
void serveAll(std::deque<Prompts> &shards, const SamplingOptions &options,
              const gpipe_pipeline &pipeline, Executor &executor, StepLog &log,
              const std::function<void(const NewToken &)> &take) {
  // The pipeline drains between two runs, so each is long.
  constexpr size_t kQueuedForSlot = 4, kTokensForSlot = 64;
  size_t slots = pipeline.generation.slots * replicasOf(pipeline);
  Generator generator(pipeline);
  generator.observer = [&, number = int64_t{0}](std::span<const GenerationStep> steps) mutable {
    size_t rows = 0, tokens = 0;
    for (const GenerationStep &step : steps) {
      rows += step.tokens.size();
      tokens += step.newTokens.size();
    }
    log.record(++number, log.lap(), concat(", \"rows\": ", rows, ", \"tokens\": ", tokens));
  };
  auto runDownTo = [&](size_t requests) {
    while (generator.unfinished() > requests) {
      generator.run(executor, kTokensForSlot * slots);
      std::ranges::for_each(std::exchange(generator.tokens, {}), take);
    }
  };
  int64_t place = 0;
  for (Prompts &shard : shards)
    for (int64_t sample = 0; sample < shard.samples(); ++sample) {
      failTogether([&] { generator.submit(shard.requestFor(sample, options, place++)); });
      runDownTo(kQueuedForSlot * slots);
    }
  runDownTo(0);
}

} // namespace

void generate(const gpipe_program &program, const CommonOptions &options,
              const SamplingOptions &sampling, const fs::path &output) {
  checkSamplingOptions(sampling);
  const gpipe_pipeline &pipeline = findPipeline(program, names::kGenerate);
  std::deque<Prompts> shards;
  int64_t samples = 0, cutShort = 0;
  auto openData = [&] {
    std::string checksums;
    failTogether([&] {
      for (const ArrayFile &file : openShards(options.data)) {
        samples += shards.emplace_back(file, pipeline).samples();
        checksums += Processes::current() ? concat(std::hex, " ", shards.back().checksum()) : "";
      }
    });
    agreeOn("data", "checksum" + checksums);
  };
  withExecutor(program, {&pipeline}, options, openData, [&](Executor &executor) {
    std::optional<TokenArchive> archive;
    if (isLeader())
      archive.emplace(output, samples, sampling.mostNewTokens);
    executor.load(weightsFrom(program, options.weights, options.ownWeights));
    StepLog log(options.log);
    serveAll(shards, sampling, pipeline, executor, log, [&](const NewToken &token) {
      if (token.ending == Ending::NotFinite)
        throw SharedError("the logits of prompt ", token.request,
                          " are not finite; look for NaN or infinity in the data and the weights");
      cutShort += token.ending == Ending::Context;
      if (archive)
        archive->add(token);
    });
    if (archive)
      archive->commit();
  });
  if (cutShort > 0)
    warn(concat(cutShort, " of the ", samples, " samples ended early, at the context's ",
                pipeline.generation.context, " tokens"));
}

} // namespace gpipe::runtime
