#include "core/IoStaging.h"

#include "gpipe/contract/Staging.h"

#include <cstring>
#include <utility>

namespace gpipe::runtime {

IoStaging::PortBuffers::PortBuffers(const gpipe_port &port, int tensors, Platform &platform)
    : tensors(port.batch_axis >= 0 ? tensors : 1), tensorBytes(typeOf(port.tensor).byteCount()),
      host(platform.allocateHost(tensors * tensorBytes)) {
  std::memset(host.get(), 0, tensors * tensorBytes);
}

IoStaging::IoStaging(const gpipe_pipeline &pipeline, int rank, const PortSet &ports,
                     Platform &platform, RankMemory &memory)
    : pipeline(pipeline), replica(replicaOf(pipeline, rank)), device(memory.device()),
      loan(memory.loan), isDirect(platform.isHost() || loan),
      handsOver(positionIn(pipeline.mesh, rank, GPIPE_TENSOR_GROUP) == 0 &&
                positionIn(pipeline.mesh, rank, GPIPE_CONTEXT_GROUP) == 0) {
  if (isDirect)
    return;
  for (int output : handsOver ? ports.outputs : std::set<int>()) {
    const gpipe_port &port = pipeline.outputs.items[output];
    size_t bytes = bytesOf(port.tensor);
    bool isStaged = stagesOutput(static_cast<int64_t>(bytes), port.batch_axis >= 0);
    PortBuffers &buffers =
        outputs.try_emplace(output, port, isStaged ? 2 : pipeline.micro_batches, platform)
            .first->second;
    if (isStaged)
      buffers.current = memory.takeTransient(bytes);
  }
  for (int input : ports.inputs) {
    const gpipe_port &port = pipeline.inputs.items[input];
    PortBuffers &buffers =
        inputs.try_emplace(input, port, pipeline.micro_batches, platform).first->second;
    if (port.source == GPIPE_HYPERPARAMETER)
      continue;
    size_t bytes = buffers.tensors * buffers.tensorBytes;
    buffers.next = memory.takeTransient(bytes);
    buffers.current = memory.takeTransient(bytes);
  }
}

void IoStaging::open(int64_t newBatch, const Feed &newFeed) {
  batch = newBatch;
  feed = &newFeed;
  if (hostBatch != batch) {
    readBatch(batch);
    refill();
    device.synchronize();
  }
  for (const auto &[input, copiesFor] : feed->inputsOnGpu)
    if (auto own = inputs.find(input); own != inputs.end())
      for (int microBatch = 0; microBatch < own->second.tensors; ++microBatch)
        device.copyWithCaller(
            copiesFor(inFeed(batch, microBatch),
                      own->second.current.get() + own->second.offsetOf(microBatch)));
  readHyperparameters();
}

void IoStaging::readHyperparameters() const {
  for (const auto &[input, buffers] : inputs)
    if (!buffers.current)
      fill(input, batch);
}

void IoStaging::readNext() {
  if (feed->readsAhead)
    readBatch(batch + 1);
  else // The next step may bring another batch under this one's number.
    hostBatch = -1;
}

void IoStaging::readBatch(int64_t wanted) {
  if (hostBatch == wanted)
    return;
  hostBatch = wanted;
  isUploaded = false;
  for (const auto &[input, buffers] : inputs)
    if (isStaged(input))
      fill(input, wanted);
}

void IoStaging::fill(int input, int64_t wanted) const {
  const PortBuffers &buffers = inputs.at(input);
  for (int microBatch = 0; microBatch < buffers.tensors; ++microBatch)
    feed->read(input, inFeed(wanted, microBatch), buffers.onHost(microBatch));
}

void IoStaging::refill() {
  if (std::exchange(isUploaded, true))
    return;
  std::vector<Copy> uploads, moves;
  for (const auto &[input, buffers] : inputs)
    if (size_t bytes = buffers.tensors * buffers.tensorBytes; isStaged(input)) {
      uploads.push_back({buffers.next.get(), buffers.host.get(), bytes});
      moves.push_back({buffers.current.get(), buffers.next.get(), bytes});
    }
  device.prefetch(uploads);
  device.copy(moves);
}

std::optional<Copy> IoStaging::read(int input, int microBatch, void *buffer) const {
  if (loan) {
    void *lent = loan->inputs.at(input)[microBatch];
    return lent ? std::optional<Copy>({buffer, lent, bytesOf(pipeline.inputs.items[input].tensor)})
                : std::nullopt;
  }
  if (isDirect) {
    feed->read(input, inFeed(batch, microBatch), static_cast<std::byte *>(buffer));
    return std::nullopt;
  }
  const PortBuffers &buffers = inputs.at(input);
  const Memory &memory = buffers.current ? buffers.current : buffers.host;
  return Copy{buffer, memory.get() + buffers.offsetOf(microBatch), buffers.tensorBytes};
}

std::optional<Copy> IoStaging::write(int output, int microBatch, const void *buffer) const {
  if (loan) {
    void *lent = loan->outputs.at(output)[microBatch];
    return lent
               ? std::optional<Copy>({lent, buffer, bytesOf(pipeline.outputs.items[output].tensor)})
               : std::nullopt;
  }
  if (!handsOver)
    return std::nullopt;
  if (isDirect) {
    handOver(output, microBatch, buffer);
    return std::nullopt;
  }
  const PortBuffers &buffers = outputs.at(output);
  return Copy{buffers.current ? buffers.current.get() : buffers.onHost(microBatch), buffer,
              buffers.tensorBytes};
}

void IoStaging::writeToGpu(int output, int microBatch, const void *buffer) const {
  if (handsOver && isHandedOver(output, microBatch))
    device.copyWithCaller(feed->outputsOnGpu.at(output)(
        inFeed(batch, microBatch), static_cast<std::byte *>(const_cast<void *>(buffer))));
}

void IoStaging::deliver(const std::set<int> &written, int microBatch) const {
  if (!isDirect && handsOver)
    for (int output : written)
      if (!goesToGpu(output) && !isStagedOutput(output))
        handOver(output, microBatch, outputs.at(output).onHost(microBatch));
}

bool IoStaging::isStagedOutput(int output) const {
  auto own = outputs.find(output);
  return own != outputs.end() && own->second.current && !goesToGpu(output);
}

bool IoStaging::stagesAny(const std::set<int> &written) const {
  return std::ranges::any_of(written, [&](int output) { return isStagedOutput(output); });
}

void IoStaging::download(const std::set<int> &written, int microBatch) {
  std::vector<std::function<void()>> due = std::exchange(owed, {});
  std::vector<Copy> copies;
  for (int output : written)
    if (isStagedOutput(output)) {
      PortBuffers &buffers = outputs.at(output);
      std::byte *tensor = buffers.onHost(buffers.downloads ^= 1);
      copies.push_back({tensor, buffers.current.get(), buffers.tensorBytes});
      owed.emplace_back([feed = feed, output, where = inFeed(batch, microBatch), tensor] {
        feed->write(output, where, tensor);
      });
    }
  if (!due.empty() || !copies.empty())
    device.download(copies);
  for (const std::function<void()> &write : due)
    write();
}

// Without a batch axis, only the step's last value counts, and all replicas have the same.
bool IoStaging::isHandedOver(int output, int microBatch) const {
  return pipeline.outputs.items[output].batch_axis >= 0 ||
         (replica == 0 && microBatch + 1 == pipeline.micro_batches);
}

void IoStaging::handOver(int output, int microBatch, const void *tensor) const {
  if (isHandedOver(output, microBatch))
    feed->write(output, inFeed(batch, microBatch), static_cast<const std::byte *>(tensor));
}

} // namespace gpipe::runtime
