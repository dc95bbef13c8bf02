#include "Driver/BundleFolder.h"

#include "Driver/Toolchain.h"
#include "formats/Error.h"

#include <algorithm>
#include <array>

namespace gpipe {
namespace {

constexpr std::array kHostsOwn{"ld-linux",   "libc.so",       "libdl.so",     "libm.so",
                               "libmvec.so", "libpthread.so", "libresolv.so", "librt.so",
                               "libutil.so", "libcuda.so",    "libnvidia-"};

/// A library, and how the names start of those beside it that it opens only while it runs.
constexpr std::array<std::pair<const char *, const char *>, 2> kCompanions{
    {{"libcudnn.so", "libcudnn_"}, {"libcudart.so", "libnvrtc"}}};

/// Of the links to one library, as in libcudnn_ops.so, .so.9 and .so.9.1.0, the one with the
/// shortest version.
bool isOpenedByThisName(const fs::path &library) {
  if (library.filename().string().find(".so.") == std::string::npos)
    return false;
  for (fs::path shorter = library; shorter.replace_extension().extension() != ".so";)
    if (fs::exists(shorter))
      return false;
  return true;
}

std::vector<fs::path> companionsOf(const fs::path &library) {
  std::vector<fs::path> companions;
  for (auto [opener, start] : kCompanions)
    if (library.filename().string().starts_with(opener))
      for (const fs::path &other : fs::directory_iterator(library.parent_path()))
        if (other.filename().string().starts_with(start) && isOpenedByThisName(other))
          companions.push_back(other);
  return companions;
}

fs::path checked(const fs::path &folder) {
  if (std::error_code ignored; fs::exists(folder, ignored))
    throw Error(quote(folder.string()), " exists; remove it, or give --bundle a new folder");
  return folder.has_filename() ? folder : folder.parent_path();
}

} // namespace

PendingBundle::PendingBundle(const fs::path &folder) : pending(checked(folder)) {
  std::error_code error;
  if (fs::create_directory(path(), error); !error)
    fs::create_directory(path() / "lib", error);
  if (error)
    throw Error("cannot write the bundle ", quote(folder.string()), ": ", error.message());
}

// The program's own come first: a companion may find the system's C++ library, which is older.
void PendingBundle::addLibrariesOf(const fs::path &program) {
  std::vector<fs::path> added;
  for (const fs::path &library : listLibrariesOf(program))
    if (add(library))
      added.push_back(library);
  for (const fs::path &library : added)
    for (const fs::path &companion : companionsOf(library))
      if (add(companion))
        addLibrariesOf(companion);
}

bool PendingBundle::add(const fs::path &library) {
  std::string name = library.filename();
  fs::path copy = path() / "lib" / name;
  if (std::ranges::any_of(kHostsOwn, [&](const char *own) { return name.starts_with(own); }) ||
      fs::exists(copy))
    return false;
  if (std::error_code error; !fs::copy_file(library, copy, error))
    throw Error("cannot copy ", quote(library.string()), " into the bundle: ", error.message());
  return true;
}

} // namespace gpipe
