// Passes messages between the ranks of one process, without buffering them.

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

  explicit Exchange(int ranks) : ranks(ranks), queues(static_cast<size_t>(ranks) * ranks) {}

  void post(int rank, Posting &posting);
  void wait(const Posting &posting);
  void abort();

private:
  /// The unmatched postings from one rank to another: all sends, or all receives.
  struct Queue {
    Posting *oldest = nullptr, *newest = nullptr;
  };

  int ranks;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Queue> queues;
  bool aborted = false;
};

} // namespace gpipe::runtime::cpu
