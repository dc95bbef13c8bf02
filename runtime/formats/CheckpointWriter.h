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

  /// Only once the new checkpoint is on the disk is the oldest removed.
  void write(const RunState &state, std::vector<LazyArray> weights,
             std::vector<LazyArray> optimizerState);

private:
  std::optional<int64_t> newestStep() const;
  void add(const RunState &state, std::vector<LazyArray> weights,
           std::vector<LazyArray> optimizerState) const;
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
