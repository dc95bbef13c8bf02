// Serves requests with a program's pipeline for generation.

#pragma once

#include "core/Executor.h"
#include "generation/Scheduler.h"

namespace gpipe::runtime {

/// Its requests outlast an executor, and other pipelines' turns. They then go on with the weights
/// of that time, as if their tokens so far were their prompts.
class Generator {
public:
  explicit Generator(const gpipe_pipeline &pipeline)
      : pipeline(pipeline), scheduler(std::in_place, pipeline) {}

  /// Returns its number. They count from 0.
  int64_t submit(GenerationRequest request);
  /// Also drops its tokens that were not taken. Throws UsageError for a number that it never gave.
  void cancel(int64_t request);
  size_t unfinished() const { return scheduler->unfinished(); }

  /// Takes steps until there are `wanted` tokens, or no request is left. An error ends all
  /// requests.
  void run(Executor &executor, size_t wanted);

  /// If it is set, it gets each step that has finished, for all replicas.
  std::function<void(std::span<const GenerationStep>)> observer;
  /// The caller takes them from here. Each request's are in order.
  std::deque<NewToken> tokens;

private:
  const gpipe_pipeline &pipeline;
  std::optional<Scheduler> scheduler;
  int64_t submitted = 0;
};

} // namespace gpipe::runtime
