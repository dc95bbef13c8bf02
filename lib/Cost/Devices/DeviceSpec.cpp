// Builds a cluster from a list such as "2xA100,2xL4@0.8", or from this host.

#include "Cost/Devices/Catalogue.h"
#include "Cost/Devices/DeviceFile.h"
#include "Cost/Devices/Gpus.h"
#include "formats/Error.h"
#include "formats/Files.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>

namespace gpipe {
namespace {

/// What a host without GPUs plans for.
constexpr std::string_view kNominalGpu = "A100-PCIe-80GB";

/// Places devices in order, and starts another host whenever one is full.
class HostFiller {
public:
  void add(const Board &board, int count) {
    network = hosts.empty() ? board.network : slower(network, board.network);
    for (int i = 0; i < count; ++i) {
      if (placed >= std::min(capacity, board.perHost)) {
        hosts.push_back({{}, board.bus});
        placed = 0;
        capacity = board.perHost;
      }
      Host &host = hosts.back();
      if (host.groups.empty() || host.groups.back().device != board.device) {
        host.groups.push_back({board.device, 0, board.fabric});
        host.fabric = slower(host.fabric, board.bus);
      }
      ++host.groups.back().count;
      ++placed;
    }
  }

  Cluster finish(std::string name) { return {std::move(name), std::move(hosts), network}; }

private:
  std::vector<Host> hosts;
  Fabric network;
  int placed = 0, capacity = 0;
};

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

template <typename Number>
std::optional<Number> parseNumber(std::string_view text) {
  Number value{};
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value)
                                                                  : std::nullopt;
}

/// Removes "4x" from the front of `item`.
int takeCount(std::string_view &item) {
  size_t end = item.find_first_not_of("0123456789+-. ");
  if (end == 0 || end == std::string_view::npos || (item[end] != 'x' && item[end] != 'X'))
    return 1;
  std::optional<int> count = parseNumber<int>(trim(item.substr(0, end)));
  if (!count || *count < 1 || *count > kMostDevices)
    throw UsageError("the count of devices in ", quote(item), " must be from 1 to ", kMostDevices);
  item = trim(item.substr(end + 1));
  return *count;
}

/// Removes "@2.5" from the end of `item`.
double takePrice(std::string_view &item) {
  size_t at = item.rfind('@');
  if (at == std::string_view::npos)
    return 0;
  std::optional<double> price = parseNumber<double>(trim(item.substr(at + 1)));
  if (!price || !std::isfinite(*price) || *price < 0)
    throw UsageError("the price in ", quote(item), " must be a number, as in 8xH100@2.5");
  item = trim(item.substr(0, at));
  return *price;
}

bool namesFile(const std::string &spec) {
  std::error_code ignored;
  return spec.ends_with(".json") || spec.find('/') != std::string::npos ||
         (!findBoard(spec) && fs::is_regular_file(spec, ignored));
}

} // namespace

Cluster parseDevices(const std::string &spec) {
  if (namesFile(spec))
    return readDeviceFile(spec);
  if (trim(spec).empty())
    throw UsageError("no devices are named; give them as in 4xH100 or 2xA100,2xL4");
  HostFiller hosts;
  std::vector<std::string> names;
  int total = 0, cpus = 0;
  for (auto part : std::views::split(spec, ',')) {
    std::string_view item = trim({part.begin(), part.end()});
    int count = takeCount(item);
    double price = takePrice(item);
    if (item.empty())
      throw UsageError("a device's name is missing in ", quote(spec), "; write as in 2xA100,2xL4");
    std::optional<Board> board = findBoard(item);
    if (!board)
      throw UsageError(unknownDevice(item));
    total += count;
    if (total > kMostDevices)
      throw UsageError(quote(spec), " has more than ", kMostDevices, " devices");
    cpus += board->device.isCpu ? count : 0;
    board->device.pricePerHour = price;
    hosts.add(*board, count);
    names.push_back(concat(count, "x", board->device.name));
  }
  if (cpus != 0 && cpus != total)
    throw UsageError("a program runs on CPUs or on GPUs, but ", quote(spec), " has both");
  std::string name = join(names, std::identity());
  std::erase(name, ' ');
  return hosts.finish(name);
}

Cluster hostCluster(bool gpus, int ranks) {
  std::vector<Device> devices = gpus ? describeGpus() : std::vector<Device>();
  if (devices.empty())
    devices.push_back(findBoard(gpus ? kNominalGpu : "cpu").value().device);
  std::vector<Board> boards;
  for (const Device &device : devices) {
    Board &board = boards.emplace_back(findBoard(device.name).value_or(boardFor(device)));
    board.device = device;
    board.perHost = ranks;
  }
  HostFiller host;
  for (int rank = 0; rank < ranks; ++rank)
    host.add(boards[rank % boards.size()], 1);
  return host.finish(concat(ranks, "x", devices.front().name));
}

} // namespace gpipe
