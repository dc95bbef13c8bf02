// Adds the chunks of a split vocabulary to a schedule of the model's body.

#pragma once

#include "Schedule/Schedule.h"

namespace gpipe {

/// The numbers of all chunks: a lookup for each part of the vocabulary, the body's chunks, a head
/// for each part, and one for the loss, which combines the heads.
struct VocabularyChunks {
  /// Of a form that splits the vocabulary.
  static VocabularyChunks of(const std::vector<int> &placement);

  int lookup(int part) const { return part; }
  int ofBody(int chunk) const { return parts + chunk; }
  int head(int part) const { return parts + body + part; }
  int loss() const { return 2 * parts + body; }

  /// One for each rank.
  int parts;
  int body;
};

/// The last rank has the first part, whose chunk adds up the heads' gradients for the body.
ScheduleForm withVocabulary(ScheduleForm body);

/// These leave out the vocabulary's chunks.
ScheduleForm bodyOf(ScheduleForm form);
PipelineCosts bodyOf(const PipelineCosts &costs, VocabularyChunks chunks);
Schedule bodyOf(const Schedule &schedule);

/// The body's forward runs come two micro-batches earlier. That leaves one period for all ranks to
/// reach their heads' forward runs, and one for the backward runs. `costs` are the body's.
Schedule withVocabulary(Schedule body, const PipelineCosts &costs);

} // namespace gpipe
