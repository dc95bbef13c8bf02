// What concerns NCCL as a whole: its errors, its version, shared GPUs, and aborts.

#pragma once

#include "cuda/Check.h"

#include <nccl.h>
#include <vector>

namespace gpipe::runtime::cuda {

void check(ncclResult_t status, Where where = Where::current());

/// Of the library that is loaded, which need not be that of the headers.
void checkNcclVersion();

/// Lets this process share a GPU with others of its host. Call it before any use of NCCL.
void letNcclShareGpus(int rank);

/// Ends the communicators' work on the GPU, all at once, since each abort waits for the whole GPU.
/// It also waits for the peers to abort, who may not know of the failure until the caller has told
/// them. So that part is left to another thread if it takes long.
void abortCommunicators(std::vector<ncclComm_t> handles) noexcept;

} // namespace gpipe::runtime::cuda
