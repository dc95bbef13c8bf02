// C++ views of the tables in `program.h`.

#pragma once

#include "formats/Array.h"
#include "formats/Error.h"
#include "gpipe/contract.h"

#include <algorithm>

namespace gpipe::runtime {

template <typename List>
auto items(const List &list) {
  return std::span(list.items, static_cast<size_t>(list.count));
}

/// Null if the program has none of that name.
inline const gpipe_pipeline *tryFindPipeline(const gpipe_program &program, std::string_view name) {
  for (const gpipe_pipeline &pipeline : items(program.pipelines))
    if (pipeline.name == name)
      return &pipeline;
  return nullptr;
}

inline ArrayType typeOf(const gpipe_tensor &tensor) {
  auto shape = items(tensor.shape);
  return {{tensor.kind, tensor.element_bytes}, {shape.begin(), shape.end()}};
}

inline int replicasOf(const gpipe_pipeline &pipeline) { return std::max(pipeline.replicas, 1); }

/// The ranks of all replicas.
inline int worldSize(const gpipe_pipeline &pipeline) {
  return pipeline.ranks.count * replicasOf(pipeline);
}

/// Those of the pipeline that has the most.
inline int mostRanks(const gpipe_program &program) {
  int most = 0;
  for (const gpipe_pipeline &pipeline : items(program.pipelines))
    most = std::max(most, worldSize(pipeline));
  return most;
}

struct Seat {
  int stage, replica;
};

inline Seat seatOf(const gpipe_pipeline &pipeline, int rank) {
  if (pipeline.replicas_adjacent)
    return {rank / replicasOf(pipeline), rank % replicasOf(pipeline)};
  return {rank % pipeline.ranks.count, rank / pipeline.ranks.count};
}

inline int rankAt(const gpipe_pipeline &pipeline, Seat seat) {
  return pipeline.replicas_adjacent ? seat.stage * replicasOf(pipeline) + seat.replica
                                    : seat.replica * pipeline.ranks.count + seat.stage;
}

inline const gpipe_rank &tablesOf(const gpipe_pipeline &pipeline, int rank) {
  return pipeline.ranks.items[seatOf(pipeline, rank).stage];
}

inline std::span<std::byte> locate(const gpipe_buffer &buffer, char *const *frames, int replica) {
  char *start =
      frames[buffer.frame] + buffer.offset + (buffer.is_shard ? replica * buffer.bytes : 0);
  return {reinterpret_cast<std::byte *>(start), static_cast<size_t>(buffer.bytes)};
}

/// Whether the tensor is the concatenation of what the replicas hold.
inline bool holdsShard(const gpipe_resident &resident) { return resident.holds_shard != 0; }

/// The model's own type, which may be narrower or wider than the one that it is computed in. NumPy
/// has no bfloat16, so that stays float32.
inline ElementType declaredTypeOf(const gpipe_port &port) {
  if (!port.declared || port.declared[0] == 'B')
    return typeOf(port.tensor).element;
  return {port.declared[0], port.declared[1] - '0'};
}

/// As in "[samples, 24]".
inline std::string formatPortShape(const gpipe_port &port) {
  int axis = 0;
  auto format = [&](int64_t size) { return axis++ == port.batch_axis ? "samples" : concat(size); };
  return "[" + join(items(port.tensor.shape), format) + "]";
}

} // namespace gpipe::runtime
