#include "formats/ControlGroups.h"

#include <algorithm>
#include <fstream>
#include <vector>

namespace gpipe {
namespace {

namespace fs = std::filesystem;

/// The positive numbers that a file starts with. A limit that is not set reads "max" or -1.
std::vector<int64_t> readNumbers(const fs::path &path) {
  std::vector<int64_t> numbers;
  std::ifstream file(path);
  for (int64_t number = 0; file >> number && number > 0;)
    numbers.push_back(number);
  return numbers;
}

template <typename Number>
void lower(std::optional<Number> &limit, Number to) {
  limit = std::min(limit.value_or(to), to);
}

void applyGroup(const fs::path &folder, ControlGroupLimits &limits) {
  for (const char *name : {"memory.max", "memory.limit_in_bytes"})
    for (int64_t bytes : readNumbers(folder / name))
      lower(limits.memoryBytes, bytes);
  // A quota of processor time, and the period that it is for.
  std::vector<int64_t> time;
  for (const char *name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"})
    for (int64_t number : readNumbers(folder / name))
      time.push_back(number);
  if (time.size() == 2)
    lower(limits.cores, static_cast<int>((time[0] + time[1] - 1) / time[1]));
}

} // namespace

ControlGroupLimits readControlGroupLimits(const fs::path &root) {
  ControlGroupLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Each line reads NUMBER:CONTROLLERS:PATH, and version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                              std::getline(memberships, controllers, ':') &&
                                              std::getline(memberships, path);) {
    fs::path folder = root / "sys/fs/cgroup" / controllers;
    applyGroup(folder, limits);
    for (const fs::path &child : fs::path(path).relative_path())
      applyGroup(folder /= child, limits);
  }
  return limits;
}

} // namespace gpipe
