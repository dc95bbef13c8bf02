// Where the tokens lie in a tensor, and which ops treat each token alone.

#pragma once

#include "nn/Builder.h"

namespace gpipe {

/// A token is one of `length` positions of one sample. Each stride is as in `BatchStrides`, or 0 if
/// the tensor does not run along that: so that of the samples is 0 if there is only one.
struct TokenStrides {
  bool operator==(const TokenStrides &) const = default;
  bool hasTokens(int64_t samples) const { return position != 0 && (sample != 0 || samples == 1); }
  bool isAbsent() const { return sample == 0 && position == 0; }

  int64_t sample = 0, position = 0, length = 1;
};

/// Position `p` of an op's result reads position `p + shift` of the operand, and for a convolution
/// the `reach` after it too.
struct TokenRead {
  TokenStrides strides;
  int64_t shift = 0, reach = 0;
};

/// For each operand, if the op makes each token of its first result from that of its operands, or
/// from its neighbours. Attention and loops are not such ops.
std::optional<llvm::SmallVector<TokenRead>> readsOfTokens(mlir::Operation *op, TokenStrides result,
                                                          int64_t samples);

/// How far a window reaches to each side once it is centred, with a last tap of zero if it needs
/// one.
int64_t halfWindowOf(nn::ConvOp conv);

/// The ways in which a tensor of this shape could have tokens. Those with the samples first come
/// first.
llvm::SmallVector<TokenStrides> possibleTokens(llvm::ArrayRef<int64_t> shape, int64_t samples);

/// `rows`, and then each axis of `tensor` without its part of the tokens.
nn::Shape packedShape(mlir::Value tensor, TokenStrides strides, int64_t samples, int64_t rows);

/// For a tensor [samples, positions, ...].
TokenStrides samplesFirst(mlir::Value tensor);
/// For a tensor [positions, samples, ...]. One sample needs no axis.
TokenStrides positionsFirst(mlir::Value tensor, int64_t samples);

} // namespace gpipe
