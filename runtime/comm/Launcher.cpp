#include "comm/Launcher.h"

#include "comm/Forking.h"
#include "comm/RelayedMpi.h"
#include "comm/SharedMemoryMpi.h"
#include "formats/Error.h"
#include "formats/Files.h"

#include <algorithm>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <dlfcn.h>
#include <fstream>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef GPIPE_BUILT_PLUGIN
#define GPIPE_BUILT_PLUGIN "libgpipe_mpi.so"
#endif

namespace gpipe::runtime {

static std::string_view variable(const char *name) {
  const char *text = std::getenv(name);
  return text ? text : "";
}

/// The count in the first of these variables that has one, or 1.
static int countIn(std::initializer_list<const char *> names) {
  for (const char *name : names) {
    std::string_view text = variable(name);
    if (int count = 0; std::from_chars(text.begin(), text.end(), count).ec == std::errc())
      return std::max(count, 1);
  }
  return 1;
}

/// Open MPI, then MPICH and its kin, then srun. A batch script has no step, and so runs alone.
static int countOfMpi() {
  return countIn({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
}

bool isUnderTorchrun() {
  // Scripts for mpirun and srun often set PyTorch's variables too.
  bool isTorchs =
      !variable("TORCHELASTIC_RUN_ID").empty() || (countOfMpi() == 1 && !variable("RANK").empty());
  return isTorchs && countIn({"WORLD_SIZE"}) > 1 && variable("GPIPE_MPI") != "off";
}

int launchedProcesses() {
  if (const SharedMemoryMpi *board = switchboardOfForks())
    return board->size;
  if (const RelayedMpi *relay = RelayedMpi::current())
    return relay->place.size;
  if (isUnderTorchrun())
    throw Error("torchrun, or a launcher like it, has started ", countIn({"WORLD_SIZE"}),
                " processes, and only gpipe's Python package can join them; use that, or mpirun or "
                "srun, or set GPIPE_MPI=off if they are separate jobs");
  return variable("GPIPE_MPI") == "off" ? 1 : countOfMpi();
}

bool isUnderOpenMpi() { return !switchboardOfForks() && !variable("OMPI_COMM_WORLD_SIZE").empty(); }

/// The mpirun that serves this job alone, or 0. It names the job "prterun-HOST-PID@N".
static pid_t findOwnLauncher() {
  std::string_view job = variable("PMIX_NAMESPACE");
  for (pid_t ancestor = ::getppid(); job.starts_with("prterun-") && ancestor > 1;) {
    std::ifstream status(concat("/proc/", ancestor, "/status"));
    std::string name, word;
    status >> word >> name;
    if (name == "prterun" || name == "prte" || name == "mpirun" || name == "mpiexec")
      return job.find(concat("-", ancestor, "@")) != job.npos ? ancestor : 0;
    while (status >> word && word != "PPid:")
      continue;
    if (!(status >> ancestor))
      break;
  }
  return 0;
}

void interruptLauncherIfStuck() {
  pid_t launcher = findOwnLauncher();
  // Unlike a number, this cannot come to mean another process.
  auto handle = static_cast<int>(launcher == 0 ? -1 : ::syscall(SYS_pidfd_open, launcher, 0));
  if (handle < 0 || ::fork() != 0)
    return;
  ::setsid();
  ::dup2(handle, 0);
  for (long file = 1, end = std::min(::sysconf(_SC_OPEN_MAX), 65536L); file < end; ++file)
    ::close(static_cast<int>(file));
  pollfd end{0, POLLIN};
  // It takes a second signal to make mpirun give up.
  for (int milliseconds : {5000, 300, 300, 300})
    if (::poll(&end, 1, milliseconds) == 0)
      ::syscall(SYS_pidfd_send_signal, 0, SIGTERM, nullptr, 0);
  ::_exit(0);
}

Seconds timeLimit(Seconds otherwise) {
  const char *text = std::getenv("GPIPE_TIMEOUT");
  if (!text)
    return otherwise;
  char *end = nullptr;
  Seconds limit(std::strtod(text, &end));
  if (*end != '\0' || !(limit.count() > 0))
    throw Error("GPIPE_TIMEOUT must be a positive number of seconds, not ", quote(text));
  return limit;
}

static fs::path findPlugin() {
  if (std::string_view named = variable("GPIPE_MPI"); !named.empty())
    return fs::absolute(named);
  std::error_code ignored;
  fs::path beside = fs::read_symlink("/proc/self/exe", ignored).replace_filename("libgpipe_mpi.so");
  if (fs::exists(beside, ignored))
    return beside;
  // A program from an installed gpipe has that installation on its search path.
  return fs::exists(GPIPE_BUILT_PLUGIN, ignored) ? GPIPE_BUILT_PLUGIN : "libgpipe_mpi.so";
}

static Mpi *openPlugin() {
  fs::path path = findPlugin();
  // Global, since an MPI's own plug-ins may expect its symbols. It stays loaded until exit.
  void *plugin = ::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (!plugin)
    throw Error("under a launcher this program needs its MPI plug-in, which does not load (",
                ::dlerror(), "); build runtime/mpi, and name the result in GPIPE_MPI");
  auto open = reinterpret_cast<decltype(&gpipe_open_mpi)>(::dlsym(plugin, "gpipe_open_mpi"));
  Mpi *mpi = open ? open(Mpi::kVersion) : nullptr;
  if (!mpi)
    throw Error(quote(path.string()), " is not the MPI plug-in of this version of gpipe");
  return mpi;
}

std::shared_ptr<Mpi> loadMpi() {
  SharedMemoryMpi *board = switchboardOfForks();
  Mpi *own = board ? board->connect() : RelayedMpi::current();
  return {own ? own : openPlugin(), [](Mpi *used) { used->release(); }};
}

} // namespace gpipe::runtime
