// Gives the caches of generation the memory that a plan leaves.

#pragma once

#include "pipe/Pipe.h"

namespace gpipe {

/// The bytes of a rank's caches that have a row for each of the program's pages, and of all its
/// caches.
struct CacheBytes {
  int64_t paged = 0, all = 0;
};

/// By rank, for a program that generates and is partitioned.
std::vector<CacheBytes> cacheBytesOf(pipe::ProgramOp program);

/// By rank: all that an allocated program takes, beside the main program's store.
std::vector<int64_t> peakBytesBesideStore(pipe::ProgramOp program);

/// Adds pages to `program` until they serve all its slots, or a rank reaches its cap. `allocated`
/// is a copy of it with the plan applied.
void growCaches(pipe::ProgramOp program, pipe::ProgramOp allocated, llvm::ArrayRef<int64_t> caps);

} // namespace gpipe
