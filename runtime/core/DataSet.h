// The user's samples, checked against what a pipeline takes.

#pragma once

#include "core/Staging.h"

namespace gpipe::runtime {

class DataSet {
public:
  /// Throws if an array is missing, or has the wrong type, shape or labels.
  DataSet(const fs::path &path, const gpipe_program &program, const gpipe_pipeline &pipeline);

  int64_t samples() const { return sampleCount; }
  int64_t batchesInEpoch() const { return (sampleCount + pipeline.batch - 1) / pipeline.batch; }

  /// Orders the samples in a way that depends on `seed` and `epoch` alone.
  void shuffle(uint64_t seed, uint64_t epoch);

  /// Stages one batch of the epoch, and returns its number of samples. Spare room is filled with
  /// repeats of its last sample, which have a weight of zero.
  int64_t stage(int64_t batch, Staging &staging) const;

private:
  void add(const ArrayFile &file, const gpipe_port &port);

  const gpipe_pipeline &pipeline;
  /// One for each input; empty for those that are not data.
  std::vector<Array> arrays;
  int64_t sampleCount = 0;
  const char *countedArray = nullptr;
  std::vector<int64_t> order;
};

} // namespace gpipe::runtime
