#include "comm/Forking.h"

#include "comm/Launcher.h"
#include "comm/SharedMemoryMpi.h"
#include "formats/Error.h"

#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

namespace gpipe::runtime {
namespace {

/// Each pair has a buffer, and each process looks at all of its own.
constexpr int kMostProcesses = 256;
/// Once a rank has failed, the time in which the others must have said why and ended.
constexpr unsigned kSecondsToEnd = 5;

SharedMemoryMpi *forksBoard = nullptr;

[[noreturn]] void supervise(std::map<pid_t, int> ranks, SharedMemoryMpi &board,
                            const sigset_t &signals) {
  int status = 0;
  while (!ranks.empty()) {
    if (int signal = 0; ::sigwait(&signals, &signal) == 0 && signal != SIGCHLD)
      for (auto [process, rank] : ranks)
        ::kill(process, signal == SIGALRM ? SIGKILL : signal);
    int ending = 0;
    for (pid_t process = 0; (process = ::waitpid(-1, &ending, WNOHANG)) > 0;) {
      auto ended = ranks.extract(process);
      if (!ended)
        continue;
      board.noteEnd(ended.mapped(), ending);
      if (status == 0 && ending != 0) {
        status = WIFSIGNALED(ending) ? 128 + WTERMSIG(ending) : WEXITSTATUS(ending);
        ::alarm(kSecondsToEnd);
      }
    }
  }
  ::_exit(status);
}

} // namespace

void forkRanks(int count) {
  if (launchedProcesses() > 1)
    throw UsageError("a launcher has started the processes already; leave out --processes");
  if (count > kMostProcesses)
    throw Error("--processes starts at most ", kMostProcesses, ", and this program has ", count,
                " ranks; start it with mpirun or srun");
  if (count == 1)
    return;

  static SharedMemoryMpi board(count);
  sigset_t signals, before;
  ::sigemptyset(&signals);
  for (int signal : {SIGCHLD, SIGALRM, SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU})
    ::sigaddset(&signals, signal);
  ::pthread_sigmask(SIG_BLOCK, &signals, &before);
  std::signal(SIGCHLD, SIG_DFL); // If it is ignored, no status is kept.
  std::fflush(nullptr);

  std::map<pid_t, int> ranks;
  pid_t parent = ::getpid();
  for (int rank = 0; rank < count; ++rank) {
    pid_t process = ::fork();
    if (process < 0)
      throw Error("cannot start the process of rank ", rank, ": ", std::strerror(errno));
    if (process == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (::getppid() != parent)
        ::_exit(1);
      ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
      board.rank = rank;
      forksBoard = &board;
      return;
    }
    ranks[process] = rank;
  }
  supervise(std::move(ranks), board, signals);
}

SharedMemoryMpi *switchboardOfForks() { return forksBoard; }

} // namespace gpipe::runtime
