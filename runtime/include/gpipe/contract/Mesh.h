// How the ranks of a mesh are numbered.

#pragma once

#include "gpipe/program.h"

#include <algorithm>
#include <array>
#include <span>

namespace gpipe {

/// By `gpipe_axis`.
using MeshCoordinate = std::array<int, GPIPE_AXES>;

inline constexpr std::array kAxesOfStage{GPIPE_DATA_AXIS, GPIPE_EXPERT_AXIS, GPIPE_CONTEXT_AXIS,
                                         GPIPE_TENSOR_AXIS};
inline constexpr std::array kAxesOfExpertStage{GPIPE_DATA_AXIS, GPIPE_CONTEXT_AXIS,
                                               GPIPE_TENSOR_AXIS};

constexpr gpipe_mesh singleRank() {
  gpipe_mesh mesh{};
  for (int axis = 0; axis < GPIPE_AXES; ++axis)
    mesh.size[axis] = mesh.stride[axis] = 1;
  return mesh;
}

constexpr int rankCount(const gpipe_mesh &mesh) {
  int count = 1;
  for (int size : mesh.size)
    count *= size;
  return count;
}

/// `size` copies of `mesh`, one after another along an axis that it does not use yet.
constexpr gpipe_mesh withOuterAxis(gpipe_mesh mesh, gpipe_axis axis, int size) {
  mesh.stride[axis] = rankCount(mesh);
  mesh.size[axis] = size;
  return mesh;
}

constexpr MeshCoordinate coordinateOf(const gpipe_mesh &mesh, int rank) {
  MeshCoordinate at{};
  for (int axis = 0; axis < GPIPE_AXES; ++axis)
    at[axis] = rank / mesh.stride[axis] % mesh.size[axis];
  return at;
}

constexpr int rankAt(const gpipe_mesh &mesh, MeshCoordinate at) {
  int rank = 0;
  for (int axis = 0; axis < GPIPE_AXES; ++axis)
    rank += at[axis] * mesh.stride[axis];
  return rank;
}

/// The rank that differs from `rank` only on `axis`, where it is at `position`.
constexpr int rankAlong(const gpipe_mesh &mesh, int rank, gpipe_axis axis, int position) {
  MeshCoordinate at = coordinateOf(mesh, rank);
  at[axis] = position;
  return rankAt(mesh, at);
}

/// The axes on which the ranks of a group differ, the one that counts slowest first.
constexpr std::span<const gpipe_axis> axesOf(gpipe_group group) {
  constexpr std::array<std::array<size_t, 2>, GPIPE_GROUPS> kRanges{
      {{0, 0}, {0, 3}, {3, 1}, {2, 1}, {0, 4}, {1, 1}, {0, 2}, {0, 3}}};
  using Axes = std::span<const gpipe_axis>;
  return (group > GPIPE_EXPERT_GROUP ? Axes(kAxesOfExpertStage) : Axes(kAxesOfStage))
      .subspan(kRanges[group][0], kRanges[group][1]);
}

constexpr int replicaCount(const gpipe_mesh &mesh) {
  return mesh.size[GPIPE_DATA_AXIS] * mesh.size[GPIPE_EXPERT_AXIS];
}

constexpr int replicaOf(const gpipe_mesh &mesh, int rank) {
  MeshCoordinate at = coordinateOf(mesh, rank);
  return at[GPIPE_DATA_AXIS] * mesh.size[GPIPE_EXPERT_AXIS] + at[GPIPE_EXPERT_AXIS];
}

constexpr int sizeOfGroup(const gpipe_mesh &mesh, gpipe_group group) {
  int size = 1;
  for (gpipe_axis axis : axesOf(group))
    size *= mesh.size[axis];
  return size;
}

constexpr int positionIn(const gpipe_mesh &mesh, int rank, gpipe_group group) {
  int position = 0;
  for (gpipe_axis axis : axesOf(group))
    position = position * mesh.size[axis] + coordinateOf(mesh, rank)[axis];
  return position;
}

/// The rank at `position` in a group of `rank`.
constexpr int memberOf(const gpipe_mesh &mesh, int rank, gpipe_group group, int position) {
  int stride = sizeOfGroup(mesh, group);
  for (gpipe_axis axis : axesOf(group)) {
    stride /= mesh.size[axis];
    rank = rankAlong(mesh, rank, axis, position / stride % mesh.size[axis]);
  }
  return rank;
}

/// The first group that has the same ranks as `group`. They share its communicator.
constexpr gpipe_group firstLike(const gpipe_mesh &mesh, gpipe_group group) {
  auto varies = [&](gpipe_group own, gpipe_axis axis) {
    return mesh.size[axis] > 1 && std::ranges::count(axesOf(own), axis) > 0;
  };
  for (int number = 0; number < group; ++number)
    if (auto other = static_cast<gpipe_group>(number); std::ranges::all_of(
            kAxesOfStage, [&](auto x) { return varies(other, x) == varies(group, x); }))
      return other;
  return group;
}

constexpr bool involvesOthers(gpipe_collective_kind kind) { return kind < GPIPE_TAKE_PART; }

/// Whether a piece of a collective's input has a part for each rank, and whether one of its result
/// has.
constexpr bool takesAllParts(gpipe_collective_kind kind) {
  return kind == GPIPE_REDUCE_SCATTER || kind == GPIPE_ALL_TO_ALL || kind == GPIPE_TAKE_PART;
}

constexpr bool givesAllParts(gpipe_collective_kind kind) {
  return kind == GPIPE_ALL_GATHER || kind == GPIPE_ALL_TO_ALL || kind == GPIPE_PAD_PART;
}

} // namespace gpipe
