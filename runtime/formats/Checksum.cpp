#include "formats/Checksum.h"

#include "formats/Pages.h"

#include "formats/Zlib.h"

namespace gpipe {

uint32_t extendChecksum(uint32_t checksum, std::span<const std::byte> bytes) {
  if (bytes.empty()) // To zlib, a null pointer means a fresh start.
    return checksum;
  return GPIPE_ZLIB(crc32_z)(checksum, reinterpret_cast<const uint8_t *>(bytes.data()),
                             bytes.size());
}

uint32_t joinChecksums(uint32_t first, uint32_t second, uint64_t size) {
  return GPIPE_ZLIB(crc32_combine)(first, second, static_cast<z_off_t>(size));
}

void PiecewiseChecksum::add(uint64_t offset, std::span<const std::byte> bytes) {
  if (bytes.empty() || overlaps)
    return;
  auto [piece, isNew] = pieces.try_emplace(offset, Piece{bytes.size(), extendChecksum(0, bytes)});
  overlaps = !isNew;
  auto joinNext = [&](auto first) {
    auto &[start, own] = *first;
    if (auto next = std::next(first); next != pieces.end() && start + own.size == next->first) {
      own = {own.size + next->second.size,
             joinChecksums(own.checksum, next->second.checksum, next->second.size)};
      pieces.erase(next);
    }
  };
  joinNext(piece);
  if (piece != pieces.begin())
    joinNext(std::prev(piece));
}

std::optional<uint32_t> PiecewiseChecksum::of(uint64_t size) const {
  if (overlaps || pieces.size() != 1 || !pieces.contains(0) || pieces.at(0).size != size)
    return std::nullopt;
  return pieces.at(0).checksum;
}

uint32_t checksumOf(const Bytes &bytes) {
  uint32_t checksum = 0;
  forEachSlab(bytes, [&](auto slab) { checksum = extendChecksum(checksum, slab); });
  return checksum;
}

} // namespace gpipe
