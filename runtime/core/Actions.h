// What a rank's actions are called, in errors and traces.

#pragma once

#include "core/Program.h"

namespace gpipe::runtime {

bool isUpdate(const gpipe_rank &rank, const gpipe_action &action);

inline bool isCollective(const gpipe_action &action) {
  return action.verb == GPIPE_START || action.verb == GPIPE_FINISH;
}

/// The other end of one of rank `number`'s transfers, among the ranks of all replicas.
inline int peerOf(const gpipe_pipeline &pipeline, int number, const gpipe_transfer &transfer) {
  return rankAlong(pipeline.mesh, number, GPIPE_STAGE_AXIS, transfer.peer);
}

/// As in "all-reduce".
const char *nameOf(gpipe_collective_kind kind);

/// As in "forward pass of micro-batch 3", with the chunk if the rank has several. A post and its
/// wait are both named for their message, as in "send to rank 1 of micro-batch 3", and
/// likewise a start and its finish, as in "all-reduce 2".
std::string nameOf(const gpipe_pipeline &pipeline, int number, const gpipe_action &action);

} // namespace gpipe::runtime
