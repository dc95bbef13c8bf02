#include "emulator/Settings.h"

#include "formats/Error.h"

#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <ranges>

namespace gpipe::emulator {
namespace {

constexpr const char *kFaults = "GPIPE_EMULATOR_FAULTS";

std::string_view textOf(const char *variable) {
  const char *text = std::getenv(variable);
  return text ? text : "";
}

int parseNumber(const char *variable, std::string_view text, int least) {
  int value = 0;
  auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < least)
    throw Error(variable, " needs a whole number from ", least, " up, not ", quote(text));
  return value;
}

int numberOf(const char *variable, int fallback, int least = 0) {
  std::string_view text = textOf(variable);
  return text.empty() ? fallback : parseNumber(variable, text, least);
}

std::optional<int> chanceOf(std::string_view fault) {
  for (auto item : std::views::split(textOf(kFaults), ',')) {
    std::string_view text(item.begin(), item.end());
    if (text == fault)
      return 1;
    if (text.starts_with(fault) && text[fault.size()] == '=')
      return parseNumber(kFaults, text.substr(fault.size() + 1), 1);
  }
  return std::nullopt;
}

} // namespace

int64_t seed() { return numberOf("GPIPE_EMULATOR_SEED", 0); }
int gpuCount() { return numberOf("GPIPE_EMULATOR_GPUS", 64); }
int computeCapability() { return numberOf("GPIPE_EMULATOR_CAPABILITY", 90, 75); }
int cudnnRelease() { return numberOf("GPIPE_EMULATOR_CUDNN", 0, 90000); }
int ncclRelease() { return numberOf("GPIPE_EMULATOR_NCCL", 0, 20900); }
size_t deviceBytes() {
  return static_cast<size_t>(numberOf("GPIPE_EMULATOR_MEMORY", 80 << 10)) << 20U;
}
int64_t queueDepth() { return numberOf("GPIPE_EMULATOR_QUEUE", 1024, 1); }
bool loadsLazily() { return textOf("CUDA_MODULE_LOADING") != "EAGER"; }

bool isSerial() {
  std::string_view order = textOf("GPIPE_EMULATOR_ORDER");
  if (!order.empty() && order != "random" && order != "serial")
    throw Error("GPIPE_EMULATOR_ORDER must be 'random' or 'serial', not ", quote(order));
  return order == "serial";
}

bool injects(std::string_view fault) { return chanceOf(fault).has_value(); }

bool strikes(std::string_view fault) {
  std::optional<int> chosen = chanceOf(fault);
  if (!chosen)
    return false;
  static std::mutex mutex;
  static std::map<std::pair<std::string, int>, int64_t> chances;
  std::scoped_lock lock(mutex);
  return ++chances[{std::string(fault), *chosen}] == *chosen;
}

} // namespace gpipe::emulator
