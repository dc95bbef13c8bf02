// Hopper's asynchronous instructions: copies into shared memory, barriers with phases, and products
// by a warpgroup of four warps. The PTX manual's sections on `mbarrier` and `wgmma` have their
// rules and layouts. For the emulator, each has plain code beside it.

#pragma once

#include "gpipe/kernels.cuh"

#include <cstring>
#include <type_traits>

namespace gpipe::runtime::cuda::warpgroup {

using gpipe::cuda::kWarpThreads;
using gpipe::cuda::kWholeWarp;
using gpipe::cuda::Pack;

inline constexpr int kThreads = 128, kSide = 64, kSteps = kSide / 16;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }
/// The first of the 16 rows that this warp has of a result.
__device__ __forceinline__ int warpRow() {
  return static_cast<int>(threadIdx.x % kThreads / kWarpThreads) * 16;
}

/// 64 by 64 elements of 16 bits, at a multiple of 1,024 bytes.
struct Panel {
  using Eight = Pack<uint16_t, 8>;

  /// The 128-byte swizzle, which spreads a column over all banks.
  __device__ __forceinline__ Eight &at(int row, int eighth) { return rows[row][eighth ^ row % 8]; }

  Eight rows[kSide][kSide / 8];
};

/// A thread's share of 64 by 64 floats: two neighbours of each eight columns, in two rows.
struct Sums {
  static constexpr int kCount = 32;

  /// Which of the two rows an element is in.
  __device__ __forceinline__ static constexpr int halfOf(int i) { return i / 2 % 2; }
  __device__ __forceinline__ static int rowOf(int half) {
    return warpRow() + lane() / 4 + 8 * half;
  }
  __device__ __forceinline__ static int firstColumn() { return lane() % 4 * 2; }
  /// From `firstColumn`.
  __device__ __forceinline__ static constexpr int offsetOf(int i) { return i / 4 * 8 + i % 2; }
  __device__ __forceinline__ float &operator[](int i) { return elements[i]; }

  float elements[kCount];
};

/// The same share in 16 bits, which can be a left factor. Each step of a product takes four pairs.
struct Fragments {
  Pack<uint32_t, 4> steps[kSteps];
};

template <typename T>
__device__ __forceinline__ uint32_t roundPair(float first, float second) {
  uint32_t bits = 0;
  if constexpr (std::is_same_v<T, __half>) {
    __half2_raw pair = __floats2half2_rn(first, second);
    memcpy(&bits, &pair, sizeof bits);
  } else {
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    memcpy(&bits, &pair, sizeof bits);
  }
  return bits;
}

template <typename T>
__device__ __forceinline__ Pack<T, 2> splitPair(uint32_t bits) {
  Pack<T, 2> pair;
  memcpy(static_cast<void *>(&pair), &bits, sizeof bits);
  return pair;
}

template <typename T>
__device__ __forceinline__ void round(Fragments &to, Sums &from) {
#pragma unroll
  for (int i = 0; i < Sums::kCount; i += 2)
    to.steps[i / 8][i / 2 % 4] = roundPair<T>(from[i], from[i + 1]);
}

#ifdef __CUDACC__

__device__ __forceinline__ uint32_t addressOf(const void *shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

/// The thread's place in its warpgroup, read anew. What follows from it is then not kept in
/// registers from one use to the next.
__device__ __forceinline__ unsigned freshThread() {
  unsigned thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % kThreads;
}

/// A phase ends when all its arrivals have come.
class Barrier {
public:
  __device__ __forceinline__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(addressOf(this)), "r"(arrivals)
                 : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(addressOf(this)) : "memory");
  }
  /// Arrives when this thread's copies so far have landed.
  __device__ __forceinline__ void arriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(addressOf(this))
                 : "memory");
  }
  /// For the end of a phase. A new barrier counts as after an odd one.
  __device__ __forceinline__ void await(int parity) {
    asm volatile("{\n.reg .pred ended;\nagain:\n"
                 "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
                 "@!ended bra again;\n}" ::"r"(addressOf(this)),
                 "r"(parity)
                 : "memory");
  }

private:
  uint64_t state;
};

/// Starts a copy of 4 or 16 bytes, or of zeros unless the source `isThere`.
template <typename T>
__device__ __forceinline__ void copyAsync(T &to, const void *from, bool isThere) {
  if constexpr (sizeof(T) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(addressOf(&to)), "l"(from),
                 "r"(isThere ? 16 : 0)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(addressOf(&to)), "l"(from),
                 "r"(isThere ? 4 : 0)
                 : "memory");
}

__device__ __forceinline__ void awaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Products read shared memory by another path than copies write it.
__device__ __forceinline__ void showCopiesToProducts() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A block's warpgroups trade registers, from an equal share each.
template <int Registers>
__device__ __forceinline__ void keepRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ __forceinline__ void takeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

__device__ __forceinline__ void load(Fragments &to, Panel &from) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Pack<uint32_t, 4> &x = to.steps[step];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(addressOf(&from.at(warpRow() + lane() % 16, 2 * step + lane() / 16)))
                 : "memory");
  }
}

/// Comes between other writes to the registers of a product and its start.
__device__ __forceinline__ void beginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
/// Makes a group of the products since the last one.
__device__ __forceinline__ void endProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// For all groups but the latest `Running`.
template <int Running>
__device__ __forceinline__ void awaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
}

/// Keeps the compiler from moving a use of these registers across a wait or a start.
__device__ __forceinline__ void pin(Sums &sums) {
#pragma unroll
  for (float &element : sums.elements)
    asm volatile("" : "+f"(element)::"memory");
}
__device__ __forceinline__ void pin(Fragments &fragments) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i)
    asm volatile("" : "+r"(fragments.steps[i / 4][i % 4])::"memory");
}

/// Of the panel from so many bytes on: swizzled by 128 bytes, with 1,024 for each eight rows.
__device__ __forceinline__ uint64_t descriptorOf(const Panel &panel, int bytes) {
  return uint64_t{0x40000040} << 32U | ((addressOf(&panel) >> 4U) + (0x10000 + bytes / 16));
}

// clang-format off
#define GPIPE_FOUR(use, i) use(c[i]), use(c[(i) + 1]), use(c[(i) + 2]), use(c[(i) + 3])
#define GPIPE_WGMMA_OF(type, use, adds, factors, transposes, ...)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {"                    \
               "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "  \
               "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "           \
               factors ", " adds ", 1, 1, " transposes ";"                                         \
               : GPIPE_FOUR(use, 0), GPIPE_FOUR(use, 4), GPIPE_FOUR(use, 8), GPIPE_FOUR(use, 12),  \
                 GPIPE_FOUR(use, 16), GPIPE_FOUR(use, 20), GPIPE_FOUR(use, 24), GPIPE_FOUR(use, 28)\
               : __VA_ARGS__)
#define GPIPE_WGMMA(...)                                                                           \
  if constexpr (std::is_same_v<T, __half>)                                                         \
    if (adds) GPIPE_WGMMA_OF("f16", "+f", "1", __VA_ARGS__);                                       \
    else GPIPE_WGMMA_OF("f16", "=f", "0", __VA_ARGS__);                                            \
  else if (adds) GPIPE_WGMMA_OF("bf16", "+f", "1", __VA_ARGS__);                                   \
  else GPIPE_WGMMA_OF("bf16", "=f", "0", __VA_ARGS__)
// clang-format on

/// Starts c = a b, or a b' if `Transposes`, and adds that to c if it `accumulates`.
template <typename T, bool Transposes>
__device__ __forceinline__ void multiply(Sums &c, Fragments &a, Panel &b, bool accumulates) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    bool adds = accumulates || step > 0;
    Pack<uint32_t, 4> &x = a.steps[step];
    GPIPE_WGMMA("{%32, %33, %34, %35}, %36", "%37", "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]),
                "l"(descriptorOf(b, step * (Transposes ? 32 : 2048))), "n"(Transposes ? 0 : 1));
  }
}

template <typename T, bool Transposes>
  requires Transposes
__device__ __forceinline__ void multiply(Sums &c, Panel &a, Panel &b, bool accumulates) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    bool adds = accumulates || step > 0;
    GPIPE_WGMMA("%32, %33", "0, 0", "l"(descriptorOf(a, step * 32)),
                "l"(descriptorOf(b, step * 32)));
  }
}

#undef GPIPE_FOUR
#undef GPIPE_WGMMA_OF
#undef GPIPE_WGMMA

#else

inline uintptr_t addressOf(const void *shared) { return reinterpret_cast<uintptr_t>(shared); }

inline unsigned freshThread() { return threadIdx.x % kThreads; }

struct Barrier : gpipe::emulator::PhasedBarrier {
  void arriveAfterCopies() { arrive(); }
};

template <typename T>
void copyAsync(T &to, const void *from, bool isThere) {
  to = isThere ? *static_cast<const T *>(from) : T{};
}

inline void awaitCopies() {}
inline void showCopiesToProducts() {}
template <int>
void keepRegisters() {}
template <int>
void takeRegisters() {}
inline void beginProducts() {}
inline void endProducts() {}
template <int>
void awaitProducts() {}
inline void pin(Sums &) {}
inline void pin(Fragments &) {}

inline void load(Fragments &to, Panel &from) {
  for (int i = 0; i < Sums::kCount; i += 2) {
    const uint16_t *pair = &from.at(Sums::rowOf(Sums::halfOf(i)), i / 4)[Sums::firstColumn()];
    to.steps[i / 8][i / 2 % 4] = pair[0] | uint32_t{pair[1]} << 16U;
  }
}

template <typename T, bool Transposes>
void multiply(Sums &c, Fragments &a, Panel &b, bool accumulates) {
  float rows[2][kSide];
  for (int member = 0; member < 4; ++member)
    for (int eighth = 0; eighth < kSide / 8; ++eighth) {
      const uint32_t *own = &a.steps[eighth / 2][eighth % 2 * 2];
      auto both = gpipe::emulator::copyBits<Pack<T, 4>>(
          __shfl_sync(kWholeWarp, own[0] | uint64_t{own[1]} << 32U, member, 4));
      for (int i = 0; i < 4; ++i)
        rows[i / 2][8 * eighth + 2 * member + i % 2] = both[i];
    }
  for (int i = 0; i < Sums::kCount; ++i) {
    int column = Sums::firstColumn() + Sums::offsetOf(i);
    float sum = accumulates ? c[i] : 0;
    for (int k = 0; k < kSide; ++k)
      sum += rows[Sums::halfOf(i)][k] *
             float(gpipe::emulator::copyBits<T>(Transposes ? b.at(column, k / 8)[k % 8]
                                                           : b.at(k, column / 8)[column % 8]));
    c[i] = sum;
  }
}

template <typename T, bool Transposes>
void multiply(Sums &c, Panel &a, Panel &b, bool accumulates) {
  Fragments left;
  load(left, a);
  multiply<T, Transposes>(c, left, b, accumulates);
}

#endif

} // namespace gpipe::runtime::cuda::warpgroup
