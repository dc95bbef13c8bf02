// What the importer learns about a model, and leaves on the module for the plan to report.

#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace gpipe {

/// A list of sentences, each of which starts with "Note:" or "Warning:".
inline constexpr llvm::StringLiteral kNotes = "nn.notes";

inline void addNote(mlir::ModuleOp module, llvm::StringRef note) {
  llvm::SmallVector<mlir::Attribute> notes;
  if (auto earlier = module->getAttrOfType<mlir::ArrayAttr>(kNotes))
    llvm::append_range(notes, earlier);
  notes.push_back(mlir::StringAttr::get(module.getContext(), note));
  module->setAttr(kNotes, mlir::ArrayAttr::get(module.getContext(), notes));
}

/// On a module that trains with batch normalisation in training mode.
inline constexpr llvm::StringLiteral kHasBatchNorm = "nn.batch_norm";

/// The names of the buffers that a step updates without a gradient, such as running statistics.
inline constexpr llvm::StringLiteral kRunningStatistics = "nn.running_statistics";

/// For each weight of the file that is tied to another as its transpose, that other's name.
inline constexpr llvm::StringLiteral kTiedWeights = "nn.tied_weights";

/// For each weight that stored files may lack, the name of the one that it starts as a copy of, or
/// "" if it starts as it was compiled.
inline constexpr llvm::StringLiteral kOptionalWeights = "nn.optional_weights";

/// The precision that the file computes its GEMMs in, as `--precision` spells it.
inline constexpr llvm::StringLiteral kOwnPrecision = "nn.precision";

/// A phrase that says where the file computes with data in float64, such as "node 'sub'".
inline constexpr llvm::StringLiteral kFloat64 = "nn.float64";

/// A hash of the kinds of the main graph's nodes, by which checkpoints know their model.
inline constexpr llvm::StringLiteral kGraphKey = "nn.graph";

/// On a module with low-rank adapters, whose checkpoints leave out what is frozen.
inline constexpr llvm::StringLiteral kHasAdapters = "nn.adapters";

} // namespace gpipe
