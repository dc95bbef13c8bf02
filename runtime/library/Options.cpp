#include "library/Options.h"

#include "commands/Flags.h"

namespace gpipe::library {

Options parseOptions(const fs::path &library, const char *const *flags) {
  Options options;
  options.common.ownWeights = library.string() + ".weights";
  CLI::App app;
  app.set_help_flag();
  runtime::addModelFlags(app, options.common);
  runtime::addDeviceFlags(app, options.common.platform);
  runtime::addStepFlags(app, options.step, options.givenSeed);
  runtime::addOptimizerFlags(app, options.step.optimizer);

  std::vector<std::string> lastFirst;
  for (; flags && *flags; ++flags)
    lastFirst.emplace(lastFirst.begin(), *flags);
  try {
    app.parse(lastFirst);
  } catch (const CLI::ParseError &error) {
    throw UsageError(error.what());
  }
  options.step.seed = options.givenSeed.value_or(0);
  runtime::checkStepFlags(options.step);
  const runtime::OptimizerOptions &optimizer = options.step.optimizer;
  if (optimizer.schedule != "constant" && optimizer.decaySteps == 0)
    throw UsageError("--lr-schedule needs --decay-steps, since the library knows no last step");
  options.step.settings = runtime::givenSettings(app);
  options.given = options.step;
  return options;
}

} // namespace gpipe::library
