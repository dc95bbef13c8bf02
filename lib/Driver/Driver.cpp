#include "Driver/Driver.h"

#include "Codegen/Emitters.h"
#include "Driver/BundleFolder.h"
#include "Driver/ProgramCache.h"
#include "Driver/Progress.h"
#include "Driver/Project.h"
#include "Driver/Toolchain.h"
#include "Onnx/Weights/QuantizedWeights.h"
#include "Passes.h"
#include "Pipeline/Model.h"
#include "Plan/Requests.h"
#include "Report/PlanSummary.h"
#include "formats/Checksum.h"
#include "formats/Mapping.h"
#include "formats/Overwriting.h"
#include "formats/Safetensors.h"
#include "formats/SourceChecksum.h"

#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

#include <set>

using namespace mlir;

namespace gpipe {
namespace {

/// A model, from its file through the whole pipeline.
class PlannedModel {
public:
  /// With `mainOnly`, it can be described but not generated.
  PlannedModel(const CompileOptions &options, bool mainOnly) : model(options, mainOnly) {
    std::vector<PlanRequest> requests =
        listRequests(options, model.batch, [&](StringRef node) { return model.hasNode(node); });
    for (auto [number, request] : llvm::enumerate(requests)) {
      Attempt attempt = searchMeshes(model, request);
      Alternative &alternative = alternatives.emplace_back(describeDevices(request, attempt));
      if (!attempt.fits()) {
        if (requests.size() == 1)
          throw Error(explainNoFit(model, request, attempt));
        alternative.failure = attempt.planner->describeShortfall(attempt.planner->findLeanest());
        continue;
      }
      CompileOptions given = options;
      if (!given.devices.empty())
        given.devices = {options.devices[number]};
      // The dump ends as that of the fastest.
      if (module && attempt.search.best.stepUs >= summary.stepUs)
        given.dumpIr.clear();
      model.apply(attempt, given);
      alternative.plan = summarizePlan(*attempt.module, model.modules);
      notePrecision(*alternative.plan, model.precision, attempt.planner->ranks());
      noteGeneration(*alternative.plan, *attempt.module, attempt.planner->ranks());
      if (module && alternative.plan->stepUs >= summary.stepUs)
        continue;
      summary = *alternative.plan;
      target = attempt.choices.target;
      module = std::move(attempt.module);
    }
    if (!module)
      throw Error("no plan fits ",
                  join(alternatives,
                       [](const Alternative &alternative) {
                         return concat("on ", quote(alternative.devices), " (", alternative.failure,
                                       ")");
                       }),
                  "; plan for one of them to see what would");
  }

  /// The stored tensors that the program reads, unless its caller lends them.
  std::vector<LazyArray> weights() {
    if (nn::kCallersLoss.isOn(*module))
      return {};
    std::set<std::string> tensors;
    for (auto global : module->getOps<pipe::GlobalOp>())
      if (nn::isInWeightsFile(global.getRole()))
        for (nn::PartAttr part : pipe::partsOf(global))
          tensors.insert(part.getName().str());
    std::vector<LazyArray> arrays;
    arrays.reserve(tensors.size());
    for (const std::string &name : tensors)
      arrays.push_back(model.initialValueOf(name));
    for (const std::string &name : model.file.quantized().sources())
      arrays.push_back({name + kSourceChecksum, kSourceChecksumType,
                        [this, name] { return sourceChecksumOf(model.file.read(name)); }});
    return arrays;
  }

  const OnnxFile &file() const { return model.file; }

  /// `arrays` are its `weights`.
  BuiltProgram forCache(const fs::path &binary, const std::string &key,
                        const std::vector<LazyArray> &arrays) const {
    BuiltProgram built{binary, text(), formatPlanAsJson(summary, alternatives), key};
    for (const LazyArray &array : arrays)
      if (model.isStoredAsItIs(array.name) && !array.name.ends_with(kSourceChecksum))
        built.storedWeights.push_back(array.name);
      else
        built.derivedWeights.push_back(array);
    return built;
  }

  std::string text() const { return formatPlan(summary) + formatComparison(alternatives); }

  /// Tells the model's ops and the values of its weights from others, whatever the plan.
  std::string weightsKey() {
    auto graph = nn::kGraphKey.of(*module);
    std::string all = graph ? graph.str() : "";
    for (const LazyArray &array : weights())
      all += concat(";", array.name, array.type.name(), checksumOf(array.fetch()));
    return llvm::utohexstr(llvm::xxh3_64bits(all));
  }

  /// Consumes the module.
  Sources generate(const CompileOptions &options, const std::string &key) {
    PlanSummary forLibrary = summary;
    forLibrary.arguments = model.file.metadata("gpipe.arguments");
    Sources sources{.plan = formatPlanAsJson(forLibrary, alternatives), .weightsKey = key};
    for (const BoundInput &input : model.signature.inputs)
      sources.inputs.push_back(input.name);
    llvm::raw_string_ostream hostStream(sources.host), kernelStream(sources.kernels);
    model.check(emitHost(*module, formatPlan(summary), key, hostStream));
    if (!infoOf(target).isCuda) {
      PassManager passes(module->getContext());
      passes.addPass(createVectorizeKernelsPass());
      model.check(passes.run(*module));
      model.check(emitCpuObject(*module, kernelStream, options.instructions));
    } else {
      model.check(emitCuda(*module, kernelStream));
    }
    return sources;
  }

  Target target = Target::Cpu;
  /// The fastest of the alternatives.
  PlanSummary summary;
  std::vector<Alternative> alternatives;

private:
  /// The price is that of the devices in use.
  static Alternative describeDevices(const PlanRequest &request, const Attempt &attempt) {
    if (!request.cluster)
      return {};
    Alternative alternative{request.cluster->name};
    int ranks = attempt.planner->ranks().size() * attempt.choices.ranksOfStage();
    for (int number : llvm::seq(std::min(request.cluster->size(), ranks)))
      alternative.pricePerHour += request.cluster->device(number).pricePerHour;
    return alternative;
  }

  Model model;
  OwningOpRef<ModuleOp> module;
};

void refuseToOverwriteInputs(const CompileOptions &options, const OnnxFile &model,
                             std::initializer_list<fs::path> outputs) {
  refuseToOverwrite({options.model, options.example, options.fromPlan, options.profile}, outputs);
  for (const fs::path &file : model.dataFiles())
    refuseToOverwrite({file}, outputs);
  for (const std::string &devices : options.devices)
    refuseToOverwrite({devices}, outputs);
  // These may be keywords instead, after which a program can be named.
  for (fs::path word : {options.schedule, options.loss})
    if (word.has_extension())
      refuseToOverwrite({word}, outputs);
}

/// The plan's files that are asked for, written but not yet committed.
class PendingReports {
public:
  PendingReports(const CompileOptions &options, const PlannedModel &model) {
    if (!options.plan.empty() &&
        fs::weakly_canonical(options.plan) == fs::weakly_canonical(options.report))
      throw UsageError("--plan and --report name the same file");
    refuseToOverwriteInputs(options, model.file(), {options.plan, options.report});
    if (!options.plan.empty())
      plan.emplace(options.plan).append(formatPlanAsJson(model.summary, model.alternatives));
    if (!options.report.empty())
      report.emplace(options.report)
          .append(formatPlanAsHtml(model.summary, model.alternatives, options.model.filename()));
  }

  void commit() {
    if (plan)
      plan->commit();
    if (report)
      report->commit();
  }

private:
  std::optional<OutputFile> plan, report;
};

fs::path programPathOf(const CompileOptions &options) {
  if (!options.bundle.empty() && (options.output.has_parent_path() || options.output == "lib"))
    throw UsageError("with --bundle, -o is the program's name in that folder, other than 'lib'");
  if (!options.output.empty())
    return options.output;
  return options.model.stem() += options.library ? ".so" : "";
}

void sayWritten(const fs::path &program, std::ostream &out) {
  out << "\nWrote " << quote(program.string()) << " and " << quote(program.string() + ".weights")
      << ".\n";
}

void writeFromCache(const CompileOptions &options, const OnnxFile &model, const BuiltProgram &built,
                    std::ostream &out) {
  fs::path programPath = programPathOf(options), weightsPath = programPath.string() + ".weights";
  refuseToOverwriteInputs(options, model, {programPath, weightsPath, options.plan});
  std::vector<LazyArray> arrays = built.derivedWeights;
  for (const std::string &name : built.storedWeights)
    arrays.push_back({name, model.typeOf(name), [&model, name] { return model.read(name).bytes; }});
  PendingPath program(programPath);
  OutputFile weights(weightsPath);
  writeSafetensors(weights, arrays, built.weightsKey);
  std::optional<OutputFile> plan;
  if (!options.plan.empty())
    plan.emplace(options.plan).append(built.planJson);
  out << built.planText << std::flush;
  copyProgram(built.binary, program.path());
  weights.sync();
  checkMappedFiles();
  uninterrupted([&] {
    weights.commit();
    program.commit();
    if (plan)
      plan->commit();
  });
  sayWritten(programPath, out);
}

} // namespace

void planModel(const CompileOptions &options, std::ostream &out) {
  Progress progress(options.progress);
  progress.begin("planning");
  // A profile knows its model by the weights of all three programs, and a dump replays them all.
  PlannedModel model(options, /*mainOnly=*/options.profile.empty() && options.dumpIr.empty() &&
                                  !options.generate);
  PendingReports reports(options, model);
  checkMappedFiles();
  flushOutput(out << model.text());
  uninterrupted([&] { reports.commit(); });
}

void compileModel(const CompileOptions &options, std::ostream &out) {
  fs::path name = programPathOf(options);
  if (options.hasCallersLoss() && !options.library)
    throw UsageError("--loss caller is for gpipe.wrap, and needs --library");
  Progress progress(options.progress);
  std::unique_ptr<ProgramCache> cache = ProgramCache::open(options);
  if (std::optional<BuiltProgram> built = cache ? cache->find() : std::nullopt) {
    progress.begin("writing the weights");
    return writeFromCache(options, cache->model, *built, out);
  }
  progress.begin("planning");
  PlannedModel model(options, /*mainOnly=*/false);
  progress.begin("writing the weights");
  Target target = model.target;
  bool builds = options.emit.empty() || !options.output.empty() || !options.bundle.empty();

  std::optional<PendingBundle> bundle;
  if (!options.bundle.empty())
    bundle.emplace(options.bundle);
  fs::path programPath = bundle ? bundle->path() / name : name;
  fs::path weightsPath = programPath.string() + ".weights";
  std::optional<PendingProject> project;
  if (!options.emit.empty())
    project.emplace(options.emit, std::initializer_list<fs::path>{
                                      options.model, options.example, options.output, options.plan,
                                      options.report, options.fromPlan, options.profile,
                                      options.loss, options.bundle, options.dumpIr});
  std::optional<PendingPath> program;
  std::optional<OutputFile> weights;
  std::vector<LazyArray> arrays = model.weights();
  std::string key = model.weightsKey();
  if (builds) {
    checkTargetIsBuilt(target);
    refuseToOverwriteInputs(options, model.file(), {programPath, weightsPath});
    program.emplace(programPath);
    writeSafetensors(weights.emplace(weightsPath), arrays, key);
  }
  PendingReports reports(options, model);
  out << model.text() << std::flush;
  progress.begin("generating kernels");
  Sources sources = model.generate(options, key);
  if (project)
    project->write(target, sources, arrays);
  progress.begin(target == Target::Cuda ? "compiling kernels with nvcc" : "linking");
  if (program)
    buildProgram(target, sources, program->path(), {options.library, bundle.has_value()});
  if (bundle && program)
    bundle->addLibrariesOf(program->path());

  if (weights)
    weights->sync();
  checkMappedFiles();
  if (cache && program)
    cache->keep(model.forCache(program->path(), key, arrays));

  uninterrupted([&] {
    if (project)
      project->commit();
    if (program && weights) {
      weights->commit();
      program->commit();
    }
    if (program && bundle)
      bundle->commit();
    reports.commit();
  });
  if (project)
    out << "\nWrote the project " << quote(options.emit.string()) << ".\n";
  if (program)
    sayWritten(options.bundle / name, out);
}

} // namespace gpipe
