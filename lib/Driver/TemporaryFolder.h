// A folder for files that no one needs afterwards.

#pragma once

#include "formats/Cleanup.h"
#include "formats/Error.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"

namespace gpipe {

class TemporaryFolder : public TemporaryPath {
public:
  TemporaryFolder() : TemporaryFolder(holdBackCleanup()) {}

private:
  explicit TemporaryFolder(std::unique_lock<std::recursive_mutex>) : TemporaryPath(create()) {}

  static fs::path create() {
    llvm::SmallString<128> created;
    if (std::error_code error = llvm::sys::fs::createUniqueDirectory("gpipe", created))
      throw Error("cannot create a temporary folder: ", error.message());
    return created.c_str();
  }
};

} // namespace gpipe
