// How the ranks of a mesh are numbered.

#pragma once

#include "gpipe/program.h"

#include <array>

namespace gpipe {

/// By `gpipe_axis`.
using MeshCoordinate = std::array<int, GPIPE_AXES>;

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

} // namespace gpipe
