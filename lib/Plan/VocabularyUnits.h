// Finds the units that belong to the parts of a split vocabulary.

#pragma once

#include "Plan/KernelGraph.h"
#include "Schedule/Vocabulary.h"

namespace gpipe {

struct UnitRole {
  enum Kind : uint8_t { Lookup, Body, Head, Loss } kind = Body;
  int part = 0;

  auto operator<=>(const UnitRole &) const = default;

  /// `chunk` is the unit's among those of the body, if it is there.
  int chunkIn(VocabularyChunks chunks, int chunk) const;
};

/// By unit. No unit reads one whose role comes later. Without a split vocabulary, all are the body.
std::vector<UnitRole> rolesOfUnits(const KernelGraph &graph);

/// Roles do not follow the order of the units, so a backward kernel that stems from a view may be
/// in a unit whose gradients would flow forward. This moves it to the unit of a gradient that it
/// reads.
void keepGradientsInOrder(KernelGraph &graph);

} // namespace gpipe
