// The flags that gpipe-compile and gpipe-plan share.

#pragma once

#include "CostGraph/ProfiledGraph.h"
#include "Driver/Driver.h"

namespace gpipe {

struct ModelTool {
  const char *name, *summary, *examples;
  void (*action)(const CompileOptions &, std::ostream &);
  /// If it is set, the tool takes `--cost-graph` in place of a model.
  void (*costGraphAction)(const CostGraphOptions &, std::ostream &) = nullptr;
};

/// Parses the command line, runs the tool, and returns the exit status.
int runModelTool(const ModelTool &tool, int argc, char **argv);

} // namespace gpipe
