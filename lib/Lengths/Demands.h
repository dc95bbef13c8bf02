// Proves which positions of a model's tensors its results need.
//
// It works back from the results. A tensor is needed whole, unless each reader ignores some of its
// tokens: as a loss does those without a label, a masked sum those outside the mask, and attention
// the keys that it hides. The tensors that such tokens are made from form a region, which one
// packing serves.

#pragma once

#include "Lengths/TokenStrides.h"
#include "nn/Loops.h"

#include "llvm/ADT/SetVector.h"

namespace gpipe {

struct Region {
  /// The fields of its `#nn.packing`. Beside each of `keys` is the region of the queries.
  llvm::SetVector<mlir::Attribute> needs;
  llvm::SmallVector<std::pair<nn::KeysAttr, int>> keys;
  int64_t length = 1, before = 0, after = 0, margin = 0;
  bool fromStart = false, hasSteps = false;
  /// Whether a token reads its neighbours, so that they must be packed too.
  bool mixes = false;

  /// The products of its GEMMs, convolutions and attention.
  double work = 0;
  /// The longest row that it reduces, and the GEMMs that make logits, if it has no others.
  int64_t widest = 0;
  llvm::SmallVector<nn::MatmulOp, 1> heads;
  /// The region that it has become part of, or itself.
  int parent = 0;
};

/// The tokens of `region` are needed, and so many before and after each.
struct Demand {
  TokenStrides strides;
  int region = 0;
  int64_t before = 0, after = 0;
};

class Demands {
public:
  explicit Demands(nn::ModelOp model);

  /// Nothing for a tensor that is computed whole. The region is one that is worth packing.
  std::optional<Demand> of(mlir::Value tensor) const;
  /// That of an operand of a whole op which reads only some tokens: a slice, a lookup, the keys of
  /// attention, or a loop's step.
  std::optional<Demand> ofOperand(mlir::Operation *op) const;
  /// The region whose longest span ends the loop.
  std::optional<int> ofLoop(nn::LoopAttr loop) const;

  int rootOf(int region) const;
  const Region &region(int number) const { return regions[rootOf(number)]; }

private:
  Region &edit(int region) { return regions[rootOf(region)]; }
  bool isWorthPacking(int region) const;
  std::optional<Demand> ifPacked(const Demand *demand) const;
  int addRegion(nn::PositionsAttr need);
  int unite(int x, int y);
  bool followsData(mlir::Value value) const { return fromData.contains(value); }
  bool isActivation(mlir::Value value) const {
    return nn::isFloat(value) && !plain.contains(value);
  }

  void needWhole(mlir::Value value);
  void need(mlir::Value value, Demand demand);
  bool takesOnePosition(nn::SliceOp slice);
  void visit(mlir::Operation *op);
  void visitWhole(mlir::Operation *op);
  bool visitTokens(mlir::Operation *op, const Demand &demand);
  bool visitAttention(nn::AttentionOp attention, const Demand &demand);
  nn::PositionsAttr conditionOn(mlir::OpOperand &operand, TokenStrides strides) const;
  int regionFor(mlir::OpOperand &operand, const Demand &demand);
  void visitLoop(nn::LoopAttr loop);
  nn::StepOp findRunningFlags(llvm::ArrayRef<mlir::Operation *> body) const;
  bool keepsSamplesApart(llvm::ArrayRef<mlir::Operation *> body) const;

  int64_t samples;
  nn::Loops loops;
  /// What no weight leads to, and of that what the data leads to.
  llvm::DenseSet<mlir::Value> plain, fromData;
  /// The sizes of the data's axes, one of which the positions must have.
  llvm::DenseSet<int64_t> lengths;
  /// The whole model's, but for the GEMMs that make logits, which are packed in any case.
  double work = 0;
  std::vector<Region> regions;
  llvm::DenseSet<int> packed;
  llvm::DenseSet<mlir::Value> whole;
  llvm::DenseMap<mlir::Value, Demand> demands;
  llvm::DenseMap<mlir::Value, int> seedRegions;
  llvm::DenseMap<mlir::Operation *, Demand> operandDemands;
  llvm::DenseMap<nn::LoopAttr, std::optional<int>> loopRegions;
};

} // namespace gpipe
