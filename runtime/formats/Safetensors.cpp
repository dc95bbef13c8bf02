#include "formats/Safetensors.h"

#include "formats/Mapping.h"
#include "formats/Pages.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace gpipe {
namespace {

using Json = nlohmann::json;
using Range = std::array<uint64_t, 2>;

constexpr const char *kMetadata = "__metadata__";
constexpr const char *kVersionKey = "gpipe_version", *kWeightsVersion = "1",
                     *kWeightsKey = "gpipe_weights";

constexpr std::pair<std::string_view, ElementType> kElementTypes[] = {
    {"BOOL", {'b', 1}}, {"I8", {'i', 1}},  {"I16", {'i', 2}}, {"I32", {'i', 4}}, {"I64", {'i', 8}},
    {"U8", {'u', 1}},   {"U16", {'u', 2}}, {"U32", {'u', 4}}, {"U64", {'u', 8}}, {"BF16", {'B', 2}},
    {"F16", {'f', 2}},  {"F32", {'f', 4}}, {"F64", {'f', 8}}};

std::string_view nameOf(ElementType type) {
  for (const auto &[name, known] : kElementTypes)
    if (known == type)
      return name;
  throw Error("safetensors cannot hold ", type.name());
}

ElementType parseDtype(std::string_view name) {
  for (const auto &[known, type] : kElementTypes)
    if (known == name)
      return type;
  throw Error("its element type ", quote(name), " is not supported");
}

/// The library would round a fraction, or read a boolean as 1.
template <typename Number>
std::vector<Number> wholeNumbers(const Json &list) {
  if (!list.is_array() ||
      !std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_number_unsigned)))
    throw Error("its safetensors header is malformed");
  return list.get<std::vector<Number>>();
}

Range parseRange(const Json &list) {
  auto offsets = wholeNumbers<uint64_t>(list);
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    throw Error("its safetensors header is malformed");
  return {offsets[0], offsets[1]};
}

/// The format gives each byte of the data to one tensor. It has no checksum, so nothing else shows
/// that data has shifted, or that a repeated name hides a tensor.
void checkRanges(std::vector<std::pair<Range, std::string>> tensors, uint64_t dataBytes) {
  uint64_t covered = 0;
  auto expectNextAt = [&](uint64_t offset) {
    if (offset > covered)
      throw Error("bytes ", covered, " to ", offset,
                  " of its data belong to no tensor: it is damaged, or has one name twice");
  };
  std::ranges::sort(tensors);
  for (const auto &[range, name] : tensors) {
    if (range[0] == range[1])
      continue;
    if (range[1] > dataBytes)
      throw Error("it is cut short: tensor ", quote(name), " needs ", range[1],
                  " bytes of data, and there are ", dataBytes);
    if (range[0] < covered)
      throw Error("tensor ", quote(name), " overlaps another, which the format forbids");
    expectNextAt(range[0]);
    covered = range[1];
  }
  expectNextAt(dataBytes);
}

} // namespace

ArrayFile::Loaders listSafetensors(const Bytes &file, std::string &weightsKey) {
  Bytes header = file.slice(8, file.integer(0, 8));
  Bytes data = file.slice(8 + header.size(), file.size() - 8 - header.size());
  FileRange kept(data);
  ArrayFile::Loaders loaders;
  std::vector<std::pair<Range, std::string>> ranges;
  try {
    Json entries = Json::parse(header.text());
    for (const auto &[name, entry] : entries.items()) {
      if (name == kMetadata) {
        if (entry.is_object() && entry.value(kVersionKey, kWeightsVersion) != kWeightsVersion)
          throw Error("a later gpipe wrote it; upgrade to read it");
        weightsKey = entry.is_object() ? entry.value(kWeightsKey, "") : "";
        continue;
      }
      Range range = parseRange(entry.at("data_offsets"));
      ranges.emplace_back(range, name);
      loaders[name] = [kept, range, dtype = entry.at("dtype").get<std::string>(),
                       shape = wholeNumbers<int64_t>(entry.at("shape"))] {
        ArrayType type{parseDtype(dtype), shape};
        if (range[1] - range[0] != type.byteCount())
          throw Error("it has ", range[1] - range[0], " bytes, and ", type.name(), " takes ",
                      type.byteCount());
        kept.checkUnchanged();
        return Array{type, kept.map().slice(range[0], type.byteCount())};
      };
    }
  } catch (const Json::exception &) {
    throw Error("its safetensors header is malformed");
  }
  checkRanges(std::move(ranges), data.size());
  return loaders;
}

std::string safetensorsHeader(std::vector<LazyArray> &arrays, const std::string &weightsKey) {
  // The format allows no padding, so only this order keeps every element aligned.
  std::ranges::stable_sort(arrays, std::greater{},
                           [](const LazyArray &array) { return array.type.element.bytes; });
  // Hugging Face's loaders refuse metadata that names no framework.
  Json entries = {{kMetadata, {{kVersionKey, kWeightsVersion}, {"format", "pt"}}}};
  if (!weightsKey.empty())
    entries[kMetadata][kWeightsKey] = weightsKey;
  uint64_t offset = 0;
  for (const LazyArray &array : arrays) {
    if (entries.contains(array.name))
      throw Error("a tensor cannot be stored under the name ", quote(array.name));
    uint64_t end = offset + array.type.byteCount();
    entries[array.name] = {{"dtype", nameOf(array.type.element)},
                           {"shape", array.type.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string header = entries.dump();
  header.append(-header.size() % 8, ' ');
  uint64_t length = header.size();
  return header.insert(0, reinterpret_cast<const char *>(&length), sizeof(length));
}

void writeSafetensors(OutputFile &file, std::vector<LazyArray> arrays,
                      const std::string &weightsKey) {
  file.append(safetensorsHeader(arrays, weightsKey));
  for (const LazyArray &array : arrays)
    forEachSlab(array.fetch(), [&](std::span<const std::byte> slab) { file.append(slab); });
}

} // namespace gpipe
