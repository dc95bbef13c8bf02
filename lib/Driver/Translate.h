// The steps that enter and leave the IR, one at a time.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gpipe {

enum class Translation : uint8_t {
  ParseOnnxText,
  ImportOnnx,
  EmitHost,
  EmitCuda,
  EmitCpuObject,
  ListOnnxOps
};

struct TranslateOptions {
  Translation translation{};
  /// "-" is standard input or output.
  std::string input = "-", output = "-";
  std::optional<int64_t> microBatchSize;
  std::vector<std::string> dimensions;
  bool trains = false, printLocations = false;
};

/// Prints diagnostics about IR to standard error, and throws `Error`.
void translate(const TranslateOptions &options);

} // namespace gpipe
