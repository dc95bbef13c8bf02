// The descriptors of cuDNN's graph interface. Each is a set of attributes, which finalizing checks
// and turns into a part of a graph.

#pragma once

#include "emulator/graphs/Graph.h"

#include <cstring>
#include <map>
#include <memory>
#include <optional>

namespace gpipe::emulator::graphs {

struct ConvolutionFields;

class Descriptor {
public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  void set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t as, int64_t count,
           const void *elements);
  /// Returns the number of elements. With `elements` null, it only counts them.
  int64_t get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t as, int64_t capacity,
              void *elements) const;
  void finalize();

  /// Throws a `Rejection` unless this is a finalized descriptor of that type.
  void expect(cudnnBackendDescriptorType_t expected) const;

  template <typename T>
  std::vector<T> list(cudnnBackendAttributeName_t name) const {
    const std::vector<std::byte> &bytes = find(name).bytes;
    std::vector<T> elements(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void *>(elements.data()), bytes.data(), bytes.size());
    return elements;
  }

  template <typename T>
  T scalar(cudnnBackendAttributeName_t name, std::optional<T> otherwise = {}) const {
    return otherwise && !attributes.contains(name) ? *otherwise : list<T>(name).at(0);
  }

  cudnnBackendDescriptorType_t type;
  /// Of an operation graph, and of the heuristics, engine, configuration and plan made for it.
  std::shared_ptr<const Graph> graph;
  /// Of the last two.
  Engine engine;

private:
  /// Other descriptors are held as copies, so that their owner may destroy them.
  struct Attribute {
    std::vector<std::byte> bytes;
    std::vector<Descriptor> descriptors;
  };

  const Attribute &find(cudnnBackendAttributeName_t name) const;
  const Descriptor &linked(cudnnBackendAttributeName_t name,
                           cudnnBackendDescriptorType_t expected) const;
  template <typename T>
  void define(cudnnBackendAttributeName_t name, T value);

  void checkTensor() const;
  void checkSlide() const;
  Tensor tensorAt(cudnnBackendAttributeName_t name) const;
  std::vector<Tensor>
  tensorsAt(std::vector<cudnnBackendAttributeName_t> required,
            const std::vector<cudnnBackendAttributeName_t> &optional = {}) const;
  std::map<int, Tensor> overridesAt(const std::vector<cudnnBackendAttributeName_t> &names) const;
  Operation readOperation() const;
  Operation readMatmul() const;
  Operation readPointwise() const;
  Operation readConvolution(const ConvolutionFields &fields) const;
  void findEngines();

  bool finalized = false;
  std::map<cudnnBackendAttributeName_t, Attribute> attributes;
};

/// What `cudnnGetLastErrorString` tells this thread.
std::string &lastError();

} // namespace gpipe::emulator::graphs
