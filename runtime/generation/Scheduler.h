// Gives requests their slots and pages, and chooses the rows of each step.

#pragma once

#include "generation/Step.h"

#include <deque>
#include <set>

namespace gpipe::runtime {

/// A request starts once a replica has a slot for it, and pages for all the tokens that it may
/// reach. So none that has started ever waits for another. They start in the order of their
/// numbers.
class Scheduler {
public:
  explicit Scheduler(const gpipe_pipeline &pipeline);

  /// Those that wait or run.
  size_t unfinished() const { return sequences.size(); }

  // These three are for when no step is in flight.

  /// `number` must be larger than all before it.
  void add(int64_t number, GenerationRequest request);
  /// Does nothing if the request has ended.
  void cancel(int64_t number);
  /// Says that the caches are lost. What has started then starts again, from all its tokens so far.
  void restart();

  /// Fills a step for each replica. Returns false if no request can go on until a step finishes.
  bool plan(std::span<GenerationStep> steps);
  void finish(std::span<const GenerationStep> steps, std::deque<NewToken> &tokens);

private:
  struct Sequence {
    int64_t newTokens() const { return std::ssize(tokens) - promptLength; }

    int64_t number, promptLength;
    std::vector<int64_t> tokens;
    std::shared_ptr<const EncoderInputs> encoderInputs;
    SamplingOptions options;
    /// The slot is 0 while it waits. `planned` counts the positions that steps have taken.
    int64_t replica = 0, slot = 0, planned = 0;
    std::shared_ptr<const Pages> pages;
  };

  struct Replica {
    /// Both are taken from the back, so that few requests keep to the same memory.
    std::vector<int64_t> freeSlots;
    Pages freePages;
    std::map<int64_t, Sequence *> bySlot;
    /// Those that have positions to plan, the longest waiting first.
    std::deque<Sequence *> ready;
  };

  void admit(std::span<GenerationStep> steps);
  void chooseRows(Replica &replica, GenerationStep &step) const;
  void addRows(Sequence &sequence, GenerationStep &step) const;
  Ending endingOf(const Sequence &sequence) const;
  void release(Sequence &sequence);

  const gpipe_generation &sizes;
  int64_t stages;
  bool hasEncoder;
  std::vector<Replica> replicas;
  std::map<int64_t, Sequence> sequences;
  /// The numbers of those that have no slot.
  std::set<int64_t> waiting;
};

} // namespace gpipe::runtime
