// Writes a workload as text, and reads it back.

#include "Cost/Profiles/ProfileFile.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <sstream>

namespace gpipe {
namespace {

using Sizes = std::array<int64_t, 3>;

/// Calls `field` with the name of each member, and the member.
template <typename Field>
struct Members {
  void operator()(MatmulWork &w) {
    field("m", w.m)("n", w.n)("k", w.k)("batch", w.batch)("calls", w.calls);
    field("transposed_a", w.transposedA)("transposed_b", w.transposedB);
    field("accumulates", w.accumulates)("arithmetic", w.arithmetic)("weight_bits", w.weightBits);
  }
  void operator()(ConvolutionWork &w) {
    field("pass", w.pass)("samples", w.samples)("input_channels", w.inputChannels);
    field("output_channels", w.outputChannels)("groups", w.groups)("input", w.input);
    field("output", w.output)("size", w.size)("strides", w.strides)("arithmetic", w.arithmetic);
    field("dilated", w.isDilated);
  }
  void operator()(AttentionWork &w) {
    field("samples", w.samples)("heads", w.heads)("key_heads", w.keyHeads)("queries", w.queries);
    field("keys", w.keys)("depth", w.depth)("value_depth", w.valueDepth)("gradient", w.gradient);
    field("causal", w.causal)("biased", w.biased)("arithmetic", w.arithmetic)("window", w.window);
    field("drops", w.drops)("unusual", w.isUnusual)("staged", w.isStaged)("altered",
                                                                          w.altersScores);
  }
  void operator()(KernelWork &w) {
    field("points", w.points)("row", w.rowLength)("passes", w.passes)("across", w.acrossRows);
    field("read", w.bytesRead)("written", w.bytesWritten)("strided", w.stridedBytes);
    field("operations", w.operations);
    CpuLoops &c = w.cpu;
    field("items", c.items)("vector_operations", c.operations);
    field("divisions", c.divisions)("polynomials", c.polynomials)("library_calls", c.libraryCalls);
    field("lane_reductions", c.laneReductions)("gathers", c.gathers)("scatters", c.scatters);
    field("conflicts", c.conflicts)("jumps", c.jumps);
  }
  void operator()(PoolWork &w) {
    field("gradient", w.gradient)("maximum", w.maximum)("taps", w.taps)("input", w.inputElements);
    field("output", w.outputElements)("arithmetic", w.arithmetic);
  }
  void operator()(LookupWork &w) {
    field("scatters", w.scatters)("accumulates", w.accumulates)("rows", w.rows);
    field("row_bytes", w.rowBytes)("table_bytes", w.tableBytes);
  }

  Field &field;
};

/// Leaves out what is zero.
struct Writer {
  template <typename Number>
  Writer &operator()(const char *name, Number number) {
    std::array<char, 32> digits{};
    auto value = static_cast<double>(number);
    if (value != 0)
      text.append(" ").append(name).append("=").append(
          digits.begin(),
          std::to_chars(digits.begin(), digits.end(), value, std::chars_format::general, 15).ptr);
    return *this;
  }
  Writer &operator()(const char *name, const Sizes &sizes) {
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      (*this)((name + std::to_string(axis)).c_str(), sizes[axis]);
    return *this;
  }

  std::string text;
};

struct Reader {
  /// Far beyond any real launch, and exact in a double.
  static constexpr double kLargest = 1e15;

  double take(const std::string &name, double most = kLargest) {
    auto entry = numbers.extract(name);
    double number = entry ? entry.mapped() : 0;
    bool isInRange = number >= 0 && number <= most;
    isValid &= isInRange;
    return isInRange ? number : 0;
  }

  template <typename Number>
  Reader &operator()(const char *name, Number &number) {
    if constexpr (std::is_same_v<Number, Sizes>)
      for (size_t axis = 0; axis < number.size(); ++axis)
        (*this)((name + std::to_string(axis)).c_str(), number[axis]);
    else if constexpr (std::is_same_v<Number, int64_t>) // The models divide by sizes.
      number = std::max<int64_t>(std::llround(take(name)), 1);
    else if constexpr (std::is_same_v<Number, uint8_t>)
      number = static_cast<Number>(take(name, UINT8_MAX));
    else if constexpr (std::is_same_v<Number, Arithmetic>)
      number = static_cast<Number>(take(name, static_cast<double>(Arithmetic::Fp8)));
    else if constexpr (std::is_same_v<Number, ConvolutionWork::Pass>)
      number = static_cast<Number>(take(name, static_cast<double>(Number::FilterGradient)));
    else
      number = static_cast<Number>(take(name));
    return *this;
  }

  std::map<std::string, double> numbers;
  bool isValid = true;
};

template <size_t... Index>
std::optional<Workload> emptyWorkload(std::string_view family, std::index_sequence<Index...>) {
  for (const Workload &workload : {Workload(std::in_place_index<Index>)...})
    if (kWorkloadFamilies[workload.index()] == family)
      return workload;
  return std::nullopt;
}

} // namespace

std::string formatWorkload(Workload workload) {
  Writer writer{std::string(kWorkloadFamilies[workload.index()])};
  std::visit(Members<Writer>{writer}, workload);
  return writer.text;
}

std::optional<Workload> parseWorkload(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string family;
  words >> family;
  std::optional<Workload> workload =
      emptyWorkload(family, std::make_index_sequence<kWorkloadFamilies.size()>());
  if (!workload)
    return std::nullopt;
  Reader reader;
  for (std::string name; std::getline(words >> std::ws, name, '=');)
    if (!(words >> reader.numbers[name]))
      return std::nullopt;
  std::visit(Members<Reader>{reader}, *workload);
  return reader.isValid && reader.numbers.empty() ? workload : std::nullopt;
}

} // namespace gpipe
