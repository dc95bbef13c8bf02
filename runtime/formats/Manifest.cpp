#include "formats/Manifest.h"

#include "formats/Checksum.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace gpipe {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kVersion = 2, kLargestCount = uint64_t{1} << 48U;
constexpr std::array<std::string_view, 3> kOrders{"stored", "tabulated", "computed"};

constexpr std::array kCounts{std::pair{"schedule_end", &RunState::scheduleEnd},
                             std::pair{"checkpoint_every", &RunState::savesEvery},
                             std::pair{"checkpoint_keep", &RunState::savesKept}};

struct Malformed {};

uint64_t number(const Json &object, const char *key, uint64_t most = kLargestCount) {
  const Json &value = object.at(key);
  if (!value.is_number_unsigned() || value.get<uint64_t>() > most)
    throw Malformed();
  return value.get<uint64_t>();
}

/// Of the compact text with sorted keys, so that reformatting the file changes nothing.
uint32_t checksumOfFields(Json fields) {
  fields.erase("crc32");
  std::string text = fields.dump();
  return extendChecksum(0, std::as_bytes(std::span(text)));
}

Manifest::File parseFile(const Json &root, const char *key, bool hasChecksums) {
  // Only the last part counts, so a manifest cannot name a file outside its folder.
  Manifest::File file{fs::path(root.at(key).get<std::string>()).filename()};
  if (fs::path(file.name).extension() != ".safetensors" ||
      file.name.find('\0') != std::string::npos)
    throw Malformed();
  if (hasChecksums) {
    file.bytes = number(root.at("files").at(file.name), "bytes");
    file.checksum = number(root.at("files").at(file.name), "crc32", UINT32_MAX);
  }
  return file;
}

DataPosition parsePosition(const Json &data) {
  const auto *order = std::ranges::find(kOrders, data.at("order").get<std::string>());
  DataPosition position{static_cast<int64_t>(number(data, "samples")),
                        static_cast<int64_t>(number(data, "epoch")),
                        static_cast<int64_t>(number(data, "offset")),
                        static_cast<DataPosition::Order>(order - kOrders.begin())};
  if (order == kOrders.end() || position.offset >= position.samples)
    throw Malformed();
  return position;
}

RunState parseState(const Json &root) {
  RunState state{static_cast<int64_t>(number(root, "step")), root.value("graph", "")};
  if (root.contains("seed"))
    state.seed = number(root, "seed", UINT64_MAX);
  if (root.contains("data"))
    state.data = parsePosition(root.at("data"));
  if (root.contains("frozen_crc32"))
    state.frozenChecksum = number(root, "frozen_crc32", UINT32_MAX);
  if (root.contains("flags"))
    state.flags = root.at("flags").get<std::string>();
  for (auto [key, count] : kCounts)
    if (root.contains(key))
      state.*count = std::max<uint64_t>(number(root, key), 1);
  if (root.contains("base"))
    for (const auto &[name, entry] : root.at("base").items())
      state.base[name] = {number(entry, "bytes"),
                          static_cast<uint32_t>(number(entry, "crc32", UINT32_MAX))};
  if (root.contains("run"))
    state.run = number(root, "run");
  state.manifestChecksum = checksumOfFields(root);
  return state;
}

} // namespace

Manifest parseManifest(std::string_view text, const fs::path &path) {
  auto malformed = [&] { return Error(quote(path.string()), " is malformed"); };
  try {
    // Copying and printing recurse.
    Json root = Json::parse(text, [](int depth, Json::parse_event_t, const Json &) {
      return depth < 16 ? true : throw Malformed();
    });
    uint64_t version = number(root, "version");
    if (version > kVersion)
      throw LaterVersion("a later gpipe wrote ", quote(path.string()), "; upgrade to read it");
    bool hasChecksums = version != 1 || root.contains("crc32");
    if (hasChecksums && number(root, "crc32") != checksumOfFields(root))
      throw Error(quote(path.string()), " is damaged: its checksum is wrong");
    return {parseState(root), parseFile(root, "weights", hasChecksums),
            parseFile(root, "optimizer_state", hasChecksums)};
  } catch (const Json::exception &) {
    throw malformed();
  } catch (const Malformed &) {
    throw malformed();
  }
}

Manifest readManifest(const fs::path &path) { return parseManifest(mapFile(path).text(), path); }

std::string formatManifest(const Manifest &manifest) {
  const RunState &state = manifest.state;
  nlohmann::ordered_json root = {{"version", kVersion},
                                 {"step", state.step},
                                 {"weights", manifest.weights.name},
                                 {"optimizer_state", manifest.optimizerState.name},
                                 {"graph", state.graph}};
  if (state.seed)
    root["seed"] = *state.seed;
  if (const std::optional<DataPosition> &data = state.data)
    root["data"] = {{"samples", data->samples},
                    {"epoch", data->epoch},
                    {"offset", data->offset},
                    {"order", kOrders[static_cast<size_t>(data->order)]}};
  if (state.flags)
    root["flags"] = *state.flags;
  for (auto [key, count] : kCounts)
    if (state.*count)
      root[key] = *(state.*count);
  if (state.run)
    root["run"] = *state.run;
  for (const auto &[name, tensor] : state.base)
    root["base"][name] = {{"bytes", tensor.bytes}, {"crc32", tensor.checksum}};
  for (const Manifest::File &file : {manifest.weights, manifest.optimizerState})
    root["files"][file.name] = {{"bytes", file.bytes.value_or(0)}, {"crc32", file.checksum}};
  // A flag may hold bytes that are not UTF-8.
  auto print = [&] { return root.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; };
  root["crc32"] = checksumOfFields(Json::parse(print()));
  return print();
}

} // namespace gpipe
