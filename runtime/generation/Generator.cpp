#include "generation/Generator.h"

namespace gpipe::runtime {

int64_t Generator::submit(GenerationRequest request) {
  scheduler->add(submitted, std::move(request));
  return submitted++;
}

void Generator::cancel(int64_t request) {
  if (request < 0 || request >= submitted)
    throw UsageError("no request has the number ", request);
  scheduler->cancel(request);
  std::erase_if(tokens, [&](const NewToken &token) { return token.request == request; });
}

void Generator::run(Executor &executor, size_t wanted) try {
  if (!executor.hasTurn(pipeline))
    scheduler->restart();
  // Those in flight, each for all replicas.
  std::vector ring(pipeline.ranks.count, std::vector<GenerationStep>(replicasOf(pipeline)));
  auto stepsAt = [&](int64_t step) -> std::vector<GenerationStep> & {
    return ring[step % ring.size()];
  };
  Feed feed{
      .read =
          [&](int input, MicroBatch at, std::byte *tensor) {
            stepsAt(at.batch)[at.number].read(pipeline, input, tensor);
          },
      .write =
          [&](int, MicroBatch at, const std::byte *tensor) {
            auto into = std::as_writable_bytes(std::span(stepsAt(at.batch)[at.number].newTokens));
            std::copy_n(tensor, into.size(), into.begin());
          },
      .readsAhead = false,
      .extentsOf =
          [&](MicroBatch at) { return stepsAt(at.batch)[at.number].extents(pipeline.generation); }};
  executor.serve(
      pipeline, feed,
      {.plan =
           [&](int64_t step) { return tokens.size() < wanted && scheduler->plan(stepsAt(step)); },
       .finish =
           [&](int64_t step) {
             scheduler->finish(stepsAt(step), tokens);
             if (observer)
               observer(stepsAt(step));
           }});
} catch (...) {
  scheduler.emplace(pipeline);
  tokens.clear();
  throw;
}

} // namespace gpipe::runtime
