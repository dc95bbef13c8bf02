// Reading files by mapping them, and writing them whole or not at all.

#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace gpipe {

namespace fs = std::filesystem;

/// Read-only memory that keeps whatever backs it alive.
struct Bytes {
  std::shared_ptr<const void> owner;
  std::span<const std::byte> span;

  /// Fresh memory, which `fill` writes before anyone else sees it.
  template <typename Fill>
  static Bytes make(size_t size, Fill fill) {
    std::shared_ptr<std::byte[]> memory(new std::byte[size]);
    fill(memory.get());
    return {memory, {memory.get(), size}};
  }

  const std::byte *data() const { return span.data(); }
  size_t size() const { return span.size(); }
  std::string_view text() const { return {reinterpret_cast<const char *>(data()), size()}; }

  /// Throws if the range reaches past the end.
  Bytes slice(uint64_t offset, uint64_t length) const;

  /// The little-endian integer of `width` bytes at `offset`.
  uint64_t integer(uint64_t offset, size_t width) const;
};

Bytes mapFile(const fs::path &path);

/// A name beside `destination` for a file or folder that is not complete yet. Unless it is
/// committed, whatever has that name is removed and `destination` stays as it was.
class PendingPath {
public:
  explicit PendingPath(fs::path destination);
  PendingPath(const PendingPath &) = delete;
  PendingPath &operator=(const PendingPath &) = delete;
  ~PendingPath();

  const fs::path &path() const { return temporary; }
  void commit();

private:
  fs::path destination, temporary;
};

/// A file that appears under its name only once it is complete.
class OutputFile {
public:
  explicit OutputFile(const fs::path &destination);
  OutputFile(const OutputFile &) = delete;
  OutputFile &operator=(const OutputFile &) = delete;
  ~OutputFile();

  void writeAt(uint64_t offset, std::span<const std::byte> bytes);
  void append(std::span<const std::byte> bytes) { writeAt(end, bytes); }
  void append(std::string_view text) { append(std::as_bytes(std::span(text))); }
  /// What has been written so far.
  Bytes contents() const { return mapFile(pending.path()); }
  void commit();

private:
  [[noreturn]] void failToWrite() const;

  fs::path destination;
  PendingPath pending;
  int descriptor;
  uint64_t end = 0;
};

void writeFile(const fs::path &path, std::string_view text);

} // namespace gpipe
