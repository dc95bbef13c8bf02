// Sequences of tokens in the user's data, under Hugging Face's names.

#pragma once

#include "core/Program.h"
#include "data/Column.h"
#include "gpipe/contract.h"

namespace gpipe::runtime {

inline constexpr const char *kTokensArray = names::kTokens.data(),
                            *kMaskArray = names::kMask.data();
inline constexpr int64_t kIgnoredLabel = -100;

/// Replaces those of `labels` that `mask` hides. They are the tokens from index `first` on.
void ignoreHiddenTokens(Column &mask, size_t first, std::span<std::byte> labels);

/// Writes the `length` elements that stand in for a row of a mask or of positions. `mask` is null,
/// or has those tokens from index `first` on.
void deriveRow(const gpipe_port &port, Column *mask, int64_t first, int64_t length, std::byte *to);

/// The array whose lengths give this input, if it is a mask or positions; otherwise "".
std::string tokensDescribedBy(const gpipe_port &port, const ArrayFile &file);

/// Null if padding after the port's tokens is known to change no result.
const char *whyNotPadded(const gpipe_port &port, const gpipe_pipeline &pipeline);

/// Brings sequences that are shorter than the compiled ones to length, if the model takes a mask.
class TokenPadding {
public:
  TokenPadding(const ArrayFile &file, const gpipe_pipeline &pipeline);

  /// The size of the port's axis 1 in an array that is as long as the data's sequences.
  int64_t lengthInData(const gpipe_port &port) const;
  /// Whether each sample of `array` is the start of one of the port's.
  bool extends(const gpipe_port &port, const ArrayType &array) const;
  /// Writes what follows that start: labels that are ignored, and otherwise zeros.
  static void fill(const gpipe_port &port, std::span<std::byte> rest);

private:
  bool pads(const gpipe_port &port) const;

  /// Equal if nothing is padded.
  int64_t stored = 0, compiled = 0;
};

} // namespace gpipe::runtime
