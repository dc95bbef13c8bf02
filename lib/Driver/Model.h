// A model's file, imported and lowered to kernels at whichever sizes the search asks for.

#pragma once

#include "Driver/Choices.h"
#include "Frontend/Lora.h"
#include "Frontend/Objective.h"
#include "Onnx/Modules.h"
#include "Support/Errors.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/OwningOpRef.h"

namespace gpipe {

/// Diagnostics become exceptions here.
class Model {
public:
  /// With `mainOnly`, a module that trains has no other program.
  Model(const CompileOptions &options, bool mainOnly);

  /// The module of fused kernels, which stays the model's. Throws FixedBatchError for a size that
  /// the graph cannot take.
  mlir::ModuleOp lower(const CompileOptions &options, const Choices &choices);

  /// A weight of a lowered module: one of the file's tensors, or an adapter's.
  LazyArray initialValueOf(const std::string &name) const;

  /// Throws the first error that was diagnosed, as a `PassFailure`.
  void check(mlir::LogicalResult result) const;

  OnnxFile file;
  Signature signature;
  NodeModules modules;

private:
  void note(mlir::Diagnostic &diagnostic);

  std::unique_ptr<ArrayFile> example;
  Objective objective;
  Lora lora;
  bool mainOnly;
  mlir::MLIRContext context;
  std::string firstError;
  mlir::ScopedDiagnosticHandler keepFirstError;
  /// By the micro-batches of a step, their size, precision, and whether it is for CUDA.
  std::map<std::tuple<int64_t, int64_t, std::string, bool>, mlir::OwningOpRef<mlir::ModuleOp>>
      lowered;
};

} // namespace gpipe
