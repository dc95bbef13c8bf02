#include "formats/Checkpoint.h"

#include "formats/Error.h"

#include <nlohmann/json.hpp>

namespace gpipe {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char *kIndex = "checkpoint.json";
constexpr int kVersion = 1;

/// Writes under a name that no file of the present checkpoint has, and returns it.
std::string writeTensors(const fs::path &folder, const char *stem, int64_t step,
                         std::vector<LazyArray> tensors) {
  std::string name = concat(stem, "-", step, ".safetensors");
  for (int copy = 2; fs::exists(folder / name); ++copy)
    name = concat(stem, "-", step, "-", copy, ".safetensors");
  OutputFile file(folder / name);
  writeSafetensors(file, std::move(tensors));
  file.commit();
  return name;
}

} // namespace

std::optional<Checkpoint> readCheckpoint(const fs::path &folder) {
  fs::path path = folder / kIndex;
  if (std::error_code ignored; !fs::exists(path, ignored))
    return std::nullopt;
  try {
    Json index = Json::parse(mapFile(path).text());
    if (index.at("version") != kVersion)
      throw Error("a later gpipe wrote ", quote(path.string()), "; upgrade to read it");
    // Only the last part counts, so the index cannot name a file outside its folder.
    auto file = [&](const char *key) {
      return folder / fs::path(index.at(key).get<std::string>()).filename();
    };
    Checkpoint checkpoint{index.at("step").get<int64_t>(), file("weights"),
                          file("optimizer_state")};
    if (checkpoint.step < 0)
      throw Error(quote(path.string()), " has a negative step");
    return checkpoint;
  } catch (const Json::exception &) {
    throw Error(quote(path.string()), " is malformed");
  }
}

void writeCheckpoint(const fs::path &folder, int64_t step, std::vector<LazyArray> weights,
                     std::vector<LazyArray> optimizerState) {
  std::optional<Checkpoint> previous = readCheckpoint(folder);
  std::string weightsFile = writeTensors(folder, "weights", step, std::move(weights));
  std::string stateFile = writeTensors(folder, "optimizer", step, std::move(optimizerState));
  Json index = {{"version", kVersion},
                {"step", step},
                {"weights", weightsFile},
                {"optimizer_state", stateFile}};
  writeFile(folder / kIndex, index.dump(2) + "\n");
  if (!previous)
    return;
  for (const fs::path &stale : {previous->weights, previous->optimizerState})
    if (stale.filename() != weightsFile && stale.filename() != stateFile)
      fs::remove(stale);
}

ArrayFile openWeights(const fs::path &path) {
  if (std::error_code ignored; !fs::is_directory(path, ignored))
    return ArrayFile(path);
  if (std::optional<Checkpoint> checkpoint = readCheckpoint(path))
    return ArrayFile(checkpoint->weights);
  throw Error(quote(path.string()), " is not a checkpoint: it has no ", kIndex);
}

} // namespace gpipe
