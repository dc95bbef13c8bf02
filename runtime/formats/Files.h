// Reading files by mapping them, and writing them whole or not at all.

#pragma once

#include "formats/Cleanup.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

namespace gpipe {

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

/// `Mapping.h` deals with one that changes afterwards.
Bytes mapFile(const fs::path &path);

/// An open file, which never has the number of a standard stream.
class Descriptor {
public:
  /// Takes what `open` returned, which may be a failure.
  explicit Descriptor(int opened = -1);
  Descriptor(Descriptor &&other) noexcept : number(std::exchange(other.number, -1)) {}
  Descriptor &operator=(Descriptor &&other) noexcept {
    std::swap(number, other.number);
    return *this;
  }
  ~Descriptor();

  int get() const { return number; }
  explicit operator bool() const { return number >= 0; }

private:
  int number;
};

/// A name beside `destination` for a file or folder that is not complete yet. Unless it is
/// committed, whatever has that name is removed and `destination` stays as it was.
class PendingPath {
public:
  explicit PendingPath(fs::path destination);

  const fs::path &path() const { return temporary->path; }
  void commit();

private:
  fs::path destination;
  std::optional<TemporaryPath> temporary;
};

/// Writes into a file that exists, from any thread. Errors call it `name`.
class FileWriter {
public:
  FileWriter(Descriptor descriptor, fs::path name);

  void writeAt(uint64_t offset, std::span<const std::byte> bytes) const;
  /// Waits until what this process has written is on the disk.
  void sync() const;

  const fs::path name;

private:
  [[noreturn]] void failToWrite() const;

  Descriptor descriptor;
};

/// A file that appears under its name only once it is complete.
class OutputFile {
public:
  explicit OutputFile(const fs::path &destination);

  void writeAt(uint64_t offset, std::span<const std::byte> bytes);
  void append(std::span<const std::byte> bytes) { writeAt(end, bytes); }
  void append(std::string_view text) { append(std::as_bytes(std::span(text))); }
  /// Where it is until then.
  const fs::path &path() const { return pending.path(); }
  const fs::path &destination() const { return writer.name; }
  /// The slow part of `commit`, which may come first.
  void sync() const { writer.sync(); }
  void commit();

private:
  PendingPath pending;
  FileWriter writer;
  uint64_t end = 0;
};

void writeFile(const fs::path &path, std::string_view text);

} // namespace gpipe
