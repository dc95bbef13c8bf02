// Evaluates what the compiler has proved about a model's use of its positions.

#pragma once

#include "gpipe/program.h"

#include <functional>
#include <span>
#include <vector>

namespace gpipe::runtime {

/// One sample's elements of an input, in row-major order.
using SampleReader = std::function<std::span<const double>(int input)>;

/// The formula's value at each of its positions.
std::vector<double> evaluate(const gpipe_formula &formula, const SampleReader &read);

} // namespace gpipe::runtime
