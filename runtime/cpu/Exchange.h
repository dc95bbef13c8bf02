// Passes messages between the ranks of one process, without buffering them, and lets a rank that
// waits for one work for the others meanwhile.

#pragma once

#include "core/Device.h"

#include <condition_variable>
#include <mutex>
#include <vector>

namespace gpipe::runtime::cpu {

/// Whichever end of a message is posted second makes the copy, so no thread is spent on waiting.
class Exchange {
public:
  /// A posted message. It must stay where it is until its wait returns.
  struct Posting {
    Message message{};
    bool complete = false;
    Posting *next = nullptr;
  };

  /// `helps` is for ranks that each have a core, since a helper that is preempted holds up its
  /// peer.
  Exchange(int ranks, bool helps)
      : ranks(ranks), helps(helps), queues(static_cast<size_t>(ranks) * ranks) {}

  void post(int rank, Posting &posting);
  void wait(const Posting &posting);
  void abort();

  /// Calls `runHalf` with 0 and with 1. A waiting rank may take the second call.
  void share(const std::function<void(int)> &runHalf);

private:
  /// The unmatched postings from one rank to another: all sends, or all receives.
  struct Queue {
    Posting *oldest = nullptr, *newest = nullptr;
  };

  /// The second half of a rank's work, on offer.
  struct Offer {
    const std::function<void(int)> &runHalf;
    bool done = false;
    std::exception_ptr failure;
  };

  int ranks;
  bool helps;
  Offer *offer = nullptr;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Queue> queues;
  bool aborted = false;
};

} // namespace gpipe::runtime::cpu
