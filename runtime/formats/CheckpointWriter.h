// Adds checkpoints to a folder, so that a crash or a full disk at any point loses none.

#pragma once

#include "formats/Checkpoint.h"

namespace gpipe {

class CheckpointWriter {
public:
  static constexpr int64_t kUsuallyKept = 3;

  /// Creates the folder, and locks it for as long as this lives. Throws if it cannot be written, or
  /// if another writer has it.
  explicit CheckpointWriter(fs::path folder, int64_t kept = kUsuallyKept);

  /// Has the next write remove all that came before it.
  void replaceEarlier() { replaces = true; }

  /// A checkpoint whose files are being filled. They vanish unless it is committed.
  struct Draft {
    Draft(const fs::path &folder, Manifest given)
        : manifest(std::move(given)), weights(folder / manifest.weights.name),
          optimizerState(folder / manifest.optimizerState.name) {}

    /// Its files' sizes and checksums are for the caller to set.
    Manifest manifest;
    OutputFile weights, optimizerState;
  };

  /// There can be one at a time.
  std::unique_ptr<Draft> begin(const RunState &state);
  /// Only once the new checkpoint is on the disk is the oldest removed.
  void commit(std::unique_ptr<Draft> draft);

private:
  std::optional<int64_t> newestStep() const;
  void add(Draft &draft) const;
  std::string unusedName(const char *stem, int64_t step) const;
  /// Finishes or undoes what an earlier `add` left half done.
  void settle() const;
  void removeUncommitted() const;

  fs::path folder;
  int64_t kept;
  bool replaces = false;
  Descriptor lock;
};

/// What a folder has that a new run's saves would push out.
struct FolderContents {
  /// Throws if a later gpipe wrote it.
  explicit FolderContents(const fs::path &folder);

  /// As in "step 400", or "" if there is no checkpoint, not even a damaged one.
  std::string newest;
  /// As `RunState::runOrChecksum` gives them.
  std::vector<uint64_t> runs;
};

} // namespace gpipe
