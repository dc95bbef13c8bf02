// A checkpoint's `checkpoint.json`: where the run stood, and which files hold its tensors.

#pragma once

#include "formats/Error.h"
#include "formats/Files.h"

#include <map>

namespace gpipe {

inline constexpr const char *kManifestName = "checkpoint.json";

/// Where the next batch starts: after `offset` of the `samples` of an epoch, which counts from 0.
struct DataPosition {
  /// The two ways to shuffle give different orders.
  enum class Order : uint8_t { Stored, Tabulated, Computed };

  int64_t samples = 0, epoch = 0, offset = 0;
  Order order = Order::Stored;
};

/// What tells a tensor from others of its name.
struct TensorChecksum {
  uint64_t bytes;
  uint32_t checksum;
};

/// All that a checkpoint holds beside tensors. Version 1 has only the step.
struct RunState {
  /// The number of steps taken.
  int64_t step = 0;
  /// Tells the model from others.
  std::string graph;
  /// With the step, it is all the random state that there is.
  std::optional<uint64_t> seed;
  std::optional<DataPosition> data;
  /// The optimizer's flags.
  std::optional<std::string> flags;
  /// Where the learning rate stops falling, if the flags leave that to the run's last step.
  std::optional<int64_t> scheduleEnd;
  /// `--checkpoint-every` and `--checkpoint-keep`, if they were given.
  std::optional<int64_t> savesEvery, savesKept;
  /// With adapters, the frozen weights that they were trained on.
  std::map<std::string, TensorChecksum> base;
  /// What earlier releases stored for those.
  std::optional<uint32_t> frozenChecksum;
  /// The library's checkpoints say which run they are of. One that does not, and those that go on
  /// from it, are known by the checksum of its manifest.
  std::optional<uint64_t> run;
  uint32_t manifestChecksum = 0;

  uint64_t runOrChecksum() const { return run.value_or(manifestChecksum); }
};

struct Manifest {
  struct File {
    /// Without a folder.
    std::string name;
    /// Version 1 has neither.
    std::optional<uint64_t> bytes;
    uint32_t checksum = 0;
  };

  RunState state;
  File weights, optimizerState;
};

/// A file that is whole, for all that is known, and must be left alone.
class LaterVersion : public Error {
public:
  using Error::Error;
};

/// Errors name `path`, where `text` is from.
Manifest parseManifest(std::string_view text, const fs::path &path);
Manifest readManifest(const fs::path &path);
std::string formatManifest(const Manifest &manifest);

} // namespace gpipe
