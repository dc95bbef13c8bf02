#include "data/Column.h"

#include "formats/Error.h"

namespace gpipe::runtime {

void ColumnPool::checkUnchanged() {
  std::scoped_lock lock(mutex);
  for (; !read.empty(); read.pop_back()) {
    read.back()->bytes.checkUnchanged();
    read.back()->wasRead = false;
  }
}

Column::Column(const ArrayFile &file, const std::string &name, ColumnPool &pool)
    : name(name), type(file.typeOf(name)), file(file), pool(pool) {}

void Column::noteRead() {
  std::scoped_lock lock(pool.mutex);
  if (!std::exchange(wasRead, true))
    pool.read.push_back(this);
}

std::string Column::describe() const {
  return concat("array ", quote(name), " of ", quote(file.path().string()));
}

const FileRange &Column::elements() {
  if (isOpen)
    return bytes;
  std::scoped_lock lock(opening);
  if (!isOpen) {
    Array array = file.get(name);
    if (array.type != type)
      throw Error(describe(), " has changed since the program started");
    releasePages(array.bytes);
    bytes = FileRange(std::move(array.bytes), &pool.spool);
    isOpen = true;
  }
  return bytes;
}

void Column::convertTo(ElementType element, std::span<const std::byte> stored, std::byte *to) const
    try {
  convertInto(type.element, stored, element, to);
} catch (const Error &error) {
  if (isOpen)
    bytes.checkUnchanged();
  throw Error("cannot use ", describe(), ": ", error.what());
}

void Column::read(size_t first, size_t count, ElementType element, std::byte *to) {
  visit(first, count, [&](std::span<const std::byte> stored) { convertTo(element, stored, to); });
}

void Column::prefetch(size_t first, size_t count) const {
  if (isOpen)
    prefetchPages(bytes.map().slice(first * type.element.bytes, count * type.element.bytes));
}

void Column::checkValues(ElementType element) {
  elements();
  bool isWider = element.bytes > type.element.bytes && element.kind != 'u';
  if (element == type.element || isWider)
    return;
  std::vector<std::byte> converted;
  forEachRange([&](size_t first, size_t count) {
    converted.resize(count * element.bytes);
    read(first, count, element, converted.data());
  });
}

void Column::forEachRange(const std::function<void(size_t, size_t)> &use) const {
  constexpr size_t kLength = size_t{1} << 16U;
  for (size_t first = 0, total = type.elementCount(); first < total; first += kLength)
    use(first, std::min(kLength, total - first));
}

} // namespace gpipe::runtime
