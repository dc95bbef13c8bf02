#include "Onnx/FixedInputs.h"

#include "formats/Error.h"
#include "formats/Npy.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringExtras.h"

#include <cstring>

namespace gpipe {
namespace {

using llvm::StringRef;

template <typename T>
Array toArray(const std::vector<T> &values) {
  Array array;
  array.type.element = {std::is_integral_v<T> ? 'i' : 'f', sizeof(T)};
  if (values.size() != 1)
    array.type.shape.push_back(std::ssize(values));
  size_t bytes = values.size() * sizeof(T);
  array.bytes = Bytes::make(bytes, [&](std::byte *to) { std::memcpy(to, values.data(), bytes); });
  return array;
}

/// A scalar, or a vector with commas between its numbers.
Array parseNumbers(StringRef text, ElementType element) {
  std::vector<int64_t> integers;
  std::vector<double> reals;
  for (StringRef word : llvm::split(text.trim("[] "), ',')) {
    word = word.trim();
    if (word.equals_insensitive("true") || word.equals_insensitive("false"))
      word = word.equals_insensitive("true") ? "1" : "0";
    if (element.isFloat() ? word.getAsDouble(reals.emplace_back())
                          : word.getAsInteger(10, integers.emplace_back()))
      throw Error(quote(word), " is not ", element.isFloat() ? "a number" : "a whole number");
  }
  return element.isFloat() ? toArray(reals) : toArray(integers);
}

Array zeroOf(ElementType element) { return convert(parseNumbers("0", element), element); }

/// A past has the batch, heads or their like, and a length that the file leaves open.
bool isPast(const ModelInput &input) {
  return StringRef(input.name).starts_with("past") && input.element.isFloat() &&
         input.dimensions.size() >= 3 && !input.dimensions.end()[-2].symbol.empty();
}

} // namespace

Array oneOf(ElementType element) { return convert(parseNumbers("1", element), element); }

Array positionsUpTo(int64_t length, ElementType element) {
  auto positions = llvm::seq(length);
  return convert(element.isFloat()
                     ? toArray(std::vector<double>(positions.begin(), positions.end()))
                     : toArray(std::vector<int64_t>(positions.begin(), positions.end())),
                 element);
}

PreparedInputs::PreparedInputs(std::vector<ModelInput> inputs, const DimensionBindings &bindings,
                               const ArrayFile *example, const std::vector<std::string> &constants)
    : inputs(std::move(inputs)) {
  for (const std::string &flag : constants)
    fixConstant(flag);
  prepareDecoder(bindings, example);
}

ModelInput *PreparedInputs::find(std::string_view name) {
  auto found = llvm::find_if(inputs, [&](const ModelInput &input) { return input.name == name; });
  return found == inputs.end() ? nullptr : &*found;
}

void PreparedInputs::fixConstant(const std::string &flag) {
  // Names and paths can both hold '='.
  auto input =
      llvm::find_if(inputs, [&](const ModelInput &x) { return flag.starts_with(x.name + "="); });
  if (flag.find('=') == std::string::npos)
    throw UsageError("--constant takes NAME=VALUE or NAME=FILE.npy, not ", quote(flag));
  if (input == inputs.end())
    throw Error("--constant ", quote(flag), " names none of the model's inputs: ",
                join(inputs, [](const ModelInput &x) { return quote(x.name); }));

  StringRef text = StringRef(flag).drop_front(input->name.size() + 1);
  Array value;
  try {
    value = convert(text.ends_with(".npy") ? parseNpy(mapFile(text.str()))
                                           : parseNumbers(text, input->element),
                    input->element);
  } catch (const Error &error) {
    throw Error("--constant ", quote(flag), ": ", error.what());
  }
  values[input->name] = value;

  // A scalar fills whatever shape the input has.
  const std::vector<int64_t> &shape = value.type.shape;
  if (shape.empty())
    return;
  auto fits = [](const Dimension &x, int64_t size) { return !x.symbol.empty() || x.size == size; };
  if (!std::ranges::equal(input->dimensions, shape, fits))
    throw Error("--constant ", quote(flag), " has shape ", formatShape(shape),
                ", and the model takes [", formatDimensions(input->dimensions), "]");
  for (auto [dimension, size] : llvm::zip(input->dimensions, shape))
    dimension = {size};
}

void PreparedInputs::prepareDecoder(const DimensionBindings &bindings, const ArrayFile *example) {
  auto pasts = llvm::make_filter_range(inputs, isPast);
  if (pasts.empty())
    return;
  auto isGiven = [&](const ModelInput &past) {
    auto bound = bindings.find(past.dimensions.end()[-2].symbol);
    return bound != bindings.end() ? bound->second > 0 : example && example->contains(past.name);
  };
  hasEmptyCache = llvm::none_of(pasts, isGiven);
  if (ModelInput *branch = find("use_cache_branch"))
    values.try_emplace(branch->name,
                       hasEmptyCache ? zeroOf(branch->element) : oneOf(branch->element));
  if (!hasEmptyCache)
    return;

  for (ModelInput &input : inputs) {
    if (!isPast(input))
      continue;
    values.try_emplace(input.name, zeroOf(input.element));
    // Some files leave the size of a head open too.
    for (Dimension &dimension : llvm::drop_begin(input.dimensions, input.dimensions.size() - 2))
      if (!dimension.symbol.empty() && !bindings.contains(dimension.symbol))
        dimension = {0};
  }

  // The mask's length is only a label, such as "past_sequence_length + 1".
  ModelInput *tokens = find("input_ids") ? find("input_ids") : find("inputs_embeds");
  for (auto [name, fallback] : {std::pair{std::string(names::kMask), nn::Fallback::Ones},
                                {"position_ids", nn::Fallback::Positions}}) {
    ModelInput *input = find(name);
    if (!input || !tokens || input->dimensions.size() != 2 || tokens->dimensions.size() < 2)
      continue;
    if (!input->element.isFloat())
      fallbacks[name] = fallback;
    Dimension &length = input->dimensions[1];
    if (!length.symbol.empty() && !bindings.contains(length.symbol))
      length = tokens->dimensions[1];
  }
}

} // namespace gpipe
