// Moves tokens between whole tensors and packed ones. Each move is a lookup.

#pragma once

#include "Lengths/TokenStrides.h"

#include <map>

namespace gpipe {

/// The rows of one packing of a model. Its builders must come in the model's order.
class PackedRows {
public:
  PackedRows(nn::ModelOp model, int number, nn::PackingAttr packing);

  /// Each row's position, shaped to broadcast over `like`.
  mlir::Value positionsLike(nn::Builder &b, mlir::Value like);
  /// Zeroes the rows whose position plus `shift` lies outside `length`.
  mlir::Value keepWithin(nn::Builder &b, mlir::Value packed, int64_t shift, int64_t length);
  mlir::Value spans(int64_t length);

  /// For each row, the token of `whole` that is `shift` positions on, or the nearest to that.
  mlir::Value pack(nn::Builder &b, mlir::Value whole, TokenStrides strides, int64_t shift);
  /// Likewise from a tensor that `from` has packed.
  mlir::Value repack(nn::Builder &b, mlir::Value packed, PackedRows &from, int64_t length,
                     int64_t shift);

  /// The row of each of a sample's first `length` positions, as [samples, length].
  mlir::Value rowsOfTokens(nn::Builder &b, int64_t length);
  /// A tensor like `whole`, with the token at each of `rows`, which are as above.
  mlir::Value unpack(nn::Builder &b, mlir::Value packed, mlir::Value rows, mlir::Value whole,
                     TokenStrides strides);
  mlir::Value lookUp(nn::Builder &b, mlir::Value packed, mlir::Value rows) const;

  const int number;
  const int64_t capacity;

private:
  mlir::Value input(std::string_view kind, llvm::ArrayRef<int64_t> shape, int bits = 64,
                    const std::string &more = "");
  mlir::Value indices(nn::Builder &b, int64_t sampleStep, int64_t positionStep, int64_t length,
                      int64_t shift);

  nn::ModelOp model;
  nn::PackingAttr packing;
  int64_t samples;
  std::map<std::string, mlir::Value> inputs;
  std::map<std::array<int64_t, 4>, mlir::Value> knownIndices;
  std::map<std::array<int64_t, 3>, mlir::Value> knownRows;
  llvm::SmallVector<nn::GatherOp> sourceLookups;
};

} // namespace gpipe
