// Attention through a cache, in three launches: one keeps the step's keys, one attends to a split
// of each row's keys, and one joins the splits.
//
// A page has each head's keys as [depth / 8, keys, 8], so that neighbouring threads read
// neighbouring packs while each sums one key's score. Its values are [keys, depth].

#include "cuda/routines/GridStride.cuh"

namespace gpipe::runtime::cuda {
namespace {

using gpipe::cuda::load;
using gpipe::cuda::maximum;
using gpipe::cuda::reduceRow;
using gpipe::cuda::sum;

constexpr int kPack = 8;

template <typename T>
__global__ void keepNewKeys(gpipe_attention a, CachedBuffers b) {
  gpipe_int depth = paddedDepth(a.depth), both = depth + paddedDepth(a.value_depth);
  gpipe_int ofHeads = a.key_heads * both, each = ofHeads + (b.mask ? a.heads : 0);
  if (b.isCross && b.pages[0] == 0)
    return;
  forEachItem(a.key_rows * each, [&](gpipe_int row) {
    gpipe_int head = peel(row, each);
    auto [slot, position] = newKeyIn(b, row);
    if (slot == 0)
      return;
    char *page = pageOf(a, b, slot, position);
    gpipe_int key = position % kPageKeys;
    if (head >= ofHeads) {
      head -= ofHeads;
      reinterpret_cast<float *>(page + b.layout.mask)[head * kPageKeys + key] =
          b.mask[row * a.mask.position_stride + head * a.mask.head_stride];
      return;
    }
    gpipe_int i = peel(head, both);
    auto read = [&](const void *tensor, const gpipe_heads &at, gpipe_int element,
                    gpipe_int elements) {
      return element < elements
                 ? static_cast<const T *>(
                       tensor)[row * at.position_stride + head * at.head_stride + element]
                 : static_cast<T>(0.0F);
    };
    page += head * b.layout.head;
    if (i < depth)
      reinterpret_cast<T *>(page)[(i / kPack * kPageKeys + key) * kPack + i % kPack] =
          read(b.k, a.k, i, a.depth);
    else
      reinterpret_cast<T *>(page + b.layout.values)[key * (both - depth) + i - depth] =
          read(b.v, a.v, i - depth, a.value_depth);
  });
}

/// What the splits leave: for each row, head and split, an output, and then its maximum and its
/// sum.
struct Splits {
  __device__ float *at(const gpipe_attention &a, gpipe_int row, gpipe_int head,
                       gpipe_int split) const {
    return partials + ((row * a.heads + head) * count + split) * (a.value_depth + 2);
  }
  /// They take a band's blocks of keys in turn, so a short one leaves some idle.
  __device__ gpipe_int busyIn(KeyRange band) const {
    gpipe_int blocks = (band.end + kCachedKeys - 1) / kCachedKeys - band.first / kCachedKeys;
    return band.end <= band.first ? 0 : (blocks < count ? blocks : count);
  }

  float *partials;
  gpipe_int count;
};

/// One block's work: a split of the keys of one row, for up to `Heads` heads that share them.
template <typename T, int Heads>
class SplitOfKeys {
public:
  struct Shared {
    Pack<float, kPack> queries[kDeepestCachedHead / kPack][Heads];
    float weights[Heads][kCachedKeys];
    Pack<float, kPack> outputs[kCachedKeys];
  };

  __device__ SplitOfKeys(const gpipe_attention &a, const CachedBuffers &b, Splits splits,
                         Shared &shared)
      : a(a), b(b), splits(splits), shared(shared), row(blockIdx.x),
        columns(static_cast<int>(paddedDepth(a.value_depth) / kPack)) {
    gpipe_int sharers = a.heads / a.key_heads;
    split = peel(row, splits.count);
    gpipe_int first = peel(row, (sharers + Heads - 1) / Heads) * Heads;
    keyHead = peel(row, a.key_heads);
    firstHead = keyHead * sharers + first;
    heads = static_cast<int>(sharers - first < Heads ? sharers - first : Heads);
    slot = b.slots[row];
    position = b.positions[row];
    band = bandOf(a, position);
  }

  __device__ void run() {
    if (slot == 0 || split >= splits.busyIn(band))
      return;
    shareQueries();
    for (int head = 0; head < Heads; ++head)
      maxima[head] = -INFINITY;
    for (gpipe_int first = (band.first / kCachedKeys + split) * kCachedKeys; first < band.end;
         first += splits.count * kCachedKeys) {
      weigh(first + threadIdx.x);
      addValues(first);
    }
    leaveOutputs();
  }

private:
  __device__ bool sees(gpipe_int key) const { return key >= band.first && key < band.end; }
  __device__ const char *headAt(gpipe_int key) const {
    return pageOf(a, b, slot, key) + keyHead * b.layout.head;
  }

  __device__ void shareQueries() const {
    const T *q =
        static_cast<const T *>(b.q) + row * a.q.position_stride + firstHead * a.q.head_stride;
    for (int head = 0; head < Heads; ++head)
      for (int i = threadIdx.x; i < paddedDepth(a.depth); i += kCachedKeys)
        shared.queries[i / kPack][head][i % kPack] =
            head < heads && i < a.depth ? static_cast<float>(q[head * a.q.head_stride + i]) : 0;
    __syncthreads();
  }

  __device__ void score(gpipe_int key, float (&scores)[Heads]) const {
    const T *packs = reinterpret_cast<const T *>(headAt(key)) + key % kPageKeys * kPack;
#pragma unroll 4
    for (int pack = 0; pack < paddedDepth(a.depth) / kPack; ++pack) {
      Pack<float, kPack> own = convert<float>(load<kPack>(packs + pack * kPageKeys * kPack));
      for (int head = 0; head < Heads; ++head) {
        Pack<float, kPack> query = shared.queries[pack][head];
        for (int i = 0; i < kPack; ++i)
          scores[head] = fmaf(own[i], query[i], scores[head]);
      }
    }
    const auto *mask =
        reinterpret_cast<const float *>(pageOf(a, b, slot, key) + b.layout.mask) + key % kPageKeys;
    for (int head = 0; head < Heads; ++head) {
      float x = scores[head] * a.scale;
      x = a.cap != 0 ? a.cap * tanhf(x) : x;
      if (b.bias && head < heads)
        x += b.bias[position * a.bias.position_stride + (firstHead + head) * a.bias.head_stride +
                    key];
      scores[head] = b.mask && head < heads ? x + mask[(firstHead + head) * kPageKeys] : x;
    }
  }

  /// Shares each thread's key's weights, and brings what is summed so far to their new maximum.
  __device__ void weigh(gpipe_int key) {
    float scores[Heads] = {};
    bool isShown =
        sees(key) && (!b.segments || b.segments[a.queries + key] == b.segments[position]);
    if (isShown)
      score(key, scores);
    for (int head = 0; head < Heads; ++head) {
      float own = isShown ? scores[head] : -INFINITY;
      // Its barriers also keep the weights of the last block until all threads have read them.
      float largest = maximum(maxima[head], reduceRow<kCachedKeys, float, maximum<float>>(own));
      float shift = largest == -INFINITY ? 0 : largest, factor = expf(maxima[head] - shift);
      float weight = shared.weights[head][threadIdx.x] = expf(own - shift);
      sums[head] = sums[head] * factor + weight;
      maxima[head] = largest;
      for (int i = 0; i < kPack; ++i)
        outputs[head][i] *= factor;
    }
    __syncthreads();
  }

  /// A thread keeps a pack of columns, and takes every nth key.
  __device__ void addValues(gpipe_int first) {
    int groups = kCachedKeys / columns, group = static_cast<int>(threadIdx.x) / columns;
#pragma unroll 4
    for (int key = group < groups ? group : kCachedKeys; key < kCachedKeys; key += groups) {
      if (!sees(first + key))
        continue;
      const T *values = reinterpret_cast<const T *>(headAt(first + key) + b.layout.values);
      Pack<float, kPack> own = convert<float>(
          load<kPack>(values + (key % kPageKeys * columns + threadIdx.x % columns) * kPack));
      for (int head = 0; head < Heads; ++head)
        for (int i = 0; i < kPack; ++i)
          outputs[head][i] = fmaf(shared.weights[head][key], own[i], outputs[head][i]);
    }
  }

  __device__ void leaveOutputs() const {
#pragma unroll
    for (int head = 0; head < Heads; ++head) {
      if (head >= heads)
        break;
      // Its barriers also wait for the readers of the last head's outputs.
      float total = reduceRow<kCachedKeys, float, sum<float>>(sums[head]);
      shared.outputs[threadIdx.x] = outputs[head];
      __syncthreads();
      float *partial = splits.at(a, row, firstHead + head, split);
      for (int i = threadIdx.x; i < a.value_depth; i += kCachedKeys) {
        float output = 0;
        for (int group = 0; group < kCachedKeys / columns; ++group)
          output += shared.outputs[group * columns + i / kPack][i % kPack];
        partial[i] = output;
      }
      if (threadIdx.x == 0) {
        partial[a.value_depth] = maxima[head];
        partial[a.value_depth + 1] = total;
      }
    }
  }

  const gpipe_attention &a;
  const CachedBuffers &b;
  Splits splits;
  Shared &shared;
  gpipe_int row, split, keyHead, firstHead, slot, position;
  /// `columns` are the packs of a value.
  int heads, columns;
  KeyRange band;
  float maxima[Heads], sums[Heads] = {};
  Pack<float, kPack> outputs[Heads] = {};
};

template <typename T, int Heads>
__global__ void __launch_bounds__(kCachedKeys)
    attendToSplit(gpipe_attention a, CachedBuffers b, Splits splits) {
  __shared__ typename SplitOfKeys<T, Heads>::Shared shared;
  SplitOfKeys<T, Heads>(a, b, splits, shared).run();
}

template <typename T>
__global__ void joinSplits(gpipe_attention a, CachedBuffers b, Splits splits) {
  forEachItem(a.query_rows * a.heads * a.value_depth, [&](gpipe_int item) {
    gpipe_int row = item, i = peel(row, a.value_depth), head = peel(row, a.heads);
    gpipe_int busy = b.slots[row] == 0 ? 0 : splits.busyIn(bandOf(a, b.positions[row]));
    float largest = -INFINITY, output = 0, total = 0;
    for (gpipe_int split = 0; split < busy; ++split)
      largest = maximum(largest, splits.at(a, row, head, split)[a.value_depth]);
    for (gpipe_int split = 0; split < busy && largest != -INFINITY; ++split) {
      const float *partial = splits.at(a, row, head, split);
      float factor = expf(partial[a.value_depth] - largest);
      output += partial[i] * factor;
      total += partial[a.value_depth + 1] * factor;
    }
    static_cast<T *>(b.output)[item] = static_cast<T>(total == 0 ? 0 : output / total);
  });
}

template <typename T, int Heads>
Routine prepareWith(cudaStream_t stream, const gpipe_routine &routine) {
  // Enough to fill a device. Most steps have no keys of an encoder, and each block takes time to
  // find that.
  constexpr gpipe_int kMostKeepers = 256 << 10;
  const gpipe_attention &a = routine.attention;
  gpipe_int splits = splitsOfKeys(a), sets = (a.heads / a.key_heads + Heads - 1) / Heads;
  gpipe_int kept = a.key_rows * a.key_heads * (paddedDepth(a.depth) + paddedDepth(a.value_depth));
  auto keep = loadKernel(keepNewKeys<T>, std::min(kept, kMostKeepers), stream);
  auto attend =
      loadKernel(attendToSplit<T, Heads>, a.query_rows * a.key_heads * sets * splits * kCachedKeys,
                 stream, kCachedKeys);
  auto join = loadKernel(joinSplits<T>, a.query_rows * a.heads * a.value_depth, stream);
  return {[=, &a, &routine](void *const *buffers, std::byte *workspace) {
            CachedBuffers b = nameCachedBuffers(routine, buffers);
            keep(a, b);
            attend(a, b, {Buffer{workspace}, splits});
            join(a, b, {Buffer{workspace}, splits});
          },
          sizeof(float) * a.query_rows * a.heads * splits * (a.value_depth + 2), "", 3};
}

} // namespace

Routine prepareCachedAttention(cudaStream_t stream, const gpipe_routine &routine) {
  gpipe_int sharers = routine.attention.heads / routine.attention.key_heads;
  return withFloat(typeOfBuffer(routine, 0), [&](auto element) {
    using T = decltype(element);
    return sharers == 1 ? prepareWith<T, 1>(stream, routine) : prepareWith<T, 4>(stream, routine);
  });
}

} // namespace gpipe::runtime::cuda
