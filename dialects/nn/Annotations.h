// The attributes that start with "nn.". They belong to no one op, so TableGen does not declare
// them. The dialect's verifier refuses any other, and one of another type or in another place.

#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace gpipe::nn {

template <typename Attr>
struct Annotation {
  llvm::StringLiteral name;

  /// Null if `op` lacks it.
  Attr of(mlir::Operation *op) const {
    return llvm::dyn_cast_if_present<Attr>(op->getDiscardableAttr(name));
  }
  bool isOn(mlir::Operation *op) const { return static_cast<bool>(of(op)); }
  void set(mlir::Operation *op, Attr value) const { op->setDiscardableAttr(name, value); }
  void mark(mlir::Operation *op) const { set(op, mlir::UnitAttr::get(op->getContext())); }
  void copy(mlir::Operation *from, mlir::Operation *to) const {
    if (Attr value = of(from))
      set(to, value);
  }
  void removeFrom(mlir::Operation *op) const { op->removeDiscardableAttr(name); }
};

// On any op.

/// See `phaseOf`.
inline constexpr Annotation<mlir::StringAttr> kPhase{"nn.phase"};
/// See `originOf`.
inline constexpr Annotation<mlir::IntegerAttr> kOrigin{"nn.origin"};
/// See `storageOf`.
inline constexpr Annotation<mlir::TypeAttr> kStorage{"nn.storage"};
/// On a contraction whose float32 operands may be rounded to TF32.
inline constexpr Annotation<mlir::UnitAttr> kTf32{"nn.tf32"};
/// On a weight, and on its global, that is several stored tensors in turn. Each is a `PartAttr`.
inline constexpr Annotation<mlir::ArrayAttr> kParts{"nn.parts"};
/// During fusion, on an op that is cheap enough to repeat in each kernel that reads it.
inline constexpr Annotation<mlir::UnitAttr> kRepeated{"nn.repeated"};
/// On the division that ends a loss, if its operands are a micro-batch's shares of the sum and of
/// the count. With a count of 0, the loss is the sum.
inline constexpr Annotation<mlir::UnitAttr> kBatchQuotient{"nn.batch_quotient"};

/// On the GEMM that makes a loss's logits: how many of its rows `--nn-chunk-loss` takes at a time.
inline constexpr Annotation<mlir::IntegerAttr> kChunkRows{"nn.chunk_rows"};
/// On a lookup whose table's entries are the rows of this extent.
inline constexpr Annotation<mlir::IntegerAttr> kTableExtent{"nn.table_extent"};

/// On an input whose gradient is an output.
inline constexpr Annotation<mlir::UnitAttr> kNeedsGradient{"nn.needs_gradient"};

// On a model, and on its program.

/// Each is a `PackingAttr`.
inline constexpr Annotation<mlir::ArrayAttr> kPackings{"nn.packings"};

// On the module: what the importer and the early passes have learnt about the model.

/// If its samples affect each other: a phrase that says where, such as "node 'mean'". Its batches
/// are neither split nor padded.
inline constexpr Annotation<mlir::StringAttr> kSampleMixer{"nn.sample_mixer"};
/// The names of the models that `kSampleMixer` does not concern.
inline constexpr Annotation<mlir::ArrayAttr> kIndependentModels{"nn.independent"};
/// Sentences for the plan, each of which starts with "Note:" or "Warning:".
inline constexpr Annotation<mlir::ArrayAttr> kNotes{"nn.notes"};
/// If `@train` hands its outputs to the caller, who gives their gradients and owns the weights.
inline constexpr Annotation<mlir::UnitAttr> kCallersLoss{"nn.callers_loss"};
/// If it trains with batch normalisation in training mode.
inline constexpr Annotation<mlir::UnitAttr> kHasBatchNorm{"nn.batch_norm"};
/// The names of the buffers that a step updates without a gradient.
inline constexpr Annotation<mlir::ArrayAttr> kRunningStatistics{"nn.running_statistics"};
/// For each weight of the file that is tied to another as its transpose, that other's name.
inline constexpr Annotation<mlir::DictionaryAttr> kTiedWeights{"nn.tied_weights"};
/// For each weight that stored files may lack, the name of the one that it starts as a copy of, or
/// "" if it starts as it was compiled.
inline constexpr Annotation<mlir::DictionaryAttr> kOptionalWeights{"nn.optional_weights"};
/// For each node whose name does not say so, the path of the module that it came from.
inline constexpr Annotation<mlir::DictionaryAttr> kNodeModules{"nn.modules"};
/// The names of the weights that `--unfreeze` matched.
inline constexpr Annotation<mlir::ArrayAttr> kUnfrozen{"nn.unfrozen"};
/// The precision that the file computes its GEMMs in, as `--precision` spells it.
inline constexpr Annotation<mlir::StringAttr> kOwnPrecision{"nn.precision"};
/// A phrase that says where the file computes with data in float64, such as "node 'sub'".
inline constexpr Annotation<mlir::StringAttr> kFloat64{"nn.float64"};
/// A hash of the kinds of the main graph's nodes, by which checkpoints know their model.
inline constexpr Annotation<mlir::StringAttr> kGraphKey{"nn.graph"};
/// If it has low-rank adapters, so that checkpoints leave out what is frozen.
inline constexpr Annotation<mlir::UnitAttr> kHasAdapters{"nn.adapters"};
/// How many positions of the samples of `--example` are real, for each of some of them.
inline constexpr Annotation<mlir::DenseI64ArrayAttr> kExampleLengths{"nn.example_lengths"};
/// The positions of a sample, if it is a sequence of tokens.
inline constexpr Annotation<mlir::IntegerAttr> kSequenceLength{"nn.sequence_length"};
/// The first output's axis of classes, if not the last. Negative ones count from the end.
inline constexpr Annotation<mlir::IntegerAttr> kClassAxis{"nn.class_axis"};

void addNote(mlir::ModuleOp module, llvm::StringRef note);

} // namespace gpipe::nn
