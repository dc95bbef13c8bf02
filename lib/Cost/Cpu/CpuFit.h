// Finds a CPU's prices from the times of routines.

#pragma once

#include "Cost/Profiles/ProfileFile.h"

namespace gpipe {

/// The prices, by `CpuItem`, that best explain `routines`, which ran on teams of `threads`. Those
/// that they say little about keep their nominal ratio to the others.
std::vector<double> fitCpuPrices(std::span<const Profile::Routine> routines, int threads);

} // namespace gpipe
