#include "Onnx/Signature.h"

#include "Onnx/FixedInputs.h"
#include "formats/Error.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

#include <set>

namespace gpipe {
namespace {

bool namesTheBatch(llvm::StringRef symbol) {
  // An expression such as "batch * heads" is some other size.
  return symbol.contains_insensitive("batch") &&
         llvm::all_of(symbol, [](char c) { return llvm::isAlnum(c) || c == '_' || c == '-'; });
}

/// The axis whose symbol says so. Failing that axis 0, if it is symbolic and its symbol is not
/// among `others`, which stand for something else.
std::optional<size_t> findBatchAxis(const ModelInput &input, const std::set<std::string> &others) {
  for (auto [axis, dimension] : llvm::enumerate(input.dimensions))
    if (namesTheBatch(dimension.symbol))
      return axis;
  if (input.dimensions.empty() || input.dimensions[0].symbol.empty() ||
      others.contains(input.dimensions[0].symbol))
    return std::nullopt;
  return 0;
}

void bindFromExample(const ModelInput &input, const ArrayFile &example, DimensionBindings &sizes) {
  ArrayType type = example.typeOf(input.name);
  if (type.shape.size() != input.dimensions.size())
    throw Error("array ", quote(input.name), " of ", quote(example.path().string()), " has shape ",
                formatShape(type.shape), ", and the model takes ", input.dimensions.size(),
                " axes");
  for (auto [dimension, size] : llvm::zip(input.dimensions, type.shape))
    if (!dimension.symbol.empty())
      sizes.emplace(dimension.symbol, size);
}

/// Without a symbolic batch, a size that leads every input is the batch.
void adoptFixedBatch(Signature &signature) {
  signature.fixedBatch = 1;
  auto leadsAlike = [&](const BoundInput &input) {
    return !input.type.shape.empty() && input.type.shape[0] > 0 &&
           input.type.shape[0] == signature.inputs[0].type.shape[0];
  };
  if (!llvm::all_of(signature.inputs, leadsAlike))
    return;
  for (BoundInput &input : signature.inputs) {
    input.batchAxis = 0;
    signature.fixedBatch = input.type.shape[0];
  }
}

std::string shellWord(const std::string &text) {
  bool plain = llvm::all_of(
      text, [](char c) { return llvm::isAlnum(c) || llvm::StringRef("_-.:=/").contains(c); });
  return plain ? text : quote(text);
}

} // namespace

DimensionBindings parseDimensionBindings(const std::vector<std::string> &flags) {
  DimensionBindings bindings;
  for (const std::string &flag : flags) {
    auto [name, number] = llvm::StringRef(flag).rsplit('=');
    int64_t size = 0;
    if (name.empty() || number.getAsInteger(10, size) || size < 0)
      throw UsageError("--dim takes NAME=N with a size N, not ", quote(flag));
    bindings[name.str()] = size;
  }
  return bindings;
}

Signature bindInputs(const std::vector<ModelInput> &declared, const DimensionBindings &bindings,
                     const ArrayFile *example, const std::vector<std::string> &constants) {
  PreparedInputs prepared(declared, bindings, example, constants);
  const std::vector<ModelInput> &inputs = prepared.inputs;
  std::set<std::string> symbols, otherSymbols;
  DimensionBindings sizes = bindings;
  for (const ModelInput &input : inputs) {
    for (auto [axis, dimension] : llvm::enumerate(input.dimensions)) {
      if (!dimension.symbol.empty())
        symbols.insert(dimension.symbol);
      if (axis > 0)
        otherSymbols.insert(dimension.symbol);
    }
    bool isOptional =
        prepared.values.contains(input.name) || prepared.fallbacks.contains(input.name);
    if (example && (!isOptional || example->contains(input.name)))
      bindFromExample(input, *example, sizes);
  }
  for (const auto &[name, size] : bindings)
    if (!symbols.contains(name))
      throw Error("--dim names ", quote(name), ", which no input has; the model's dimensions are ",
                  symbols.empty() ? "all fixed" : join(symbols, quote));

  // Where the model names its batch, another symbol that the user binds is something else.
  if (llvm::any_of(symbols, namesTheBatch))
    for (const auto &[name, size] : bindings)
      otherSymbols.insert(name);

  Signature signature{.hasEmptyCache = prepared.hasEmptyCache};
  std::set<std::string> unbound;
  for (const ModelInput &input : inputs) {
    BoundInput bound{input.name,
                     {input.element},
                     findBatchAxis(input, otherSymbols),
                     prepared.fallbacks[input.name]};
    for (auto [axis, dimension] : llvm::enumerate(input.dimensions)) {
      const std::string &symbol = dimension.symbol;
      if (axis == bound.batchAxis && bindings.contains(symbol))
        signature.boundBatch = bindings.at(symbol);
      if (axis != bound.batchAxis && !symbol.empty() && !sizes.contains(symbol))
        unbound.insert(symbol);
      bound.type.shape.push_back(sizes.contains(symbol) ? sizes.at(symbol) : dimension.size);
    }
    if (auto value = prepared.values.find(input.name); value != prepared.values.end())
      signature.fixedInputs.push_back({bound, value->second});
    else
      signature.inputs.push_back(bound);
  }
  if (!unbound.empty()) {
    std::string flags;
    for (const std::string &symbol : unbound)
      flags += " --dim " + shellWord(symbol + "=N");
    throw Error("the model leaves ", unbound.size() == 1 ? "dimension " : "dimensions ",
                join(unbound, quote), " unbound; add", flags, ", or --example with a data file");
  }
  if (llvm::none_of(signature.inputs, [](const BoundInput &input) { return input.batchAxis; }))
    adoptFixedBatch(signature);
  return signature;
}

Signature withoutPadding(Signature signature) {
  bool hasEncoder = llvm::any_of(signature.inputs, [](const BoundInput &input) {
    return input.name == concat(names::kDecoder, names::kTokens);
  });
  std::erase_if(signature.inputs, [&](const BoundInput &input) {
    llvm::StringRef name = input.name;
    if (hasEncoder && name != "cache_position" && !name.consume_front(names::kDecoder))
      return false;
    bool isMask = name == llvm::StringRef(names::kMask) && input.type.shape.size() == 2;
    if (!isMask &&
        ((name != "position_ids" && name != "cache_position") || input.type.shape.empty()))
      return false;
    signature.fixedInputs.push_back(
        {input, isMask ? oneOf(input.type.element)
                       : positionsUpTo(input.type.shape.back(), input.type.element)});
    return true;
  });
  signature.pool.clear();
  return signature;
}

} // namespace gpipe
