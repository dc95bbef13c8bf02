// Works out which of a file's tensors PyTorch would train: from the exporter's marks where it has
// them, and otherwise from what the graph does with each.

#pragma once

#include "Onnx/GraphIndex.h"
#include "Onnx/OnnxFile.h"
#include "nn/NN.h"

#include <set>

namespace gpipe {

/// The key under which PyTorch's exporter marks a tensor as a PARAMETER or a BUFFER.
inline constexpr const char *kExporterMark = "pkg.torch.export.graph_signature.InputSpec.kind";

bool holdsFloats(const onnx::TensorProto &tensor);

class TensorRoles {
public:
  TensorRoles(const OnnxFile &file, const GraphIndex &graph);

  /// Nothing for a tensor that is better a constant, such as a scalar or the scales of a Resize.
  std::optional<nn::WeightRole> of(const std::string &name) const;
  bool isMarkedParameter(const std::string &name) const;
  /// Whether the exporter says that it computed the tensor from a parameter.
  bool isFoldedParameter(const std::string &name) const;
  /// Whether it is such a tensor with a copy of the parameter for each sample of a fixed batch.
  bool repeatsParameter(const std::string &name) const;

private:
  bool isLayerWeight(const std::string &name) const;
  const onnx::TensorProto *storedSource(llvm::StringRef name, std::string &found) const;
  std::string varianceBehind(llvm::StringRef name, int depth) const;
  void findSpeltOutStatistics(const onnx::NodeProto *node);
  void findRotaryTables(const onnx::NodeProto *node);
  void findInputNormalization();
  bool isTable(const std::string &name, const onnx::TensorProto &tensor) const;
  bool isLayerWeight(NodeInput use, const onnx::TensorProto &tensor) const;
  /// Nothing if the external data is absent.
  std::optional<std::vector<float>> valuesOf(const std::string &name) const;

  const OnnxFile &file;
  const GraphIndex &graph;
  std::map<std::string, std::string> marks, inherited;
  std::set<std::string> statistics, rotaryTables;
  std::set<std::pair<std::string, std::string>> comparedTables;
};

} // namespace gpipe
