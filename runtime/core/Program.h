// C++ views of the tables in `program.h`.

#pragma once

#include "formats/Array.h"
#include "formats/Error.h"
#include "gpipe/program.h"

namespace gpipe::runtime {

template <typename List>
auto items(const List &list) {
  return std::span(list.items, static_cast<size_t>(list.count));
}

inline ArrayType typeOf(const gpipe_tensor &tensor) {
  auto shape = items(tensor.shape);
  return {{tensor.kind, tensor.element_bytes}, {shape.begin(), shape.end()}};
}

/// As in "[samples, 24]".
inline std::string formatPortShape(const gpipe_port &port) {
  int axis = 0;
  auto format = [&](int64_t size) { return axis++ == port.batch_axis ? "samples" : concat(size); };
  return "[" + join(items(port.tensor.shape), format) + "]";
}

} // namespace gpipe::runtime
