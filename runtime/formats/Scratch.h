// Room for data that was decoded or set aside, and may be larger than memory.

#pragma once

#include "formats/Files.h"

namespace gpipe {

/// All of these together take a few megabytes of memory. The rest are nameless files, which vanish
/// however the process ends.
class Scratch {
public:
  /// Throws unless there is room in `folder`, which by default is $TMPDIR or /var/tmp.
  explicit Scratch(uint64_t size, fs::path folder = {});

  void writeAt(uint64_t offset, std::span<const std::byte> bytes);
  /// Every byte must have been written.
  Bytes contents() const;

private:
  uint64_t size;
  fs::path folder;
  Descriptor descriptor;
  std::shared_ptr<std::byte[]> memory;
};

/// One nameless file for any number of arrays. Several threads may use it at once.
class Spool {
public:
  /// Returns the file, which is open for as long as this lives, and the offset in it.
  std::pair<int, uint64_t> append(const Bytes &bytes);

private:
  std::mutex mutex;
  Descriptor descriptor;
  uint64_t end = 0;
};

} // namespace gpipe
