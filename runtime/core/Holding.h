// Which elements of a stored tensor each rank has, and where.

#pragma once

#include "core/Program.h"

#include <functional>
#include <map>
#include <vector>

namespace gpipe::runtime {

/// A rank's part of a tensor. Its bytes keep their order, so a range of the tensor's is a range of
/// its own. Offsets count bytes, of the tensor as an arena would hold it.
class Holding {
public:
  /// All that the rank has, for loading it.
  static Holding inMemory(const gpipe_resident &resident, const gpipe_mesh &mesh, int rank);
  /// What it has that is up to date after a step: with a sharded optimizer, only its shard.
  static Holding upToDate(const gpipe_resident &resident, const gpipe_mesh &mesh, int rank);

  bool isWhole() const { return shares.empty(); }

  /// Where in the rank's memory the tensor's bytes from `offset` on start. At the tensor's size,
  /// that is the end of all padding.
  size_t placeOf(size_t offset) const;

  /// Calls `visit` with the offset, the place and the size of each stretch that the rank has.
  using Visit = std::function<void(size_t offset, size_t place, size_t size)>;
  void forEachStretch(size_t first, size_t end, const Visit &visit) const {
    visitFrom(0, first, first, end - first, visit);
  }

  /// Fills in what the rank has of `range`, the tensor's bytes from `first` on. `own` is its memory
  /// from their place on.
  void scatter(std::span<const std::byte> own, size_t first, std::span<std::byte> range) const;

private:
  /// Of each `period`, `size` bytes from `first` on. They take `room`.
  struct Share {
    size_t placeOf(size_t offset) const;

    size_t period, first, size, room;
  };

  void add(const gpipe_share &share, size_t elementBytes, int position);
  /// `size` bytes from `offset` on lie at `place` after the first `level` shares.
  void visitFrom(size_t level, size_t offset, size_t place, size_t size, const Visit &visit) const;

  std::vector<Share> shares;
  size_t base = 0;
};

/// Finds the ranks whose parts make up a tensor that a pipeline stores.
class Holders {
public:
  struct Holder {
    int rank;
    const gpipe_resident *resident;
  };

  Holders(const gpipe_pipeline &pipeline, gpipe_role role);

  /// In the order of the stages, with the first resident of each name.
  const std::vector<const gpipe_resident *> &tensors() const { return all; }

  /// Of the ranks that have the same part, the one that is most like `near`.
  std::vector<Holder> of(std::string_view name, int near = 0) const;

private:
  const gpipe_mesh &mesh;
  std::vector<const gpipe_resident *> all;
  /// By name: one stage for each distinct part.
  std::map<std::string_view, std::vector<Holder>> stages;
};

} // namespace gpipe::runtime
