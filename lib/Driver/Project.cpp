#include "Driver/Project.h"

#include "Driver/Installation.h"
#include "formats/Error.h"
#include "gpipe/ToolchainCommands.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"

#include <algorithm>
#include <unistd.h>

namespace gpipe {
namespace {

constexpr const char *kMarker = ".gpipe-project";
/// What an earlier project may hold, beside what every project does, that must not outlive it.
constexpr std::array kStale = {"build", "kernels.cu", "kernels.o"};

/// Absolute, with links followed and without a final slash.
fs::path resolve(const fs::path &path) {
  fs::path resolved = fs::weakly_canonical(fs::absolute(path));
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

bool isWithin(const fs::path &path, const fs::path &folder) {
  return std::ranges::mismatch(folder, resolve(path)).in1 == folder.end();
}

/// The files that are the same in every project, each with its place there.
std::vector<std::pair<fs::path, fs::path>> copiedFiles() {
  llvm::SmallVector<llvm::StringRef> words;
  llvm::StringRef(commands::kProjectFiles).split(words, ';');
  std::vector<std::pair<fs::path, fs::path>> files;
  for (size_t i = 0; i + 1 < words.size(); i += 2)
    files.emplace_back(words[i].str(), relocate(words[i + 1]));
  return files;
}

std::string fillTemplate(const char *file, Target target) {
  constexpr std::string_view kPlaceholder = "@TARGET@";
  std::string text(mapFile(fs::path(relocate(commands::kProjectTemplates)) / file).text());

  return text.replace(text.find(kPlaceholder), kPlaceholder.size(), infoOf(target).name);
}

/// Makes every move or, as far as it can, none.
void moveAll(llvm::ArrayRef<std::pair<fs::path, fs::path>> moves) {
  for (auto [done, move] : llvm::enumerate(moves)) {
    try {
      fs::rename(move.first, move.second);
    } catch (const fs::filesystem_error &) {
      std::error_code ignored;
      for (const auto &[from, to] : llvm::reverse(moves.take_front(done)))
        fs::rename(to, from, ignored);
      throw;
    }
  }
}

[[noreturn]] void failToWrite(const std::string &name, const fs::filesystem_error &error) {
  throw Error("cannot write the project ", name, ": ", quote(error.path1().string()), ": ",
              error.code().message());
}

} // namespace

PendingProject::PendingProject(const fs::path &folder, std::initializer_list<fs::path> otherFiles)
    : name(quote(folder.string())) {
  try {
    destination = resolve(folder);
    if (fs::exists(destination) && !fs::is_directory(destination))
      throw Error("cannot write the project ", name, ": it is not a folder");
    if (fs::exists(destination) && !fs::is_empty(destination) && !fs::exists(destination / kMarker))
      throw Error(name, " is not empty, and --emit did not write it; name a new or empty folder");
    if (isWithin(fs::current_path(), destination))
      throw UsageError("--emit replaces ", name, ", so run the command from outside that folder");
    for (const fs::path &file : otherFiles)
      if (!file.empty() && isWithin(file, destination))
        throw UsageError("--emit replaces ", name, ", so keep ", quote(file.string()),
                         " outside that folder");
    for (const auto &[place, source] : copiedFiles())
      if (isWithin(destination, resolve(source)))
        throw UsageError(name, " lies among the sources that --emit copies; name another folder");
    if (!fs::exists(destination.parent_path()))
      throw Error("cannot write the project ", name, ": its parent folder does not exist");

    std::unique_lock held = holdBackCleanup();
    pending.emplace(concat(destination.string(), ".partial-", ::getpid()));
    fs::remove_all(pending->path);
    fs::create_directory(pending->path);
  } catch (const fs::filesystem_error &error) {
    failToWrite(name, error);
  }
}

void PendingProject::write(Target target, const Sources &sources, std::vector<LazyArray> weights) {
  const fs::path &temporary = pending->path;
  try {
    std::unique_lock held = holdBackCleanup(); // Making folders would bring this one back.
    for (const auto &[place, source] : copiedFiles()) {
      fs::create_directories((temporary / place).parent_path());
      fs::copy(source, temporary / place, fs::copy_options::recursive);
    }
  } catch (const fs::filesystem_error &error) {
    failToWrite(name, error);
  }
  for (const char *file : {"CMakeLists.txt", "README.md"})
    writeFile(temporary / file, fillTemplate(file, target));
  writeFile(temporary / kMarker, "gpipe-compile --emit wrote this folder, and may replace it.\n");
  sources.write(target, temporary);
  OutputFile weightsFile(temporary / "program.weights");
  writeSafetensors(weightsFile, std::move(weights), sources.weightsKey);
  weightsFile.commit();
}

void PendingProject::commit() {
  const fs::path &temporary = pending->path;
  try {
    if (!fs::exists(destination))
      return fs::rename(temporary, destination);
    fs::path earlier = concat(destination.string(), ".replaced-", ::getpid());
    std::vector<std::pair<fs::path, fs::path>> moves{{destination, earlier},
                                                     {temporary, destination}};
    for (const fs::directory_entry &entry : fs::directory_iterator(destination))
      if (fs::path file = entry.path().filename();
          !fs::exists(temporary / file) && !llvm::is_contained(kStale, file))
        moves.emplace_back(earlier / file, destination / file);
    moveAll(moves);
    std::error_code ignored;
    fs::remove_all(earlier, ignored);
  } catch (const fs::filesystem_error &error) {
    failToWrite(name, error);
  }
}

} // namespace gpipe
