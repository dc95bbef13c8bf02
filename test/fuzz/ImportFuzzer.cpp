// Whatever a file holds, importing it gives a valid module or an `Error`.

#include "Frontend/ImportModel.h"
#include "MemoryFile.h"

#include "mlir/IR/Verifier.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  try {
    gpipe::OnnxFile file(memoryFileWith(data, size));
    gpipe::Signature signature = gpipe::bindInputs(file.inputs(), {});
    mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
    // The file's length chooses whether it trains, and whether a fixed batch is changed.
    int64_t batch = size & 2 ? 3 : signature.fixedBatch.value_or(2);
    auto module = gpipe::importOnnx(context, file, signature, batch, {.trains = (size & 1) != 0});
    if (mlir::failed(mlir::verify(*module)))
      std::abort();
  } catch (const gpipe::Error &) {
    return 0;
  }
  return 0;
}
