#include "Driver/Translate.h"

#include "Codegen/Emitters.h"
#include "Frontend/ImportModel.h"
#include "Import/SupportedOps.h"
#include "Onnx/TextFormat.h"
#include "Pipeline/Pipeline.h"
#include "formats/Error.h"
#include "formats/Overwriting.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/SourceMgr.h"

#include <iostream>

using namespace mlir;

namespace gpipe {
namespace {

void import(MLIRContext &context, const TranslateOptions &options, raw_ostream &os) {
  if (options.input == "-")
    throw UsageError("--import-onnx needs the model's path, to find its external data");
  OnnxFile file(options.input);
  Signature signature = bindInputs(file.inputs(), parseDimensionBindings(options.dimensions));
  int64_t batch = options.microBatchSize.value_or(
      signature.fixedBatch.value_or(signature.boundBatch.value_or(1)));
  if (signature.boundBatch.value_or(batch) != batch)
    throw UsageError("--micro-batch-size and --dim give the batch different sizes");
  if (signature.fixedBatch.value_or(batch) != batch &&
      llvm::none_of(signature.inputs, [](const BoundInput &x) { return x.batchAxis.has_value(); }))
    throw Error("the model's inputs have no batch axis in common, so --micro-batch-size cannot "
                "change them");
  importOnnx(context, file, signature, batch, {.trains = options.trains})
      ->print(os, OpPrintingFlags().enableDebugInfo(options.printLocations));
}

std::unique_ptr<llvm::MemoryBuffer> readInput(const TranslateOptions &options) {
  auto text = llvm::MemoryBuffer::getFileOrSTDIN(options.input);
  if (!text)
    throw Error("cannot read ", quote(options.input), ": ", text.getError().message());
  return std::move(*text);
}

void emit(MLIRContext &context, const TranslateOptions &options, raw_ostream &os) {
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(readInput(options), SMLoc());
  SourceMgrDiagnosticHandler printDiagnostics(sources, &context);
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  auto emitModule = [&] {
    if (options.translation == Translation::EmitHost)
      return emitHost(*module, /*description=*/"", /*weightsKey=*/"", os);
    return options.translation == Translation::EmitCuda ? emitCuda(*module, os)
                                                        : emitCpuObject(*module, os);
  };
  if (!module || failed(emitModule()))
    throw Error("the IR cannot be translated");
}

} // namespace

void translate(const TranslateOptions &options) {
  refuseToOverwrite({options.input}, {options.output});
  MLIRContext context(allDialects(), MLIRContext::Threading::DISABLED);
  std::string result;
  llvm::raw_string_ostream os(result);
  if (options.translation == Translation::ListOnnxOps)
    printSupportedOps(os);
  else if (options.translation == Translation::ParseOnnxText)
    os << parseOnnxText(readInput(options)->getBuffer().str());
  else if (options.translation == Translation::ImportOnnx)
    import(context, options, os);
  else
    emit(context, options, os);

  if (options.output == "-")
    std::cout << result;
  else
    writeFile(options.output, result);
}

} // namespace gpipe
