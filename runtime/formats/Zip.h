// The part of the ZIP format that .npz files use. Zip libraries only stream members, and these
// must be mapped when read and filled in any order when written.

#pragma once

#include "formats/Checksum.h"

#include <string>
#include <vector>

namespace gpipe {

struct ZipMember {
  std::string name;
  uint64_t headerOffset = 0, storedSize = 0, size = 0, method = 0, checksum = 0;

  /// Shares the archive's memory, unless the member is compressed. Checks the checksum.
  Bytes extract(const Bytes &archive) const;
  /// Its first `length` bytes, or all if it has fewer. Nothing checks them.
  Bytes peek(const Bytes &archive, uint64_t length) const;
};

std::vector<ZipMember> listZip(const Bytes &archive);

/// Writes an uncompressed archive whose members' sizes are known beforehand.
class ZipWriter {
public:
  explicit ZipWriter(const fs::path &path) : file(path) {}

  /// Reserves a member, and returns its number.
  size_t add(std::string name, uint64_t size);
  void write(size_t member, uint64_t offset, std::span<const std::byte> bytes);
  void commit();

private:
  struct Entry {
    std::string name;
    uint64_t headerOffset, dataOffset, size;
    /// It saves reading the member back.
    PiecewiseChecksum pieces;
  };

  OutputFile file;
  std::vector<Entry> entries;
  uint64_t end = 0;
};

} // namespace gpipe
