// Moves files' pages between the disk and memory, so that they do not pile up in the process.

#pragma once

#include "formats/Files.h"

#include <deque>
#include <functional>
#include <mutex>

namespace gpipe {

/// How much of a large tensor or file to work on at a time.
inline constexpr size_t kSlabBytes = size_t{4} << 20U;

/// If `bytes` lie in a mapped file, lets go of their pages. They can still be read.
void releasePages(const Bytes &bytes);

/// If `bytes` lie in a mapped file, has the system start to read them, and does not wait.
void prefetchPages(const Bytes &bytes);

/// Writes at an offset of an open file. Returns false, with the reason in `errno`, if it cannot.
bool writeAll(int descriptor, uint64_t offset, std::span<const std::byte> bytes);

/// Waits until the folder's names are on the disk, where its file system can tell.
void syncFolder(const fs::path &folder);

/// Visits all of `bytes` in order, and releases each slab after its visit. Throws if their file has
/// changed.
void forEachSlab(const Bytes &bytes, const std::function<void(std::span<const std::byte>)> &visit);

/// For reading in any order, from any thread: keeps only the parts that were read last.
class RecentPages {
public:
  /// Call it after reading `size` bytes at `offset` of `bytes`.
  void noteRead(const Bytes &bytes, size_t offset, size_t size);

private:
  std::mutex mutex;
  std::deque<Bytes> parts;
};

} // namespace gpipe
