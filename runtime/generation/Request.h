// What a caller asks to have generated, and what comes back.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace gpipe::runtime {

struct SamplingOptions {
  int64_t mostNewTokens = 0;
  /// 0 is greedy.
  float temperature = 0;
  /// 0 and 1 keep all tokens.
  int64_t topK = 0;
  float topP = 1;
  uint64_t seed = 0;
  std::vector<int64_t> stopTokens;
};

/// A request's tensors for the pipeline's inputs of data, by their numbers.
using EncoderInputs = std::map<int, std::vector<std::byte>>;

struct GenerationRequest {
  /// Never empty.
  std::vector<int64_t> prompt;
  std::shared_ptr<const EncoderInputs> encoderInputs;
  SamplingOptions options;
};

/// As `gpipe_ending` in `gpipe.h`.
enum class Ending : uint8_t { None, StopToken, MostTokens, Context, NotFinite };

struct NewToken {
  int64_t request, token;
  Ending ending;
};

} // namespace gpipe::runtime
