// Runs a case through the CUDA routines, on a GPU or under emulation.

#pragma once

#include "Cases.h"
#include "cuda/Libraries.h"

namespace gpipe::runtime::test {

cuda::Libraries &librariesWith(const PlatformOptions &options);

using Prepare = std::function<Routine(cuda::Libraries &, const gpipe_routine &)>;

/// Runs it twice, the second time as a captured graph, and expects the same bits unless `options`
/// allow otherwise. `prepare` takes the place of `prepareRoutine`.
Outcome runOnCuda(const Case &call, const PlatformOptions &options, const Prepare &prepare = {});

/// Expects the right result, by a method that starts with `prefix` and ends with `suffix`.
void expectRightBy(const Case &call, const Outcome &outcome, std::string_view prefix,
                   std::string_view suffix = "");

/// GEMMs with each combination of bias and activation, in each type.
std::vector<Case> epilogueCases(Random &random);

} // namespace gpipe::runtime::test
