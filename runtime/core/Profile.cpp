#include "core/Profile.h"

#include "comm/Packet.h"

#include <iomanip>
#include <nlohmann/json.hpp>

namespace gpipe::runtime {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;

} // namespace

Profile::Profile(const gpipe_program &program, const gpipe_pipeline &pipeline,
                 const Platform &platform)
    : program(program), pipeline(pipeline), platform(platform) {
  for (int rank = 0; rank < worldSize(pipeline); ++rank)
    ranks.push_back({std::vector<Tallies>(program.routines.count),
                     std::vector<Tallies>(tablesOf(pipeline, rank).fragments.count)});
}

void Profile::noteDevice(int rank, const Device &device, size_t plannedBytes) {
  ranks[rank].device = device.name();
  ranks[rank].allocatedBytes = device.allocatedBytes();
  ranks[rank].plannedBytes = plannedBytes;
}

std::string Profile::packRank(int rank) const {
  Packet packet;
  packet.putText(ranks[rank].device);
  packet.put(ranks[rank].allocatedBytes);
  packet.put(ranks[rank].plannedBytes);
  for (const auto *list : {&ranks[rank].routines, &ranks[rank].fragments})
    for (const Tallies &tallies : *list)
      packet.put(tallies);
  return packet.bytes;
}

void Profile::unpackRank(int rank, std::string_view packed) {
  PacketReader reader{packed};
  ranks[rank].device = reader.takeText();
  ranks[rank].allocatedBytes = reader.take<size_t>();
  ranks[rank].plannedBytes = reader.take<size_t>();
  for (auto *list : {&ranks[rank].routines, &ranks[rank].fragments})
    for (Tallies &tallies : *list)
      tallies = reader.take<Tallies>();
}

std::string Profile::formatJson() const {
  Json routines = Json::array(), fragments = Json::array(), memory = Json::array();
  for (int number = 0; number < pipeline.ranks.count; ++number) {
    const gpipe_rank &tables = pipeline.ranks.items[number];
    const RankTallies &rank = talliesOf(number);
    for (gpipe_int index : items(tables.routines)) {
      const gpipe_routine &routine = program.routines.items[index];
      auto [calls, microseconds] = counted(rank.routines[index]);
      if (calls == 0)
        continue;
      std::vector<std::string> keys(routine.keys.items, routine.keys.items + routine.keys.count);
      routines.push_back({{"rank", number},
                          {"name", routine.name},
                          keys.size() == 1 ? Json{"key", keys[0]} : Json{"members", keys},
                          {"calls", calls},
                          {"total_us", microseconds}});
    }
    for (int fragment = 0; fragment < tables.fragments.count; ++fragment)
      fragments.push_back({{"rank", number},
                           {"chunk", tables.fragments.items[fragment].chunk},
                           {"kind", nameOf(tables.fragments.items[fragment].kind)},
                           {"calls", counted(rank.fragments[fragment]).calls},
                           {"total_us", counted(rank.fragments[fragment]).microseconds},
                           {"predicted_us", tables.fragments.items[fragment].microseconds}});
    memory.push_back({{"rank", number},
                      {"device", rank.device},
                      {"allocated_bytes", rank.allocatedBytes},
                      {"peak_bytes", rank.plannedBytes}});
  }
  Json profile = {{"version", kVersion},
                  {"model", program.model ? program.model : ""},
                  {"command", pipeline.name},
                  {"target", platform.isHost() ? "cpu" : "cuda"},
                  {"device", ranks.front().device},
                  {"threads", platform.threads()},
                  {"ranks", pipeline.ranks.count},
                  {"micro_batch_size", pipeline.micro_batch_size},
                  {"micro_batches", pipeline.micro_batches},
                  {"steps", counted(steps).calls},
                  {"step_us", counted(steps).mean()},
                  {"predicted_step_us", pipeline.step_us},
                  {"routines", routines},
                  {"stages", fragments},
                  {"memory", memory}};
  return profile.dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

std::string Profile::formatTable() const {
  std::ostringstream os;
  os << std::fixed << std::setprecision(3);
  auto printRow = [&](const auto &rank, const auto &...cells) {
    os << std::setw(4) << rank;
    ((os << std::setw(17) << cells), ...) << "\n";
  };
  printRow("Rank", "Chunk", "Work", "Runs", "Measured ms", "Predicted ms");
  for (int number = 0; number < pipeline.ranks.count; ++number) {
    const gpipe_rank &tables = pipeline.ranks.items[number];
    for (int fragment = 0; fragment < tables.fragments.count; ++fragment) {
      const Tally &tally = counted(talliesOf(number).fragments[fragment]);
      std::string_view kind = nameOf(tables.fragments.items[fragment].kind);
      printRow(number, kind == "update" ? "all" : concat(tables.fragments.items[fragment].chunk),
               kind, tally.calls, tally.mean() / 1e3,
               tables.fragments.items[fragment].microseconds / 1e3);
    }
  }
  printRow("all", "all", "step", counted(steps).calls, counted(steps).mean() / 1e3,
           pipeline.step_us / 1e3);
  os << "\n";
  printRow("Rank", "Allocated bytes", "Planned peak");
  for (int number = 0; number < pipeline.ranks.count; ++number)
    printRow(number, talliesOf(number).allocatedBytes, talliesOf(number).plannedBytes);
  return os.str();
}

} // namespace gpipe::runtime
