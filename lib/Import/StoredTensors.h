// Decides what each tensor stored in a model becomes: a trained weight, a frozen one or a constant.

#pragma once

#include "Onnx/Signature.h"
#include "Onnx/Weights/FxRecords.h"
#include "nn/Builder.h"

#include "Import/StoredMasks.h"
#include <set>

namespace gpipe {

/// Globs over the names of stored tensors, which override the default choice of what trains.
struct TrainingSelection {
  std::vector<std::string> freeze, unfreeze;
  /// Whether a loss will be attached.
  bool trains = false;
  /// Whether adapters will be added, which may adapt the parameters that a module had frozen.
  bool adapts = false;
};

class GraphIndex;
class TensorRoles;

class StoredTensors {
public:
  StoredTensors(const OnnxFile &file, const TrainingSelection &selection);

  bool contains(const std::string &name) const { return file.storedTensors().contains(name); }
  mlir::Value materialize(nn::Builder &b, const std::string &name) const;
  /// For each tied copy, the weight that it is the transpose of.
  const std::map<std::string, std::string> &tiedWeights() const { return originals; }

  /// The weights whose first entry stands for all of them, since those are copies for each sample.
  const std::set<std::string> &repeatedWeights() const { return repeated; }
  /// As `kOptionalWeights` has them.
  std::map<std::string, std::string> optionalWeights() const;
  /// The inputs of a node of the main graph that the exported module had detached.
  llvm::SmallVector<int, 1> detachedInputs(const onnx::NodeProto &node) const {
    return detached.lookup(&node);
  }

  /// What someone who trains the model should know about its weights.
  std::vector<std::string> notes;
  /// The weights that `--unfreeze` matched.
  std::set<std::string> unfrozen;

private:
  bool trains(const std::string &name) const;
  bool trainsAny() const;
  void findMasks(const GraphIndex &graph, const TensorRoles &defaults);
  void tieWeights(const TensorRoles &defaults);
  void warnAboutMergedWeights(const GraphIndex &graph);
  void warnAboutUniformSharedWeights(const GraphIndex &graph);
  /// Returns the weights that they match.
  std::set<std::string> applyGlobs(const std::vector<std::string> &globs, nn::WeightRole role,
                                   const GraphIndex &graph, const TensorRoles &defaults);

  const OnnxFile &file;
  /// Tensors that are weights whatever their size. The others are constants, if they are small.
  std::map<std::string, nn::WeightRole> roles;
  std::map<std::string, std::string> originals;
  std::set<std::string> repeated;
  std::map<std::string, StoredBand> masks;
  DetachedInputs detached;
};

} // namespace gpipe
