#include "Splitting/Distribution.h"
#include "Batching/BatchStrides.h"

using namespace mlir;

namespace gpipe {

std::optional<int64_t> axisOf(Value tensor, Distribution split) {
  return axisOfBatch(tensor, split.unit, split.size);
}

nn::Shape shapeWith(Value tensor, Distribution split, int64_t count) {
  nn::Shape shape(nn::shapeOf(tensor));
  int64_t &size = shape[axisOf(tensor, split).value()];
  size = size / split.size * count;
  return shape;
}

} // namespace gpipe
