// A rank's gradient accumulators, between the steps that add to them.

#pragma once

#include "core/Device.h"

namespace gpipe::runtime {

/// All of this is for a rank at rest, after a step.
class Gradients {
public:
  /// `frames` are those of the rank's update.
  Gradients(const gpipe_pipeline &pipeline, int rank, char *const *frames,
            std::span<std::byte> accumulators, Device &device)
      : tables(tablesOf(pipeline, rank)), mesh(pipeline.mesh), frames(frames),
        accumulators(accumulators), positions(positionsOf(mesh, rank)), device(device) {}

  /// Says that the step's first micro-batch writes this one, whatever it held.
  void noteStarted(std::span<std::byte> accumulator) {
    started.emplace(accumulator.data(), accumulator.size());
  }
  /// Zeroes the others, for a step that adds to no earlier one.
  void clear();

  /// The step has summed each over a group. Leaves that sum in one rank, for the next step to count
  /// once.
  void leaveOneCopy();

  /// Keeps them on the host while other pipelines take turns in their memory.
  void park();
  void unpark();

  /// The bytes from `first` to `end` of the rank's part of a weight's gradient, in float32.
  Bytes fetch(std::string_view weight, size_t first, size_t end);

private:
  const gpipe_rank &tables;
  const gpipe_mesh &mesh;
  char *const *frames;
  std::span<std::byte> accumulators;
  GroupPositions positions;
  Device &device;
  std::map<std::byte *, size_t> started;
  std::vector<std::pair<std::byte *, Bytes>> parked;
};

} // namespace gpipe::runtime
