// Included ahead of a `.cu` file, this lets the host compiler build it for the emulator.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <initializer_list>
#include <utility>

namespace gpipe::emulator {

/// Runs one thread of the kernel at `entry`.
using ThreadRunner = void (*)(const void *entry, void *const *arguments);

void registerKernel(const void *entry, const char *name, ThreadRunner runThread,
                    std::initializer_list<size_t> parameterBytes);

template <typename Indices, typename... Parameters>
struct Signature;

template <size_t... Indices, typename... Parameters>
struct Signature<std::index_sequence<Indices...>, Parameters...> {
  [[gnu::no_sanitize_thread]] static void runThread(const void *entry,
                                                    [[maybe_unused]] void *const *arguments) {
    reinterpret_cast<void (*)(Parameters...)>(const_cast<void *>(entry))(
        *static_cast<Parameters *>(arguments[Indices])...);
  }
};

template <typename... Parameters>
const void *entryOf(void (*kernel)(Parameters...), const char *name) {
  const auto *entry = reinterpret_cast<const void *>(kernel);
  registerKernel(entry, name,
                 Signature<std::index_sequence_for<Parameters...>, Parameters...>::runThread,
                 {sizeof(Parameters)...}); // NOLINT(bugprone-sizeof-expression)
  return entry;
}

/// What the lanes of a warp meet for. All but the last two are shuffles.
enum class WarpOp : uint8_t { Index, Up, Down, Xor, Ballot, Sync };

/// Returns how many threads of the block gave a true `vote`.
int meetInBlock(int line, bool vote) noexcept;
uint64_t meetInWarp(WarpOp op, unsigned mask, uint64_t bits, unsigned operand, int width) noexcept;
/// PTX's `mbarrier`, in shared memory.
class PhasedBarrier {
public:
  void start(int arrivals) noexcept;
  void arrive() noexcept;
  void await(int parity) noexcept;

private:
  int16_t expected, pending;
  int32_t phase;
};

/// Checks an atomic update, which cannot race with another.
void observeAtomic(const void *address, size_t bytes) noexcept;

template <typename To, typename From>
[[gnu::always_inline]] inline To copyBits(From from) {
  To to{};
  __builtin_memcpy(static_cast<void *>(&to), &from,
                   sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <typename T>
[[gnu::always_inline]] inline T shuffle(WarpOp op, unsigned mask, T value, unsigned operand,
                                        int width) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  return copyBits<T>(meetInWarp(op, mask, copyBits<uint64_t>(value), operand, width));
}

/// The threads of a grid never run at once, so plain code is atomic.
template <typename T, typename Update>
[[gnu::no_sanitize_thread]] T updateAtomically(T *address, Update update) {
  observeAtomic(address, sizeof(T));
  T old = *address;
  *address = update(old);
  return old;
}

} // namespace gpipe::emulator

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.

#define GPIPE_ENTRY(...) ::gpipe::emulator::entryOf(__VA_ARGS__, #__VA_ARGS__)

// A host thread runs one block at a time. Dynamic shared memory has one name: a kernel in namespace
// gpipe::cuda declares `extern __shared__ float4 dynamicShared[]`.
#undef __shared__
#define __shared__ thread_local
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

// They are constant for a thread, and saying so keeps their loads from being instrumented.
extern const __thread uint3 threadIdx __asm__("gpipe_thread_index");
extern const __thread uint3 blockIdx __asm__("gpipe_block_index");
extern const __thread uint3 blockDim __asm__("gpipe_block_size");
extern const __thread uint3 gridDim __asm__("gpipe_grid_size");
inline constexpr int warpSize = 32;

// Barriers, votes and shuffles.

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return gpipe::emulator::meetInBlock(line, vote != 0);
}
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_count(0, line); }
inline void __threadfence() { __asm__ volatile("" ::: "memory"); }

inline void __syncwarp(unsigned mask = ~0U) {
  gpipe::emulator::meetInWarp(gpipe::emulator::WarpOp::Sync, mask, 0, 0, warpSize);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return gpipe::emulator::meetInWarp(gpipe::emulator::WarpOp::Ballot, mask, vote != 0, 0, warpSize);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
  return gpipe::emulator::shuffle(gpipe::emulator::WarpOp::Index, mask, value, lane, width);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  return gpipe::emulator::shuffle(gpipe::emulator::WarpOp::Up, mask, value, distance, width);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  return gpipe::emulator::shuffle(gpipe::emulator::WarpOp::Down, mask, value, distance, width);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int difference, int width = warpSize) {
  return gpipe::emulator::shuffle(gpipe::emulator::WarpOp::Xor, mask, value, difference, width);
}

// Memory. There is no atomic sum of floats, whose order would change the bits.

template <typename T>
T __ldg(const T *address) {
  return *address;
}
template <typename T>
T __ldcg(const T *address) {
  return *address;
}

inline unsigned atomicAdd(unsigned *address, unsigned value) {
  return gpipe::emulator::updateAtomically(address, [=](unsigned old) { return old + value; });
}
inline int atomicAdd(int *address, int value) {
  return gpipe::emulator::updateAtomically(address, [=](int old) { return old + value; });
}

// Arithmetic. The C library declares `__expf` and `__log2f` without exporting them.

#define __expf(x) expf(x)
#define __log2f(x) log2f(x)
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float __fdividef(float x, float y) { return x / y; }

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
