// Stands in for MPI among forked processes, through memory that they share.

#pragma once

#include "mpi/Mpi.h"

#include <array>
#include <atomic>
#include <span>

namespace gpipe::runtime {

/// It is made before the fork, and its memory lasts as long as the processes.
class SharedMemoryMpi {
public:
  explicit SharedMemoryMpi(int size);

  /// The end of the process of `rank`.
  Mpi *connect();
  /// For the parent, with the status from `waitpid`.
  void noteEnd(int ended, int status);

  const int size;
  int rank = -1;

private:
  class End;

  struct Member {
    /// One that is lost has ended before it left.
    std::atomic<bool> hasShared, hasLeft, isLost;
    int status;
    /// How many maxima it has posted, and the last two. No rank gets further ahead of another.
    std::atomic<uint64_t> rounds;
    std::array<int, 2> values;
  };

  /// The bytes that have entered and left the circular buffer from one rank to another.
  struct Ring {
    alignas(64) std::atomic<uint64_t> written;
    alignas(64) std::atomic<uint64_t> read;
  };

  static constexpr size_t kRingBytes = size_t{1} << 20U, kMostSharedBytes = 4096;

  std::span<Member> members;
  /// By sender and receiver.
  std::span<Ring> rings;
  std::span<std::byte> buffers, shared;
};

} // namespace gpipe::runtime
