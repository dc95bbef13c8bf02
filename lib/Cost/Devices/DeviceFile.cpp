#include "Cost/Devices/DeviceFile.h"

#include "Cost/Devices/Catalogue.h"
#include "Cost/Devices/CpuFields.h"
#include "formats/Error.h"
#include "formats/Files.h"

#include <algorithm>
#include <cmath>

using nlohmann::ordered_json;

namespace gpipe {
namespace {

constexpr int kVersion = 1;
constexpr double kGib = 1 << 30, kBytesPerUsPerGbPerS = 1e3;

struct SheetField {
  const char *key;
  double GpuSheet::*member;
  /// A field that may be 0 may also be left out.
  double least, most;
};

constexpr SheetField kSheetFields[] = {{"f32_tflops", &GpuSheet::f32Tflops, 1e-3, 1e6},
                                       {"tf32_tflops", &GpuSheet::tf32Tflops, 0, 1e6},
                                       {"bf16_tflops", &GpuSheet::bf16Tflops, 0, 1e6},
                                       {"f16_tflops", &GpuSheet::f16Tflops, 0, 1e6},
                                       {"memory_gb_per_s", &GpuSheet::memoryGbPerS, 1, 1e6},
                                       {"l2_mib", &GpuSheet::l2Mib, 0, 1e5},
                                       {"watts", &GpuSheet::watts, 0, 1e5}};

void readSheet(JsonFields &entry, GpuSheet &sheet) {
  auto require = [&](const char *key, bool isSet) {
    if (!isSet)
      entry.fail(concat(quote(key), " is missing; give it, or name a similar GPU in 'like'"));
  };
  for (const auto &[key, member, least, most] : kSheetFields) {
    sheet.*member = entry.number(key, least, most).value_or(sheet.*member);
    require(key, sheet.*member >= least);
  }
  sheet.sms = static_cast<int>(entry.integer("sms", 1, 100000).value_or(sheet.sms));
  require("sms", sheet.sms > 0);
  sheet.capability =
      static_cast<int>(entry.integer("capability", 0, 999).value_or(sheet.capability));
}

/// In the order of `Collective`.
constexpr std::array<std::string_view, 5> kCollectiveNames{
    "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast"};

CollectiveTime readCollectiveTime(JsonFields &entry) {
  const auto *name = std::ranges::find(kCollectiveNames, entry.text("name").value_or(""));
  if (name == kCollectiveNames.end())
    entry.fail("'name' must be one of " + join(kCollectiveNames, std::identity()));
  std::optional<int64_t> ranks = entry.integer("ranks", 2, kMostDevices);
  std::optional<double> bytes = entry.number("bytes", 1, 1e15), us = entry.number("us", 1e-3, 1e12);
  if (!ranks || !bytes || !us)
    entry.fail("a collective needs 'ranks', 'bytes' and 'us'");
  entry.rejectOthers();
  return {static_cast<Collective>(name - kCollectiveNames.begin()), static_cast<int>(*ranks),
          *bytes, *us};
}

std::optional<Fabric> readFabric(JsonFields &parent, const std::string &key) {
  const nlohmann::json *field = parent.find(key);
  if (!field)
    return std::nullopt;
  if (field->is_string()) {
    std::optional<Fabric> fabric = findFabric(field->get<std::string>());
    if (!fabric)
      parent.fail(unknownFabric(field->get<std::string>()));
    return fabric;
  }
  JsonFields entry = parent.object(key).value();
  Fabric fabric = readFabricFields(entry);
  for (JsonFields &time : entry.objects("collectives"))
    fabric.measured.push_back(readCollectiveTime(time));
  std::ranges::stable_sort(fabric.measured, {}, &CollectiveTime::bytes);
  entry.rejectOthers();
  return fabric;
}

/// What an entry starts from: the device that it is `like`, or that has its name, or else nothing.
Board startingBoard(JsonFields &entry) {
  if (std::optional<std::string> like = entry.text("like")) {
    std::optional<Board> board = findBoard(*like);
    if (!board)
      entry.fail(unknownDevice(*like));
    return *board;
  }
  if (entry.find("cpu"))
    return findBoard("cpu").value();
  std::optional<std::string> name = entry.text("name");
  if (!name)
    entry.fail("a device needs a 'name'");
  if (std::optional<Board> board = findBoard(*name))
    return *board;
  if (std::ranges::none_of(kSheetFields, [&](const auto &field) { return entry.find(field.key); }))
    entry.fail(concat(unknownDevice(*name), " by f32_tflops, memory_gb_per_s, memory_gib and sms"));
  return boardFor({});
}

int readCount(JsonFields &entry) {
  return static_cast<int>(entry.integer("count", 1, kMostDevices).value_or(1));
}

class FileReader {
public:
  Cluster read(JsonFields &root, const std::string &path) {
    std::optional<int64_t> version = root.integer("version", 1, INT32_MAX);
    if (!version)
      root.fail(concat("a device file needs \"version\": ", kVersion));
    if (version != kVersion)
      root.fail(concat("this gpipe reads version ", kVersion, ", not version ", *version));
    if (root.find("hosts") && root.find("devices"))
      root.fail("give 'hosts' or 'devices', not both");
    for (JsonFields &host : root.objects("hosts")) {
      addHosts(host, readCount(host));
      host.rejectOthers();
    }
    if (hosts.empty())
      addHosts(root, 1);
    std::string name = root.text("name").value_or(fs::path(path).stem().string());
    Fabric network = readFabric(root, "network").value_or(*usualNetwork);
    root.rejectOthers();
    return {name, std::move(hosts), network};
  }

private:
  void addHosts(JsonFields &entry, int count) {
    std::optional<Fabric> given = readFabric(entry, "link"), bus;
    Host host;
    for (JsonFields &device : entry.objects("devices")) {
      Board board = startingBoard(device);
      readDeviceFields(device, board.device);
      host.groups.push_back({board.device, readCount(device),
                             readFabric(device, "link").value_or(given.value_or(board.fabric))});
      device.rejectOthers();
      bus = slower(bus.value_or(board.bus), board.bus);
      usualNetwork = slower(usualNetwork.value_or(board.network), board.network);
      if (isCpu.value_or(board.device.isCpu) != board.device.isCpu)
        device.fail("a program runs on CPUs or on GPUs, not on both");
      isCpu = board.device.isCpu;
      devices += int64_t{count} * host.groups.back().count;
      if (devices > kMostDevices)
        device.fail(concat("that makes more than ", kMostDevices, " devices"));
    }
    if (host.groups.empty())
      entry.fail("a list of 'devices' is missing");
    host.fabric = given.value_or(*bus);
    hosts.insert(hosts.end(), count, host);
  }

  std::vector<Host> hosts;
  std::optional<Fabric> usualNetwork;
  std::optional<bool> isCpu;
  int64_t devices = 0;
};

ordered_json toJson(const Fabric &fabric) {
  if (std::optional<Fabric> named = findFabric(fabric.name);
      named && named->link == fabric.link && fabric.measured.empty())
    return fabric.name;
  ordered_json entry{{"latency_us", fabric.link.latencyUs},
                     {"gb_per_s", fabric.link.bytesPerUs / kBytesPerUsPerGbPerS}};
  if (fabric.hasCardPerDevice)
    entry["card_per_device"] = true;
  if (fabric.switchBytesPerUs > 0)
    entry["switch_gb_per_s"] = fabric.switchBytesPerUs / kBytesPerUsPerGbPerS;
  for (auto [collective, ranks, bytes, us] : fabric.measured)
    entry["collectives"].push_back({{"name", kCollectiveNames.at(static_cast<size_t>(collective))},
                                    {"ranks", ranks},
                                    {"bytes", std::llround(bytes)},
                                    {"us", us}});
  return entry;
}

ordered_json toJson(const DeviceGroup &group) {
  const Device &device = group.device;
  ordered_json entry{{"name", device.name}, {"count", group.count}};
  if (device.isCpu || !device.gpu.like.empty())
    entry["like"] = device.isCpu ? "cpu" : device.gpu.like;
  entry["memory_gib"] = static_cast<double>(device.memoryBytes) / kGib;
  if (device.pricePerHour > 0)
    entry["price_per_hour"] = device.pricePerHour;
  entry["link"] = toJson(group.fabric);
  if (device.isCpu) {
    entry["cpu"] = formatCpuFields(device.cpu);
  } else {
    entry["capability"] = device.gpu.capability;
    entry["sms"] = device.gpu.sms;
    for (const SheetField &field : kSheetFields)
      entry[field.key] = device.gpu.*field.member;
  }
  for (size_t family = 0; family < kWorkloadFamilies.size(); ++family)
    if (device.scale[family] != 1)
      entry["scale"][kWorkloadFamilies[family]] = device.scale[family];
  return entry;
}

} // namespace

Fabric readFabricFields(JsonFields &entry) {
  std::optional<double> latency = entry.number("latency_us", 0, 1e7);
  std::optional<double> rate = entry.number("gb_per_s", 1e-4, 1e6);
  if (!latency || !rate)
    entry.fail("a link needs 'latency_us' and 'gb_per_s'");
  return {.link = {*latency, *rate * kBytesPerUsPerGbPerS},
          .hasCardPerDevice = entry.boolean("card_per_device").value_or(false),
          .switchBytesPerUs =
              entry.number("switch_gb_per_s", 0, 1e6).value_or(0) * kBytesPerUsPerGbPerS};
}

void readDeviceFields(JsonFields &entry, Device &device) {
  device.name = entry.text("name").value_or(device.name);
  auto isControl = [](unsigned char character) { return std::iscntrl(character) != 0; };
  if (device.name.empty() || std::ranges::any_of(device.name, isControl))
    entry.fail("'name' must be one line of text");
  if (!device.isCpu)
    readSheet(entry, device.gpu);
  else if (std::optional<JsonFields> cpu = entry.object("cpu"))
    readCpuFields(*cpu, device.cpu);
  if (std::optional<double> gib = entry.number("memory_gib", 1e-6, 1e6))
    device.memoryBytes = std::llround(*gib * kGib);
  if (device.memoryBytes == 0 && !device.isCpu)
    entry.fail("'memory_gib' is missing");
  device.pricePerHour = entry.number("price_per_hour", 0, 1e9).value_or(device.pricePerHour);
  if (std::optional<JsonFields> scale = entry.object("scale")) {
    for (size_t family = 0; family < kWorkloadFamilies.size(); ++family)
      device.scale[family] =
          scale->number(std::string(kWorkloadFamilies[family]), 1e-3, 1e3).value_or(1);
    scale->rejectOthers();
  }
}

Cluster readDeviceFile(const std::string &path) {
  nlohmann::json data = parseJson(mapFile(path).text(), path);
  JsonFields root(data, quote(path));
  return FileReader().read(root, path);
}

Fabric readLinkFile(const std::string &path) {
  nlohmann::json data = parseJson(mapFile(path).text(), path);
  JsonFields root(data, quote(path));
  bool isKnown = root.integer("version", 1, INT32_MAX) == kVersion;
  std::optional<Fabric> fabric = isKnown ? readFabric(root, "link") : std::nullopt;
  if (!fabric)
    root.fail(
        concat("a program's `links --output` writes \"version\": ", kVersion, " and a 'link'"));
  root.rejectOthers();
  return *fabric;
}

std::string formatDeviceFile(const Cluster &cluster) {
  ordered_json file{{"version", kVersion}, {"name", cluster.name}};
  for (const Host &host : cluster.hosts()) {
    ordered_json entry{{"link", toJson(host.fabric)}};
    for (const DeviceGroup &group : host.groups)
      entry["devices"].push_back(toJson(group));
    file["hosts"].push_back(std::move(entry));
  }
  if (cluster.hosts().size() > 1)
    file["network"] = toJson(cluster.network());
  return file.dump(2, ' ', false, ordered_json::error_handler_t::replace) + "\n";
}

} // namespace gpipe
