#include "Frontend/Example.h"

#include "formats/Error.h"
#include "formats/Shards.h"
#include "formats/Unpadded.h"
#include "gpipe/contract.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include <cstring>
#include <numeric>

namespace gpipe {
namespace {

constexpr int64_t kMostLengths = 1024;

std::vector<int64_t> lengthsFromOffsets(const ArrayFile &file, const std::string &name) {
  std::vector<int64_t> lengths(countSamples(file, name));
  Bytes offsets = file.get(name, {'i', sizeof(int64_t)}).bytes;
  for (size_t sample = 0; sample < lengths.size(); ++sample) {
    std::array<int64_t, 2> ends{};
    std::memcpy(ends.data(), offsets.data() + sample * sizeof(int64_t), sizeof(ends));
    if (ends[0] < 0 || ends[1] < ends[0])
      throw Error("array ", quote(name), " of ", quote(file.path().string()), " falls from ",
                  ends[0], " to ", ends[1], " at sample ", sample);
    lengths[sample] = ends[1] - ends[0];
  }
  return lengths;
}

ArrayFile shapesIfPadded(const ArrayFile &file) {
  ArrayFile::Loaders loaders;
  auto shared = std::make_shared<ArrayFile>(file);
  for (const std::string &name : file.names())
    loaders[name] = [shared, name] {
      const ArrayFile &file = *shared;
      ArrayType type = file.typeOf(name);
      std::string offsets = offsetsFor(file, name);
      std::vector<int64_t> lengths =
          offsets.empty() ? std::vector<int64_t>() : lengthsFromOffsets(file, offsets);
      if (!lengths.empty() && !type.shape.empty() && type.shape[0] != std::ssize(lengths) &&
          type.shape[0] == std::reduce(lengths.begin(), lengths.end())) {
        type.shape[0] = std::ranges::max(lengths);
        type.shape.insert(type.shape.begin(), std::ssize(lengths));
      }
      return Array{type};
    };
  for (std::string_view prefix : {std::string_view(), names::kDecoder})
    if (std::string tokens = concat(prefix, names::kTokens);
        file.contains(tokens) && !offsetsFor(file, tokens).empty())
      loaders.try_emplace(concat(prefix, names::kMask), loaders[tokens]);
  return {file.path(), std::move(loaders)};
}

std::vector<int64_t> sampleLengths(const ArrayFile &file) {
  std::string mask(names::kMask), offsets = offsetsFor(file, mask);
  std::vector<int64_t> lengths;
  auto sample = [&](int64_t samples, auto lengthOf) {
    for (int64_t count = std::min(samples, kMostLengths), index = 0; index < count; ++index)
      lengths.push_back(lengthOf(index * samples / count));
  };
  if (file.contains(mask) && file.typeOf(mask).shape.size() == 2) {
    Array array = file.get(mask);
    size_t width = array.type.element.bytes, length = array.type.shape[1];
    sample(array.type.shape[0], [&](int64_t row) {
      return llvm::count_if(llvm::seq(length), [&](size_t token) {
        return llvm::any_of(array.bytes.span.subspan((row * length + token) * width, width),
                            [](std::byte x) { return x != std::byte{0}; });
      });
    });
  } else if (!offsets.empty() && file.contains(std::string(names::kTokens))) {
    std::vector<int64_t> all = lengthsFromOffsets(file, offsets);
    sample(std::ssize(all), [&](int64_t index) { return all[index]; });
  }
  return lengths;
}

} // namespace

Example::Example(const std::filesystem::path &path)
    : shapes(findShards(path)[0]), lengths(sampleLengths(shapes)) {
  shapes = shapesIfPadded(shapes);
}

std::optional<int64_t> sequenceLengthOf(const Signature &signature) {
  for (std::string_view name : {names::kMask, names::kTokens})
    for (const BoundInput &input : signature.inputs)
      if (input.name == name && input.batchAxis == 0 && input.type.shape.size() == 2)
        return input.type.shape[1];
  return std::nullopt;
}

} // namespace gpipe
