// Dynamic programmes that choose a chain of cuts for consecutive chunks on different ranks.

#pragma once

#include "Solver/Cuts.h"

namespace gpipe::solver {

/// The cut before each chunk, and after the last.
using Chain = std::vector<int>;

/// The cuts from `first` to `last`, in order.
std::vector<int> cutsBetween(int first, int last);

/// The chain from the first of `candidates` to the last with the least bottleneck, where all up to
/// `floor` are equal. Returns nothing if that is above `ceiling`, or if the work runs out.
std::optional<Chain> minimiseBottleneck(const Cuts &cuts, std::span<const int> candidates,
                                        std::span<const Bin> bins, double floor, double ceiling,
                                        Work &work);

/// Likewise, among the cuts from `first` to `last`. It solves for a sample of them, which narrows
/// the search, and is the answer if the work then runs out. With no ceiling, it overspends if it
/// must to find one.
std::optional<Chain> cutCoarseToFine(const Cuts &cuts, int first, int last,
                                     std::span<const Bin> bins, double floor, double ceiling,
                                     Work &work);

double bottleneckOf(const Cuts &cuts, std::span<const Bin> bins, const Chain &chain);

/// Moves the inner cuts to lower the sum of the squares of the loads, which makes them even and the
/// transfers cheap. No load rises above `ceiling`.
void evenOut(const Cuts &cuts, std::span<const Bin> bins, double chunkEmphasis, double ceiling,
             Chain &chain, Work &work);

} // namespace gpipe::solver
