#include "commands/StepLog.h"

#include "comm/Processes.h"
#include "formats/Error.h"

#include <array>
#include <charconv>
#include <cmath>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

namespace gpipe::runtime {
namespace {

constexpr std::string_view kOpening = "{\"step\": ";

/// Whether a run that resumes after `step` writes `line` again. A crash may have cut it short.
bool willBeRepeated(std::string_view line, int64_t step) {
  if (!line.ends_with('\n'))
    return line.starts_with(kOpening) || kOpening.starts_with(line);
  int64_t number = 0;
  if (line.starts_with(kOpening))
    std::from_chars(line.data() + kOpening.size(), line.data() + line.size(), number);
  return number > step;
}

/// The length of what stays.
size_t withoutStepsAfter(std::string_view text, int64_t step) {
  while (!text.empty()) {
    size_t start = text.substr(0, text.size() - 1).rfind('\n') + 1;
    if (!willBeRepeated(text.substr(start), step))
      break;
    text = text.substr(0, start);
  }
  return text.size();
}

} // namespace

StepLog::StepLog(const fs::path &path, std::optional<int64_t> resumed) : path(path) {
  if (path.empty() || !isLeader())
    return;
  file = Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file)
    failToWrite();
  if (!fs::is_regular_file(path))
    return;
  // Any other failure means that the file system has no locks.
  if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw Error("cannot write ", quote(path.string()),
                ": another run is logging there; stop it, or name another file");
  size_t kept = resumed ? withoutStepsAfter(mapFile(path).text(), *resumed) : 0;
  if (::ftruncate(file.get(), static_cast<off_t>(kept)) != 0)
    failToWrite();
}

void StepLog::failToWrite() const {
  std::string reason = std::generic_category().message(errno);
  throw Error("cannot write ", quote(path.string()), ": ", reason);
}

double StepLog::lap() {
  auto now = std::chrono::steady_clock::now();
  return std::chrono::duration<double>(now - std::exchange(previous, now)).count();
}

void StepLog::record(int64_t step, double seconds, std::string_view fields) {
  if (!file)
    return;
  std::string line = concat(kOpening, step, fields, ", \"seconds\": ", seconds, "}\n");
  for (size_t done = 0; done < line.size();) {
    ssize_t written = ::write(file.get(), &line[done], line.size() - done);
    if (written >= 0) {
      done += written;
      continue;
    }
    int cause = errno;
    if (done > 0) // Half a line is no JSON.
      std::ignore =
          ::ftruncate(file.get(), ::lseek(file.get(), -static_cast<off_t>(done), SEEK_END));
    errno = cause;
    failToWrite();
  }
}

std::string formatExactly(float value) {
  if (!std::isfinite(value))
    return "null";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

} // namespace gpipe::runtime
