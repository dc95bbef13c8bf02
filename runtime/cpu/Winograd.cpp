// Divides a convolution by Winograd's method among threads. No sum depends on the division.

#include "cpu/Instructions.h"
#include "cpu/Routines.h"
#include "gpipe/contract/CpuBlocking.h"

#include <algorithm>
#include <omp.h>

namespace gpipe::runtime::cpu {
namespace {

WinogradCall winogradCallOf(const gpipe_routine &routine, void *const *buffers) {
  const gpipe_window &w = routine.window;
  auto input = [&](int at) {
    return Image{Buffer{buffers[at]}, w.input[1], w.input[2], w.input_channels};
  };
  auto output = [&](int at) {
    return Image{Buffer{buffers[at]}, w.output[1], w.output[2], w.output_channels};
  };
  if (routine.function == GPIPE_CONV)
    return {input(0), output(2), Buffer{buffers[1]}, false, w.padding[1], w.padding[2]};
  if (routine.function == GPIPE_CONV_INPUT_GRAD)
    return {output(0), input(2), Buffer{buffers[1]}, true, 2 - w.padding[1], 2 - w.padding[2]};
  return {input(0), output(1), Buffer{buffers[2]}, false, w.padding[1], w.padding[2]};
}

/// Each part transforms all that it reads, so this cuts the side that makes it read less.
std::vector<WinogradPart> divide(gpipe_int tiles, gpipe_int channels, bool sumsTiles,
                                 gpipe_int most) {
  bool cutsTiles = !sumsTiles && (tiles >= most * kTiles || channels < most * kWide);
  gpipe_int unit = cutsTiles ? 1 : (channels >= most * kWide ? kWide : kLine);
  gpipe_int size = cutsTiles ? tiles : channels, units = countOf(size, unit);
  gpipe_int count = std::min(most, units);
  std::vector<WinogradPart> parts;
  for (gpipe_int part = 0; part < count; ++part) {
    gpipe_int first = units * part / count * unit,
              end = std::min(units * (part + 1) / count * unit, size);
    parts.push_back(cutsTiles ? WinogradPart{first, end, 0, channels}
                              : WinogradPart{0, tiles, first, end});
  }
  return parts;
}

} // namespace

std::optional<Routine> prepareWinograd(const gpipe_routine &routine, Exchange &exchange,
                                       size_t workspaceLimit) {
  const gpipe_window &w = routine.window;
  if (multipliesIn16Bits(typeOfBuffer(routine, 0)) || !suitsWinograd(w))
    return std::nullopt;
  size_t room = workspaceLimit - std::min(workspaceLimit, widenedBytes(routine));
  bool ofFilter = routine.function == GPIPE_CONV_FILTER_GRAD;
  std::array<void *, 3> none{};
  WinogradCall shapes = winogradCallOf(routine, none.data());
  size_t partBytes =
      alignedPart(sizeof(float) * winogradScratchFloats(ofFilter ? kWide : shapes.input.channels));
  int threads = omp_get_max_threads();
  // A lone thread makes two parts, so that a waiting rank can help, unless that would repeat much.
  int wanted = threads > 1 ? threads : (ofFilter && shapes.output.channels < 2 * kWide ? 1 : 2);
  std::vector<WinogradPart> parts =
      divide(w.samples * tilesOf(shapes.output.height, shapes.output.width), shapes.output.channels,
             ofFilter, std::min<gpipe_int>(wanted, static_cast<gpipe_int>(room / partBytes)));
  // It is about three times as fast, a thread.
  if (3 * std::ssize(parts) < threads)
    return std::nullopt;

  auto isFinite = std::make_shared<std::atomic<bool>>();
  Routine inFloat32{[=, &routine, &exchange](void *const *buffers, std::byte *workspace) {
                      WinogradCall call = winogradCallOf(routine, buffers);
                      auto runPart = [&](int part) {
                        Buffer scratch{workspace + part * partBytes};
                        if (ofFilter)
                          simdKernels().findFilterGradient(call, parts[part], scratch);
                        else if (!simdKernels().convolve(call, parts[part], scratch))
                          *isFinite = false;
                      };
                      *isFinite = true;
                      runParts(static_cast<int>(parts.size()), exchange, std::cref(runPart));
                    },
                    parts.size() * partBytes, "Winograd"};
  Routine fast = widened(routine, inFloat32, prepareConversion);
  if (ofFilter)
    return fast;
  // The transforms turn an infinity into NaN, and carry that over a whole tile, beyond its windows.
  Routine plain = prepareConvolution(routine, workspaceLimit);
  return Routine{[=](void *const *buffers, std::byte *workspace) {
                   fast.run(buffers, workspace);
                   if (!*isFinite)
                     plain.run(buffers, workspace);
                 },
                 std::max(fast.workspaceBytes, plain.workspaceBytes), fast.method};
}

} // namespace gpipe::runtime::cpu
