// cuDNN's graph interface, as far as convolutions need it. Attention goes through cudnn-frontend,
// which a build may lack.

#pragma once

#include "core/Device.h"
#include "cuda/Libraries.h"

namespace gpipe::runtime::cuda {

/// A descriptor, which keeps those that it names alive.
class Descriptor {
public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <typename T>
  Descriptor &set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                  const std::vector<T> &values, Where where = Where::current()) {
    check(cudnnBackendSetAttribute(get(), name, type, std::ssize(values),
                                   static_cast<const void *>(values.data())),
          where);
    return *this;
  }
  Descriptor &set(cudnnBackendAttributeName_t name, const std::vector<int64_t> &values) {
    return set(name, CUDNN_TYPE_INT64, values);
  }
  Descriptor &link(cudnnBackendAttributeName_t name, const std::vector<Descriptor> &others);
  Descriptor &finalize(Where where = Where::current());

  template <typename T>
  std::vector<T> list(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                      int64_t most = 1) const {
    std::vector<T> values(most);
    check(cudnnBackendGetAttribute(get(), name, type, most, &most, values.data()));
    values.resize(most);
    return values;
  }
  /// Those that an attribute names, which have this `type`.
  std::vector<Descriptor> linked(cudnnBackendAttributeName_t name,
                                 cudnnBackendDescriptorType_t type, int64_t most) const;

  cudnnBackendDescriptor_t get() const { return handle.get(); }

private:
  std::vector<Descriptor> named;
  std::shared_ptr<void> handle;
};

/// A routine's buffer of this number, as images with their channels last. `sizes` has the samples,
/// the channels and then the spatial axes. With a negative number, the tensor is in no memory.
Descriptor describeImages(int buffer, gpipe_type type, const std::vector<int64_t> &sizes);

/// What an engine may do.
struct EngineLimits {
  size_t workspace;
  bool tensorCores;
};

/// A routine for the engine that cuDNN ranks first among those that keep the limits and repeat
/// their bits, or with `autotune` for several of any kind. The graph reads and writes so many
/// `buffers`.
std::vector<Routine> findEngines(Libraries &libraries, const std::vector<Descriptor> &operations,
                                 int buffers, EngineLimits limits);

} // namespace gpipe::runtime::cuda
