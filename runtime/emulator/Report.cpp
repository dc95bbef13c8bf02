// Counts what ran, and writes the counts to `GPIPE_EMULATOR_REPORT` at exit.

#include "emulator/Library.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>

namespace gpipe::emulator {
namespace {

struct Report {
  ~Report() {
    const char *path = std::getenv("GPIPE_EMULATOR_REPORT");
    if (!path)
      return;
    counts.insert({{"graph-launch", 0}, {"kernel", 0}});
    std::ofstream file(path);
    // The names are the emulator's own, and need no escapes.
    file << "{" << join(counts, [](const auto &entry) {
      return concat('"', entry.first, "\": ", entry.second);
    }) << "}\n";
    if (!file.flush())
      std::fprintf(stderr, "warning: cannot write the emulator's report to %s\n",
                   quote(path).c_str());
  }

  std::mutex mutex;
  std::map<std::string, int64_t> counts;
} report;

} // namespace

void count(std::string_view event) {
  std::scoped_lock lock(report.mutex);
  ++report.counts[std::string(event)];
}

void noteMost(std::string_view figure, int64_t value) {
  std::scoped_lock lock(report.mutex);
  int64_t &most = report.counts[std::string(figure)];
  most = std::max(most, value);
}

} // namespace gpipe::emulator
