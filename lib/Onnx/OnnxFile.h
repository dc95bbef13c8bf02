// An ONNX file: its graph's inputs, and the tensors stored in it or beside it.

#pragma once

#include "formats/Array.h"

#include <optional>
#include <set>

namespace onnx {
class ModelProto;
class TensorProto;
} // namespace onnx

namespace gpipe {

class QuantizedWeights;

/// A size, or a symbol for one. An axis that the file leaves blank has the symbol `INPUT:AXIS`.
struct Dimension {
  int64_t size = 0;
  std::string symbol;
};

/// As in "batch, 3".
std::string formatDimensions(const std::vector<Dimension> &dimensions);

struct ModelInput {
  std::string name;
  ElementType element;
  std::vector<Dimension> dimensions;
};

/// All methods throw `Error` on a bad file.
class OnnxFile {
public:
  explicit OnnxFile(fs::path path);
  ~OnnxFile();

  const fs::path &path() const { return location; }
  const onnx::ModelProto &model() const { return *proto; }
  /// Copies it without the elements of its large initializers, and returns the names of those.
  std::set<std::string> copyOutline(onnx::ModelProto &copy) const;
  /// The version of the default operator set.
  int64_t opset() const { return defaultOpset; }

  /// The model's own value for that key, or "".
  std::string metadata(const char *key) const;

  /// The graph's inputs, without those that are stored tensors.
  std::vector<ModelInput> inputs() const;

  /// The initializers and the tensors of Constant nodes, by name.
  const std::map<std::string, const onnx::TensorProto *> &storedTensors() const { return tensors; }

  /// The weights that the exporter had merged into equal ones, each with the name of that one. They
  /// are stored tensors of their own here.
  const std::map<std::string, std::string> &separatedWeights() const { return separated; }
  /// Its quantised matrices. Their stand-ins are stored tensors too.
  const QuantizedWeights &quantized() const { return *quantizedWeights; }
  bool isStandIn(const std::string &tensor) const;
  /// The files of the stored tensors' external data.
  std::set<fs::path> dataFiles() const;

  /// Reads nothing but the graph, so external data need not exist. Integers of 4 bits become bytes.
  ArrayType typeOf(const std::string &tensor) const;
  /// Valid for as long as this object is.
  Array read(const std::string &tensor) const;
  Array read(const onnx::TensorProto &tensor, const std::string &name) const;

  /// As the file has them.
  Bytes readBytes(const onnx::TensorProto &tensor, const std::string &name) const;

private:
  Bytes readExternal(const onnx::TensorProto &tensor, uint64_t bytes) const;

  fs::path location;
  std::unique_ptr<onnx::ModelProto> proto;
  int64_t defaultOpset = 0;
  std::map<std::string, const onnx::TensorProto *> tensors;
  std::map<std::string, std::string> separated;
  std::unique_ptr<QuantizedWeights> quantizedWeights;
  mutable std::map<std::string, Bytes> externalFiles;
};

bool hasFourBits(const onnx::TensorProto &tensor);

/// The element type with this number in ONNX's `TensorProto.DataType`.
ElementType elementTypeFromOnnx(int64_t dataType);

} // namespace gpipe
