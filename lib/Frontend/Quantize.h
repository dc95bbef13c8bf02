// What `--quantize` asks for: the matrices that are held in fewer bits.

#pragma once

#include "Onnx/OnnxFile.h"

#include "mlir/IR/BuiltinOps.h"

namespace gpipe {

/// Gives an encoding to each parameter of an imported module that does not train, and that is the
/// matrix of a GEMM or a lookup. `format` is the flag's value. If it `adapts`, only unfrozen
/// weights will train. Throws if there is no such matrix.
void chooseEncodings(mlir::ModuleOp module, const OnnxFile &file, llvm::StringRef format,
                     bool adapts);

} // namespace gpipe
