// Which of the framework's modules each node of a model came from.

#pragma once

#include <string>
#include <unordered_map>

namespace gpipe {

/// From a node's name to a path such as "model.layers.3.mlp".
using NodeModules = std::unordered_map<std::string, std::string>;

} // namespace gpipe
