// A safetensors file that many ranks write at once.

#pragma once

#include "comm/Communicator.h"
#include "core/RankMemory.h"
#include "formats/Safetensors.h"

#include <mutex>
#include <set>

namespace gpipe::runtime {

/// Each rank that can reach the file writes one range of it, and gets the bytes of that from the
/// ranks that hold them. Ranges end on pages, which a network's file system needs of writers on
/// different hosts. No rank has more than a slab in transit, or a whole tensor that it transposes.
class SharedFile {
public:
  /// All processes construct theirs at once. It has the tensors of `role` that the ranks hold, and
  /// `others`. Only the leader gives those, and the `file`.
  SharedFile(const gpipe_pipeline &pipeline, gpipe_role role, std::vector<LazyArray> others,
             const OutputFile *file);

  /// All ranks call this at once. A failure to write is kept for `sync`, so that they stay in step.
  void writeAs(Communicator &ranks, RankMemory &memory);

  /// The trained weights in which this process has written a float that is not finite.
  const std::set<std::string> &nonFinite() const { return oddTensors; }

  /// Waits until this process's ranges are on the disk, and returns their checksums, packed.
  std::string sync();

  /// The file's size and checksum, from what `sync` gave in each process.
  std::pair<uint64_t, uint32_t> summarize(std::span<const std::string> packed) const;

private:
  struct Tensor {
    std::string name;
    uint64_t offset, size;
    /// Null for what the leader has.
    const gpipe_resident *resident;
  };

  /// Some bytes of a tensor, from `first` on.
  struct Slab {
    const Tensor *tensor;
    uint64_t first, size;
  };

  void agreeOnTensors(std::vector<LazyArray> others, const OutputFile *file);
  void findWriters(const std::string &path, const std::string &name, const std::string &identity);
  uint64_t startOfRange(size_t range) const { return std::min(range * rangeBytes, size); }
  /// The first of a range that starts at `offset` or later.
  std::optional<Slab> slabAt(size_t range, uint64_t offset) const;
  /// These return the slab in its writer, and nothing elsewhere.
  Bytes fromLeader(const Slab &slab, int writer, Communicator &ranks);
  Bytes fromHolders(const Slab &slab, int writer, Communicator &ranks, RankMemory &memory) const;
  void write(const Slab &slab, size_t range, const Bytes &bytes);
  void keepFailure(const std::function<void()> &work);

  const gpipe_pipeline &pipeline;
  Holders holders;
  std::vector<Tensor> tensors;
  /// In the leader, by name. The header's is "".
  std::map<std::string, std::function<Bytes()>> leadersOwn;
  uint64_t size = 0, rangeBytes = 0;
  /// By range.
  std::vector<int> writers;
  std::optional<FileWriter> output;

  std::mutex mutex;
  std::map<size_t, uint32_t> checksums;
  std::set<std::string> oddTensors;
  std::exception_ptr failure;
};

} // namespace gpipe::runtime
