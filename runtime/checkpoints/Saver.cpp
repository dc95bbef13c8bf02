#include "checkpoints/Saver.h"
#include "comm/Texts.h"

namespace gpipe::runtime {

struct Saver::Files {
  Files(const gpipe_pipeline &pipeline, Contents contents,
        std::unique_ptr<CheckpointWriter::Draft> begun)
      : writer(std::move(contents.writer)), draft(std::move(begun)),
        weights(pipeline, GPIPE_TRAINED, std::move(contents.weights),
                draft ? &draft->weights : nullptr),
        optimizerState(pipeline, GPIPE_OPTIMIZER_STATE, std::move(contents.optimizerState),
                       draft ? &draft->optimizerState : nullptr) {}

  /// Only the leader has these two.
  std::shared_ptr<CheckpointWriter> writer;
  std::unique_ptr<CheckpointWriter::Draft> draft;
  SharedFile weights, optimizerState;
};

void Saver::start(Contents contents, const std::function<void(const std::string &)> &checkOdd) {
  std::unique_ptr<CheckpointWriter::Draft> draft;
  failTogether([&] { draft = isLeader() ? contents.writer->begin(contents.state) : nullptr; });
  auto files = std::make_unique<Files>(pipeline, std::move(contents), std::move(draft));
  executor.forEachRank([&](int rank, RankMemory &memory) {
    try {
      files->weights.writeAs(*communicators[rank], memory);
      files->optimizerState.writeAs(*communicators[rank], memory);
    } catch (...) {
      if (!Processes::current()) // Among processes, the executor tells the others of the cause.
        communicators[rank]->abort();
      throw;
    }
  });
  failTogether([&] { std::ranges::for_each(files->weights.nonFinite(), checkOdd); });
  completion = std::async(std::launch::async, [this, files = std::move(files)]() mutable {
    return complete(*std::exchange(files, nullptr));
  });
}

std::string Saver::complete(Files &files) const {
  Communicator *processes =
      Processes::current() ? communicators[Processes::current()->world().rank()].get() : nullptr;
  auto gather = [&](const std::string &own) {
    return processes ? gatherTexts(*processes, own, /*forAll=*/false) : std::vector{own};
  };
  std::string failure, weights, optimizerState;
  auto attempt = [&](const std::function<void()> &work) {
    try {
      work();
    } catch (const Error &error) {
      failure = error.what();
    }
  };
  attempt([&] {
    weights = files.weights.sync();
    optimizerState = files.optimizerState.sync();
  });
  std::vector<std::string> failures = gather(failure), ofWeights = gather(weights),
                           ofState = gather(optimizerState);
  std::erase(failures, "");
  if (!failures.empty())
    failure = failures.front();
  else if (files.draft)
    attempt([&] {
      Manifest &manifest = files.draft->manifest;
      std::tie(manifest.weights.bytes, manifest.weights.checksum) =
          files.weights.summarize(ofWeights);
      std::tie(manifest.optimizerState.bytes, manifest.optimizerState.checksum) =
          files.optimizerState.summarize(ofState);
      files.writer->commit(std::move(files.draft));
    });
  return processes ? broadcastText(*processes, failure) : failure;
}

bool Saver::isReady() const {
  bool isDone = completion.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return firstOfAll(isDone ? "" : "not yet").empty();
}

void Saver::finish() {
  if (std::string failure = completion.get(); !failure.empty())
    throw SharedError(failure);
}

} // namespace gpipe::runtime
