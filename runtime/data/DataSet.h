// The user's samples, from all their shards, in batches.

#pragma once

#include "data/Sampler.h"
#include "data/Shard.h"

namespace gpipe::runtime {

class DataSet {
public:
  /// Reads only headers, and throws if an array is missing, or has the wrong type or shape.
  DataSet(std::vector<ArrayFile> files, const gpipe_pipeline &pipeline);
  DataSet(const ArrayFile &file, const gpipe_pipeline &pipeline)
      : DataSet(std::vector{file}, pipeline) {}

  /// Throws if an array is damaged, or has a value or label that is out of range. Without this,
  /// each array of each shard is checked when it is first read, and others are never touched.
  void checkAll();

  int64_t samples() const { return ends.back(); }
  Sampler &sampler() { return *order; }
  int64_t batchesInEpoch() const { return (samples() + pipeline.batch - 1) / pipeline.batch; }
  int64_t samplesIn(int64_t batch) const { return order->samplesIn(batch); }

  /// Spare room is filled with repeats of the batch's last sample, which have a weight of zero. The
  /// same part of the next batch is then prefetched. Several threads may read at once.
  void read(int input, MicroBatch microBatch, std::byte *tensor);

  /// Calls `visit` as `PortLayout::forEachPiece` does, for the real samples of a micro-batch's
  /// output and their places in an array for all of the data.
  template <typename Visit>
  void forEachOutputPiece(const PortLayout &layout, MicroBatch microBatch, Visit visit) const {
    if (!layout.isBatched())
      return visit(0, 0, layout.tensorBytes);
    int64_t size = pipeline.micro_batch_size, first = microBatch.number * size;
    int64_t count = std::min(size, samplesIn(microBatch.batch) - first);
    for (int64_t slot = 0; slot < count; ++slot)
      layout.forEachPiece(slot, microBatch.batch * pipeline.batch + first + slot, samples(), visit);
  }

  /// Says where a batch has a value that is not finite, or returns "".
  std::string findNonFinite(int64_t batch);

private:
  void addShard(ArrayFile file);
  void checkSharedInputs(Shard &shard);
  /// A sample's shard, and its number there.
  std::pair<Shard *, int64_t> locate(int64_t sample);
  void prefetch(int input, MicroBatch microBatch);

  const gpipe_pipeline &pipeline;
  /// The numbers of the inputs that are data.
  std::vector<int> inputs;
  std::vector<PortLayout> layouts;
  RecentPages pages;
  std::deque<Shard> shards;
  /// For each shard, the samples up to its end.
  std::vector<int64_t> ends;
  std::optional<Sampler> order;
};

} // namespace gpipe::runtime
