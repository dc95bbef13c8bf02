// Gathering a table's entries, and adding to them.

#include "cuda/routines/GridStride.cuh"

#include <bit>

namespace gpipe::runtime::cuda {
namespace {

/// A lookup whose entries are rows of `packs`.
struct Lookup {
  gpipe_int outer, entries, indices, packs;
  int *badIndex;

  /// There is one for each pack of the looked-up values.
  __host__ __device__ gpipe_int items() const { return outer * indices * packs; }

  /// The entry that `index` names, or `entries` after raising the flag.
  __device__ gpipe_int resolve(int64_t index) const {
    if (index >= -entries && index < entries)
      return index < 0 ? index + entries : index;
    *badIndex = 1;
    return entries;
  }
};

template <typename Bits>
__global__ void gather(const Bits *__restrict__ table, const int64_t *__restrict__ indices,
                       Bits *__restrict__ result, Lookup lookup) {
  forEachItem(lookup.items(), [&](gpipe_int item) {
    gpipe_int outer = item, column = peel(outer, lookup.packs);
    gpipe_int entry = lookup.resolve(indices[peel(outer, lookup.indices)]);
    result[item] = entry < lookup.entries
                       ? table[(outer * lookup.entries + entry) * lookup.packs + column]
                       : Bits{};
  });
}

template <typename Bits>
Routine loadGather(cudaStream_t stream, const gpipe_lookup &p, int *badIndex) {
  Lookup lookup{p.outer, p.entries, p.indices, p.inner * p.element_bytes / gpipe_int{sizeof(Bits)},
                badIndex};
  auto launch = loadKernel(gather<Bits>, lookup.items(), stream);
  return {[=](void *const *buffers, std::byte *) {
    launch(Buffer{buffers[0]}, Buffer{buffers[1]}, Buffer{buffers[2]}, lookup);
  }};
}

// A scatter sorts the indices, which brings each entry's updates together in their own order. One
// thread then sums a column of them. So that an entry with thousands of updates does not hold up
// the rest, each chunk of the sorted order that lies within one entry is summed beforehand.

/// An entry in the high bits, and the position of its index in the low ones. No two are equal.
using Key = uint64_t;

struct Scatter : Lookup {
  int positionBits;
  gpipe_int chunkLength, chunks;

  __device__ Key keyOf(gpipe_int entry, gpipe_int position) const {
    return static_cast<Key>(entry) << positionBits | position;
  }
  __device__ gpipe_int entryOf(Key key) const { return key >> positionBits; }
  __device__ gpipe_int positionOf(Key key) const { return key & ((Key{1} << positionBits) - 1); }
};

/// How many sorted runs of keys one pass merges.
constexpr gpipe_int kFanIn = 32;

/// How many of `count` sorted keys are below `key`.
__device__ gpipe_int countBelow(const Key *keys, gpipe_int count, Key key) {
  gpipe_int below = 0;
  while (count > 0) {
    gpipe_int half = count / 2;
    bool isBelow = keys[below + half] < key;
    below += isBelow ? half + 1 : 0;
    count = isBelow ? count - half - 1 : half;
  }
  return below;
}

/// Makes the keys, in sorted runs of `kFanIn`.
__global__ void makeKeys(const int64_t *__restrict__ indices, Key *__restrict__ keys, Scatter s) {
  forEachItem(s.indices, [&](gpipe_int item) {
    Key key = s.keyOf(s.resolve(indices[item]), item);
    gpipe_int first = item / kFanIn * kFanIn, place = first;
    for (gpipe_int other = first; other < first + kFanIn && other < s.indices; ++other)
      place += s.keyOf(s.resolve(indices[other]), other) < key;
    keys[place] = key;
  });
}

/// A key's place among `kFanIn` runs is the number of keys in them that are below it.
__global__ void mergeRuns(const Key *__restrict__ keys, Key *__restrict__ merged, gpipe_int count,
                          gpipe_int run) {
  forEachItem(count, [&](gpipe_int item) {
    Key key = keys[item];
    gpipe_int first = item & -(run * kFanIn), place = first;
    for (gpipe_int start = first; start < first + run * kFanIn && start < count; start += run)
      place += countBelow(keys + start, count - start < run ? count - start : run, key);
    merged[place] = key;
  });
}

/// Adds one column of the updates from `first` to `end` of the sorted order.
template <typename P>
__device__ void addUpdates(Floats<P> &total, const P *column, const Key *keys, gpipe_int first,
                           gpipe_int end, const Scatter &s) {
  for (gpipe_int i = first; i < end; ++i)
    total += column[s.positionOf(keys[i]) * s.packs];
}

template <typename P>
__global__ void sumChunks(const P *__restrict__ updates, const Key *__restrict__ keys,
                          Floats<P> *__restrict__ chunkSums, Scatter s) {
  forEachItem(s.outer * s.chunks * s.packs, [&](gpipe_int item) {
    gpipe_int outer = item, column = peel(outer, s.packs);
    gpipe_int first = peel(outer, s.chunks) * s.chunkLength, end = first + s.chunkLength;
    if (s.entryOf(keys[first]) != s.entryOf(keys[end - 1]))
      return;
    Floats<P> total{};
    addUpdates(total, updates + outer * s.indices * s.packs + column, keys, first, end, s);
    chunkSums[item] = total;
  });
}

template <typename P>
__global__ void addToEntries(const P *__restrict__ updates, const Key *__restrict__ keys,
                             const Floats<P> *__restrict__ chunkSums, Floats<P> *__restrict__ table,
                             Scatter s) {
  forEachItem(s.items(), [&](gpipe_int item) {
    gpipe_int outer = item, column = peel(outer, s.packs), first = peel(outer, s.indices);
    gpipe_int entry = s.entryOf(keys[first]), next = first, end = first + 1;
    if (entry == s.entries || (first > 0 && s.entryOf(keys[first - 1]) == entry))
      return;
    if (end < s.indices && s.entryOf(keys[end]) == entry)
      end += countBelow(keys + end, s.indices - end, s.keyOf(entry + 1, 0));

    const P *source = updates + outer * s.indices * s.packs + column;
    Floats<P> total{};
    if (end - first >= s.chunkLength) {
      gpipe_int firstChunk = (first + s.chunkLength - 1) / s.chunkLength;
      gpipe_int endChunk = end / s.chunkLength;
      addUpdates(total, source, keys, first, firstChunk * s.chunkLength, s);
      for (gpipe_int chunk = firstChunk; chunk < endChunk; ++chunk)
        total += chunkSums[(outer * s.chunks + chunk) * s.packs + column];
      next = endChunk * s.chunkLength;
    }
    addUpdates(total, source, keys, next, end, s);
    Floats<P> &target = table[(outer * s.entries + entry) * s.packs + column];
    total += target;
    target = total;
  });
}

/// Returns a function that sorts the keys in `keys`, which has room for twice as many, and says
/// where they ended up.
auto loadSort(cudaStream_t stream, const Scatter &s) {
  // A merge is bound by its scattered loads, so small blocks spread it over all multiprocessors.
  constexpr unsigned kThreads = 64;
  return
      [s, make = loadKernel(makeKeys, s.indices, stream),
       merge = loadKernel(mergeRuns, s.indices, stream, kThreads)](const void *indices, Key *keys) {
        Key *spare = keys + s.indices;
        make(Buffer{indices}, keys, s);
        for (gpipe_int run = kFanIn; run < s.indices; run *= kFanIn) {
          merge(keys, spare, s.indices, run);
          std::swap(keys, spare);
        }
        return keys;
      };
}

} // namespace

Routine prepareGather(cudaStream_t stream, const gpipe_routine &routine, int *badIndex) {
  const gpipe_lookup &p = routine.lookup;
  switch (std::countr_zero(static_cast<uint64_t>(p.inner * p.element_bytes))) {
  case 0:
    return loadGather<uint8_t>(stream, p, badIndex);
  case 1:
    return loadGather<uint16_t>(stream, p, badIndex);
  case 2:
    return loadGather<uint32_t>(stream, p, badIndex);
  case 3:
    return loadGather<uint64_t>(stream, p, badIndex);
  default:
    return loadGather<uint4>(stream, p, badIndex);
  }
}

Routine prepareScatterAdd(cudaStream_t stream, const gpipe_routine &routine, int *badIndex) {
  gpipe_lookup p = routine.lookup;
  return withPack(typeOfBuffer(routine, 0), p.inner, [&]<typename P>(P) -> Routine {
    int positionBits = std::bit_width(static_cast<uint64_t>(p.indices));
    // Near the square root, the longest sum is shortest.
    gpipe_int chunkLength = std::max(gpipe_int{1} << (positionBits - 1) / 2, kFanIn);
    Scatter s{{p.outer, p.entries, p.indices, p.inner / kWidthOf<P>, badIndex},
              positionBits,
              chunkLength,
              p.indices / chunkLength};
    auto sort = loadSort(stream, s);
    auto sum = loadKernel(sumChunks<P>, s.outer * s.chunks * s.packs, stream);
    auto add = loadKernel(addToEntries<P>, s.items(), stream);
    size_t keyBytes = alignedPart(2 * p.indices * sizeof(Key));
    return {[=](void *const *buffers, std::byte *workspace) {
              Buffer updates{buffers[0]}, chunkSums{workspace + keyBytes};
              if (!p.accumulate)
                enqueueZeroing(buffers[2], p.outer * p.entries * p.inner * sizeof(float), stream);
              const Key *keys = sort(buffers[1], Buffer{workspace});
              if (s.chunks > 0)
                sum(updates, keys, chunkSums, s);
              add(updates, keys, chunkSums, Buffer{buffers[2]}, s);
            },
            keyBytes + p.outer * s.chunks * p.inner * sizeof(float)};
  });
}

} // namespace gpipe::runtime::cuda
