#include "Cost/Devices/CpuFields.h"

#include "Cost/Cpu/CpuCost.h"

namespace gpipe {
namespace {

constexpr int kMostCores = 1 << 16;
constexpr double kNsPerUs = 1000, kLowestNs = 1e-9, kHighestNs = 1e9;

std::string keyOf(size_t item) { return std::string(nameOf(static_cast<CpuItem>(item))); }

CpuModel::Team readTeam(JsonFields &entry) {
  std::optional<int64_t> threads = entry.integer("threads", 1, kMostCores);
  std::optional<JsonFields> prices = entry.object("nanoseconds");
  if (!threads || !prices)
    entry.fail("a team needs 'threads' and 'nanoseconds'");
  CpuModel::Team team{static_cast<int>(*threads), pricesOf({})};
  for (size_t item = 0; item < kCpuItems; ++item)
    if (std::optional<double> price = prices->number(keyOf(item), kLowestNs, kHighestNs))
      team.prices[item] = *price / kNsPerUs;
  prices->rejectOthers();
  entry.rejectOthers();
  return team;
}

} // namespace

void readCpuFields(JsonFields &entry, CpuModel &cpu) {
  cpu.cores = static_cast<int>(entry.integer("cores", 1, kMostCores).value_or(cpu.cores));
  for (JsonFields &team : entry.objects("teams")) {
    CpuModel::Team next = readTeam(team);
    if (!cpu.teams.empty() && cpu.teams.back().threads >= next.threads)
      team.fail("teams must be listed by rising 'threads'");
    cpu.teams.push_back(std::move(next));
  }
  entry.rejectOthers();
}

nlohmann::ordered_json formatCpuFields(const CpuModel &cpu) {
  nlohmann::ordered_json entry{{"cores", cpu.cores}};
  for (const auto &[threads, prices] : cpu.teams) {
    nlohmann::ordered_json team{{"threads", threads}};
    for (size_t item = 0; item < kCpuItems; ++item)
      team["nanoseconds"][keyOf(item)] = prices[item] * kNsPerUs;
    entry["teams"].push_back(std::move(team));
  }
  return entry;
}

} // namespace gpipe
