// Turns the clusters of a loop into a `pipe.loop`.

#pragma once

#include "Fusion/RoutineTable.h"

namespace gpipe {

/// If its last result is that of an `nn.accumulate`, it does that op's work too.
BuiltRoutine buildLoop(llvm::ArrayRef<OpCluster> clusters, nn::LoopAttr loop,
                       RoutineTable &routines);

} // namespace gpipe
