// A compiled program's command line.

#include "comm/Forking.h"
#include "commands/Flags.h"
#include "commands/Links.h"
#include "core/Cancellation.h"
#include "core/Job.h"
#include "formats/Overwriting.h"
#include "formats/Shards.h"

#include <set>

namespace gpipe::runtime {
namespace {

CLI::App *addCommand(CLI::App &app, const char *name, const char *summary, CommonOptions &options) {
  CLI::App *command = app.add_subcommand(name, summary);
  addModelFlags(*command, options);
  command->add_option("--trace", options.trace, "A JSON file for a Perfetto trace of the run");
  return command;
}

/// For the commands that take steps.
void addRunFlags(CLI::App &command, CommonOptions &options) {
  command
      .add_option("--data", options.data,
                  "An .npz or .safetensors file or a folder of .npy; several, or their folder")
      ->required();
  addDeviceFlags(command, options.platform);
  command.add_flag("--verbose", options.verbose, "Print the method that each routine takes");
}

void addMeasuringFlags(CLI::App &command, CommonOptions &options) {
  command.add_flag("--timings", options.printsTimings,
                   "Print measured times and memory beside the plan's");
  command.add_option("--profile", options.profile,
                     "A JSON file for each routine's measured time, to plan with");
}

void addSamplingFlags(CLI::App &command, SamplingOptions &options) {
  constexpr int64_t kMostNewTokens = 1 << 24;
  command.add_option("--max-new-tokens", options.mostNewTokens, "The most for each prompt")
      ->check(upTo(kMostNewTokens))
      ->required();
  command.add_option("--temperature", options.temperature,
                     "Divides the logits (default: 0, which is greedy)");
  command.add_option("--top-k", options.topK, "Sample from only so many of the likeliest tokens");
  command.add_option("--top-p", options.topP,
                     "Sample from the fewest of the likeliest that have this probability together");
  command.add_option("--seed", options.seed, "Seeds sampling (default: 0)");
  command.add_option("--stop-token", options.stopTokens, "Ends a sample; repeatable")
      ->type_name("ID")
      ->allow_extra_args(false);
}

void addTrainingFlags(CLI::App &command, TrainingOptions &options) {
  CLI::Option *steps = command.add_option("--steps", options.steps, "Train until this step")
                           ->check(upTo(kMostSteps));
  command.add_option("--epochs", options.epochs, "Train for this many passes over the data")
      ->check(upTo(kMostSteps))
      ->excludes(steps);
  addStepFlags(command, options, options.givenSeed);
  command.add_flag("--shuffle,!--no-shuffle", options.shuffle,
                   "Shuffle each epoch, or keep the data's order (default: shuffle)");
  CLI::Option *validate = command.add_option(
      "--validate", options.validation, "Data to report loss and accuracy on, after each epoch");
  command.add_option("--validate-every", options.validateEvery, "Validate every N steps instead")
      ->check(upTo(kMostSteps))
      ->needs(validate);
  CLI::Option *checkpoint = command.add_option("--checkpoint", options.checkpoint,
                                               "A folder to save to, however the run ends");
  command.add_option("--checkpoint-every", options.checkpointEvery, "Also save every N steps")
      ->check(upTo(kMostSteps))
      ->needs(checkpoint);
  command.add_option("--checkpoint-keep", options.checkpointsKept, "How many to keep (default: 3)")
      ->check(upTo(kMostSteps))
      ->needs(checkpoint);
  CLI::Option *resume = command
                            .add_flag("--resume", options.resume,
                                      "Go on from the checkpoint and its flags, if there is one")
                            ->needs(checkpoint);
  command.add_flag("--overwrite", options.overwrite, "Start afresh, and replace the checkpoints")
      ->needs(checkpoint)
      ->excludes(resume);
}

CLI::App *addLinksCommand(CLI::App &app, const gpipe_program &program, LinkOptions &options) {
  CLI::App *command = app.add_subcommand("links", "Time each collective among the ranks, by size");
  options.ranks = std::max(options.ranks, worldSize(program));
  command->add_option("--ranks", options.ranks, "How many, if no launcher starts them")
      ->check(CLI::Range(int64_t{2}, kMostThreads).description(""))
      ->capture_default_str();
  command->add_option("--largest", options.largestBytes, "The largest tensor (default: 64MiB)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
  command->add_option("--output", options.output, "A JSON file for the times, as a link");
  return command;
}

/// What all processes must have been given. Hosts may differ in their paths and their resources.
std::string sharedFlags(const CLI::App &app) {
  const std::set<std::string> own{"--threads", "--workspace", "--log", "--verbose", "--weights"};
  const CLI::App &command = *app.get_subcommands().front();
  std::string text = command.get_name();
  for (const CLI::Option *option : command.get_options()) {
    if (!*option || own.contains(option->get_name()))
      continue;
    text += " " + option->get_name();
    if (option->get_type_name() != "TEXT")
      text += " " + join(option->results(), std::identity());
  }
  return quote(text);
}

void checkTrainingFlags(const TrainingOptions &options) {
  if (options.steps == 0 && options.epochs == 0)
    throw UsageError("train needs --steps N or --epochs N");
  checkStepFlags(options);
}

void checkOutputs(const CommonOptions &options, const TrainingOptions &training,
                  const fs::path &output) {
  std::initializer_list<fs::path> outputs{output, options.log, options.trace, options.profile};
  refuseToOverwrite({options.weights, options.ownWeights}, outputs);
  for (const std::vector<fs::path> &paths : {options.data, training.validation})
    for (const fs::path &path : paths)
      for (const fs::path &shard : findShards(path))
        refuseToOverwrite({shard}, outputs);
  std::set<fs::path> seen;
  for (const fs::path &path : outputs)
    if (!path.empty() && !seen.insert(fs::absolute(path).lexically_normal()).second)
      throw UsageError(quote(path.string()), " is named for two outputs; give each its own file");
}

int runProgram(const gpipe_program &program, const std::string &name, int argc, char **argv) {
  CLI::App app("A model compiled by gpipe.", name);
  app.require_subcommand(1);
  app.footer(concat("Examples:\n  ", name, " infer --data inputs.npz --output outputs.npz\n  ",
                    name, " train --data train.npz --epochs 3 --lr 1e-4 --checkpoint tuned\n  ",
                    name, " eval --data test.npz --weights tuned"));

  CommonOptions options;
  TrainingOptions training;
  SamplingOptions sampling;
  fs::path output;
  CLI::App *inferCommand = addCommand(app, "infer", "Compute the model's outputs", options);

  CLI::App *trainCommand = addCommand(app, "train", "Train the model", options);
  CLI::App *evalCommand = addCommand(app, "eval", "Print the loss over the data, as JSON", options);
  CLI::App *generateCommand =
      addCommand(app, "generate", "Continue prompts, token by token", options);
  for (CLI::App *command : {inferCommand, evalCommand})
    command->add_option("--seed", options.noiseSeed, "Seeds the model's random ops (default: 0)");
  for (CLI::App *command : {inferCommand, generateCommand})
    command->add_option("--output", output, "The .npz file to write")->required();
  for (CLI::App *command : {inferCommand, trainCommand, evalCommand, generateCommand})
    addRunFlags(*command, options);
  for (CLI::App *command : {inferCommand, trainCommand, evalCommand})
    addMeasuringFlags(*command, options);
  addSamplingFlags(*generateCommand, sampling);
  addTrainingFlags(*trainCommand, training);
  addOptimizerFlags(*trainCommand, training.optimizer);
  for (CLI::App *command : {inferCommand, trainCommand, generateCommand})
    command->add_option("--log", options.log, "A file for a line of JSON a step");
  addCommand(app, "info", "Print the plan, and the arrays that each command reads", options);
  LinkOptions links;
  CLI::App *linksCommand = addLinksCommand(app, program, links);
  bool forks = false;
  for (CLI::App *command : {inferCommand, trainCommand, evalCommand, generateCommand, linksCommand})
    command->add_flag("--processes", forks, "Run each rank as a process, as a cluster does");

  auto command = [&] {
    options.ownWeights = fs::read_symlink("/proc/self/exe").string() + ".weights";
    checkOutputs(options, training, output);
    if (inferCommand->parsed()) {
      infer(program, options, output);
    } else if (trainCommand->parsed()) {
      checkTrainingFlags(training);
      training.settings = givenSettings(*trainCommand);
      train(program, options, training);
    } else if (evalCommand->parsed()) {
      evaluate(program, options);
    } else if (generateCommand->parsed()) {
      generate(program, options, sampling, output);
    } else if (linksCommand->parsed()) {
      checkOutputs(options, training, links.output);
      timeLinks(links);
    } else {
      printInfo(program, options);
    }
  };
  return runCommandLine(app, argc, argv, [&] {
    if (forks)
      forkRanks(linksCommand->parsed() ? links.ranks : worldSize(program));
    runInAllProcesses(program, sharedFlags(app), command);
  });
}

} // namespace
} // namespace gpipe::runtime

int gpipe_main(const gpipe_program *program, int argc, char **argv) {
  std::string name = gpipe::fs::path(argv[0]).filename();
  try {
    return gpipe::runtime::runProgram(*program, name, argc, argv);
  } catch (const gpipe::runtime::Interrupted &interrupted) {
    std::cerr << name << ": interrupted" << (interrupted.note.empty() ? "" : "; ")
              << interrupted.note << "\n";
    return 128 + interrupted.signal;
  }
}
