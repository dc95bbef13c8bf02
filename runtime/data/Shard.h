// One file or folder of the user's data, checked against what a pipeline takes.

#pragma once

#include "core/Feed.h"
#include "data/Tokens.h"

#include <deque>

namespace gpipe::runtime {

/// Its methods take the number of an input that is data. Several threads may call them at once.
class Shard {
public:
  /// Reads only headers. Throws if an array is missing, or has the wrong type or shape.
  Shard(ArrayFile arrays, const gpipe_pipeline &pipeline, ColumnPool &pool);

  const fs::path &path() const { return file.path(); }
  const std::string &origin() const { return file.origin(); }
  /// Nothing if no input has a batch axis.
  std::optional<int64_t> samples() const { return sampleCount; }

  /// Throws if the input's array is damaged, or has a value or label that is out of range.
  void check(int input);
  /// Throws if the model would look up an element of the input's array beyond the end of a table.
  void checkIndices(int input);
  /// The checksum of all that `checksum` covers, followed by the arrays that the input comes from.
  uint32_t extendChecksum(int input, uint32_t checksum);
  /// Writes `sample` into `slot` of the input's tensor, or all of a tensor without samples.
  void read(int input, int64_t sample, int64_t slot, std::byte *tensor);
  /// The same elements, in row-major order.
  std::vector<double> readNumbers(int input, int64_t sample);
  void prefetch(int input, int64_t firstSample, int64_t count) const;
  /// Says which value of the sample is not finite, or returns "".
  std::string findNonFinite(int input, int64_t sample);

private:
  struct Source {
    PortStrides layout;
    /// Null if the input is derived, or is not data.
    Column *column = nullptr;
    /// What hides tokens that serve as labels, or precede the first position.
    Column *mask = nullptr;
    /// What cuts the column into samples, if it is not padded. For a derived input, the tokens'.
    Column *offsets = nullptr;
    bool isShort = false;
    std::mutex checking;
    std::atomic<bool> isChecked = false;
  };

  Column &columnFor(const std::string &name);
  void bind(Source &source);
  /// The offsets of `array`, if it is a port's without the axis of samples.
  Column *offsetsOf(const gpipe_port &port, const std::string &array);
  void checkShape(Source &source);
  void checkFlatShape(const Source &source);
  void noteSamples(const Column &column, int64_t samples);
  /// `slots` is the number of samples in `tensor`.
  void readInto(int input, int64_t sample, int64_t slot, int64_t slots, std::byte *tensor);
  /// Throws for the first integer of the source that is not valid, with `fault` after its place.
  void checkIntegers(const Source &source, const char *noun, const std::string &fault,
                     const std::function<bool(int64_t)> &isValid) const;
  static void readElements(const Source &source, size_t first, size_t count, std::byte *to);
  void derive(const Source &source, int64_t sample, int64_t slot, std::byte *tensor) const;
  /// Calls `visit` with the first element and the length of each part of the column that holds some
  /// of these samples.
  template <typename Visit>
  void forEachPart(const Source &source, int64_t firstSample, int64_t count, Visit visit) const;

  const gpipe_pipeline &pipeline;
  ColumnPool &pool;
  ArrayFile file;
  TokenPadding padding;
  std::map<std::string, Column> columns;
  std::deque<Source> sources;
  std::optional<int64_t> sampleCount;
  const Column *counted = nullptr;
};

} // namespace gpipe::runtime
