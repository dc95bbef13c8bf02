#include "Cost/Devices/Catalogue.h"

#include "Cost/Devices/CpuHost.h"
#include "Cost/Devices/DeviceFile.h"
#include "Cost/Gpu/Coefficients.h"
#include "formats/Error.h"
#include "gpipe/CostData.h"

#include "llvm/ADT/StringRef.h"

#include <algorithm>
#include <map>

namespace gpipe {
namespace {

/// Only letters and digits, in lower case, and without the brands that the driver puts first.
std::string keyOf(std::string_view name) {
  std::string key;
  for (unsigned char character : name)
    if (std::isalnum(character) || character >= 0x80)
      key += static_cast<char>(std::tolower(character));
  for (std::string_view brand : {"nvidia", "geforce", "tesla"})
    if (key.starts_with(brand))
      key.erase(0, brand.size());
  return key;
}

struct Catalogue {
  Catalogue() {
    nlohmann::json data = nlohmann::json::parse(kCatalogueJson);
    JsonFields root(data, "the catalogue");
    for (JsonFields &entry : root.objects("links")) {
      std::string name = entry.text("name").value();
      Fabric &fabric = fabrics[keyOf(name)] = readFabricFields(entry);
      fabric.name = name;
      fabric.link = fittedLink(name).value_or(fabric.link);
    }
    for (JsonFields &entry : root.objects("gpus"))
      addGpu(entry);
  }

  void addGpu(JsonFields &entry) {
    auto fabric = [&](const char *key) { return fabrics.at(keyOf(entry.text(key).value())); };
    Board board{.device = {}, .fabric = {}, .bus = fabric("bus"), .network = fabric("network")};
    board.fabric = entry.find("link") ? fabric("link") : board.bus;
    board.perHost = static_cast<int>(entry.integer("per_host", 1, kMostDevices).value_or(8));
    readDeviceFields(entry, board.device);
    board.device.memoryBytes = usableBytes(board.device.memoryBytes);
    board.device.gpu.like = board.device.name;
    boards[keyOf(board.device.name)] = board;
    if (const nlohmann::json *aliases = entry.find("aliases"))
      for (const nlohmann::json &alias : *aliases)
        boards[keyOf(alias.get<std::string>())] = board;
    entry.rejectOthers();
  }

  std::map<std::string, Board> boards;
  std::map<std::string, Fabric> fabrics;
};

const Catalogue &catalogue() {
  static const Catalogue instance;
  return instance;
}

} // namespace

std::optional<Board> findBoard(std::string_view name) {
  if (keyOf(name) == "cpu")
    return boardFor(hostCpu());
  auto found = catalogue().boards.find(keyOf(name));
  return found == catalogue().boards.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Device> findGpu(std::string_view name) {
  std::optional<Board> board = findBoard(name);
  return board && !board->device.isCpu ? std::optional(board->device) : std::nullopt;
}

std::optional<Fabric> findFabric(std::string_view name) {
  auto found = catalogue().fabrics.find(keyOf(name));
  return found == catalogue().fabrics.end() ? std::nullopt : std::optional(found->second);
}

Board boardFor(Device device) {
  Fabric bus = findFabric(device.isCpu ? "shared-memory" : "PCIe-4").value();
  int perHost = device.isCpu ? kMostDevices : 8;
  return {std::move(device), bus, bus, findFabric("Ethernet-100").value(), perHost};
}

const Device &nearestGpu(int capability) {
  auto distance = [&](const auto &entry) {
    return std::abs(entry.second.device.gpu.capability - capability);
  };
  return std::ranges::min_element(catalogue().boards, {}, distance)->second.device;
}

int64_t usableBytes(int64_t installed) {
  constexpr int64_t kReserve = int64_t{768} << 20;
  return std::max(installed - installed / 50 - kReserve, installed / 2);
}

std::string unknownDevice(std::string_view name) {
  constexpr size_t kShown = 4;
  std::string key = keyOf(name);
  std::vector<std::pair<size_t, std::string>> ranked;
  for (const auto &[candidate, board] : catalogue().boards) {
    bool extends = key.size() > 1 && (candidate.starts_with(key) || key.starts_with(candidate));
    ranked.emplace_back(extends ? 1 : llvm::StringRef(key).edit_distance(candidate),
                        board.device.name);
  }
  std::ranges::sort(ranked);
  std::vector<std::string> nearest;
  for (const auto &[distance, candidate] : ranked)
    if (nearest.size() < kShown && std::ranges::count(nearest, candidate) == 0)
      nearest.push_back(candidate);
  return concat("unknown device ", quote(name), "; the nearest names are ",
                join(nearest, std::identity()), ", and a JSON file can describe any other device");
}

std::string unknownFabric(std::string_view name) {
  return concat("unknown link ", quote(name), "; give latency_us and gb_per_s, or one of ",
                join(catalogue().fabrics, [](const auto &entry) { return entry.second.name; }));
}

} // namespace gpipe
