// The values that a checkpoint gives a model's stored tensors.

#pragma once

#include "Onnx/OnnxFile.h"
#include "formats/Checkpoint.h"
#include "formats/Safetensors.h"

namespace gpipe {

class TunedWeights {
public:
  /// Both must outlive this.
  TunedWeights(const OnnxFile &model, const Checkpoint &checkpoint);

  bool changes(const std::string &name) const;
  /// A tensor that changes, in the model's own type: the checkpoint's, with its adapter merged, or
  /// the transpose of the weight that it is tied to.
  Array get(const std::string &name) const;
  /// The checkpoint's tensors that have no place in the model.
  const std::vector<std::string> &strays() const { return unplaced; }

private:
  bool hasAdapter(const std::string &name) const;
  bool hasOwnChange(const std::string &name) const;
  Array withAdapter(const std::string &name, const Array &weight) const;

  const OnnxFile &model;
  const ArrayFile &weights;
  /// What `--quantize` made of the weights that the checkpoint was trained beside.
  std::map<std::string, LazyArray> rounded;
  std::map<std::string, std::string> originals;
  /// For each weight that the checkpoint holds as one with another, that other.
  std::map<std::string, std::string> merged;
  std::set<std::string> repeated;
  std::vector<std::string> unplaced;
};

} // namespace gpipe
