// The names of a file's nodes, and of the modules that they came from.

#pragma once

#include <string>
#include <unordered_set>

#include "Support/NodeModules.h"

namespace gpipe {

class OnnxFile;

/// What PyTorch's exporter recorded beside nodes whose own names, such as "node_linear_11", do not
/// say where they belong.
NodeModules recordedModules(const OnnxFile &file);

/// Those of the main graph. A node in a function or a branch has its caller's name, a slash, and
/// its own.
std::unordered_set<std::string> nodeNamesOf(const OnnxFile &file);

} // namespace gpipe
