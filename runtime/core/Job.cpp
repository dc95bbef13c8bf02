#include "core/Job.h"

#include "comm/Processes.h"
#include "core/Cancellation.h"

#include <cstdlib>
#include <dlfcn.h>
#include <link.h>

namespace gpipe::runtime {

/// The executable or the library that holds the program's tables, and so its kernels too.
static fs::path fileOf(const gpipe_program &program) {
  Dl_info symbol{};
  link_map *object = nullptr;
  ::dladdr1(&program, &symbol, reinterpret_cast<void **>(&object), RTLD_DL_LINKMAP);
  return object && *object->l_name != '\0' ? object->l_name : "/proc/self/exe";
}

void agreeOnProgram(const gpipe_program &program) {
  static const std::string kChecksum =
      concat("checksum ", std::hex, std::hash<std::string_view>()(mapFile(fileOf(program)).text()));
  agreeOn("program", kChecksum);
}

void checkProcessCount(const gpipe_program &program) {
  int ranks = worldSize(program), processes = Processes::current()->world().size();
  if (processes != ranks)
    throw Error("this program has ", ranks, ranks == 1 ? " rank" : " ranks", ", and ", processes,
                " processes were started; start ", ranks,
                processes > ranks ? concat(", since rank ", ranks, " has no part in it") : "");
}

void runInAllProcesses(const gpipe_program &program, std::string_view flags,
                       const std::function<void()> &command) {
  Processes *processes = Processes::current();
  if (!processes)
    return command();
  auto leaveToLeader = [&](int status) {
    if (!isLeader() || processes->hasLostOne())
      std::exit(status);
  };
  try {
    std::exception_ptr ending;
    try {
      agreeOnProgram(program);
      agreeOn("flags", flags);
      command();
    } catch (const Interrupted &) { // All have agreed on it.
      ending = std::current_exception();
    } catch (const SharedError &) {
      ending = std::current_exception();
    }
    processes->finish();
    if (ending)
      std::rethrow_exception(ending);
  } catch (const Interrupted &interrupted) {
    leaveToLeader(128 + interrupted.signal);
    throw;
  } catch (const SharedError &) {
    leaveToLeader(1);
    throw;
  } catch (const std::exception &error) {
    processes->fail(std::current_exception());
    leaveToLeader(dynamic_cast<const UsageError *>(&error) ? 2 : 1);
    throw;
  }
}

} // namespace gpipe::runtime
