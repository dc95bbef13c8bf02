#include "Onnx/Weights/TiedWeights.h"

#include "Onnx/GraphIndex.h"
#include "Onnx/Weights/TensorRoles.h"
#include "formats/Error.h"

using llvm::StringRef;

namespace gpipe {
namespace {

struct Matrix {
  std::string name;
  Array array;

  int64_t rows() const { return array.type.shape[0]; }
  int64_t columns() const { return array.type.shape[1]; }

  StringRef at(int64_t row, int64_t column) const {
    size_t width = array.type.element.bytes;
    return array.bytes.text().substr((row * columns() + column) * width, width);
  }

  /// The type and a few elements, of this matrix or of its transpose.
  std::string fingerprint(bool transposed) const {
    constexpr int64_t kSamples = 8;
    int64_t height = transposed ? columns() : rows(), width = transposed ? rows() : columns();
    std::string text = concat(array.type.element.name(), " ", height, " ", width, " ");
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      // Half from the first row and half from the last, so that few pages are read.
      int64_t row = sample % 2 * (height - 1), column = sample * (width - 1) / (kSamples - 1);
      text += transposed ? at(column, row) : at(row, column);
    }
    return text;
  }
};

bool areTransposes(const Matrix &one, const Matrix &other) {
  constexpr int64_t kRowsInCache = 64;
  for (int64_t first = 0; first < one.rows(); first += kRowsInCache)
    for (int64_t column = 0; column < one.columns(); ++column)
      for (int64_t row = first; row < std::min(first + kRowsInCache, one.rows()); ++row)
        if (one.at(row, column) != other.at(column, row))
          return false;
  return true;
}

/// Matrices that start as zeros or as the identity are equal without being one weight.
bool isDistinctive(const Matrix &matrix) {
  return !holdsOneValue(matrix.array) &&
         (matrix.rows() != matrix.columns() || !areTransposes(matrix, matrix));
}

} // namespace

bool holdsOneValue(const Array &array) {
  StringRef bytes = array.bytes.text();
  size_t width = array.type.element.bytes;
  return bytes.empty() || bytes.drop_front(width) == bytes.drop_back(width);
}

TiedWeights findTiedWeights(const OnnxFile &file) {
  GraphIndex graph(file.model().graph());
  auto isReadBy = [&](const onnx::TensorProto *tensor, StringRef op, int index) {
    return llvm::any_of(graph.uses.lookup(tensor->name()), [&](NodeInput use) {
      return isOneOf(use.node, {op}) && use.index == index;
    });
  };
  std::vector<const onnx::TensorProto *> tensors;
  std::set<std::pair<int64_t, int64_t>> shapes, embeddingShapes;
  for (const onnx::TensorProto *tensor : graph.initializers) {
    if (!holdsFloats(*tensor) || tensor->dims_size() != 2 || tensor->dims(0) < 2 ||
        tensor->dims(1) < 2 || !file.storedTensors().contains(tensor->name()) ||
        file.isStandIn(tensor->name()))
      continue;
    tensors.push_back(tensor);
    shapes.emplace(tensor->dims(0), tensor->dims(1));
    if (isReadBy(tensor, "Gather", 0))
      embeddingShapes.emplace(tensor->dims(0), tensor->dims(1));
  }
  // Originals come first.
  std::ranges::stable_partition(tensors, [&](auto *x) { return !isReadBy(x, "MatMul", 1); });

  TiedWeights tied;
  std::map<std::string, Matrix> byFingerprint;
  for (const onnx::TensorProto *tensor : tensors) {
    std::pair transposed(tensor->dims(1), tensor->dims(0));
    if (!shapes.contains(transposed))
      continue;
    bool mayBeCopy = isReadBy(tensor, "MatMul", 1);
    Matrix matrix{tensor->name()};
    try {
      matrix.array = file.read(matrix.name);
    } catch (const Error &) {
      // Compiling reports it, and planning goes by the graph alone.
      tied.areUnknown |= mayBeCopy && embeddingShapes.contains(transposed);
      continue;
    }
    auto original = byFingerprint.find(matrix.fingerprint(/*transposed=*/true));
    if (mayBeCopy && original != byFingerprint.end() && isDistinctive(matrix) &&
        areTransposes(matrix, original->second))
      tied.originals[matrix.name] = original->second.name;
    else
      byFingerprint.emplace(matrix.fingerprint(/*transposed=*/false), matrix);
  }
  return tied;
}

} // namespace gpipe
