// A checkpoint is added in these steps. Until the third, the folder's newest is the old one, whole.
//
//  1. The new manifest is written as `checkpoint.json.next`, and then its files get their names.
//  2. A new folder in `earlier` gets a copy of the old manifest.
//  3. The new manifest replaces the old.
//  4. The old files move to their manifest's copy, and the oldest folders are removed.
//
// So every file of ours is named by a manifest or is partial, and no other is ever removed.

#include "formats/CheckpointWriter.h"

#include "formats/Checksum.h"
#include "formats/Pages.h"

#include <algorithm>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

namespace gpipe {
namespace {

constexpr const char *kNextManifest = "checkpoint.json.next";

std::optional<Manifest> manifestAt(const fs::path &path) try {
  return readManifest(path);
} catch (const LaterVersion &) {
  throw;
} catch (const Error &) {
  return std::nullopt;
}

bool names(const std::optional<Manifest> &manifest, const std::string &file) {
  return manifest && (manifest->weights.name == file || manifest->optimizerState.name == file);
}

bool isPartial(const fs::path &file) {
  std::string stem = file.stem();
  bool holdsTensors = (stem.starts_with("weights-") || stem.starts_with("optimizer-")) &&
                      stem.ends_with(".safetensors");
  return file.extension().string().starts_with(".partial-") &&
         (holdsTensors || stem.starts_with(kManifestName));
}

Error asError(const fs::filesystem_error &error) {
  return Error("cannot write ", quote(error.path1().string()), ": ", error.code().message());
}

} // namespace

CheckpointWriter::CheckpointWriter(fs::path place, int64_t kept)
    : folder(std::move(place)), kept(kept) {
  auto refusal = [&](std::string_view reason) {
    return Error("cannot write checkpoints to ", quote(folder.string()), ": ", reason);
  };
  std::error_code error;
  if (fs::create_directories(folder, error))
    syncFolder(folder / "..");
  if (error || ::access(folder.c_str(), W_OK) != 0)
    throw refusal(error ? error.message() : std::generic_category().message(errno));
  manifestAt(folder / kManifestName); // Refuses a later version's folder.
  lock = Descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Any other failure means that the file system has no locks.
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw refusal("another run is saving there; stop it, or name another folder");
}

FolderContents::FolderContents(const fs::path &folder) {
  std::vector<fs::path> places{folder};
  for (const auto &[number, place] : listEarlierCheckpoints(folder))
    places.push_back(place);
  for (std::error_code ignored; const fs::path &place : places) {
    std::optional<Manifest> manifest = manifestAt(place / kManifestName);
    if (manifest)
      runs.push_back(manifest->state.runOrChecksum());
    if (newest.empty() && fs::exists(place / kManifestName, ignored))
      newest = manifest ? concat("step ", manifest->state.step) : "a damaged checkpoint";
  }
}

std::optional<int64_t> CheckpointWriter::newestStep() const {
  std::optional<Manifest> manifest = manifestAt(folder / kManifestName);
  return manifest ? std::optional(manifest->state.step) : std::nullopt;
}

std::unique_ptr<CheckpointWriter::Draft> CheckpointWriter::begin(const RunState &state) try {
  settle();
  return std::make_unique<Draft>(
      folder,
      Manifest{state, {unusedName("weights", state.step)}, {unusedName("optimizer", state.step)}});
} catch (const fs::filesystem_error &error) {
  throw asError(error);
}

void CheckpointWriter::commit(std::unique_ptr<Draft> draft) try {
  try {
    add(*draft);
  } catch (...) {
    settle();
    throw;
  }
  settle();
  auto earlier = listEarlierCheckpoints(folder);
  // NFS keeps a file that is still mapped, and so its folder. A later save tries again.
  for (std::error_code inUse; std::ssize(earlier) >= (replaces ? 1 : kept); earlier.pop_back())
    fs::remove_all(earlier.back().second, inUse);
  replaces = false;
  std::error_code notEmpty;
  fs::remove(folder / kEarlierCheckpoints, notEmpty);
} catch (const fs::filesystem_error &error) {
  throw asError(error);
}

std::string CheckpointWriter::unusedName(const char *stem, int64_t step) const {
  // The present manifest may name a file that is lost, which must not come to mean a new one.
  std::optional<Manifest> present = manifestAt(folder / kManifestName);
  std::string name = concat(stem, "-", step, ".safetensors");
  for (int copy = 2; fs::exists(folder / name) || names(present, name); ++copy)
    name = concat(stem, "-", step, "-", copy, ".safetensors");
  return name;
}

void CheckpointWriter::add(Draft &draft) const {
  writeFile(folder / kNextManifest, formatManifest(draft.manifest));
  draft.weights.commit();
  draft.optimizerState.commit();

  if (std::optional<int64_t> step = newestStep()) {
    constexpr size_t kDigits = 6;
    auto earlier = listEarlierCheckpoints(folder);
    std::string number = std::to_string(earlier.empty() ? 1 : earlier.front().first + 1);
    number.insert(0, kDigits - std::min(number.size(), kDigits), '0');
    fs::path place = folder / kEarlierCheckpoints / concat(number, "-step-", *step);
    fs::create_directories(place);
    writeFile(place / kManifestName, mapFile(folder / kManifestName).text());
    syncFolder(place.parent_path());
  }
  fs::rename(folder / kNextManifest, folder / kManifestName);
  syncFolder(folder);
}

void CheckpointWriter::settle() const {
  removeUncommitted();
  auto earlier = listEarlierCheckpoints(folder);
  if (earlier.empty())
    return;
  const fs::path &place = earlier.front().second;
  std::optional<Manifest> present = manifestAt(folder / kManifestName);
  std::optional<Manifest> copy = manifestAt(place / kManifestName);
  auto isAboutToMove = [&](const Manifest::File &file) {
    return fs::exists(folder / file.name) && !fs::exists(place / file.name);
  };
  if (copy && !names(present, copy->weights.name)) {
    for (const Manifest::File &file : {copy->weights, copy->optimizerState})
      if (isAboutToMove(file) && !names(present, file.name))
        fs::rename(folder / file.name, place / file.name);
  } else if (std::ranges::none_of(fs::directory_iterator(place), [](const fs::path &file) {
               return file.extension() == ".safetensors";
             })) {
    std::error_code inUse;
    fs::remove_all(place, inUse);
  }
}

void CheckpointWriter::removeUncommitted() const {
  std::optional<Manifest> present = manifestAt(folder / kManifestName);
  if (std::optional<Manifest> next = manifestAt(folder / kNextManifest))
    for (const Manifest::File &file : {next->weights, next->optimizerState})
      if (!names(present, file.name))
        fs::remove(folder / file.name);
  fs::remove(folder / kNextManifest);
  for (const fs::path &file : fs::directory_iterator(folder))
    if (isPartial(file))
      fs::remove(file);
}

} // namespace gpipe
