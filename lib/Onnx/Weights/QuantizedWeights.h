// Lets all that reads a model take its quantised matrices for ordinary weights.

#pragma once

#include "Onnx/Weights/PublishedMatrix.h"
#include "formats/Safetensors.h"

#include <onnx/onnx_pb.h>

namespace gpipe {

/// Each published matrix gets a stand-in: an initializer of floats that has no contents in the
/// graph, and that standard ops read in place of the nodes that read the matrix.
class QuantizedWeights {
public:
  /// Rewrites `model`, which is that of `file`.
  QuantizedWeights(onnx::ModelProto &model, const OnnxFile &file);

  /// By the names of the stand-ins.
  const std::map<std::string, PublishedMatrix> &published() const { return matrices; }

  /// The tensor of that name if it is a `PartName`: of a stand-in, or of any other matrix of the
  /// file, which is then rounded.
  std::optional<LazyArray> findPart(const std::string &name) const;

  /// The file's own tensors of those matrices that stored files may have.
  std::set<std::string> sources() const;
  /// Those, and all that a program may hold in their place.
  std::set<std::string> optionalTensors() const;

  /// Puts the original nodes back into a copy of the graph, but for the stand-ins that `stay`, and
  /// drops what is then unused.
  void restore(onnx::GraphProto &graph, const std::set<std::string> &stay) const;

private:
  /// A node that reads a stand-in, or leads on from one that does.
  struct Replacement {
    std::vector<std::string> standIns;
    /// For the last of those that replace a node.
    std::optional<onnx::NodeProto> original;
  };

  void rewrite(onnx::GraphProto &graph);
  std::string storedBehind(const std::string &value) const;
  std::string standInFor(const PublishedMatrix &matrix);
  void replace(const onnx::NodeProto &node, const std::string &standIn, onnx::GraphProto &graph);
  void replaceExperts(const onnx::NodeProto &node, onnx::GraphProto &graph);
  void restoreNodes(onnx::GraphProto &graph, const std::set<std::string> &stay,
                    std::set<std::string> &read) const;

  const OnnxFile &file;
  onnx::GraphProto &mainGraph;
  /// The stored tensor that each Reshape of one reads.
  std::map<std::string, std::string> reshaped;
  std::map<std::string, PublishedMatrix> matrices;
  /// By their outputs.
  std::map<std::string, Replacement> replacements;
  /// A matrix's parts are asked for one after another.
  mutable std::pair<std::string, QuantizedMatrix> last;
};

} // namespace gpipe
