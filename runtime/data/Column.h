// One array of the user's data.

#pragma once

#include "formats/Array.h"
#include "formats/Mapping.h"
#include "formats/Pages.h"
#include "formats/Scratch.h"

#include <atomic>

namespace gpipe::runtime {

class Column;

/// What all columns of a data set share.
struct ColumnPool {
  RecentPages pages;
  Spool spool;
  std::mutex mutex;
  /// Those that have been read since `checkUnchanged`.
  std::vector<Column *> read;

  /// Throws if the file of one of those has changed.
  void checkUnchanged();
};

/// Nothing but its header is read until its elements are. Several threads may use it at once.
class Column {
public:
  Column(const ArrayFile &file, const std::string &name, ColumnPool &pool);

  const std::string name;
  const ArrayType type;
  /// As in "array 'x' of 'train.npz'".
  std::string describe() const;

  /// Calls `use` with `count` elements from `first` on, as they are stored.
  template <typename Use>
  void visit(size_t first, size_t count, Use use) {
    Bytes all = elements().map();
    size_t width = type.element.bytes;
    use(all.span.subspan(first * width, count * width));
    pool.pages.noteRead(all, first * width, count * width);
    noteRead();
  }
  /// Throws if one does not fit `element`.
  void read(size_t first, size_t count, ElementType element, std::byte *to);
  void prefetch(size_t first, size_t count) const;

  /// Each throws unless the array can be read as `element`: by its type, or by all its values.
  void checkType(ElementType element) const { convertTo(element, {}, nullptr); }
  void checkValues(ElementType element);

  /// Calls `use` with the first element and the length of each of the slabs that make up the array.
  void forEachRange(const std::function<void(size_t, size_t)> &use) const;

private:
  friend ColumnPool;

  const FileRange &elements();
  void noteRead();
  void convertTo(ElementType element, std::span<const std::byte> stored, std::byte *to) const;

  const ArrayFile &file;
  ColumnPool &pool;
  std::mutex opening;
  std::atomic<bool> isOpen = false;
  /// Guarded by the pool's mutex.
  bool wasRead = false;
  FileRange bytes;
};

} // namespace gpipe::runtime
