#include "checkpoints/SharedFile.h"
#include "comm/Packet.h"
#include "comm/Processes.h"
#include "comm/Texts.h"
#include "formats/Checksum.h"
#include "formats/Mapping.h"
#include "formats/Pages.h"

#include <fcntl.h>

#include <cstring>

namespace gpipe::runtime {
namespace {

/// The largest page of any host.
constexpr uint64_t kPageBytes = 64 << 10;

void sendBytes(Communicator &ranks, const Bytes &bytes, int peer) {
  ranks.run(Call::send(bytes.data(), bytes.size(), DataType::U8, peer));
}

Bytes receiveBytes(Communicator &ranks, size_t size, int peer) {
  return Bytes::make(
      size, [&](std::byte *to) { ranks.run(Call::receive(to, size, DataType::U8, peer)); });
}

} // namespace

SharedFile::SharedFile(const gpipe_pipeline &pipeline, gpipe_role role,
                       std::vector<LazyArray> others, const OutputFile *file)
    : pipeline(pipeline), holders(pipeline, role) {
  agreeOnTensors(std::move(others), file);
}

void SharedFile::agreeOnTensors(std::vector<LazyArray> others, const OutputFile *file) {
  std::map<std::string, const gpipe_resident *> held;
  for (const gpipe_resident *resident : holders.tensors())
    held[resident->tensor.name] = resident;
  Packet packet;
  failTogether([&] {
    if (!file)
      return;
    std::vector<LazyArray> all;
    for (const gpipe_resident *resident : holders.tensors())
      all.push_back({resident->tensor.name, typeInFiles(*resident)});
    for (LazyArray &array : others) {
      leadersOwn[array.name] = array.fetch;
      all.push_back(std::move(array));
    }
    auto header = std::make_shared<std::string>(safetensorsHeader(all));
    leadersOwn[""] = [header] { return Bytes{header, std::as_bytes(std::span(*header))}; };
    all.insert(all.begin(), {"", {{'u', 1}, {std::ssize(*header)}}});
    for (const std::string &text : {fs::absolute(file->path()).string(),
                                    file->destination().string(), identityOf(file->path())})
      packet.putText(text);
    for (const LazyArray &array : all) {
      packet.putText(array.name);
      packet.put(array.type.byteCount());
    }
  });
  std::string agreed = runtime::fromLeader(packet.bytes);
  PacketReader reader{agreed};
  std::string path(reader.takeText()), name(reader.takeText()), identity(reader.takeText());
  while (!reader.rest.empty()) {
    std::string own(reader.takeText());
    auto bytes = reader.take<uint64_t>();
    tensors.push_back({own, std::exchange(size, size + bytes), bytes, held[own]});
  }
  findWriters(path, name, identity);
}

/// Only the leader's host needs to have the folder.
void SharedFile::findWriters(const std::string &path, const std::string &name,
                             const std::string &identity) {
  failTogether([&] {
    if (Descriptor opened{::open(path.c_str(), O_WRONLY | O_CLOEXEC)};
        isLeader() || (opened && identityOf(path) == identity))
      output.emplace(std::move(opened), name);
  });
  std::vector<std::string> reaches(worldSize(pipeline), "yes");
  if (Processes *processes = Processes::current())
    reaches = gatherTexts(processes->world(), output ? "yes" : "", /*forAll=*/true);
  for (int rank = 0; rank < worldSize(pipeline); ++rank)
    if (!reaches[rank].empty())
      writers.push_back(rank);
  rangeBytes = (size / writers.size() / kPageBytes + 1) * kPageBytes;
}

std::optional<SharedFile::Slab> SharedFile::slabAt(size_t range, uint64_t offset) const {
  uint64_t end = startOfRange(range + 1);
  if (offset >= end)
    return std::nullopt;
  const Tensor &tensor = *std::prev(std::ranges::upper_bound(tensors, offset, {}, &Tensor::offset));
  if (!tensor.resident || tensor.resident->permutation.count == 0)
    end = std::min(end, offset + kSlabBytes);
  return Slab{&tensor, offset - tensor.offset, std::min(end, tensor.offset + tensor.size) - offset};
}

// All ranks go through the slabs in one order, so no two wait for each other. It takes a slab of
// each range in turn, which keeps all writers busy.
void SharedFile::writeAs(Communicator &ranks, RankMemory &memory) {
  std::vector<uint64_t> next;
  for (size_t range = 0; range < writers.size() && startOfRange(range) < size; ++range)
    next.push_back(startOfRange(range));
  for (bool goesOn = true; std::exchange(goesOn, false);)
    for (size_t range = 0; range < next.size(); ++range)
      if (std::optional<Slab> slab = slabAt(range, next[range])) {
        goesOn = true;
        next[range] += slab->size;
        Bytes bytes = slab->tensor->resident ? fromHolders(*slab, writers[range], ranks, memory)
                                             : fromLeader(*slab, writers[range], ranks);
        if (writers[range] == ranks.rank())
          keepFailure([&] { write(*slab, range, bytes); });
      }
}

Bytes SharedFile::fromLeader(const Slab &slab, int writer, Communicator &ranks) {
  if (ranks.rank() != 0)
    return ranks.rank() == writer ? receiveBytes(ranks, slab.size, 0) : Bytes();
  Bytes copy = Bytes::make(slab.size, [&](std::byte *to) {
    std::fill_n(to, slab.size, std::byte{0});
    keepFailure([&] {
      forEachSlab(leadersOwn.at(slab.tensor->name)().slice(slab.first, slab.size),
                  [&](std::span<const std::byte> part) { to = std::ranges::copy(part, to).out; });
    });
  });
  if (writer != 0)
    sendBytes(ranks, copy, writer);
  return copy;
}

Bytes SharedFile::fromHolders(const Slab &slab, int writer, Communicator &ranks,
                              RankMemory &memory) const {
  const gpipe_resident &tensor = *slab.tensor->resident;
  bool isTransposed = tensor.permutation.count > 0, writes = ranks.rank() == writer;
  uint64_t first = isTransposed ? 0 : slab.first,
           count = isTransposed ? slab.tensor->size : slab.size;
  Bytes bytes = Bytes::make(writes ? count : 0, [&](std::byte *to) {
    for (auto [rank, resident] : holders.of(slab.tensor->name, writer)) {
      if (!writes && rank != ranks.rank())
        continue;
      Holding held = Holding::upToDate(*resident, pipeline.mesh, rank);
      size_t from = held.placeOf(first), end = held.placeOf(first + count);
      if (from == end)
        continue;
      Bytes own = rank == ranks.rank() ? memory.fetch(*resident, from, end)
                                       : receiveBytes(ranks, end - from, rank);
      if (writes)
        held.scatter(own.span, first, {to, count});
      else
        sendBytes(ranks, own, writer);
    }
  });
  return writes && isTransposed ? inFileOrder(tensor, bytes).slice(slab.first, slab.size) : bytes;
}

void SharedFile::write(const Slab &slab, size_t range, const Bytes &bytes) {
  const gpipe_resident *resident = slab.tensor->resident;
  bool isOdd = false;
  if (resident && resident->role == GPIPE_TRAINED) {
    ElementType element = typeOf(resident->tensor).element;
    isOdd = !isFinite({{element, {static_cast<int64_t>(bytes.size() / element.bytes)}}, bytes});
  }
  uint32_t checksum = extendChecksum(0, bytes.span);
  output.value().writeAt(slab.tensor->offset + slab.first, bytes.span);
  std::scoped_lock lock(mutex);
  checksums[range] = joinChecksums(checksums[range], checksum, bytes.size());
  if (isOdd)
    oddTensors.insert(slab.tensor->name);
}

void SharedFile::keepFailure(const std::function<void()> &work) try {
  work();
} catch (const Error &) {
  std::scoped_lock lock(mutex);
  failure = failure ? failure : std::current_exception();
}

std::string SharedFile::sync() {
  if (failure)
    std::rethrow_exception(failure);
  if (output)
    output->sync();
  Packet packet;
  for (auto [range, checksum] : checksums)
    packet.put(checksum);
  return packet.bytes;
}

std::pair<uint64_t, uint32_t> SharedFile::summarize(std::span<const std::string> packed) const {
  uint32_t checksum = 0;
  size_t range = 0;
  for (const std::string &text : packed)
    for (PacketReader reader{text}; !reader.rest.empty(); ++range)
      checksum = joinChecksums(checksum, reader.take<uint32_t>(),
                               startOfRange(range + 1) - startOfRange(range));
  return {size, checksum};
}

} // namespace gpipe::runtime
