#include "Driver/Model.h"

#include "Frontend/LossGraph.h"
#include "Passes.h"
#include "Support/Findings.h"
#include "formats/Shards.h"

#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace gpipe {

/// For a user who names none.
static std::string precisionOf(ModuleOp module) {
  if (auto where = module->getAttrOfType<StringAttr>(kFloat64))
    throw Error(where.str(),
                " computes in float64, and gpipe has no arithmetic wider than float32; if "
                "that is enough, ask for it with --precision f32");
  auto own = module->getAttrOfType<StringAttr>(kOwnPrecision);
  return own ? own.str() : "f32";
}

Model::Model(const CompileOptions &options, bool mainOnly)
    : file(options.model), modules(recordedModules(file)),
      example(options.example.empty()
                  ? nullptr
                  : std::make_unique<ArrayFile>(findShards(options.example)[0])),
      objective(options, example.get()), lora(options), mainOnly(mainOnly),
      context(allDialects(), MLIRContext::Threading::DISABLED),
      keepFirstError(&context, [this](Diagnostic &diagnostic) { note(diagnostic); }) {
  signature =
      bindInputs(file.inputs(), objective.bindingsFor(file), example.get(), options.constants);
  signature.outputs = options.outputs;
  signature.pool = options.pool;
}

ModuleOp Model::lower(const CompileOptions &options, const Choices &choices) {
  bool forCuda = choices.target != Target::Cpu, trains = !options.loss.empty();
  OwningOpRef<ModuleOp> &known =
      lowered[{choices.pieces(), choices.microBatchSize, options.precision, forCuda}];
  if (known)
    return *known;

  OwningOpRef<ModuleOp> module =
      importWithLoss(context, file, signature, choices.microBatchSize,
                     {options.freeze, options.unfreeze, trains, lora.isOn()}, choices.pieces(),
                     {objective.ownOutput()});
  PipelineOptions pipeline{
      .loss = objective.prepare(*module, choices.pieces()),
      .optimizer = {options.optimizer},
      .precision = {options.precision.empty() ? precisionOf(*module) : options.precision},
      .forCuda = forCuda};
  PassManager imported(&context), lowering(&context);
  if (lora.isOn())
    imported.addPass(lora.passFor(*module, modules));
  buildImportedPipeline(imported, pipeline);
  buildLoweringPipeline(lowering, pipeline);
  firstError.clear();
  check(imported.run(*module));
  if (mainOnly && trains)
    for (StringRef name : {names::kInfer, names::kEval})
      module->lookupSymbol(name)->erase();
  check(lowering.run(*module));
  known = std::move(module);
  return *known;
}

LazyArray Model::initialValueOf(const std::string &name) const {
  if (auto adapter = lora.tensors().find(name); adapter != lora.tensors().end())
    return adapter->second;
  return {name, file.typeOf(name), [this, name] { return file.read(name).bytes; }};
}

void Model::note(Diagnostic &diagnostic) {
  if (diagnostic.getSeverity() != DiagnosticSeverity::Error || !firstError.empty())
    return;
  SmallVector<StringRef> nodes = nn::nodeNames(diagnostic.getLocation());
  firstError = (nodes.empty() ? "" : "node " + quote(nodes.back()) + ": ") + diagnostic.str();
}

void Model::check(LogicalResult result) const {
  if (failed(result))
    throw PassFailure(firstError);
}

} // namespace gpipe
