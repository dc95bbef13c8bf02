// One replica's rows in a step of generation.

#pragma once

#include "core/Feed.h"
#include "generation/Request.h"

namespace gpipe::runtime {

using Pages = std::vector<int32_t>;

/// It has its own copy of all that the ranks read, since later steps are planned while it runs.
struct GenerationStep {
  /// Empty if all rows must be taken for live.
  Extents extents(const gpipe_generation &sizes) const;
  /// Fills an input of the pipeline, as far as the extents reach.
  void read(const gpipe_pipeline &pipeline, int input, std::byte *tensor) const;

  /// By row.
  std::vector<int64_t> tokens, slots, positions;
  /// By sampled row. The last is filled when the step has run.
  std::vector<int64_t> sources, newTokens;
  std::vector<Draw> draws;
  /// Those of each slot that has rows.
  std::map<int64_t, std::shared_ptr<const Pages>> pages;
  /// 0 and null, unless the step runs the encoder.
  int32_t encodedSlot = 0;
  std::shared_ptr<const EncoderInputs> encoderInputs;
};

} // namespace gpipe::runtime
