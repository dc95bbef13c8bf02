// Which positions of one sample a packing keeps.

#pragma once

#include "data/Formula.h"

namespace gpipe::runtime {

/// The positions from `first` up to `end`, which may reach into the margins.
struct Positions {
  bool isEmpty() const { return end <= first; }
  gpipe_int count() const { return chosen.empty() ? end - first : std::ssize(chosen); }
  gpipe_int operator[](gpipe_int index) const {
    return chosen.empty() ? first + index : chosen[index];
  }

  gpipe_int first = 0, end = 0;
  /// If it is not empty, only these of them.
  std::vector<int> chosen;
};

Positions allPositions(const gpipe_packing &packing);
Positions neededPositions(const gpipe_packing &packing, const SampleReader &read);

} // namespace gpipe::runtime
