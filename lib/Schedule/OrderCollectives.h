// Places a replicated rank's collectives, and the transfers of what they reduce.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// `rank` must have its runs, and the posts and waits of its micro-batches' transfers.
///
/// A rank has one communication stream, so a transfer that queued behind a bucket would hold up the
/// whole pipeline. Buckets therefore start after the last of those, and as early as that allows.
/// The order on every stream is then that of one list: the gathers of weights, the micro-batches'
/// transfers, the buckets, the transfers of accumulators by their numbers, and the updates'
/// collectives.
void orderCollectives(pipe::RankOp rank, const pipe::ProgramIndex &index);

} // namespace gpipe
