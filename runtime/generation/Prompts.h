// The user's arrays, as requests.

#pragma once

#include "data/DataSet.h"
#include "generation/Request.h"

namespace gpipe::runtime {

/// Throws UsageError, with the names of the flags.
void checkSamplingOptions(const SamplingOptions &options);

/// Prompts are [samples, any length], with a mask if they are padded, or lie one after another with
/// offsets. An encoder's inputs are as `infer` takes them.
class Prompts {
public:
  /// Throws unless every sample can be served.
  Prompts(const ArrayFile &file, const gpipe_pipeline &pipeline);

  int64_t samples() const { return std::ssize(starts) - 1; }
  /// `place` is the sample's among all that share the options. It adds 2^32 to the seed for each
  /// before it.
  GenerationRequest requestFor(int64_t sample, SamplingOptions options, int64_t place);
  /// Of the tokens, and of all that an encoder reads.
  uint32_t checksum();

private:
  void readTokens(const ArrayFile &file, const std::string &name);
  void checkTokens(const std::string &array) const;

  const gpipe_pipeline &pipeline;
  /// Without padding, and where each sample's start and the last one's end.
  std::vector<int64_t> tokens, starts{0};
  std::optional<DataSet> encoderData;
};

} // namespace gpipe::runtime
