#include "Cost/Profiles/ProfileFile.h"

#include "Support/JsonFields.h"
#include "formats/Error.h"
#include "formats/Files.h"

namespace gpipe {
namespace {

constexpr int kVersion = 1;
constexpr int64_t kLargest = int64_t{1} << 50, kMostThreads = 1 << 20;

template <typename Value>
Value required(JsonFields &entry, const char *key, std::optional<Value> value) {
  if (!value)
    entry.fail(
        concat(quote(key), " is missing; a profile is what a program writes with --profile"));
  return std::move(*value);
}

std::string text(JsonFields &entry, const char *key) {
  return required(entry, key, entry.text(key));
}

double time(JsonFields &entry, const char *key) {
  return required(entry, key, entry.number(key, 0, kLargest));
}

int64_t count(JsonFields &entry, const char *key, int64_t least, int64_t most = kLargest) {
  return required(entry, key, entry.integer(key, least, most));
}

Profile::Routine readRoutine(JsonFields &entry) {
  Profile::Routine routine{.calls = static_cast<double>(count(entry, "calls", 0)),
                           .totalUs = time(entry, "total_us")};
  const nlohmann::json *members = entry.find("members");
  for (const nlohmann::json &key : members ? *members : nlohmann::json(text(entry, "key"))) {
    std::string words = key.is_string() ? key.get<std::string>() : key.type_name();
    std::optional<Workload> workload = parseWorkload(words);
    if (!workload)
      entry.fail(concat(quote(words), " is not a routine's key"));
    routine.members.push_back(*workload);
  }
  return routine;
}

} // namespace

Profile readProfile(const fs::path &path) {
  nlohmann::json data = parseJson(mapFile(path).text(), path);
  JsonFields file(data, quote(path.string()));
  if (int64_t version = count(file, "version", 0); version != kVersion)
    file.fail(concat("this gpipe reads version ", kVersion, ", not version ", version));
  bool isCpu = text(file, "target") == "cpu";
  Profile profile{.command = text(file, "command"),
                  .model = text(file, "model"),
                  .device = text(file, "device"),
                  .isCpu = isCpu,
                  .threads = static_cast<int>(count(file, "threads", isCpu ? 1 : 0, kMostThreads)),
                  .microBatchSize = count(file, "micro_batch_size", 1),
                  .stepUs = time(file, "step_us")};
  for (JsonFields &stage : file.objects("stages"))
    if (text(stage, "kind") != "update")
      profile.passesUs += time(stage, "total_us") / static_cast<double>(count(file, "steps", 1));
  for (JsonFields &entry : file.objects("routines"))
    if (Profile::Routine routine = readRoutine(entry);
        routine.calls > 0 && routine.totalUs > 0 && !routine.members.empty())
      profile.routines.push_back(std::move(routine));
  if (profile.routines.empty())
    file.fail("it has no measured 'routines'");
  return profile;
}

std::array<double, kWorkloadFamilies.size()> familyRatios(const Profile &profile,
                                                          const Device &device) {
  std::array<double, kWorkloadFamilies.size()> measured{}, predicted{}, ratios{};
  double allMeasured = 0, allPredicted = 0;
  for (const auto &[members, calls, totalUs] : profile.routines) {
    if (members.size() > 1) // A fused launch saves launches, which its members alone would not.
      continue;
    double modelUs = calls * predictUs(members.front(), device);
    measured[members.front().index()] += totalUs;
    predicted[members.front().index()] += modelUs;
    allMeasured += totalUs;
    allPredicted += modelUs;
  }
  for (size_t family = 0; family < ratios.size(); ++family)
    if (predicted[family] > 0)
      ratios[family] = measured[family] / predicted[family];
    else
      ratios[family] = allPredicted > 0 ? allMeasured / allPredicted : 1;
  return ratios;
}

} // namespace gpipe
