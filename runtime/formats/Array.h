// Tensors in host memory, and named collections of them in files.

#pragma once

#include "formats/Files.h"

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace gpipe {

struct ElementType {
  /// NumPy's letters: 'f' float, 'i' signed, 'u' unsigned, 'b' boolean. 'B' is bfloat16.
  char kind = 'f';
  int bytes = 4;

  bool operator==(const ElementType &) const = default;
  bool isFloat() const { return kind == 'f' || kind == 'B'; }
  /// As in "float32".
  std::string name() const;
};

struct ArrayType {
  ElementType element;
  std::vector<int64_t> shape;

  bool operator==(const ArrayType &) const = default;
  /// Both throw if the shape is negative or absurdly large.
  uint64_t elementCount() const;
  uint64_t byteCount() const { return elementCount() * element.bytes; }
  /// As in "float32[8, 3]".
  std::string name() const;
};

/// Elements in row-major order and little-endian. They need not be aligned.
struct Array {
  ArrayType type;
  Bytes bytes;
};

/// Turns floats into other floats, and integers and booleans into each other.
/// Throws on any other change of type, and on a value that does not fit.
Array convert(const Array &array, ElementType to);
/// The same for some elements, into memory that has room for them.
void convertInto(ElementType from, std::span<const std::byte> elements, ElementType to,
                 std::byte *output);

/// Rounds floats to another type of float, as a device would: what is too large becomes infinite.
Array roundFloats(const Array &array, ElementType to);

/// Whether it has no infinity and no NaN.
bool isFinite(const Array &array);

/// Axis `i` of the result is axis `permutation[i]` of `array`. An empty one changes nothing.
Array transpose(const Array &array, std::span<const int64_t> permutation);

/// The arrays in a file or folder. Each is decoded when it is asked for, so those that nobody needs
/// may hold anything.
class ArrayFile {
public:
  using Loaders = std::map<std::string, std::function<Array()>>;

  /// Opens an .npz file, a safetensors file, or a folder of .npy files.
  explicit ArrayFile(fs::path path);
  /// Arrays that are in no file. Errors call them `name`.
  ArrayFile(fs::path name, Loaders loaders, std::string origin = "")
      : location(std::move(name)), source(std::move(origin)), loaders(std::move(loaders)) {}

  bool contains(const std::string &name) const { return loaders.contains(name); }
  std::vector<std::string> names() const;
  /// Errors name the array and the file. One is that the file has changed since it was opened.
  Array get(const std::string &name) const;
  Array get(const std::string &name, ElementType element) const;
  /// Reads no elements.
  ArrayType typeOf(const std::string &name) const;
  const fs::path &path() const { return location; }
  /// The `identityOf` the files that hold all the arrays, or "" if some are in none.
  const std::string &origin() const { return source; }
  /// What the compiler noted on its weights, to tell them from another model's; otherwise "".
  const std::string &weightsKey() const { return key; }

private:
  void listFolder();
  void listFile(const Bytes &bytes);

  fs::path location;
  std::string source, key;
  Loaders loaders;
  /// For the arrays whose loaders read their elements.
  std::map<std::string, std::function<ArrayType()>> describers;
};

} // namespace gpipe
