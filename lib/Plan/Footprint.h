// The totals of a program, from which the steps of meshes can be forecast.

#pragma once

#include "Plan/KernelGraph.h"

namespace gpipe {

/// Of one rank that has the whole model, and for one micro-batch.
struct Footprint {
  /// The passes without their collectives, what those add, and the update.
  double forwardUs = 0, backwardUs = 0, collectiveUs = 0, updateUs = 0;
  double heaviestUnitUs = 0;
  /// What passes read, the part of that which is trained, and what only updates read.
  double weightBytes = 0, trainedBytes = 0, stateBytes = 0;
  double accumulatorBytes = 0;
  /// What the backward pass reads of the forward pass, and the most that one kernel needs.
  double keptBytes = 0, scratchBytes = 0;
  /// What crosses a good cut, one way.
  double cutBytes = 0;
  /// The share of the weights, and so of their state, that are experts which ranks have divided.
  double ofExperts = 0;
};

Footprint footprintOf(const KernelGraph &graph);

} // namespace gpipe
