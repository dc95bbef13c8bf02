// Prints a module of allocated programs as source code and object code. Emitters decide nothing:
// the same module always gives the same text.

#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace gpipe {

/// C that calls the runtime, the same for every target. The program prints `description` for
/// `info`, and refuses a file of its own weights that has another `weightsKey`.
mlir::LogicalResult emitHost(mlir::ModuleOp module, llvm::StringRef description,
                             llvm::StringRef weightsKey, llvm::raw_ostream &os);

/// The module's kernels as CUDA C++.
mlir::LogicalResult emitCuda(mlir::ModuleOp module, llvm::raw_ostream &os);

/// The names of x86-64's levels 1 to 4.
inline constexpr std::array<std::string_view, 4> kInstructionSets{"sse2", "sse4", "avx2", "avx512"};

/// The module's kernels as an object file, for one of `kInstructionSets` or else for this host.
/// They must have been through `--pipe-vectorize-kernels`; the module is consumed.
mlir::LogicalResult emitCpuObject(mlir::ModuleOp module, llvm::raw_ostream &os,
                                  llvm::StringRef instructions = "");

/// Adds the dialects of vectorised kernels, and what translates them to LLVM.
void registerCpuDialects(mlir::DialectRegistry &registry);

} // namespace gpipe
