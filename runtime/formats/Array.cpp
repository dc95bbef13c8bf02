#include "formats/Array.h"

#include "formats/Error.h"
#include "formats/Half.h"
#include "formats/Mapping.h"
#include "formats/Npy.h"
#include "formats/Pages.h"
#include "formats/Safetensors.h"
#include "formats/Zip.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace gpipe {
namespace {

/// More elements than any device holds, and few enough that counting their bytes cannot overflow.
constexpr uint64_t kMaxElements = uint64_t{1} << 48;

/// Calls `use` with a zero of the C++ type that stands for an integer or boolean `type`.
template <typename Use>
void withInteger(ElementType type, Use use) {
  bool isSigned = type.kind == 'i';
  switch (type.bytes) {
  case 1:
    return isSigned ? use(int8_t{}) : use(uint8_t{});
  case 2:
    return isSigned ? use(int16_t{}) : use(uint16_t{});
  case 4:
    return isSigned ? use(int32_t{}) : use(uint32_t{});
  default:
    return isSigned ? use(int64_t{}) : use(uint64_t{});
  }
}

/// A 16-bit float, which converts as the built-in ones do.
template <uint16_t (*Narrow)(float), float (*Widen)(uint16_t)>
struct Half {
  uint16_t bits;

  Half() = default;
  explicit Half(double value) : bits(Narrow(static_cast<float>(value))) {}
  operator double() const { return Widen(bits); }
};

/// Calls `use` with a zero of the C++ type that stands for a float `type`.
template <typename Use>
void withFloat(ElementType type, Use use) {
  if (type.kind == 'B')
    return use(Half<toBfloat16, fromBfloat16>{});
  if (type.bytes == 2)
    return use(Half<toFloat16, fromFloat16>{});
  return type.bytes == 4 ? use(float{}) : use(double{});
}

using Elements = std::span<const std::byte>;

template <typename From, typename To, typename Fits>
void convertEach(Elements elements, ElementType to, std::byte *output, Fits fits) {
  for (size_t i = 0; i < elements.size() / sizeof(From); ++i) {
    From value{};
    std::memcpy(&value, &elements[i * sizeof(From)], sizeof(From));
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are numbers, not characters.
    auto converted = static_cast<To>(value);
    if (!fits(value, converted))
      throw Error("it holds ", +value, ", which does not fit ", to.name());
    std::memcpy(output + i * sizeof(To), &converted, sizeof(To));
  }
}

void convertFloats(ElementType from, Elements elements, ElementType to, std::byte *output,
                   bool mayOverflow) {
  withFloat(from, [&]<typename From>(From) {
    withFloat(to, [&]<typename To>(To) {
      convertEach<From, To>(elements, to, output, [&](double value, double converted) {
        return mayOverflow || std::isinf(converted) == std::isinf(value);
      });
    });
  });
}

template <typename Fill>
Array makeLike(const Array &array, ElementType element, Fill fill) {
  ArrayType type{element, array.type.shape};
  return {type, Bytes::make(type.byteCount(), fill)};
}

template <typename Read>
auto namingTheArray(const std::string &name, const fs::path &file, Read read) try {
  return read();
} catch (const FileChanged &) {
  throw;
} catch (const Error &error) {
  throw Error("cannot read array ", quote(name), " of ", quote(file.string()), ": ", error.what());
}

/// Whatever `read` makes of a file that has changed, the change is what is reported.
template <typename Read>
auto readChecked(const Bytes &file, Read read) {
  try {
    auto result = read(file);
    checkUnchanged(file);
    return result;
  } catch (const Error &) {
    checkUnchanged(file);
    throw;
  }
}

} // namespace

std::string ElementType::name() const {
  if (kind == 'b')
    return "bool";
  if (kind == 'B')
    return "bfloat16";
  return concat(kind == 'u' ? "u" : "", kind == 'f' ? "float" : "int", bytes * 8);
}

uint64_t ArrayType::elementCount() const {
  // The limit ignores empty axes, so that no product of some of the sizes overflows either.
  uint64_t count = 1;
  bool empty = false;
  for (int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) ||
        count > kMaxElements)
      throw Error("shape ", formatShape(shape), size < 0 ? " is negative" : " is too large");
  }
  return empty ? 0 : count;
}

std::string ArrayType::name() const { return element.name() + formatShape(shape); }

void convertInto(ElementType from, Elements elements, ElementType to, std::byte *output) {
  if (from.isFloat() != to.isFloat())
    throw Error("it has type ", from.name(), ", and ", to.name(), " is needed");
  if (from == to)
    std::ranges::copy(elements, output);
  else if (from.isFloat())
    convertFloats(from, elements, to, output, /*mayOverflow=*/false);
  else
    withInteger(from, [&]<typename From>(From) {
      withInteger(to, [&]<typename To>(To) {
        convertEach<From, To>(elements, to, output, [&](From value, To) {
          return to.kind == 'b' ? value == 0 || value == 1 : std::in_range<To>(value);
        });
      });
    });
}

Array convert(const Array &array, ElementType to) {
  if (array.type.element == to)
    return array;
  return makeLike(array, to, [&](std::byte *output) {
    convertInto(array.type.element, array.bytes.span, to, output);
  });
}

Array roundFloats(const Array &array, ElementType to) {
  return makeLike(array, to, [&](std::byte *output) {
    convertFloats(array.type.element, array.bytes.span, to, output, /*mayOverflow=*/true);
  });
}

bool isFinite(const Array &array) {
  if (!array.type.element.isFloat())
    return true;
  Bytes floats = convert(array, {'f', sizeof(float)}).bytes;
  bool all = true;
  for (size_t at = 0; at < floats.size(); at += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, floats.data() + at, sizeof(value));
    all &= std::isfinite(value);
  }
  return all;
}

Array transpose(const Array &array, std::span<const int64_t> permutation) {
  if (std::ranges::is_sorted(permutation))
    return array;
  size_t rank = permutation.size(), width = array.type.element.bytes;
  std::vector<size_t> strides(rank, width);
  for (size_t axis = rank - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * array.type.shape[axis];
  ArrayType type{array.type.element};
  for (int64_t axis : permutation)
    type.shape.push_back(array.type.shape[axis]);

  return {type, Bytes::make(array.bytes.size(), [&](std::byte *output) {
            std::vector<int64_t> position(rank);
            for (size_t to = 0, from = 0; to < array.bytes.size(); to += width) {
              std::memcpy(output + to, array.bytes.data() + from, width);
              for (size_t axis = rank; axis-- > 0; position[axis] = 0) {
                from += strides[permutation[axis]];
                if (++position[axis] < type.shape[axis])
                  break;
                from -= strides[permutation[axis]] * type.shape[axis];
              }
            }
          })};
}

ArrayFile::ArrayFile(fs::path path) : location(std::move(path)) {
  std::error_code ignored;
  bool isFolder = fs::is_directory(location, ignored);
  Bytes bytes = isFolder ? Bytes{} : mapFile(location);
  try {
    isFolder ? listFolder() : listFile(bytes);
    releasePages(bytes);
  } catch (const Error &error) {
    throw Error("cannot read ", quote(location.string()), ": ", error.what());
  }
}

void ArrayFile::listFolder() {
  // Recursive, since a name with slashes is a path below the folder.
  for (const fs::path &file :
       fs::recursive_directory_iterator(location, fs::directory_options::skip_permission_denied))
    if (file.extension() == ".npy") {
      std::string name = file.lexically_relative(location).replace_extension().string();
      loaders[name] = [file = file.string()] { return readChecked(mapFile(file), parseNpy); };
      describers[name] = [file = file.string()] { return parseNpyType(mapFile(file)); };
      std::error_code ignored;
      source += fs::exists(file, ignored) ? identityOf(file) : "";
    }
}

void ArrayFile::listFile(const Bytes &bytes) {
  source = identityOf(location);
  // A safetensors file starts with its header's length, which may spell "PK" too.
  if (bytes.text().starts_with("PK\3\4") || bytes.text().starts_with("PK\5\6")) {
    FileRange archive(bytes);
    for (const ZipMember &member : listZip(bytes))
      if (member.name.ends_with(".npy")) {
        std::string name = member.name.substr(0, member.name.size() - 4);
        loaders[name] = [archive, member] {
          return readChecked(archive.map(),
                             [&](auto &all) { return parseNpy(member.extract(all)); });
        };
        describers[name] = [archive, member] {
          Bytes all = archive.map();
          checkUnchanged(all);
          ArrayType type = parseNpyType(member.peek(all, kMostNpyHeaderBytes));
          releasePages(all);
          return type;
        };
      }
  } else if (bytes.text().starts_with(kNpyMagic)) {
    throw Error("a lone .npy array has no name; give the folder that holds it");
  } else if (bytes.size() > 8 && bytes.text()[8] == '{') {
    loaders = listSafetensors(bytes, key);
  } else {
    throw Error(bytes.size() == 0 ? "it is empty" : "it is neither an .npz nor a safetensors file");
  }
}

std::vector<std::string> ArrayFile::names() const {
  std::vector<std::string> names;
  names.reserve(loaders.size());
  for (const auto &[name, loader] : loaders)
    names.push_back(name);
  return names;
}

Array ArrayFile::get(const std::string &name) const {
  constexpr size_t kMostNamesShown = 20;
  auto found = loaders.find(name);
  if (found == loaders.end()) {
    std::vector<std::string> shown = names();
    shown.resize(std::min(shown.size(), kMostNamesShown));
    throw Error(quote(location.string()), " has no array ", quote(name), "; it has ",
                shown.empty() ? "none" : join(shown, quote),
                shown.size() < loaders.size() ? " and more" : "");
  }
  return namingTheArray(name, location, found->second);
}

ArrayType ArrayFile::typeOf(const std::string &name) const {
  if (!describers.contains(name))
    return get(name).type;
  return namingTheArray(name, location, [&] {
    ArrayType type = describers.at(name)();
    type.elementCount(); // Checks the shape.
    return type;
  });
}

Array ArrayFile::get(const std::string &name, ElementType element) const {
  Array array = get(name);
  try {
    return convert(array, element);
  } catch (const Error &error) {
    throw Error("cannot use array ", quote(name), " of ", quote(location.string()), ": ",
                error.what());
  }
}

} // namespace gpipe
