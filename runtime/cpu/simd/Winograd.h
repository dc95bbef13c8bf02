// Convolutions of 3 by 3 with a quarter of the multiplications. Images and filters are transformed
// a block at a time into 36 planes, which multiply as matrices, so nothing large is stored.

#pragma once

#include "cpu/simd/Simd.h"
#include "cpu/simd/Tiles.h"
#include "cpu/simd/WinogradTransforms.h"
#include "gpipe/contract/CpuBlocking.h"

namespace gpipe::runtime::cpu {
namespace {

/// A matrix for each of the 6 by 6 points.
struct Planes {
  Planes(float *&scratch, gpipe_int rows, gpipe_int columns)
      : start(scratch), row(columns), size(planeFloats(rows, columns)) {
    scratch += kPlanes * size;
  }

  float *plane(gpipe_int number) const { return start + number * size; }
  auto reader(gpipe_int at) const {
    return
        [from = start + at, size = size](int i, int j) { return load(from + (6 * i + j) * size); };
  }
  auto writer(gpipe_int at) const {
    return [to = start + at, size = size](int i, int j, Floats x) {
      store(to + (6 * i + j) * size, x);
    };
  }

  float *start;
  gpipe_int row, size;
};

/// The square of an image that one tile of `output` reads or writes.
struct Square {
  Square(const Image &image, const Image &output, gpipe_int tile, gpipe_int side, gpipe_int padTop,
         gpipe_int padLeft)
      : rowStep(image.width * image.channels), columnStep(image.channels) {
    gpipe_int across = countOf(output.width, kTileSide), down = countOf(output.height, kTileSide);
    gpipe_int top = tile / across % down * kTileSide - padTop,
              left = tile % across * kTileSide - padLeft;
    offset = (tile / across / down * image.height + top) * rowStep + left * columnStep;
    for (gpipe_int i = 0; i < side; ++i) {
      rows |= (top + i >= 0 && top + i < image.height ? 1U : 0U) << i;
      columns |= (left + i >= 0 && left + i < image.width ? 1U : 0U) << i;
    }
    isWhole = (rows & columns) == (1U << side) - 1;
  }

  bool has(int row, int column) const { return (rows >> row & columns >> column & 1U) != 0; }
  gpipe_int at(int row, int column) const { return offset + row * rowStep + column * columnStep; }

  gpipe_int rowStep, columnStep, offset;
  /// A bit for each that is inside the image.
  unsigned rows = 0, columns = 0;
  bool isWhole;
};

template <typename Transform>
void transformTiles(const Image &image, const Image &output, gpipe_int padTop, gpipe_int padLeft,
                    Block tiles, Block channels, const Planes &planes) {
  for (gpipe_int tile = 0; tile < tiles.count; ++tile) {
    Square square(image, output, tiles.first + tile, Transform::kFrom, padTop, padLeft);
    for (gpipe_int channel = 0; channel < channels.count; channel += kLanes) {
      const float *from = image.pixels + channels.first + channel;
      auto write = planes.writer(tile * planes.row + channel);
      if (square.isWhole)
        transformSquare<Transform>([=](int i, int j) { return load(from + square.at(i, j)); },
                                   write);
      else
        transformSquare<Transform>(
            [=](int i, int j) {
              return square.has(i, j) ? load(from + square.at(i, j)) : Floats{};
            },
            write);
    }
  }
}

/// Returns 0 if all that it wrote is finite, and otherwise NaN.
float writeTiles(const Image &output, Block tiles, Block channels, const Planes &planes) {
  Floats zeros{};
  for (gpipe_int tile = 0; tile < tiles.count; ++tile) {
    Square square(output, output, tiles.first + tile, kTileSide, 0, 0);
    for (gpipe_int channel = 0; channel < channels.count; channel += kLanes) {
      float *to = output.pixels + channels.first + channel;
      Floats sum{};
      transformSquare<PointsToOutput>(planes.reader(tile * planes.row + channel),
                                      [=, &sum](int i, int j, Floats x) {
                                        sum += x;
                                        if (square.has(i, j))
                                          store(to + square.at(i, j), x);
                                      });
      zeros += 0 * sum;
    }
  }
  return sumOfLanes(zeros);
}

/// Each plane gets a row for each channel that is summed.
void transformFilter(const WinogradCall &call, Block summed, Block results, float *transposed,
                     const Planes &planes) {
  const float *taps = transposed;
  gpipe_int tapStep = kDeep * kWide, rowStep = kWide;
  if (call.isTransposed) {
    tapStep = -call.output.channels;
    rowStep = 9 * call.output.channels;
    taps = call.filter + summed.first * rowStep - 8 * tapStep + results.first;
  } else {
    for (gpipe_int tap = 0; tap < 9; ++tap)
      transpose(call.filter + (9 * results.first + tap) * call.input.channels + summed.first,
                9 * call.input.channels, results.count, summed.count, transposed + tap * tapStep,
                rowStep);
  }
  for (gpipe_int row = 0; row < summed.count; ++row)
    for (gpipe_int channel = 0; channel < results.count; channel += kLanes) {
      const float *from = taps + row * rowStep + channel;
      transformSquare<FilterToPoints>(
          [=](int i, int j) { return load(from + (3 * i + j) * tapStep); },
          planes.writer(row * planes.row + channel));
    }
}

/// The size of even blocks, in whole tiles of registers.
constexpr gpipe_int evenBlock(gpipe_int tiles) {
  return countOf(countOf(tiles, countOf(tiles, kTiles)), kTileRows) * kTileRows;
}

bool convolve(const WinogradCall &call, const WinogradPart &part, float *scratch) {
  gpipe_int depth = call.input.channels, wide = least(kWide, part.endChannel - part.firstChannel);
  Planes inputs(scratch, kTiles, depth), sums(scratch, kTiles, wide), filters(scratch, kDeep, wide);
  float zero = 0;
  forBlocks(
      part.firstTile, part.endTile, evenBlock(part.endTile - part.firstTile), [&](Block tiles) {
        transformTiles<ImageToPoints>(call.input, call.output, call.padTop, call.padLeft, tiles,
                                      {0, depth}, inputs);
        forBlocks(part.firstChannel, part.endChannel, kWide, [&](Block results) {
          forBlocks(0, depth, kDeep, [&](Block summed) {
            // A filter of one block stays from one block of tiles to the next.
            if (tiles.first == part.firstTile || depth > kDeep ||
                results.count < part.endChannel - part.firstChannel)
              transformFilter(call, summed, results, scratch, filters);
            for (gpipe_int plane = 0; plane < kPlanes; ++plane)
              multiply({summed.count, inputs.plane(plane) + summed.first, depth, 1,
                        filters.plane(plane), wide, sums.plane(plane), wide, summed.first > 0},
                       tiles.count, results.count / kLanes);
          });
          zero += writeTiles(call.output, tiles, results, sums);
        });
      });
  return zero == 0;
}

void findFilterGradient(const WinogradCall &call, const WinogradPart &part, float *scratch) {
  gpipe_int channels = call.input.channels;
  gpipe_int wide = least(kWide, channels), tall = least(kWide, part.endChannel - part.firstChannel);
  Planes inputs(scratch, kTiles, wide), outputs(scratch, kTiles, tall), sums(scratch, tall, wide);
  forBlocks(part.firstChannel, part.endChannel, kWide, [&](Block rows) {
    forBlocks(0, channels, kWide, [&](Block columns) {
      forBlocks(
          part.firstTile, part.endTile, evenBlock(part.endTile - part.firstTile), [&](Block tiles) {
            transformTiles<ImageToPoints>(call.input, call.output, call.padTop, call.padLeft, tiles,
                                          columns, inputs);
            transformTiles<OutputToPoints>(call.output, call.output, 0, 0, tiles, rows, outputs);
            for (gpipe_int plane = 0; plane < kPlanes; ++plane)
              multiply({tiles.count, outputs.plane(plane), 1, tall, inputs.plane(plane), wide,
                        sums.plane(plane), wide, tiles.first > part.firstTile},
                       rows.count, columns.count / kLanes);
          });
      for (gpipe_int row = 0; row < rows.count; ++row)
        for (gpipe_int column = 0; column < columns.count; column += kLanes) {
          float *to = call.filter + 9 * (rows.first + row) * channels + columns.first + column;
          transformSquare<PointsToFilter>(
              sums.reader(row * wide + column),
              [=](int i, int j, Floats x) { store(to + (3 * i + j) * channels, x); });
        }
    });
  });
}

} // namespace
} // namespace gpipe::runtime::cpu
