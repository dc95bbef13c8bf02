// CRC-32, as ZIP files and Python's `zlib.crc32` compute it.

#pragma once

#include "formats/Files.h"

#include <map>
#include <optional>

namespace gpipe {

/// The checksum of all that `checksum` covers, followed by `bytes`. That of nothing is 0.
uint32_t extendChecksum(uint32_t checksum, std::span<const std::byte> bytes);

/// The checksum of what `first` covers, followed by the `size` bytes that `second` covers.
uint32_t joinChecksums(uint32_t first, uint32_t second, uint64_t size);

/// Puts together the checksum of bytes that come in any order.
class PiecewiseChecksum {
public:
  void add(uint64_t offset, std::span<const std::byte> bytes);
  /// Nothing unless the pieces covered `size` bytes exactly once.
  std::optional<uint32_t> of(uint64_t size) const;

private:
  struct Piece {
    uint64_t size;
    uint32_t checksum;
  };

  /// By offset. Neighbours are joined.
  std::map<uint64_t, Piece> pieces;
  bool overlaps = false;
};

/// Leaves none of a mapped file resident.
uint32_t checksumOf(const Bytes &bytes);

} // namespace gpipe
