// Where a batch's samples go, and the rows that their tokens get there.

#pragma once

#include "core/Feed.h"
#include "data/Positions.h"

namespace gpipe::runtime {

/// It follows from the samples and the sizes of the batch alone, so every rank finds the same.
/// Micro-batches are numbered through all replicas.
class PackedBatch {
public:
  /// A sample's positions in each of the pipeline's packings.
  using Sample = std::vector<Positions>;

  /// Slots beyond `samples` are spare, and get no rows.
  PackedBatch(const gpipe_pipeline &pipeline, std::vector<Sample> samples);

  int64_t sampleIn(int microBatch, int64_t slot) const {
    return order[microBatch * pipeline.micro_batch_size + slot];
  }
  Extents extentsOf(int microBatch) const;
  /// Fills an input whose source is `GPIPE_PACKING`.
  void read(const gpipe_port &port, int microBatch, std::byte *tensor) const;

private:
  /// One packing's rows, in one micro-batch.
  struct Rows {
    std::vector<Positions> slots;
    gpipe_int extent;
  };

  void deal(size_t real);
  Rows rowsOf(int packing, int microBatch) const;

  const gpipe_pipeline &pipeline;
  std::vector<Sample> samples;
  /// The sample in each slot of the step.
  std::vector<int64_t> order;
};

} // namespace gpipe::runtime
