// A message's fields may come in any order. So the graph goes last in the model, the initializers
// last in the graph, and the elements last in each.

#include "Export/ModelWriter.h"

#include "formats/Pages.h"

#include "llvm/Support/LEB128.h"
#include "llvm/Support/raw_ostream.h"

namespace gpipe {

/// What comes before `length` bytes of a field.
static std::string startOfField(unsigned number, uint64_t length) {
  constexpr unsigned kHasLength = 2;
  std::string start;
  llvm::raw_string_ostream os(start);
  llvm::encodeULEB128(number << 3U | kHasLength, os);
  llvm::encodeULEB128(length, os);
  return start;
}

bool writeModel(OutputFile &file, onnx::ModelProto model, const std::vector<LazyArray> &elements) {
  std::map<std::string_view, const LazyArray *> byName;
  for (const LazyArray &array : elements)
    byName[array.name] = &array;

  // Each is some bytes, and then perhaps an array's.
  std::vector<std::pair<std::string, const LazyArray *>> pieces;
  uint64_t graphBytes = 0;
  for (const onnx::TensorProto &tensor : model.graph().initializer()) {
    const LazyArray *array = byName[tensor.name()];
    uint64_t arrayBytes = array ? array->type.byteCount() : 0;
    std::string fields = tensor.SerializeAsString();
    if (array)
      fields += startOfField(onnx::TensorProto::kRawDataFieldNumber, arrayBytes);
    fields.insert(
        0, startOfField(onnx::GraphProto::kInitializerFieldNumber, fields.size() + arrayBytes));
    graphBytes += fields.size() + arrayBytes;
    pieces.emplace_back(std::move(fields), array);
  }
  model.mutable_graph()->clear_initializer();
  if (model.ByteSizeLong() + graphBytes > std::numeric_limits<int>::max())
    return false;

  std::string graph = model.graph().SerializeAsString();
  model.clear_graph();
  file.append(model.SerializeAsString());
  file.append(startOfField(onnx::ModelProto::kGraphFieldNumber, graph.size() + graphBytes));
  file.append(graph);
  for (const auto &[fields, array] : pieces) {
    file.append(fields);
    if (array)
      forEachSlab(array->fetch(), [&](std::span<const std::byte> slab) { file.append(slab); });
  }
  return true;
}

} // namespace gpipe
