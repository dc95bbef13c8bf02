#include "data/DataSet.h"

#include <algorithm>
#include <cstring>
#include <set>

namespace gpipe::runtime {

DataSet::DataSet(std::vector<ArrayFile> files, const gpipe_pipeline &pipeline)
    : pipeline(pipeline) {
  for (int input = 0; input < pipeline.inputs.count; ++input)
    if (layouts.emplace_back(pipeline.inputs.items[input], pipeline).port.source == GPIPE_DATA)
      inputs.push_back(input);
  for (ArrayFile &file : files)
    addShard(std::move(file));
  std::string name =
      quote(shards[0].path().string()) + (shards.size() > 1 ? " with the other shards" : "");
  if (samples() == 0)
    throw Error(name, " holds no samples");
  order.emplace(samples(), pipeline.batch);

  // Padding would change the real samples' results, and outputs of several batches cannot be
  // joined.
  bool joinsOutputs = pipeline.name == names::kInfer &&
                      std::ranges::any_of(items(pipeline.outputs), [](const gpipe_port &port) {
                        return port.batch_axis < 0;
                      });
  if (pipeline.sample_mixer &&
      (joinsOutputs ? samples() != pipeline.batch : samples() % pipeline.batch != 0))
    throw Error(name, " holds ", samples(), " samples, and the program needs ",
                joinsOutputs ? "exactly " : "a multiple of ", pipeline.batch,
                ", since its samples are not independent at ", pipeline.sample_mixer);
}

void DataSet::addShard(ArrayFile file) {
  Shard &shard = shards.emplace_back(std::move(file), pipeline, pool);
  int64_t before = ends.empty() ? 0 : ends.back(), count = shard.samples().value_or(pipeline.batch);
  if (constexpr int64_t kMostSamples = int64_t{1} << 48U; count > kMostSamples - before)
    throw Error(quote(shard.path().string()), " brings the data to more than 2^48 samples");
  ends.push_back(before + count);
  if (shards.size() > 1)
    checkSharedInputs(shard);
}

void DataSet::checkSharedInputs(Shard &shard) {
  for (int input : inputs) {
    if (layouts[input].isBatched())
      continue;
    std::vector<std::byte> first(layouts[input].tensorBytes), other = first;
    shards.front().read(input, 0, 0, first.data());
    shard.read(input, 0, 0, other.data());
    if (first != other)
      throw Error("array ", quote(layouts[input].port.tensor.name),
                  " has no axis of samples, so it must be the same in ",
                  quote(shards.front().path().string()), " and ", quote(shard.path().string()));
  }
}

void DataSet::forEachArray(int part, int parts, void (Shard::*check)(int input)) {
  for (size_t number = part; number < shards.size() * inputs.size(); number += parts)
    (shards[number / inputs.size()].*check)(inputs[number % inputs.size()]);
  checkUnchanged();
}

void DataSet::checkValues(int part, int parts) { forEachArray(part, parts, &Shard::check); }
void DataSet::checkIndices(int part, int parts) { forEachArray(part, parts, &Shard::checkIndices); }

std::string DataSet::origin() const {
  std::string all;
  for (const Shard &shard : shards)
    all += shard.origin();
  return all;
}

uint32_t DataSet::checksum() {
  uint32_t checksum = 0;
  for (int input : inputs)
    for (Shard &shard : shards)
      checksum = shard.extendChecksum(input, checksum);
  return checksum;
}

std::pair<Shard *, int64_t> DataSet::locate(int64_t sample) {
  auto index = std::ranges::upper_bound(ends, sample) - ends.begin();
  return {&shards[index], sample - (index == 0 ? 0 : ends[index - 1])};
}

PackedBatch DataSet::pack(int64_t batch) {
  std::vector<PackedBatch::Sample> all(samplesIn(batch));
  for (int64_t inBatch = 0; inBatch < std::ssize(all); ++inBatch) {
    auto [shard, sample] = locate(order->sampleAt(batch, inBatch));
    std::map<int, std::vector<double>> known;
    SampleReader read = [&](int input) -> std::span<const double> {
      auto [entry, isNew] = known.try_emplace(input);
      if (isNew)
        entry->second = shard->readNumbers(input, sample);
      return entry->second;
    };
    for (const gpipe_packing &own : items(pipeline.packings))
      all[inBatch].push_back(neededPositions(own, read));
  }
  return {pipeline, std::move(all)};
}

std::shared_ptr<const PackedBatch> DataSet::packed(int64_t batch) {
  std::unique_lock lock(packing);
  if (!packedBatches.contains(batch)) {
    std::erase_if(packedBatches, [&](const auto &entry) {
      return std::abs(entry.first - batch) > 4 + pipeline.ranks.count;
    });
    packedBatches[batch] = std::async(std::launch::deferred, [this, batch] {
      return std::make_shared<const PackedBatch>(pack(batch));
    });
  }
  auto result = packedBatches[batch];
  lock.unlock();
  return result.get();
}

int64_t DataSet::sampleIn(MicroBatch microBatch, int64_t slot) {
  return pipeline.packings.count > 0 ? packed(microBatch.batch)->sampleIn(microBatch.number, slot)
                                     : microBatch.number * pipeline.micro_batch_size + slot;
}

void DataSet::read(int input, MicroBatch microBatch, std::byte *tensor) {
  const PortStrides &layout = layouts[input];
  if (layout.port.source == GPIPE_PACKING)
    return packed(microBatch.batch)->read(layout.port, microBatch.number, tensor);
  if (layout.port.source == GPIPE_WHOLE_BATCH) {
    size_t bytes = layouts[layout.port.piece].tensorBytes;
    for (int number = 0; number < layout.port.tensor.shape.items[0]; ++number)
      read(layout.port.piece, {microBatch.batch, number}, tensor + number * bytes);
    return;
  }
  if (!layout.isBatched())
    return shards.front().read(input, 0, 0, tensor);
  auto readPart = [&](int64_t part, int64_t parts) {
    int64_t size = pipeline.micro_batch_size;
    for (int64_t slot = size * part / parts; slot < size * (part + 1) / parts; ++slot) {
      int64_t inBatch = sampleIn(microBatch, slot);
      if (layout.port.source == GPIPE_DATA) {
        auto [shard, sample] = locate(order->sampleAt(microBatch.batch, inBatch));
        shard->read(input, sample, slot, tensor);
      } else {
        float weight = inBatch < samplesIn(microBatch.batch) ? 1 : 0;
        std::memcpy(tensor + slot * sizeof(weight), &weight, sizeof(weight));
      }
    }
  };
  // One thread copies a batch of images more slowly than a GPU trains on it.
  constexpr int64_t kBytesOfThread = 16 << 20, kMostThreads = 8;
  int64_t parts = std::clamp<int64_t>(static_cast<int64_t>(layout.tensorBytes) / kBytesOfThread, 1,
                                      kMostThreads);
  std::vector<std::future<void>> others;
  for (int64_t part = 1; part < parts; ++part)
    others.push_back(std::async(std::launch::async, readPart, part, parts));
  readPart(0, parts);
  for (std::future<void> &other : others)
    other.get();
  // The system's own read-ahead covers a small array.
  if (layout.port.source == GPIPE_DATA &&
      layout.tensorBytes / pipeline.micro_batch_size > kSlabBytes / samples())
    prefetch(input, {microBatch.batch + 1, microBatch.number});
}

void DataSet::prefetch(int input, MicroBatch microBatch) {
  int64_t slot = microBatch.number * pipeline.micro_batch_size;
  int64_t end = std::min(slot + pipeline.micro_batch_size, samplesIn(microBatch.batch));
  auto at = [&](int64_t inBatch) { return locate(order->sampleAt(microBatch.batch, inBatch)); };
  for (int64_t count = 0; slot < end; slot += count) {
    auto [shard, first] = at(slot);
    for (count = 1; slot + count < end && at(slot + count) == std::pair{shard, first + count};)
      ++count;
    shard->prefetch(input, first, count);
  }
}

std::string DataSet::describeBatch(int64_t batch) {
  constexpr int64_t kMostShown = 64;
  std::map<std::string, std::set<int64_t>> byFile;
  for (int64_t slot = 0; slot < std::min(samplesIn(batch), kMostShown); ++slot) {
    auto [shard, sample] = locate(order->sampleAt(batch, slot));
    byFile[shard->path()].insert(sample);
  }
  std::string text;
  for (const auto &[file, numbers] : byFile)
    text += concat(text.empty() ? "samples " : " and ", join(numbers, std::identity()), " of ",
                   quote(file));
  return text + (samplesIn(batch) > kMostShown ? " and more" : "");
}

std::string DataSet::findNonFinite(int64_t batch) {
  for (int64_t slot = 0; slot < samplesIn(batch); ++slot)
    for (int input : inputs) {
      auto [shard, sample] = locate(order->sampleAt(batch, slot));
      if (std::string found = shard->findNonFinite(input, sample); !found.empty())
        return found;
    }
  return "";
}

} // namespace gpipe::runtime
