// The log, with a line of JSON a step.

#pragma once

#include "formats/Files.h"

#include <chrono>

namespace gpipe::runtime {

/// Times steps, and writes a line for each if it has a path.
class StepLog {
public:
  /// A run that has `resumed` from a step appends, in place of any lines for later steps.
  /// Throws if another run is writing there.
  explicit StepLog(const fs::path &path, std::optional<int64_t> resumed = std::nullopt);

  /// The seconds since the previous call.
  double lap();
  /// Each of `fields` starts with a comma.
  void record(int64_t step, double seconds, std::string_view fields = "");

private:
  [[noreturn]] void failToWrite() const;

  fs::path path;
  Descriptor file;
  std::chrono::steady_clock::time_point previous = std::chrono::steady_clock::now();
};

/// The shortest digits that read back as `value`, or null if it is not finite.
std::string formatExactly(float value);

} // namespace gpipe::runtime
