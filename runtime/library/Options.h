// The flags of `gpipe_load`.

#pragma once

#include "commands/Commands.h"

namespace gpipe::library {

struct Options {
  runtime::CommonOptions common;
  /// As the flags give them, and with a restored checkpoint's settings.
  runtime::StepOptions given, step;
  /// Without one, a restored checkpoint's counts.
  std::optional<uint64_t> givenSeed;
};

/// `flags` is null, or ends with a null. Throws `UsageError`.
Options parseOptions(const fs::path &library, const char *const *flags);

} // namespace gpipe::library
