// The part of the executor that takes steps whose inputs follow from earlier outputs.

#include "core/Executor.h"

#include <deque>
#include <future>

namespace gpipe::runtime {
namespace {

/// Plans each step as late as keeps the stages full, so that it sees as many outputs as it can.
class StepWindow {
public:
  StepWindow(const Executor::StepSource &source, int stages) : source(source), stages(stages) {}

  /// Returns false at the end. `await` returns true once all ranks have done a step, or false if
  /// they never will.
  bool planNext(const std::function<bool(int64_t)> &await) {
    while (isEnding || planned - finished == stages || !source.plan(planned)) {
      if (finished == planned || !await(finished))
        return false;
      source.finish(finished++);
    }
    ++planned;
    return true;
  }

  /// If it is set, the steps in flight are the last.
  bool isEnding = false;

private:
  const Executor::StepSource &source;
  int64_t stages, planned = 0, finished = 0;
};

} // namespace

void Executor::serve(const gpipe_pipeline &pipeline, const Feed &feed, const StepSource &source) {
  switchTo(pipeline);
  if (exchange)
    serveProcesses(feed, source);
  else
    serveThreads(feed, source);
  stopIfInterrupted();
  reportFaults();
}

void Executor::serveThreads(const Feed &feed, const StepSource &source) {
  StepWindow window(source, session.pipeline.ranks.count);
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<int64_t> progress(memories.size());
  int64_t planned = 0;
  bool isPlanning = false, hasEnded = false;
  // The first rank that needs a step plans it, while the others go on with earlier ones.
  auto reach = [&](int rank, int64_t step) {
    std::unique_lock lock(mutex);
    progress[rank] = step;
    changed.notify_all();
    changed.wait(lock, [&] { return step < planned || hasEnded || !isPlanning; });
    if (step < planned || hasEnded)
      return step < planned;
    isPlanning = true;
    window.isEnding = signalOfThisProcess() != 0;
    bool hasStep = window.planNext([&](int64_t earlier) {
      changed.wait(lock, [&] { return hasEnded || std::ranges::min(progress) > earlier; });
      return !hasEnded;
    });
    isPlanning = false;
    planned += hasStep;
    hasEnded |= !hasStep;
    changed.notify_all();
    return hasStep;
  };
  runRanksAndHelp([&](int rank) {
    try {
      for (int64_t step = 0; reach(rank, step); ++step)
        current->ranks[rank]->startStep(step, feed);
    } catch (...) {
      std::scoped_lock lock(mutex);
      hasEnded = true;
      changed.notify_all();
      throw;
    }
  });
}

void Executor::serveProcesses(const Feed &feed, const StepSource &source) {
  StepWindow window(source, session.pipeline.ranks.count);
  Feed forRanks = exchange->withholdingOutputs(feed);
  auto deliver = [&](std::shared_future<int> earlier, const ProcessExchange::BatchReport &report) {
    int signal = earlier.valid() ? earlier.get() : 0;
    together([&] { signal = std::max(signal, exchange->deliver(report, feed)); });
    return signal;
  };
  std::deque<std::shared_future<int>> deliveries;
  int signal = 0;
  auto await = [&](int64_t) {
    signal = std::max(signal, deliveries.front().get());
    deliveries.pop_front();
    window.isEnding = signal != 0;
    return true;
  };
  interruptibly([&] {
    for (int64_t step = 0; window.planNext(await); ++step) {
      runRanks([&](int rank) { current->ranks[rank]->startStep(step, forRanks); });
      deliveries.push_back(
          std::async(std::launch::async, deliver,
                     deliveries.empty() ? std::shared_future<int>() : deliveries.back(),
                     exchange->takeReport(step)));
    }
  });
  if (signal != 0)
    agreeOnSignal(signal);
}

} // namespace gpipe::runtime
