#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// An image with each spatial axis split in two, and the order that puts each patch's pixels last.
struct Patches {
  Patches(llvm::ArrayRef<int64_t> image, llvm::ArrayRef<int64_t> window)
      : split{image.front()}, order{0} {
    nn::Shape inner;
    for (auto [length, size] : llvm::zip(image.drop_front(), window)) {
      order.push_back(std::ssize(split));
      inner.push_back(std::ssize(split) + 1);
      split.append({length / size, size});
    }
    order.append(inner);
    order.push_back(std::ssize(split));
    split.push_back(image.back());
  }

  nn::Shape split, order;
};

} // namespace gpipe
