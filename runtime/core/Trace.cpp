#include "core/Trace.h"

#include "comm/Processes.h"
#include "core/Actions.h"

#include <array>
#include <cstdio>

namespace gpipe::runtime {
namespace {

constexpr size_t kMostUnwrittenBytes = size_t{64} << 10U;

/// As in " (stage 1 of replica 0, tensor 3)", unless the rank's number is that of its stage.
std::string placeInMesh(const gpipe_mesh &mesh, int rank) {
  MeshCoordinate at = coordinateOf(mesh, rank);
  std::string others =
      replicaCount(mesh) > 1 ? concat(" of replica ", gpipe::replicaOf(mesh, rank)) : "";
  for (auto [axis, words] :
       {std::pair{GPIPE_CONTEXT_AXIS, ", context "}, {GPIPE_TENSOR_AXIS, ", tensor "}})
    others += mesh.size[axis] > 1 ? concat(words, at[axis]) : "";
  return others.empty() ? "" : concat(" (stage ", at[GPIPE_STAGE_AXIS], others, ")");
}

/// No text from the model gets here, so nothing needs escaping.
std::string openingOf(const gpipe_pipeline &pipeline, int number, const gpipe_action &action) {
  const gpipe_rank &rank = tablesOf(pipeline, number);
  std::string name = nameOf(pipeline, number, action), category = "run", details;
  if (action.verb == GPIPE_RUN) {
    details = concat(R"("kind":")", nameOf(rank.fragments.items[action.subject].kind),
                     R"(","chunk":)", rank.fragments.items[action.subject].chunk);
  } else if (isCollective(action)) {
    const gpipe_collective &collective = rank.collectives.items[action.subject];
    gpipe_int bytes = 0;
    for (const gpipe_part &part : items(collective.parts))
      bytes += part.buffer.bytes * sizeOfGroup(pipeline.mesh, part.buffer.shard_group);
    category = "collective";
    details = concat(R"("kind":")", nameOf(collective.kind), R"(","bytes":)", bytes);
  } else {
    const gpipe_transfer &transfer = rank.transfers.items[action.subject];
    gpipe_int bytes = 0;
    for (const gpipe_buffer &buffer : items(transfer.buffers))
      bytes += buffer.bytes;
    category = "transfer";
    details = concat(R"("kind":")", transfer.sends ? "send" : "receive", R"(","peer":)",
                     peerOf(pipeline, number, transfer), R"(,"bytes":)", bytes);
  }
  if (action.verb == GPIPE_WAIT || action.verb == GPIPE_FINISH) {
    category = "wait";
    name.insert(0, "wait for the ");
  }
  return concat(",\n", R"({"ph":"X","pid":0,"tid":)", number, R"(,"cat":")", category,
                R"(","name":")", name, R"(","args":{)", details, R"(,"micro_batch":)",
                action.micro_batch);
}

} // namespace

Trace::Trace(const fs::path &path, const gpipe_pipeline &pipeline) : tracks(worldSize(pipeline)) {
  std::string header =
      R"({"otherData":{"version":1},"traceEvents":[)"
      "\n"
      R"({"ph":"M","pid":0,"tid":0,"name":"process_name","args":{"name":"gpipe"}})";
  for (int number = 0; number < std::ssize(tracks); ++number) {

    header += concat(",\n", R"({"ph":"M","pid":0,"tid":)", number,
                     R"(,"name":"thread_name","args":{"name":"rank )", number,
                     placeInMesh(pipeline.mesh, number), R"("}})");
    for (const gpipe_action &action : items(tablesOf(pipeline, number).actions))
      tracks[number].openings.push_back(openingOf(pipeline, number, action));
  }
  if (isLeader())
    file.emplace(path).append(header);
}

void Trace::add(int rank, size_t action, int64_t step, Interval interval) {
  std::array<char, 128> ending{};
  std::snprintf(ending.data(), ending.size(), R"(,"step":%ld},"ts":%.3f,"dur":%.3f})", step,
                Interval{start, interval.start}.microseconds(), interval.microseconds());
  addEvents(rank, tracks[rank].openings[action] + ending.data());
}

void Trace::addEvents(int rank, std::string_view events) {
  Track &track = tracks[rank];
  track.unwritten.append(events);
  if (file && track.unwritten.size() > kMostUnwrittenBytes)
    flush(track);
}

void Trace::flush(Track &track) {
  std::scoped_lock lock(mutex);
  file->append(track.unwritten);
  track.unwritten.clear();
}

void Trace::commit() {
  if (!file)
    return;
  for (Track &track : tracks)
    flush(track);
  file->append("\n]}\n");
  file->commit();
}

} // namespace gpipe::runtime
