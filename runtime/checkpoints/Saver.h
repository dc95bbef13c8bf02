// Has all ranks write a checkpoint together, and completes it while training goes on.

#pragma once

#include "checkpoints/SharedFile.h"
#include "core/Executor.h"
#include "formats/CheckpointWriter.h"

#include "comm/Processes.h"
#include <future>

namespace gpipe::runtime {

/// The ranks pause only until the system has their bytes. Waiting for the disk, and the commit, are
/// another thread's work. All processes make the same calls, and all get the same errors.
class Saver {
public:
  /// What a checkpoint has beside the ranks' tensors. Only the leader gives it.
  struct Contents {
    std::shared_ptr<CheckpointWriter> writer;
    RunState state;
    std::vector<LazyArray> weights, optimizerState;
  };

  Saver(const gpipe_pipeline &pipeline, Executor &executor)
      : pipeline(pipeline), executor(executor), communicators(connectRanks(worldSize(pipeline))) {}

  /// No other may be under way. `checkOdd` gets each weight that is not finite, and may throw.
  void start(Contents contents, const std::function<void(const std::string &)> &checkOdd);

  bool isUnderWay() const { return completion.valid(); }
  /// Whether `finish` would return at once.
  bool isReady() const;
  /// Returns once the checkpoint is the folder's newest, and otherwise throws.
  void finish();

private:
  struct Files;
  /// Returns the first failure of any process, or "".
  std::string complete(Files &files) const;

  const gpipe_pipeline &pipeline;
  Executor &executor;
  /// By rank. Those of other processes are null.
  std::vector<std::shared_ptr<Communicator>> communicators;
  std::future<std::string> completion;
};

} // namespace gpipe::runtime
