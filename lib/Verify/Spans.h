// The verifier's table of when each task of a rank happens, and its check of memory.

#pragma once

#include "Verify/Verifier.h"

namespace gpipe {

/// Positions in a rank's list: a run's own, or those of a transfer's post and wait.
struct Span {
  int first = -1, last = -1;

  bool happens() const { return first >= 0; }
};

/// By task and micro-batch.
using Spans = std::vector<std::vector<Span>>;

/// As in "the forward fragment of chunk 1 (micro-batch 0)".
std::string describeTask(const RankListing::Task &task, int microBatch);

/// Throws Error unless each collective has its buffers to itself, and each accumulator that needs
/// one has one.
void verifyCollectives(const RankListing &rank, const Spans &spans, int replicas);

/// `spans`, with each collective that starts within a run beginning at that run.
Spans withTrueStarts(const RankListing &rank, Spans spans);

/// Throws Error unless every task has its inputs, and no byte is reused while it is live.
void verifyBuffers(const RankListing &rank, const Spans &spans, int microBatches);

} // namespace gpipe
