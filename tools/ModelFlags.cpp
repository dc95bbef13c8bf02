#include "ModelFlags.h"

#include "commands/CommandLine.h"

#include <set>

namespace gpipe {

static void addFlag(CLI::App &app, const Flag &flag) {
  std::string name = concat(flag.name == "output" ? "-o," : "", "--", flag.name);
  CLI::Option *option = std::visit(
      [&]<typename Field>(Field field) {
        if constexpr (std::is_same_v<Field, bool *>)
          return app.add_flag(name, *field, flag.help);
        else if constexpr (std::is_same_v<Field, Flag::Size>)
          return app.add_option_function<std::string>(
              name, [field](const std::string &size) { *field.bytes = parseSize(size); },
              flag.help);
        else
          return app.add_option(name, *field, flag.help)->allow_extra_args(false);
      },
      flag.field);
  if (std::holds_alternative<uint64_t *>(flag.field))
    option->check(CLI::NonNegativeNumber.description(""));
  if (!flag.valueName.empty())
    option->type_name(flag.valueName);
  if (!flag.choices.empty())
    option->check(CLI::IsMember(flag.choices));
  if (flag.most > 0)
    option->check(upTo(flag.most));
  if (flag.showsDefault)
    option->capture_default_str();
  if (!flag.needs.empty())
    option->needs("--" + flag.needs);
}

int runModelTool(const ModelTool &tool, int argc, char **argv) {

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
  for (const FlagGroup &group : flagsOf(options)) {
    if (!group.title.empty())
      app.option_defaults()->group(group.title);
    for (const Flag &flag : group.flags)
      addFlag(app, flag);
  }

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
