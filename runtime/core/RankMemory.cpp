#include "core/RankMemory.h"

#include "formats/Pages.h"

#include <cstring>

namespace gpipe::runtime {

RankMemory::RankMemory(const Session &session, const Pipelines &pipelines, int rank)
    : poll([&session] { session.cancellation->check(); }), session(session),
      replica(replicaOf(session.pipeline, rank)),
      opened(session.platform.openDevice(rank, [this] { poll(); })) {
  const gpipe_mesh &mesh = session.pipeline.mesh;
  for (int number = 0; number < GPIPE_AXES; ++number)
    if (auto axis = static_cast<gpipe_axis>(number);
        axis != GPIPE_STAGE_AXIS && mesh.size[axis] > 1)
      opened->joinGroup(axis, rankAlong(mesh, rank, axis, 0));
  for (int frame = 0; frame < GPIPE_STORE_FRAMES; ++frame)
    if (size_t bytes = tablesOf(session.pipeline, rank).store_bytes[frame]; bytes > 0)
      frames[frame] = frame == GPIPE_HOST_FRAME ? session.platform.allocateHost(bytes)
                                                : opened->allocate(bytes);
  size_t transient = 0;
  for (const gpipe_pipeline *pipeline : pipelines)
    transient = std::max<size_t>(transient, tablesOf(*pipeline, rank).transient_bytes);
  planned = opened->allocatedBytes() + transient;
  if (pipelines.size() > 1)
    shared = opened->allocate(sharedBytes = transient);
}

Memory RankMemory::takeTransient(size_t bytes) {
  constexpr size_t kAlignment = 256;
  size_t start = (handedOut + kAlignment - 1) / kAlignment * kAlignment;
  // With --workspace, a pipeline may take more than its plan.
  bool fits = shared && (bytes == 0 || start + bytes <= sharedBytes);
  Memory taken = fits ? Memory(shared, shared.get() + start) : opened->allocate(bytes);
  if (!frames[GPIPE_COPY_FRAME])
    frames[GPIPE_COPY_FRAME] = taken;
  handedOut = fits ? start + bytes : handedOut;
  return taken;
}

void RankMemory::zero(const gpipe_resident &resident, size_t offset, size_t bytes) {
  if (resident.frame == GPIPE_HOST_FRAME) {
    std::memset(addressOf(resident) + offset, 0, bytes);
  } else {
    opened->zero(addressOf(resident) + offset, bytes);
    opened->synchronize();
  }
}

void RankMemory::clear(const gpipe_resident &resident) {
  Holding held = holdingOf(resident);
  zero(resident, 0, held.size + held.padding);
}

void RankMemory::load(const gpipe_resident &resident, const ArrayFile &file) {
  // Only the host's own memory is planned, and each copy to another device takes a round trip.
  size_t slabBytes = session.platform.isHost() ? kSlabBytes : SIZE_MAX;
  Holding held = holdingOf(resident);
  readResident(file, resident, held, slabBytes,
               std::bind_front(&RankMemory::store, this, std::cref(resident)));
  if (held.padding > 0)
    zero(resident, held.size, held.padding);
}

void RankMemory::loadConstant(const gpipe_resident &resident) {
  store(resident, 0,
        std::as_bytes(std::span(resident.contents, typeOf(resident.tensor).byteCount())));
}

void RankMemory::store(const gpipe_resident &resident, size_t offset,
                       std::span<const std::byte> bytes) {
  session.cancellation->check();
  Holding held = holdingOf(resident);
  size_t first = std::max(offset, held.start),
         end = std::min(offset + bytes.size(), held.start + held.size);
  if (first < end)
    opened->copyNow(
        {addressOf(resident) + first - held.start, &bytes[first - offset], end - first});
}

Bytes RankMemory::fetch(const gpipe_resident &resident) {
  size_t bytes = holdingOf(resident).size;
  if (bytes == 0)
    return {};
  if (session.platform.isHost())
    return {nullptr, {addressOf(resident), bytes}};
  return Bytes::make(bytes,
                     [&](std::byte *host) { opened->copyNow({host, addressOf(resident), bytes}); });
}

} // namespace gpipe::runtime
