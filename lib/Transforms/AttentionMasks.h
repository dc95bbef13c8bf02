// Takes apart what a model adds to attention's scores, so that no mask is stored in full.

#pragma once

#include "Views/Terms.h"

namespace gpipe {

/// What `nn.attention` takes for it. Any of the tensors may be null.
struct MaskParts {
  mlir::Value bias, mask, segments;
  int64_t behind, ahead, fills = 0;
  bool leaks = false, isRelative = false;
  /// Whether every query is known to see some key.
  bool isNeverBlind = false;
};

/// One thing that happens to the scores: `scores * factor + added`, or where there is a `condition`
/// and it is not `keptIf`, `added` alone.
struct MaskStep {
  double factor = 1;
  mlir::Value added, condition;
  bool keptIf = true;
};

/// Serves all attentions of one shape in a model, in its order. Layers that mask alike get the same
/// tensors.
class MaskFinder {
public:
  /// `trains` says whether a tensor needs a gradient.
  MaskFinder(llvm::ArrayRef<int64_t> scoresShape, std::function<bool(mlir::Value)> trains);

  /// The tensors of `steps` have the scores' elements in their order, in any shape.
  /// Nothing if some steps replace scores, others add to them, and one bias would not tell which.
  std::optional<MaskParts> find(nn::Builder &b, llvm::ArrayRef<MaskStep> steps);

private:
  /// What is added to the scores, as a sum of terms that only bias them and one that may hide them.
  struct Addends {
    const Term *bias, *mask;
    bool fillsBias = false;
  };

  /// A part of the mask that depends on the query, and has one of two values.
  struct Atom {
    const Term *term;
    std::array<const Term *, 2> values;
    /// For each value, the distances from query to key at which it has that, if they are one range.
    std::array<std::optional<std::pair<int64_t, int64_t>>, 2> bands;
    /// Or else what is equal where it has its second value.
    const Term *ofQuery = nullptr, *ofKey = nullptr;
    /// Whether they are equal where it has its first instead. A flag of the query can be either.
    bool isInverted = false, isFlag = false;
  };

  /// The mask inside the structure and outside it, and the value of each atom inside.
  struct Structure {
    llvm::SmallVector<Atom, 0> atoms;
    unsigned shown = 0;
    const Term *inside = nullptr, *outside = nullptr;
    /// The atoms' values outside.
    unsigned hidden = 0;
    /// With `barsAhead`, the keys ahead of the band are at minus infinity, and `outside` is for the
    /// others.
    bool hasOneOutside = true, barsAhead = false;
  };

  const Term *termOf(mlir::Value tensor);
  bool needsGradient(const Term *term) const;
  Addends separate(const Term *term);
  const Term *byDistance(const Term *term);
  const Term *constantByDistance(const Term *element);
  std::optional<Atom> asBand(const Term *term);
  bool findAtoms(const Term *term, llvm::SmallVectorImpl<Atom> &atoms);
  static unsigned choicesAt(llvm::ArrayRef<Atom> atoms, int64_t distance);
  const Term *assuming(const Term *term, llvm::ArrayRef<Atom> atoms, unsigned choices);
  std::optional<Structure> findStructure(const Term *mask);
  void compareOutsides(const Term *mask, const MaskParts &band, Structure &structure);
  mlir::Value buildSegments(nn::Builder &b, const Structure &structure);
  mlir::Value buildHeads(nn::Builder &b, mlir::Value tensor, int64_t rows) const;
  bool buildBias(nn::Builder &b, const Term *bias, MaskParts &parts);
  std::optional<MaskParts> build(nn::Builder &b, const Addends &addends, const Term *kept);
  mlir::Value buildWhole(nn::Builder &b, llvm::ArrayRef<MaskStep> steps) const;

  int64_t samples, heads, queries, keys;
  std::function<bool(mlir::Value)> trains;
  Terms terms;
  /// Where the constants by distance are made.
  nn::Builder *builder = nullptr;
  std::map<std::tuple<const Term *, const Term *, const Term *>, std::optional<MaskParts>> known;
};

} // namespace gpipe
