#include "formats/Npy.h"

#include "formats/Error.h"

#include <algorithm>
#include <charconv>
#include <numeric>

namespace gpipe {
namespace {

/// The text after `'key':` in the header, which is a Python dictionary.
std::string_view valueOf(std::string_view header, std::string_view key) {
  size_t start = header.find(concat("'", key, "'"));
  if (start != std::string_view::npos)
    start = header.find_first_not_of(": ", start + key.size() + 2);
  if (start == std::string_view::npos)
    throw Error("its header has no ", key);
  return header.substr(start);
}

/// `descriptor` is like `<f4`.
ElementType parseElementType(std::string_view descriptor) {
  if (descriptor == "|O")
    throw Error("it holds pickled Python objects; save it as a rectangular array of numbers");
  for (std::string_view known :
       {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"})
    if (descriptor.size() == 3 && descriptor.ends_with(known))
      return {known[0], known[1] - '0'};
  throw Error("its element type ", quote(descriptor), " is not a real number");
}

/// `text` starts like `(8, 24)`.
std::vector<int64_t> parseShape(std::string_view text) {
  std::vector<int64_t> shape;
  size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos)
    throw Error("its header has a malformed shape");
  for (size_t at = 1; (at = text.find_first_not_of(", L", at)) < end;) {
    auto [next, error] = std::from_chars(&text[at], &text[end], shape.emplace_back());
    if (error != std::errc())
      throw Error("its header has a malformed shape");
    at = next - text.data();
  }
  return shape;
}

Bytes swapByteOrder(const Bytes &bytes, size_t width) {
  return Bytes::make(bytes.size(), [&](std::byte *output) {
    for (size_t at = 0; at < bytes.size(); at += width)
      std::reverse_copy(bytes.data() + at, bytes.data() + at + width, output + at);
  });
}

/// Elements in Fortran order are those of the transposed array in C order.
Array fromFortranOrder(Array array) {
  std::ranges::reverse(array.type.shape);
  std::vector<int64_t> reversed(array.type.shape.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return transpose(array, reversed);
}

} // namespace

Array parseNpy(const Bytes &bytes) {
  if (!bytes.text().starts_with(kNpyMagic))
    throw Error("it is not in NumPy's .npy format");
  size_t lengthWidth = bytes.integer(6, 1) == 1 ? 2 : 4;
  size_t headerStart = 8 + lengthWidth;
  std::string_view header = bytes.slice(headerStart, bytes.integer(8, lengthWidth)).text();

  std::string_view descriptor = valueOf(header, "descr");
  if (!descriptor.starts_with('\''))
    throw Error("it holds records, not plain numbers");
  descriptor = descriptor.substr(1, descriptor.find('\'', 1) - 1);

  Array array{{parseElementType(descriptor), parseShape(valueOf(header, "shape"))}};
  array.bytes = bytes.slice(headerStart + header.size(), array.type.byteCount());
  if (descriptor.starts_with('>'))
    array.bytes = swapByteOrder(array.bytes, array.type.element.bytes);
  return valueOf(header, "fortran_order").starts_with("True") ? fromFortranOrder(array) : array;
}

std::string npyHeader(const ArrayType &type) {
  constexpr size_t kPrefixBytes = 10, kAlignment = 64;
  std::string fields = concat("{'descr': '", type.element.bytes == 1 ? '|' : '<', type.element.kind,
                              type.element.bytes, "', 'fortran_order': False, 'shape': (");
  for (int64_t size : type.shape)
    fields += concat(size, ",");
  fields += ")}";
  fields.append(kAlignment - 1 - (kPrefixBytes + fields.size()) % kAlignment, ' ');
  fields += '\n';
  return concat(kNpyMagic, '\1', '\0', static_cast<char>(fields.size() % 256),
                static_cast<char>(fields.size() / 256), fields);
}

} // namespace gpipe
