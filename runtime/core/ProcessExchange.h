// Sends outputs, gradient norms and weights between ranks that are processes. Ranks that are
// threads need none of this, since they share memory.

#pragma once

#include "comm/Packet.h"
#include "core/Rank.h"

namespace gpipe::runtime {

/// What a rank knows of a step's gradients before the update.
struct GradientSummary {
  bool overflowed = false;
  std::map<std::string, double> squaredNorms;
};

/// All processes make the same calls, unless a comment says otherwise.
class ProcessExchange {
public:
  /// What one process has to tell about one batch.
  struct BatchReport {
    int64_t batch;
    std::string outputs, observations;
  };

  explicit ProcessExchange(const Session &first);

  /// From now on, batches are of this pipeline.
  void switchTo(const Session &next) { session = &next; }

  int rank() const { return processes->rank(); }

  /// By rank.
  std::vector<GradientSummary> share(const GradientSummary &own);

  /// Like `feed`, but it keeps the outputs for the next `takeReport`. These two need no other
  /// process.
  Feed withholdingOutputs(const Feed &feed);
  BatchReport takeReport(int64_t batch);
  /// Writes all ranks' outputs to `feed`: for inference in the leader, and otherwise everywhere.
  /// Returns a signal that any process has had, or 0. It may overlap the rank's next step.
  int deliver(const BatchReport &report, const Feed &feed);

  /// The `size` bytes that `holder` has as its `own`.
  Bytes broadcast(const Bytes &own, size_t size, int holder);

private:
  void writeOutputs(PacketReader outputs, const Feed &feed) const;
  void observe(const std::string &observations);

  const Session *session;
  std::unique_ptr<Communicator> processes;
  Packet outbox;
};

} // namespace gpipe::runtime
