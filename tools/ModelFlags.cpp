#include "ModelFlags.h"

#include "commands/CommandLine.h"

#include "llvm/ADT/StringRef.h"

#include <charconv>
#include <cmath>
#include <set>

namespace gpipe {

/// The units of 1000 are kB, MB, GB and TB, and those of 1024 have an i.
static int64_t parseSize(const std::string &text) {
  constexpr double kLargest = 0x1p56;
  std::map<std::string, double> units{{"", 1}, {"b", 1}};
  for (int power = 1; power <= 4; ++power) {
    std::string prefix(1, " kmgt"[power]);
    units[prefix] = units[prefix + "b"] = std::pow(1000, power);
    units[prefix + "ib"] = std::pow(1024, power);
  }
  double number = 0;
  const char *end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  auto unit = units.find(llvm::StringRef(end).trim().lower());
  double bytes = unit == units.end() ? 0 : number * unit->second;
  if (std::isnan(bytes) || bytes < 1 || bytes > kLargest)
    throw UsageError("--memory takes a size such as 24GiB or 300MB, not ", quote(text));
  return static_cast<int64_t>(bytes);
}

static void addLoraFlags(CLI::App &app, LoraOptions &lora) {
  constexpr int64_t kLargestRank = 4096;
  CLI::Option *globs =
      app.add_option("--lora", lora.globs,
                     "Trains low-rank adapters on these weights, nodes or modules, and nothing "
                     "else but what --unfreeze names; repeatable")
          ->type_name("GLOB")
          ->allow_extra_args(false);
  app.add_option("--lora-rank", lora.rank, "The adapters' rank")
      ->check(upTo(kLargestRank))
      ->capture_default_str()
      ->needs(globs);
  app.add_option_function<float>(
         "--lora-alpha",
         [&](float alpha) {
           if (!std::isfinite(alpha) || alpha <= 0)
             throw UsageError("--lora-alpha must be a positive number");
           lora.alpha = alpha;
         },
         "Scales adapters by this over the rank (default: the rank)")
      ->needs(globs);
  app.add_option("--lora-seed", lora.seed, "For the adapters' first values")
      ->check(CLI::NonNegativeNumber.description(""))
      ->capture_default_str()
      ->needs(globs);
}

int runModelTool(const ModelTool &tool, int argc, char **argv) {
  constexpr int64_t kMostChunks = 64;
  CompileOptions options;
  CLI::App app(tool.summary, tool.name);
  app.footer(concat("Examples:\n", tool.examples));
  app.set_version_flag("--version", GPIPE_VERSION);
  app.add_option("model", options.model, "The ONNX file")->required(!tool.costGraphAction);
  std::filesystem::path costGraph;
  if (tool.costGraphAction)
    app.add_option("--cost-graph", costGraph,
                   "Partitions a graph that was profiled elsewhere, in place of a model")
        ->type_name("FILE.json");
  app.add_option("-o,--output", options.output, "The program to write (default: the model's name)");
  app.add_option("--plan", options.plan, "Also write the plan, as JSON");
  app.add_option("--report", options.report, "Also write the plan, as a page of HTML");
  app.add_option("--emit", options.emit,
                 "Write the sources as a CMake project; without -o, nothing is built")
      ->type_name("DIR");
  app.add_flag("--library", options.library,
               "Build a shared library for the C API and Python, in place of a program");
  app.add_option("--bundle", options.bundle,
                 "Write the program into this new folder, with all that it needs on another host")
      ->type_name("DIR");

  app.option_defaults()->group("Pipeline");
  app.add_option("--target", options.target, "What runs it (default: cuda if there are GPUs)")
      ->check(CLI::IsMember({"cpu", "cuda", "cuda-emulated"}));
  app.add_option("--instructions", options.instructions,
                 "The least that a CPU program's processor has (default: this host's)")
      ->check(CLI::IsMember({"sse2", "sse4", "avx2", "avx512"}));
  app.add_option("--devices", options.devices,
                 "As in 4xH100, 2xA100,2xL4, 8xH100@2.5 with an hourly price, or a JSON file; "
                 "repeat it to compare (default: this host)")
      ->type_name("SPEC")
      ->allow_extra_args(false);
  app.add_option_function<std::string>(
         "--memory", [&](const std::string &size) { options.memoryBytes = parseSize(size); },
         "The most for a stage, as in 24GiB or 300MB (default: the device's)")
      ->type_name("SIZE");
  app.add_option("--stages", options.stages, "Ranks in the pipeline")->check(upTo(kMostRanks));
  app.add_option("--replicas", options.replicas,
                 "Data-parallel copies of the pipeline (default: 1, or chosen for --devices)")
      ->check(upTo(kMostRanks));
  app.add_option("--batch", options.batch, "Samples a step, over all replicas")
      ->check(upTo(kLargestBatch));
  app.add_option("--micro-batches", options.microBatches, "Pieces of a replica's part of the batch")
      ->check(upTo(kMostMicroBatches));
  app.add_option("--schedule", options.schedule,
                 "auto, gpipe, 1f1b, interleaved, zero-bubble, zb-v, v-half, v-min or FILE.csv")
      ->capture_default_str();
  app.add_option("--chunks", options.chunks,
                 "Pieces of the model a stage (default: the schedule's)")
      ->check(upTo(kMostChunks));
  app.add_option("--recompute", options.recompute,
                 "What the backward pass computes again (default: auto, as little as fits)")
      ->check(CLI::IsMember({"auto", "never", "always", "except-last"}));
  app.add_option("--precision", options.precision, "Of matrix products (default: the model's own)")
      ->check(CLI::IsMember({"f32", "tf32", "bf16", "f16"}));

  app.option_defaults()->group("Steering the planner");
  app.add_option("--pin", options.pins, "Puts these nodes or modules on a stage; repeatable")
      ->type_name("GLOB=STAGE")
      ->allow_extra_args(false);
  app.add_option("--cut", options.cuts, "Starts a stage at this node or module; repeatable")
      ->type_name("GLOB")
      ->allow_extra_args(false);
  app.add_option("--from-plan", options.fromPlan, "Follows a saved or edited --plan");
  app.add_option("--profile", options.profile, "Takes times from a program's --profile");

  app.option_defaults()->group("Shapes");
  app.add_option("--dim", options.dimensions, "Binds a symbolic dimension; repeatable")
      ->type_name("NAME=N")
      ->allow_extra_args(false);
  app.add_option("--example", options.example,
                 "Binds every dimension but the batch from a data file");
  app.add_option("--constant", options.constants, "Fixes an input at compile time; repeatable")
      ->type_name("NAME=VALUE|FILE.npy")
      ->allow_extra_args(false);
  app.add_option("--outputs", options.outputs, "Keeps only these outputs; repeatable")
      ->type_name("GLOB")
      ->allow_extra_args(false);
  app.add_option("--pool", options.pool, "Pools outputs over the tokens that are not masked")
      ->check(CLI::IsMember({"mean", "cls", "last"}));

  app.option_defaults()->group("Training");
  app.add_option("--loss", options.loss,
                 "Makes the program trainable: cross-entropy, causal-lm, mse, bce, output:NAME "
                 "for one that the model computes, or LOSS.onnx");
  app.add_option("--class-axis", options.classAxis,
                 "The output's axis of classes (default: the one that the example's labels lack, "
                 "else the last)");
  app.add_option("--optimizer", options.optimizer,
                 "With PyTorch's formula and defaults; -momentum adds a buffer for it")
      ->check(CLI::IsMember({"sgd", "sgd-momentum", "adam", "adamw", "lamb", "lion", "rmsprop",
                             "rmsprop-momentum", "adagrad"}))
      ->capture_default_str();
  app.add_flag("--offload-optimizer", options.offloadOptimizer,
               "Keeps optimizer state in host memory");
  app.add_flag("--shard-optimizer", options.shardOptimizer,
               "Divides optimizer state among the replicas");
  app.add_option("--reduce-precision", options.reducePrecision,
                 "In which replicas exchange gradients (default: f32)")
      ->check(CLI::IsMember({"f32", "bf16"}));
  app.add_option("--freeze", options.freeze, "Stops tensors from training; repeatable")
      ->type_name("GLOB")
      ->allow_extra_args(false);
  app.add_option("--unfreeze", options.unfreeze,
                 "Trains tensors, whatever --freeze says; repeatable")
      ->type_name("GLOB")
      ->allow_extra_args(false);
  addLoraFlags(app, options.lora);

  return runCommandLine(app, argc, argv, [&] {
    cleanUpOnSignals();
    if (costGraph.empty()) {
      if (app.count("model") == 0)
        throw CLI::RequiredError("model");
      return tool.action(options, std::cout);
    }
    for (const CLI::Option *option : app.parse_order())
      if (!std::set<std::string>{"--cost-graph", "--plan", "--stages", "--memory"}.contains(
              option->get_name()))
        throw UsageError("--cost-graph takes no ", option->get_name(),
                         ", only --stages, --memory and --plan");
    tool.costGraphAction({costGraph, options.plan, options.stages, options.memoryBytes}, std::cout);
  });
}

} // namespace gpipe
