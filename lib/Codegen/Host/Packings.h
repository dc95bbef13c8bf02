// A program's packings, as the runtime's tables.

#pragma once

#include "nn/NN.h"

namespace gpipe {

/// A `gpipe_packing`. `inputNumber` finds the port of an input by its name.
std::string describePacking(nn::PackingAttr packing,
                            llvm::function_ref<size_t(mlir::StringAttr)> inputNumber);

} // namespace gpipe
