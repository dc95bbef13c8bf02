#include "formats/Scratch.h"

#include "formats/Mapping.h"
#include "formats/Pages.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fcntl.h>
#include <unistd.h>

namespace gpipe {
namespace {

constexpr uint64_t kMostMemory = 2 * kSlabBytes;
std::atomic<uint64_t> memoryInUse = 0;

/// Not /tmp, which is often memory.
std::string scratchFolder() {
  const char *folder = std::getenv("TMPDIR");
  return folder && *folder ? folder : "/var/tmp";
}

Descriptor openNamelessFile(const fs::path &folder) {
  std::string name = concat(folder.empty() ? scratchFolder() : folder.string(), "/gpipe-XXXXXX");
  Descriptor opened(::mkostemp(name.data(), O_CLOEXEC));
  if (opened)
    ::unlink(name.c_str());
  return opened;
}

[[noreturn]] void failToWrite(uint64_t size, const fs::path &folder) {
  std::string reason = std::generic_category().message(errno);
  throw Error("cannot write a scratch file of ", size, " bytes in ",
              quote(folder.empty() ? scratchFolder() : folder.string()), ": ", reason,
              folder.empty() ? "; set TMPDIR to a folder with room" : "");
}

} // namespace

Scratch::Scratch(uint64_t size, fs::path place) : size(size), folder(std::move(place)) {
  if (size > 0 && memoryInUse + size > kMostMemory)
    descriptor = openNamelessFile(folder);
  if (descriptor && ::fallocate(descriptor.get(), 0, 0, static_cast<off_t>(size)) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
    failToWrite(size, folder);
  if (descriptor)
    return;
  // Also where no file can be made, as in a read-only container.
  auto *start = new std::byte[size];
  memoryInUse += size;
  memory.reset(start, [size](const std::byte *bytes) {
    delete[] bytes;
    memoryInUse -= size;
  });
}

void Scratch::writeAt(uint64_t offset, std::span<const std::byte> bytes) {
  if (memory)
    std::ranges::copy(bytes, memory.get() + offset);
  else if (!writeAll(descriptor.get(), offset, bytes))
    failToWrite(size, folder);
}

Bytes Scratch::contents() const {
  return memory ? Bytes{memory, {memory.get(), size}} : mapOwnFile(descriptor.get(), size);
}

std::pair<int, uint64_t> Spool::append(const Bytes &bytes) {
  std::scoped_lock lock(mutex);
  if (!descriptor)
    descriptor = openNamelessFile({});
  if (!descriptor || !writeAll(descriptor.get(), end, bytes.span))
    failToWrite(end + bytes.size(), {});
  return {descriptor.get(), std::exchange(end, end + bytes.size())};
}

} // namespace gpipe
