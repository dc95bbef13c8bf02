#include "formats/Files.h"

#include "formats/Errno.h"
#include "formats/Error.h"
#include "formats/Pages.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <unistd.h>

namespace gpipe {

static_assert(std::endian::native == std::endian::little, "stored tensors are mapped as they are");

Bytes Bytes::slice(uint64_t offset, uint64_t length) const {
  if (offset > size() || length > size() - offset)
    throw Error("it is cut short: ", length, " bytes are needed at offset ", offset,
                ", and it ends at ", size());
  return {owner, span.subspan(offset, length)};
}

uint64_t Bytes::integer(uint64_t offset, size_t width) const {
  uint64_t value = 0;
  std::memcpy(&value, slice(offset, width).data(), width);
  return value;
}

Descriptor::Descriptor(int opened) : number(opened) {
  // With a standard stream closed, what is printed would land in this file.
  if (number >= 0 && number <= STDERR_FILENO) {
    number = ::fcntl(opened, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    ::close(opened);
  }
}

Descriptor::~Descriptor() {
  if (number >= 0)
    ::close(number);
}

bool writeAll(int descriptor, uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    ssize_t written = ::pwrite(descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR)
      continue;
    if (written < 0)
      return false;
    bytes = bytes.subspan(written);
    offset += written;
  }
  return true;
}

void syncFolder(const fs::path &folder) {
  if (Descriptor opened{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)})
    ::fsync(opened.get());
}

PendingPath::PendingPath(fs::path target) : destination(std::move(target)) {
  auto failure = [&](std::string_view reason) {
    return Error("cannot write ", quote(destination.string()), ": ", reason);
  };
  // Renaming over a folder fails late, and renaming over a device such as /dev/null destroys it.
  std::error_code ignored;
  fs::file_status status = fs::status(destination, ignored);
  if (fs::exists(status) && !fs::is_regular_file(status))
    throw failure(fs::is_directory(status) ? "it is a folder" : "it is not a regular file");
  if (::access(fs::absolute(destination).parent_path().c_str(), W_OK) != 0)
    throw failure(errno == ENOENT ? "its folder does not exist" : lastError());
  temporary.emplace(concat(destination.string(), ".partial-", ::getpid()));
}

void PendingPath::commit() {
  if (::rename(path().c_str(), destination.c_str()) != 0)
    throw Error("cannot write ", quote(destination.string()), ": ", lastError());
}

FileWriter::FileWriter(Descriptor opened, fs::path name)
    : name(std::move(name)), descriptor(std::move(opened)) {
  if (!descriptor)
    failToWrite();
}

void FileWriter::failToWrite() const {
  throw Error("cannot write ", quote(name.string()), ": ", lastError());
}

/// Starts each finished stretch of a large file on its way to the disk, and gives back the cached
/// pages of earlier ones. Reusing those is several times cheaper than a cache that keeps growing.
static void writeBehind(int descriptor, uint64_t start, uint64_t end) {
  constexpr uint64_t kStretch = 8 << 20, kKept = 4 * kStretch, kSwept = 32 * kStretch;
  uint64_t from = start / kStretch * kStretch, to = end / kStretch * kStretch;
  if (from == to)
    return;
  // Both are only advice: `commit` is what reports a failure.
  ::sync_file_range(descriptor, static_cast<off_t>(from), static_cast<off_t>(to - from),
                    SYNC_FILE_RANGE_WRITE);
  if (uint64_t oldest = std::max(from, kSwept) - kSwept; to > oldest + kKept)
    ::posix_fadvise(descriptor, static_cast<off_t>(oldest), static_cast<off_t>(to - kKept - oldest),
                    POSIX_FADV_DONTNEED);
}

void FileWriter::writeAt(uint64_t offset, std::span<const std::byte> bytes) const {
  if (!writeAll(descriptor.get(), offset, bytes))
    failToWrite();
  writeBehind(descriptor.get(), offset, offset + bytes.size());
}

void FileWriter::sync() const {
  if (::fsync(descriptor.get()) != 0)
    failToWrite();
}

OutputFile::OutputFile(const fs::path &destination)
    : pending(destination), writer(Descriptor(uninterrupted([&] {
                                     return ::open(pending.path().c_str(),
                                                   O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
                                   })),
                                   destination) {}

void OutputFile::writeAt(uint64_t offset, std::span<const std::byte> bytes) {
  writer.writeAt(offset, bytes);
  end = std::max(end, offset + bytes.size());
}

void OutputFile::commit() {
  sync();
  pending.commit();
  syncFolder(fs::absolute(writer.name).parent_path());
}

void writeFile(const fs::path &path, std::string_view text) {
  OutputFile file(path);
  file.append(text);
  file.commit();
}

} // namespace gpipe
