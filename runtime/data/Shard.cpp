#include "data/Shard.h"

#include "formats/Checksum.h"

#include "data/Offsets.h"
#include "formats/Unpadded.h"
#include <algorithm>
#include <cmath>

namespace gpipe::runtime {

static ElementType elementOf(const gpipe_port &port) {
  return {port.tensor.kind, port.tensor.element_bytes};
}

Shard::Shard(ArrayFile arrays, const gpipe_pipeline &pipeline, ColumnPool &pool)
    : pipeline(pipeline), pool(pool), file(std::move(arrays)), padding(file, pipeline) {
  for (const gpipe_port &port : items(pipeline.inputs))
    if (Source &source = sources.emplace_back(PortStrides(port, pipeline));
        port.source == GPIPE_DATA)
      bind(source);
  for (Source &source : sources) {
    const gpipe_port &port = source.layout.port;
    if (port.fallback != GPIPE_POSITIONS || source.column || !file.contains(kMaskArray))
      continue;
    int64_t rows = port.batch_axis == 0 ? sampleCount.value_or(0) : port.tensor.shape.items[0];
    if (Column &mask = columnFor(kMaskArray);
        mask.type.shape == (source.offsets ? file.typeOf(kTokensArray).shape
                                           : std::vector{rows, padding.lengthInData(port)}))
      source.mask = &mask;
  }
}

Column &Shard::columnFor(const std::string &name) {
  return columns.try_emplace(name, file, name, pool).first->second;
}

Column *Shard::offsetsOf(const gpipe_port &port, const std::string &array) {
  std::string name = offsetsFor(file, array);
  if (name.empty() || port.batch_axis != 0 || port.tensor.shape.count < 2 ||
      !file.contains(array) || std::ssize(file.typeOf(array).shape) + 1 != port.tensor.shape.count)
    return nullptr;
  int64_t samples = countSamples(file, name);
  noteSamples(columnFor(name), samples);
  return &columnFor(name);
}

void Shard::bind(Source &source) {
  const gpipe_port &port = source.layout.port;
  bool isMissing = !file.contains(port.tensor.name);
  if (std::string tokens = isMissing ? tokensDescribedBy(port, file) : ""; !tokens.empty())
    source.offsets = offsetsOf(port, columnFor(tokens).name);
  if (isMissing &&
      (source.offsets || port.fallback == GPIPE_ONES || port.fallback == GPIPE_POSITIONS))
    return;
  bool takesTokens = isMissing && port.fallback == GPIPE_TOKENS && file.contains(kTokensArray);
  Column &column = columnFor(takesTokens ? kTokensArray : port.tensor.name);
  source.column = &column;
  column.checkType(elementOf(port).isFloat() ? elementOf(port) : declaredTypeOf(port));
  source.offsets = offsetsOf(port, column.name);
  source.offsets ? checkFlatShape(source) : checkShape(source);
  if (!takesTokens || !file.contains(kMaskArray))
    return;
  source.mask = &columnFor(kMaskArray);
  if (source.mask->type.shape != column.type.shape)
    throw Error(column.describe(), " has shape ", formatShape(column.type.shape), ", and array ",
                quote(kMaskArray), " has ", formatShape(source.mask->type.shape));
}

void Shard::checkShape(Source &source) {
  const gpipe_port &port = source.layout.port;
  const Column &column = *source.column;
  std::vector<int64_t> shape = column.type.shape, expected = typeOf(port.tensor).shape;
  source.isShort = padding.extends(port, column.type);
  if (source.isShort)
    expected[1] = shape[1];
  int axis = port.batch_axis;
  int64_t samples = 0;
  if (axis >= 0 && shape.size() == expected.size()) {
    int64_t perSample = std::max<int64_t>(expected[axis] / pipeline.micro_batch_size, 1);
    samples = shape[axis] / perSample;
    expected[axis] = samples * perSample;
  }
  if (shape != expected)
    throw Error(column.describe(), " has shape ", formatShape(shape), ", and the program takes ",
                formatPortShape(port));
  if (axis >= 0)
    noteSamples(column, samples);
}

void Shard::checkFlatShape(const Source &source) {
  const gpipe_port &port = source.layout.port;
  const Column &column = *source.column;
  if (!std::ranges::equal(std::span(column.type.shape).subspan(1),
                          items(port.tensor.shape).subspan(2)) ||
      port.tensor.shape.items[0] != pipeline.micro_batch_size)
    throw Error(column.describe(), " has shape ", formatShape(column.type.shape),
                " with its offsets, and the program takes ", formatPortShape(port));
  if (const char *reason = whyNotPadded(port, pipeline))
    throw Error("cannot pad ", column.describe(), ", since ", reason,
                "; pad it yourself, as the model expects");
}

void Shard::noteSamples(const Column &column, int64_t samples) {
  if (counted && samples != sampleCount)
    throw Error(column.describe(), " has ", samples, " samples, and array ", quote(counted->name),
                " has ", *sampleCount);
  counted = &column;
  sampleCount = samples;
}

void Shard::check(int input) {
  Source &source = sources[input];
  if (source.isChecked)
    return;
  std::scoped_lock lock(source.checking);
  if (source.isChecked)
    return;
  const gpipe_port &port = source.layout.port;
  if (source.offsets)
    checkOffsets(*source.offsets,
                 source.column ? *source.column : columns.at(tokensDescribedBy(port, file)),
                 port.tensor.shape.items[1]);
  if (source.mask)
    source.mask->checkValues(source.mask->type.element);
  if (source.column) {
    if (declaredTypeOf(port) != elementOf(port) && !elementOf(port).isFloat())
      source.column->checkValues(declaredTypeOf(port));
    source.column->checkValues(elementOf(port));
    if (port.classes > 0)
      checkIntegers(source, "the label",
                    concat(": the model has ", port.classes, " classes, and only ", kIgnoredLabel,
                           " is ignored"),
                    [&](int64_t x) { return x == kIgnoredLabel || (x >= 0 && x < port.classes); });
  }
  source.isChecked = true;
}

void Shard::checkIndices(int input) {
  const gpipe_port &port = sources[input].layout.port;
  if (port.entries > 0 && sources[input].column)
    checkIntegers(
        sources[input], "the index",
        concat(" for node ", quote(port.lookup), ", which has ", port.entries, " entries"),
        [&](int64_t x) { return x >= -port.entries && x < port.entries; });
}

void Shard::checkIntegers(const Source &source, const char *noun, const std::string &fault,
                          const std::function<bool(int64_t)> &isValid) const {
  const std::vector<int64_t> &shape = source.column->type.shape;
  auto sampleOf = [&](size_t element) -> size_t {
    size_t rest = source.column->type.elementCount();
    if (source.offsets)
      return sampleOfToken(*source.offsets, static_cast<int64_t>(element / (rest / shape[0])));
    for (int axis = 0; axis < source.layout.port.batch_axis; ++axis)
      rest /= shape[axis];
    return element % rest / (rest / *sampleCount);
  };
  std::vector<int64_t> values;
  source.column->forEachRange([&](size_t first, size_t count) {
    values.resize(count);
    std::span bytes = std::as_writable_bytes(std::span(values));
    source.column->read(first, count, {'i', sizeof(int64_t)}, bytes.data());
    if (source.mask)
      ignoreHiddenTokens(*source.mask, first, bytes);
    if (auto odd = std::ranges::find_if_not(values, isValid); odd != values.end())
      throw Error(source.column->describe(), " holds ", noun, " ", *odd,
                  source.layout.isBatched()
                      ? concat(" in sample ", sampleOf(first + (odd - values.begin())))
                      : "",
                  ", which is out of range", fault);
  });
}

uint32_t Shard::extendChecksum(int input, uint32_t checksum) {
  for (Column *column : {sources[input].column, sources[input].mask, sources[input].offsets})
    if (column)
      column->forEachRange([&](size_t first, size_t count) {
        column->visit(first, count, [&](std::span<const std::byte> stored) {
          checksum = gpipe::extendChecksum(checksum, stored);
        });
      });
  return checksum;
}

void Shard::readElements(const Source &source, size_t first, size_t count, std::byte *to) {
  ElementType element = elementOf(source.layout.port);
  source.column->read(first, count, element, to);
  if (source.mask)
    ignoreHiddenTokens(*source.mask, first, {to, count * element.bytes});
}

template <typename Visit>
void Shard::forEachPart(const Source &source, int64_t firstSample, int64_t count,
                        Visit visit) const {
  size_t total = source.column->type.elementCount(), width = elementOf(source.layout.port).bytes;
  if (source.offsets) {
    auto [first, tokens] = tokensOf(*source.offsets, firstSample, count);
    int64_t longest = source.layout.port.tensor.shape.items[1];
    if (first < 0 || tokens < 0 || tokens > count * longest ||
        first > source.column->type.shape[0] - tokens)
      throw Error(source.offsets->describe(), " has changed since the program started");
    size_t each = source.layout.bytesInPiece() / width / longest;
    visit(first * each, tokens * each);
  } else if (!source.layout.isBatched())
    visit(0, total);
  else if (source.isShort)
    visit(total / *sampleCount * firstSample, total / *sampleCount * count);
  else
    source.layout.forEachPiece(
        0, firstSample, *sampleCount,
        [&](size_t, size_t from, size_t bytes) { visit(from / width, bytes / width * count); });
}

void Shard::read(int input, int64_t sample, int64_t slot, std::byte *tensor) {
  readInto(input, sample, slot, sources[input].layout.isBatched() ? pipeline.micro_batch_size : 1,
           tensor);
}

std::vector<double> Shard::readNumbers(int input, int64_t sample) {
  const PortStrides &layout = sources[input].layout;
  std::vector<std::byte> stored(layout.typeFor(1).byteCount());
  readInto(input, layout.isBatched() ? sample : 0, 0, 1, stored.data());
  ElementType element = elementOf(layout.port);
  std::vector<double> numbers(stored.size() / element.bytes);
  if (element.isFloat()) {
    convertInto(element, stored, {'f', sizeof(double)},
                reinterpret_cast<std::byte *>(numbers.data()));
    return numbers;
  }
  std::vector<int64_t> integers(numbers.size());
  convertInto(element, stored, {'i', sizeof(int64_t)},
              reinterpret_cast<std::byte *>(integers.data()));
  return {integers.begin(), integers.end()};
}

void Shard::readInto(int input, int64_t sample, int64_t slot, int64_t slots, std::byte *tensor) {
  check(input);
  const Source &source = sources[input];
  const PortStrides &layout = source.layout;
  if (!source.column)
    return derive(source, sample, slot, tensor);
  // Each part of a sample has the same place in its slot, which the part may not fill.
  size_t width = elementOf(layout.port).bytes;
  size_t room = layout.isBatched() ? layout.bytesInPiece() : layout.tensorBytes;
  std::byte *to = tensor + slot * room;
  forEachPart(source, sample, 1, [&](size_t first, size_t count) {
    readElements(source, first, count, to);
    TokenPadding::fill(layout.port, {to + count * width, to + room});
    to += slots * room;
  });
}

void Shard::derive(const Source &source, int64_t sample, int64_t slot, std::byte *tensor) const {
  const gpipe_port &port = source.layout.port;
  int64_t length = padding.lengthInData(port), width = elementOf(port).bytes;
  int64_t rows = source.layout.isBatched() ? 1 : port.tensor.shape.items[0];
  int64_t rowBytes = port.tensor.shape.items[1] * width;
  for (int64_t row = 0; row < rows; ++row) {
    std::byte *to = tensor + (slot + row) * rowBytes;
    TokenRange tokens = source.offsets ? tokensOf(*source.offsets, sample)
                                       : TokenRange{(sample + row) * length, length};
    if (tokens.count < 0 || tokens.count * width > rowBytes)
      throw Error(source.offsets->describe(), " has changed since the program started");
    deriveRow(port, source.mask, tokens.first, tokens.count, to);
    TokenPadding::fill(port, {to + tokens.count * width, to + rowBytes});
  }
}

void Shard::prefetch(int input, int64_t firstSample, int64_t count) const {
  if (const Source &source = sources[input]; source.column)
    forEachPart(source, firstSample, count, std::bind_front(&Column::prefetch, source.column));
}

std::string Shard::findNonFinite(int input, int64_t sample) {
  const Source &source = sources[input];
  if (!source.column || !source.column->type.element.isFloat())
    return "";
  std::string found;
  std::vector<double> values;
  forEachPart(source, sample, 1, [&](size_t first, size_t count) {
    values.resize(count);
    source.column->read(first, count, {'f', sizeof(double)},
                        reinterpret_cast<std::byte *>(values.data()));
    auto odd = std::ranges::find_if(values, [](double value) { return !std::isfinite(value); });
    if (odd != values.end())
      found = concat(source.column->describe(), " holds ", std::isnan(*odd) ? "NaN" : "infinity",
                     source.layout.isBatched() ? concat(" in sample ", sample) : "");
  });
  return found;
}

} // namespace gpipe::runtime
