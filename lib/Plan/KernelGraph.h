// A fused program as the planner sees it: costs and sizes, with no IR.

#pragma once

#include "Schedule/Schedule.h"
#include "gpipe/contract.h"

namespace gpipe {

struct KernelGraph {
  struct Buffer {
    enum class Role : uint8_t {
      /// One for each micro-batch: a kernel's result, or an input if it has no producer.
      Value,
      /// A sum over the step.
      Accumulator,
      /// A weight, a constant or optimizer state.
      Resident
    };
    Role role = Role::Value;
    /// On the device, and in a transfer. The first is aligned, and 0 for offloaded state.
    int64_t bytes = 0, sentBytes = 0;
    /// What a rank that reads this input holds of it for the whole step.
    int64_t stagedBytes = 0;
    int producer = -1;
    std::vector<int> readers;
    /// The ranks that add to an accumulator, or to a weight's.
    gpipe_group contributors = GPIPE_DATA_GROUP;
    /// For a weight of a split vocabulary, its part.
    int part = -1;
  };

  struct Kernel {
    /// Forward, backward or update.
    RunKind kind = RunKind::Forward;
    /// Kernels of a unit stay in one chunk. A kernel without one is repeated where it is needed: it
    /// computes from constants alone, or is part of an update.
    int unit = -1;
    /// By kind of device, in microseconds.
    std::vector<double> time;
    std::vector<int> inputs, results;
    int64_t workspaceBytes = 0;
    /// For an output, the room in which it waits for its download.
    int64_t stagedBytes = 0;
    bool isWeightGradient = false, isLibraryCall = false, accumulates = false,
         writesGlobals = false;
    /// Whether a CPU rank that waits can take half of it.
    bool isShared = false;
    /// Whether it is a loss in chunks, which would cost its gradient again if it were recomputed.
    bool isChunkedLoss = false;
    bool isCollective = false;
    /// A collective's `time` is what other work does not hide. These add to it: for a gather of a
    /// weight, in the backward pass; for another, where weight gradients run apart.
    double moreInBackwardUs = 0, moreIfSplitUs = 0;
    /// The part of `time` in which a loop's rows travel to their experts and back, and the part of
    /// that which can pass while a paired run computes.
    double exchangeUs = 0, hideableUs = 0;
    bool isExchange = false;
  };

  /// In an order in which they can run.
  std::vector<Kernel> kernels;
  std::vector<Buffer> buffers;
  /// A unit is a forward kernel with the backward kernels that stem from it.
  int units = 1;
  bool trains = false;
  /// Whether each step starts with a further forward pass, for its tallies.
  bool hasTallies = false;
  /// Whether passes launch collectives, which then share a stream with the transfers.
  bool hasCollectives = false;
  bool splitsVocabulary = false;

  /// The unit whose kernel writes a buffer, or -1.
  int unitOf(int buffer) const {
    return buffers[buffer].producer < 0 ? -1 : kernels[buffers[buffer].producer].unit;
  }

  /// Whether a buffer can be freed after the forward pass and computed again.
  bool isRecomputable(int buffer) const {
    if (unitOf(buffer) < 0)
      return false;
    const Kernel &producer = kernels[buffers[buffer].producer];
    return producer.kind == RunKind::Forward && !producer.accumulates && !producer.isChunkedLoss;
  }
};

} // namespace gpipe
