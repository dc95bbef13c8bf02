// The ways in which ONNX files hold a quantised matrix.

#pragma once

#include "Onnx/OnnxFile.h"
#include "Onnx/Weights/QuantizedMatrix.h"

namespace onnx {
class NodeProto;
} // namespace onnx

namespace gpipe {

class PublishedMatrix {
public:
  /// The one that a MatMulNBits, GatherBlockQuantized or DequantizeLinear node reads. Nothing for
  /// any other node, or for a DequantizeLinear that is as well computed. Throws on a malformed
  /// node. `stored` gives the stored tensor that a value is, or "".
  static std::optional<PublishedMatrix>
  readBy(const onnx::NodeProto &node, const OnnxFile &file,
         const std::function<std::string(const std::string &)> &stored);

  /// One of a QMoE node's stacks, from its stored tensors. Throws if they do not suit each other.
  static PublishedMatrix ofExperts(const onnx::NodeProto &node, const OnnxFile &file,
                                   std::string codes, std::string scales, std::string zeroPoints);

  bool operator==(const PublishedMatrix &) const = default;

  /// Nothing if its groups are too short for the kernels.
  std::optional<Encoding> encoding() const;
  QuantizedMatrix read(const OnnxFile &file) const;

  /// Whether a DequantizeLinear reads it from bytes, so that stored files may have its tensors.
  bool isInStoredFiles() const { return !isInBytes && bits == 8; }

  /// The stored tensors. The last may be "".
  std::string codes, scales, zeroPoints;
  /// Of the floats that it stands for.
  ArrayType type;

private:
  void describeBlocks(const onnx::NodeProto &node, const OnnxFile &file);
  bool describeElements(const onnx::NodeProto &node, const OnnxFile &file, int64_t axis);
  void checkSizes(const OnnxFile &file) const;
  Encoding anyEncoding() const;
  int64_t blocks() const { return (length + block - 1) / block; }

  /// A row, as the matrix is held, has `length` elements in blocks that share a scale.
  int64_t rows = 0, length = 0, block = 0;
  int bits = 0;
  bool isTransposed = false;
  /// Whether its integers are packed into bytes a row at a time, as Microsoft's ops have them.
  bool isInBytes = false;
  bool hasOneScale = false;
  std::optional<ElementType> zeroPointType;
};

} // namespace gpipe
