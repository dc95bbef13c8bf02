// What the environment says about how this process was started.

#pragma once

#include "mpi/Mpi.h"

#include <chrono>
#include <memory>

namespace gpipe::runtime {

using Seconds = std::chrono::duration<double>;

/// How many processes a launcher or `forkRanks` started. It is 1 without them, and for a launcher
/// with `GPIPE_MPI=off`. Throws under torchrun, unless there is a `RelayedMpi`.
int launchedProcesses();

/// Whether that, or a launcher like it, has started several processes for one job.
bool isUnderTorchrun();

/// Whether it is Open MPI's mpirun, which ends the job when any process fails.
bool isUnderOpenMpi();

/// That mpirun then waits for every host to answer, across a cut link until TCP gives up. So if it
/// is this process's ancestor, this leaves a small process that interrupts it after five seconds.
void interruptLauncherIfStuck();

/// `GPIPE_TIMEOUT`, if that is set.
Seconds timeLimit(Seconds otherwise);

/// Takes the plug-in that `GPIPE_MPI` names, or the one beside the program, or the one that was
/// built with this runtime. Forked and relayed ranks need none.
std::shared_ptr<Mpi> loadMpi();

} // namespace gpipe::runtime
