// Starts a process for each rank on this host, so that a job needs neither a launcher nor MPI.

#pragma once

namespace gpipe::runtime {

class SharedMemoryMpi;

/// Returns in each of `count` new processes. The caller's, which must have no other thread, passes
/// signals on to them, and exits with their status.
void forkRanks(int count);

/// Null unless `forkRanks` made this process.
SharedMemoryMpi *switchboardOfForks();

} // namespace gpipe::runtime
