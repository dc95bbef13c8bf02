#include "Export/TunedWeights.h"

#include "Import/StoredTensors.h"
#include "Onnx/Weights/QuantizedWeights.h"
#include "formats/Adapters.h"
#include "formats/Error.h"
#include "gpipe/contract.h"

namespace gpipe {
namespace {

constexpr ElementType kFloat32{'f', sizeof(float)};

} // namespace

TunedWeights::TunedWeights(const OnnxFile &model, const Checkpoint &checkpoint)
    : model(model), weights(checkpoint.weights) {
  for (const std::string &name : llvm::make_first_range(checkpoint.base))
    if (std::optional<PartName> part = PartName::parse(name);
        part && !model.isStandIn(part->weight)) {
      part->part = PartName::kValues;
      if (std::optional<LazyArray> values = model.quantized().findPart(part->text()))
        rounded[part->weight] = *values;
    }
  StoredTensors stored(model, {});
  originals = stored.tiedWeights();
  repeated = stored.repeatedWeights();
  // Earlier releases trained merged weights as one.
  for (const auto &[copy, original] : model.separatedWeights())
    if (!hasOwnChange(copy) && hasOwnChange(original))
      merged[copy] = original;
  // A checkpoint holds a tied weight once. A file that has both keeps them apart.
  std::erase_if(originals, [&](const auto &copy) {
    return hasOwnChange(copy.first) || !hasOwnChange(copy.second);
  });
  for (const std::string &name : weights.names()) {
    llvm::StringRef base = name;
    bool isFactor = base.consume_back(kAdapterA) || base.consume_back(kAdapterB);
    if (!model.storedTensors().contains(name) && name != kAdapterScale &&
        !(isFactor && hasAdapter(base.str())))
      unplaced.push_back(name);
  }
}

bool TunedWeights::hasAdapter(const std::string &name) const {
  auto isFactor = [&](const char *suffix) {
    return weights.contains(name + suffix) && !model.storedTensors().contains(name + suffix);
  };
  return model.storedTensors().contains(name) && (isFactor(kAdapterA) || isFactor(kAdapterB));
}

bool TunedWeights::hasOwnChange(const std::string &name) const {
  return weights.contains(name) || hasAdapter(name) || rounded.contains(name);
}

bool TunedWeights::changes(const std::string &name) const {
  return hasOwnChange(name) || originals.contains(name) || merged.contains(name);
}

Array TunedWeights::get(const std::string &name) const {
  if (auto original = originals.find(name); original != originals.end())
    return transpose(get(original->second), std::array<int64_t, 2>{1, 0});
  if (merged.contains(name))
    return get(merged.at(name));
  ArrayType type = model.typeOf(name);
  Array array = weights.contains(name) ? weights.get(name, type.element) : model.read(name);
  if (auto values = rounded.find(name); values != rounded.end())
    array = roundFloats({values->second.type, values->second.fetch()}, type.element);
  if (array.type != type)
    throw Error("tensor ", quote(name), " is ", type.name(), " in the model, and ",
                array.type.name(), " in ", quote(weights.path().string()));
  if (repeated.contains(name))
    array.bytes = Bytes::make(
        array.bytes.size(),
        [first = array.bytes.slice(0, array.bytes.size() / type.shape[0]), &type](std::byte *to) {
          for (int64_t copy = 0; copy < type.shape[0]; ++copy)
            to = std::ranges::copy(first.span, to).out;
        });
  return hasAdapter(name) ? withAdapter(name, array) : array;
}

Array TunedWeights::withAdapter(const std::string &name, const Array &weight) const {
  Array b = weights.get(name + kAdapterB, kFloat32), a = weights.get(name + kAdapterA, kFloat32);
  std::vector<float> scale = floatsOf(weights.get(kAdapterScale, kFloat32));
  llvm::ArrayRef<int64_t> left = b.type.shape, right = a.type.shape;
  int64_t experts = 1;
  if (left.size() == 3 && right.size() == 3 && left[0] == right[0] && left[0] > 0) {
    experts = left[0];
    left = left.drop_front();
    right = right.drop_front();
  }
  if (!weight.type.element.isFloat() || scale.size() != 1 || left.size() != 2 ||
      right.size() != 2 || left[1] != right[0] || !llvm::is_contained(weight.type.shape, left[0]) ||
      ArrayType{kFloat32, {experts, left[0], right[1]}}.elementCount() !=
          weight.type.elementCount())
    throw Error("tensor ", quote(name), " is ", weight.type.name(), " in the model, and its ",
                "adapter in ", quote(weights.path().string()), " is ", formatShape(left), " by ",
                formatShape(right));

  int64_t rows = left[0], rank = left[1], columns = right[1];
  std::vector<float> merged = floatsOf(weight), bs = floatsOf(b), as = floatsOf(a), change(columns);
  for (int64_t row = 0; row < experts * rows; ++row) {
    // Summed apart from the weight, which is far larger and would round each term.
    std::ranges::fill(change, 0);
    for (int64_t term = 0; term < rank; ++term)
      for (int64_t column = 0; column < columns; ++column)
        change[column] += bs[row * rank + term] * as[(row / rows * rank + term) * columns + column];
    for (int64_t column = 0; column < columns; ++column)
      merged[row * columns + column] += scale[0] * change[column];
  }
  auto owner = std::make_shared<std::vector<float>>(std::move(merged));
  try {
    return convert({{kFloat32, weight.type.shape}, {owner, std::as_bytes(std::span(*owner))}},
                   weight.type.element);
  } catch (const Error &error) {
    throw Error("cannot merge the adapter of ", quote(name), ": ", error.what());
  }
}

} // namespace gpipe
