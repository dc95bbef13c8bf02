// The folder of `--bundle`: a program, its weights, and in `lib` the libraries that it loads.

#pragma once

#include "formats/Files.h"

namespace gpipe {

/// It appears under its name only once it is complete.
class PendingBundle {
public:
  /// Throws if `folder` exists.
  explicit PendingBundle(const fs::path &folder);

  /// Where the program goes for now.
  const fs::path &path() const { return pending.path(); }
  /// Copies all that `program` loads, but for the C library and NVIDIA's driver, which are the
  /// host's own.
  void addLibrariesOf(const fs::path &program);
  void commit() { pending.commit(); }

private:
  /// Returns whether it was needed.
  bool add(const fs::path &library);

  PendingPath pending;
};

} // namespace gpipe
