// The types of a routine's buffers, and how a routine for float32 serves the 16-bit floats too.

#pragma once

#include "core/Device.h"

#include "core/AttentionBuffers.h"
#include "core/CachedBuffers.h"
#include "gpipe/contract/Alignment.h"
#include <vector>

namespace gpipe::runtime {

inline gpipe_type typeOfBuffer(const gpipe_routine &routine, int buffer) {
  return routine.operands.items[buffer].type;
}

inline gpipe_type typeOfResult(const gpipe_routine &routine) {
  return typeOfBuffer(routine, routine.operands.count - 1);
}

constexpr bool is16Bit(gpipe_type type) { return type == GPIPE_BF16 || type == GPIPE_F16; }

constexpr gpipe_int bytesOfFloat(gpipe_type type) { return is16Bit(type) ? 2 : 4; }

/// Converts to whichever pointer a kernel's parameter is.
struct Buffer {
  const void *start;

  template <typename T>
  operator T *() const {
    return static_cast<T *>(const_cast<void *>(start));
  }
};

/// Takes a routine's buffers in turn, each so many `bytes` in. One that is not there is null.
struct BufferReader {
  Buffer operator()(bool isThere = true, gpipe_int bytes = 0) {
    return {isThere ? static_cast<std::byte *>(*buffers++) + bytes : nullptr};
  }

  void *const *buffers;
};

inline AttentionBuffers nameBuffers(const gpipe_routine &routine, void *const *buffers) {
  const gpipe_attention &a = routine.attention;
  gpipe_type type = typeOfBuffer(routine, 0);
  BufferReader next{buffers};
  bool isGradient = routine.function == GPIPE_ATTENTION_GRAD;
  return {.type = type,
          .q = next(true, a.q.offset * bytesOfFloat(type)),
          .k = next(true, a.k.offset * bytesOfFloat(type)),
          .v = next(true, a.v.offset * bytesOfFloat(type)),
          .bias = next(a.biased, a.bias.offset * bytesOfFloat(GPIPE_F32)),
          .mask = next(a.masked, a.mask.offset * bytesOfFloat(GPIPE_F32)),
          .segments = next(a.segmented),
          .dropoutKeys = next(a.dropout.matrices > 0),
          .querySpans = next(a.query_rows > 0),
          .keySpans = next(a.key_rows > 0),
          .output = next(),
          .statistics = next(),
          .outputGrad = next(isGradient),
          .qGrad = next(isGradient),
          .kGrad = next(isGradient),
          .vGrad = next(isGradient),
          .biasGrad = next(isGradient && a.trains_bias)};
}

inline CachedBuffers nameCachedBuffers(const gpipe_routine &routine, void *const *buffers) {
  const gpipe_attention &a = routine.attention;
  gpipe_type type = typeOfBuffer(routine, 0);
  BufferReader next{buffers};
  return {.type = type,
          .q = next(true, a.q.offset * bytesOfFloat(type)),
          .k = next(true, a.k.offset * bytesOfFloat(type)),
          .v = next(true, a.v.offset * bytesOfFloat(type)),
          .bias = next(a.biased, a.bias.offset * bytesOfFloat(GPIPE_F32)),
          .mask = next(a.masked, a.mask.offset * bytesOfFloat(GPIPE_F32)),
          .segments = next(a.segmented),
          .slots = next(),
          .positions = next(),
          .pages = next(),
          .cache = next(),
          .output = next(),
          .isCross = routine.function == GPIPE_CROSS_ATTENTION,
          .layout = pageLayoutOf(a.heads, a.key_heads, a.depth, a.value_depth, bytesOfFloat(type),
                                 a.masked != 0)};
}

/// Rounds up a part of the workspace, so that the next part is as aligned as a buffer.
constexpr size_t alignedPart(size_t bytes) { return alignBuffer(static_cast<int64_t>(bytes)); }

/// Converts a number of elements that was fixed when it was made.
using Conversion = std::function<void(const void *from, void *to)>;
using PrepareConversion =
    std::function<Conversion(gpipe_type from, gpipe_type to, gpipe_int count)>;

/// The workspace that float32 copies of the routine's 16-bit buffers take.
inline size_t widenedBytes(const gpipe_routine &routine) {
  size_t bytes = 0;
  for (const gpipe_operand &operand : std::span(routine.operands.items, routine.operands.count))
    bytes += is16Bit(operand.type) ? alignedPart(2 * operand.bytes) : 0;
  return bytes;
}

/// Runs `inFloat32` on widened copies of the routine's 16-bit buffers, and narrows its result.
inline Routine widened(const gpipe_routine &routine, Routine inFloat32,
                       const PrepareConversion &prepareConversion) {
  struct Copy {
    int buffer;
    size_t offset;
    Conversion widen, narrow;
  };
  std::vector<Copy> copies;
  size_t bytes = 0;
  for (int buffer = 0; buffer < routine.operands.count; ++buffer) {
    auto [type, size, use] = routine.operands.items[buffer];
    if (!is16Bit(type))
      continue;
    copies.push_back({buffer, bytes,
                      use & GPIPE_READS ? prepareConversion(type, GPIPE_F32, size / 2) : nullptr,
                      use & GPIPE_WRITES ? prepareConversion(GPIPE_F32, type, size / 2) : nullptr});
    bytes += alignedPart(2 * size);
  }
  if (copies.empty())
    return inFloat32;

  return {[copies, bytes, run = inFloat32.run, wide = std::vector<void *>(routine.operands.count)](
              void *const *buffers, std::byte *workspace) mutable {
            wide.assign(buffers, buffers + wide.size());
            for (const Copy &copy : copies) {
              wide[copy.buffer] = workspace + copy.offset;
              if (copy.widen)
                copy.widen(buffers[copy.buffer], wide[copy.buffer]);
            }
            run(wide.data(), workspace + bytes);
            for (const Copy &copy : copies)
              if (copy.narrow)
                copy.narrow(wide[copy.buffer], buffers[copy.buffer]);
          },
          bytes + inFloat32.workspaceBytes,
          inFloat32.method.empty() ? "widened" : inFloat32.method + ", widened"};
}

} // namespace gpipe::runtime
