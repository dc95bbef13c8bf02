#include "data/Offsets.h"

#include "formats/Error.h"

#include <ranges>

namespace gpipe::runtime {

static std::vector<int64_t> readOffsets(Column &offsets, size_t first, size_t count) {
  std::vector<int64_t> values(count);
  offsets.read(first, count, {'i', sizeof(int64_t)}, reinterpret_cast<std::byte *>(values.data()));
  return values;
}

TokenRange tokensOf(Column &offsets, int64_t firstSample, int64_t samples) {
  int64_t first = readOffsets(offsets, firstSample, 1).front();
  return {first, readOffsets(offsets, firstSample + samples, 1).front() - first};
}

int64_t sampleOfToken(Column &offsets, int64_t token) {
  return *std::ranges::partition_point(
             std::views::iota(int64_t{0}, offsets.type.shape[0]),
             [&](int64_t sample) { return readOffsets(offsets, sample, 1).front() <= token; }) -
         1;
}

void checkOffsets(Column &offsets, const Column &array, int64_t longest) {
  int64_t start = 0, sample = -1;
  offsets.forEachRange([&](size_t first, size_t count) {
    for (int64_t end : readOffsets(offsets, first, count)) {
      if (sample < 0 && end != 0)
        throw Error(offsets.describe(), " starts at ", end, ", and must start at 0");
      if (end < start)
        throw Error(offsets.describe(), " falls from ", start, " to ", end, " at sample ", sample);
      if (end - start > longest)
        throw Error("sample ", sample, " of ", array.describe(), " has ", end - start,
                    " tokens, and the program takes at most ", longest,
                    "; shorten it, or compile for a greater length");
      start = end;
      ++sample;
    }
  });
  if (start != array.type.shape[0])
    throw Error(offsets.describe(), " ends at ", start, ", and array ", quote(array.name), " has ",
                array.type.shape[0], " tokens");
}

} // namespace gpipe::runtime
