// A mapped file can change under its reader. Whoever has read from one checks it afterwards.

#pragma once

#include "formats/Error.h"
#include "formats/Files.h"

namespace gpipe {

class FileChanged : public Error {
public:
  using Error::Error;
};

/// If `bytes` lie in a mapped file, throws `FileChanged` if that has been written to since it was
/// opened. One that was only renamed, removed or replaced by another still has its contents.
void checkUnchanged(const Bytes &bytes);
/// The same for every file that is mapped.
void checkMappedFiles();

/// While one lives, a mapped file that was cut short reads as zeros and counts as changed, where it
/// would end the process with SIGBUS. Other such signals go to the handler that was there.
class MappingGuard {
public:
  MappingGuard();
  MappingGuard(const MappingGuard &) = delete;
  MappingGuard &operator=(const MappingGuard &) = delete;
  ~MappingGuard();
};

/// Equal in two processes, on any hosts, only if they see one file in one state.
std::string identityOf(const fs::path &file);

struct OpenedFile;
class Spool;

/// Some bytes that are needed later. The system limits a process's mappings, so past some thousands
/// this lets go of its own, and maps the file again for each use.
class FileRange {
public:
  FileRange() = default;
  /// Bytes in a file that has no name then move to `spool`, if there is one.
  explicit FileRange(Bytes bytes, Spool *spool = nullptr);

  Bytes map() const;
  void checkUnchanged() const;

private:
  Bytes kept;
  /// Only if the mapping was let go.
  std::shared_ptr<const OpenedFile> file;
  uint64_t offset = 0, size = 0;
};

/// Maps a file that has no name, and that only this process writes.
Bytes mapOwnFile(int descriptor, uint64_t size);

} // namespace gpipe
