#include "formats/Mapping.h"

#include "formats/Errno.h"
#include "formats/Pages.h"
#include "formats/Scratch.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <fcntl.h>
#include <map>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace gpipe {

struct OpenedFile {
  /// As the user spelt it, and absolute. Both are empty for a scratch file.
  std::string name, path;
  struct stat status{};
  /// Of a scratch file, while that is open.
  int descriptor = -1;
  mutable std::atomic<bool> hasFaulted = false;
};

namespace {

/// A quarter of what Linux allows by default.
constexpr size_t kMostKeptMappings = 16384;
/// Reading one byte can map its neighbours, up to this many.
constexpr size_t kHugePage = size_t{2} << 20U;

/// Its type also tells a mapped file from other memory.
struct Unmap {
  std::shared_ptr<const OpenedFile> file;
  uint64_t offset;
  size_t size;

  void operator()(void *start) const;
};

/// No thread reads a mapped file while it holds the mutex, so the signal handler may take that.
struct Registry {
  std::mutex mutex;
  std::map<char *, std::pair<size_t, const OpenedFile *>> mappings;
  int guards = 0;
  bool hasHandler = false;
  struct sigaction earlierHandler{};
};

Registry &registry() {
  static Registry *const kAll = [] {
    auto release = [] { registry().mutex.unlock(); };
    ::pthread_atfork([] { registry().mutex.lock(); }, release, release);
    return new Registry;
  }();
  return *kAll;
}

void Unmap::operator()(void *start) const {
  std::unique_lock lock(registry().mutex);
  registry().mappings.erase(static_cast<char *>(start));
  lock.unlock();
  ::munmap(start, size);
}

bool replaceByZeros(char *address) {
  std::scoped_lock lock(registry().mutex);
  auto after = registry().mappings.upper_bound(address);
  if (after == registry().mappings.begin())
    return false;
  const auto &[start, mapping] = *std::prev(after);
  if (address >= start + mapping.first)
    return false;
  mapping.second->hasFaulted = true;
  return ::mmap(start, mapping.first, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
         MAP_FAILED;
}

void onBusError(int signal, siginfo_t *info, void *context) {
  if (replaceByZeros(static_cast<char *>(info->si_addr)))
    return;
  const struct sigaction &earlier = registry().earlierHandler;
  if ((earlier.sa_flags & SA_SIGINFO) != 0)
    return earlier.sa_sigaction(signal, info, context);
  ::sigaction(signal, &earlier, nullptr);
  std::raise(signal);
}

Error cannotRead(std::string_view name, std::string_view reason) {
  return Error("cannot read ", name.empty() ? "a scratch file" : quote(name), ": ", reason);
}

bool operator==(const timespec &x, const timespec &y) {
  return x.tv_sec == y.tv_sec && x.tv_nsec == y.tv_nsec;
}

/// A writer can put the time of the contents back, but not that of the inode. New links and modes
/// move the latter too.
bool hasChanged(const struct stat &then, const struct stat &now) {
  auto metadata = [](const struct stat &x) {
    return std::tie(x.st_nlink, x.st_mode, x.st_uid, x.st_gid);
  };
  return now.st_size != then.st_size || now.st_mtim != then.st_mtim ||
         (now.st_ctim != then.st_ctim && metadata(now) == metadata(then));
}

void check(const OpenedFile &file, bool mustExist = false) {
  if (file.name.empty() && file.hasFaulted)
    throw FileChanged("the disk of a scratch file has failed");
  if (file.name.empty())
    return;
  struct stat now{};
  bool exists = ::stat(file.path.c_str(), &now) == 0 && now.st_ino == file.status.st_ino &&
                now.st_dev == file.status.st_dev;
  if (exists ? hasChanged(file.status, now) : mustExist)
    throw FileChanged(quote(file.name), " has changed while in use");
  if (file.hasFaulted)
    throw FileChanged(quote(file.name), " was cut short while in use, or its disk has failed");
}

Bytes mapRange(std::shared_ptr<const OpenedFile> file, int descriptor, uint64_t offset,
               uint64_t size) {
  static const auto kPage = static_cast<uint64_t>(::sysconf(_SC_PAGESIZE));
  if (size == 0)
    return {};
  uint64_t skipped = offset % kPage;
  Unmap unmap{std::move(file), offset - skipped, skipped + size};
  void *memory = ::mmap(nullptr, unmap.size, PROT_READ, MAP_PRIVATE, descriptor,
                        static_cast<off_t>(unmap.offset));
  if (memory == MAP_FAILED)
    throw cannotRead(unmap.file->name, lastError());
  Bytes bytes{std::shared_ptr<void>(memory, unmap),
              {static_cast<const std::byte *>(memory) + skipped, size}};
  std::scoped_lock lock(registry().mutex);
  registry().mappings[static_cast<char *>(memory)] = {unmap.size, unmap.file.get()};
  return bytes;
}

Descriptor openToRead(const OpenedFile &file) {
  // Without the second flag, a named pipe would wait for a writer.
  Descriptor opened(::open(file.path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!opened)
    throw cannotRead(file.name, lastError());
  return opened;
}

const Unmap *mappingOf(const Bytes &bytes) { return std::get_deleter<Unmap>(bytes.owner); }

std::byte *startOf(const Bytes &mapped) {
  return static_cast<std::byte *>(const_cast<void *>(mapped.owner.get()));
}

bool hasManyMappings() {
  std::scoped_lock lock(registry().mutex);
  return registry().mappings.size() > kMostKeptMappings;
}

} // namespace

Bytes mapFile(const fs::path &path) {
  auto file = std::make_shared<OpenedFile>();
  file->name = path;
  file->path = path.empty() ? path : fs::absolute(path);
  Descriptor opened = openToRead(*file);
  if (::fstat(opened.get(), &file->status) != 0)
    throw cannotRead(file->name, lastError());
  if (mode_t mode = file->status.st_mode; !S_ISREG(mode))
    throw cannotRead(file->name, S_ISDIR(mode) ? "it is a folder" : "it is not a regular file");
  return mapRange(file, opened.get(), 0, file->status.st_size);
}

Bytes mapOwnFile(int descriptor, uint64_t size) {
  return mapRange(std::make_shared<OpenedFile>(), descriptor, 0, size);
}

void checkUnchanged(const Bytes &bytes) {
  if (const Unmap *mapping = mappingOf(bytes))
    check(*mapping->file);
}

void checkMappedFiles() {
  std::scoped_lock lock(registry().mutex);
  for (const auto &[start, mapping] : registry().mappings)
    check(*mapping.second);
}

MappingGuard::MappingGuard() {
  Registry &all = registry();
  std::scoped_lock lock(all.mutex);
  ++all.guards;
  struct sigaction handler{};
  handler.sa_sigaction = onBusError;
  handler.sa_flags = SA_SIGINFO;
  if (!std::exchange(all.hasHandler, true))
    ::sigaction(SIGBUS, &handler, &all.earlierHandler);
}

MappingGuard::~MappingGuard() {
  Registry &all = registry();
  std::scoped_lock lock(all.mutex);
  // Another model's handler may have come since, and pass its signals on to this one.
  struct sigaction present{};
  if (--all.guards == 0 && ::sigaction(SIGBUS, nullptr, &present) == 0 &&
      present.sa_sigaction == onBusError)
    all.hasHandler = ::sigaction(SIGBUS, &all.earlierHandler, nullptr) != 0;
}

std::string identityOf(const fs::path &file) {
  struct stat x{};
  if (::stat(file.c_str(), &x) != 0)
    throw cannotRead(file.string(), lastError());
  return concat(x.st_ino, " ", x.st_size, " ", x.st_ctim.tv_sec, ".", x.st_ctim.tv_nsec, ";");
}

FileRange::FileRange(Bytes bytes, Spool *spool) : size(bytes.size()) {
  const Unmap *mapping = mappingOf(bytes);
  if (!mapping || !hasManyMappings() || (mapping->file->name.empty() && !spool)) {
    kept = std::move(bytes);
  } else if (!mapping->file->name.empty()) {
    file = mapping->file;
    offset = mapping->offset + (bytes.data() - startOf(bytes));
  } else {
    auto shared = std::make_shared<OpenedFile>();
    std::tie(shared->descriptor, offset) = spool->append(bytes);
    file = std::move(shared);
  }
}

Bytes FileRange::map() const {
  if (!file)
    return kept;
  if (file->name.empty())
    return mapRange(file, file->descriptor, offset, size);
  Descriptor opened = openToRead(*file);
  check(*file, /*mustExist=*/true);
  return mapRange(file, opened.get(), offset, size);
}

void FileRange::checkUnchanged() const { file ? check(*file) : gpipe::checkUnchanged(kept); }

void releasePages(const Bytes &bytes) {
  const Unmap *mapping = mappingOf(bytes);
  if (!mapping)
    return;
  size_t offset = bytes.data() - startOf(bytes), first = offset / kHugePage * kHugePage;
  size_t end =
      std::min((offset + bytes.size() + kHugePage - 1) / kHugePage * kHugePage, mapping->size);
  ::madvise(startOf(bytes) + first, end - first, MADV_DONTNEED);
}

void prefetchPages(const Bytes &bytes) {
  // One call reads no more than the device's read-ahead, which is usually at least this.
  constexpr size_t kRequest = size_t{128} << 10U;
  static const auto kPage = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  if (!mappingOf(bytes))
    return;
  size_t offset = bytes.data() - startOf(bytes), end = offset + bytes.size();
  for (size_t at = offset / kPage * kPage; at < end; at += kRequest)
    ::madvise(startOf(bytes) + at, std::min(kRequest, end - at), MADV_WILLNEED);
}

void forEachSlab(const Bytes &bytes, const std::function<void(std::span<const std::byte>)> &visit) {
  try {
    for (size_t offset = 0; offset < bytes.size(); offset += kSlabBytes) {
      Bytes slab = bytes.slice(offset, std::min(kSlabBytes, bytes.size() - offset));
      visit(slab.span);
      releasePages(slab);
    }
  } catch (const Error &) {
    checkUnchanged(bytes); // The likelier cause.
    throw;
  }
  checkUnchanged(bytes);
}

void RecentPages::noteRead(const Bytes &bytes, size_t offset, size_t size) {
  constexpr size_t kMostParts = 12;
  if (!mappingOf(bytes))
    return;
  const std::byte *file = startOf(bytes);
  size_t first = bytes.data() + offset - file;
  std::scoped_lock lock(mutex);
  for (size_t at = first / kHugePage * kHugePage; at < first + size; at += kHugePage) {
    if (std::ranges::find(parts, file + at, &Bytes::data) != parts.end())
      continue;
    parts.push_back({bytes.owner, {file + at, 1}});
    if (parts.size() > kMostParts) {
      releasePages(parts.front());
      parts.pop_front();
    }
  }
}

} // namespace gpipe
