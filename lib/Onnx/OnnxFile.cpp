#include "Onnx/OnnxFile.h"

#include "Onnx/GpipeDomain.h"
#include "Onnx/Weights/MergedWeights.h"
#include "Onnx/Weights/QuantizedWeights.h"
#include "formats/Mapping.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <onnx/onnx_pb.h>

namespace gpipe {
namespace {

using onnx::TensorProto;

constexpr int64_t kOldestOpset = 7;
constexpr size_t kMaxRank = 32;

void parseModel(const fs::path &path, const Bytes &bytes, onnx::ModelProto &model) {
  if (bytes.size() == 0)
    throw Error("it is empty");
  if (bytes.text().starts_with("version https://git-lfs"))
    throw Error("it is a Git LFS pointer; fetch the model itself with `git lfs pull`");
  if (bytes.text().starts_with("PK") || bytes.text().starts_with("\x80"))
    throw Error("it is not an ONNX model, and looks like a PyTorch checkpoint; export the model "
                "with torch.onnx.export");
  if (bytes.size() > std::numeric_limits<int>::max())
    throw Error("it is over Protobuf's limit of 2 GiB; export the model with external data");
  // Every writer starts with the IR version, which is field 1.
  bool startsLikeOnnx = bytes.text().starts_with('\x08');
  // Read through the mapping, the file would be in memory twice.
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  google::protobuf::io::FileInputStream stream(file.get(), /*block_size=*/1 << 18);
  bool isParsed = model.ParseFromZeroCopyStream(&stream) && stream.GetErrno() == 0;
  checkUnchanged(bytes);
  if (!isParsed || !model.has_graph())
    throw Error(startsLikeOnnx ? "the ONNX model is truncated or damaged"
                               : "it is not an ONNX model");
}

int64_t findDefaultOpset(const onnx::ModelProto &model) {
  for (const onnx::OperatorSetIdProto &opset : model.opset_import()) {
    if (!opset.domain().empty() && opset.domain() != "ai.onnx")
      continue;
    if (opset.version() < kOldestOpset)
      throw Error("it uses opset ", opset.version(), ", and the oldest supported is ", kOldestOpset,
                  "; upgrade it with onnx.version_converter");
    return opset.version();
  }
  if (model.opset_import().empty())
    throw Error("the ONNX model is truncated or damaged: it names no opset");
  return kOldestOpset;
}

ModelInput describeInput(const onnx::ValueInfoProto &info) {
  const onnx::TypeProto::Tensor &type = info.type().tensor_type();
  if (!info.type().has_tensor_type())
    throw Error("it is not a tensor; sequences, optionals and maps cannot be inputs");
  if (!type.has_shape())
    throw Error("the file does not say how many axes it has");
  ModelInput input{info.name(), elementTypeFromOnnx(type.elem_type())};
  for (const onnx::TensorShapeProto::Dimension &dimension : type.shape().dim()) {
    if (dimension.has_dim_value() && dimension.dim_value() >= 0)
      input.dimensions.push_back({.size = dimension.dim_value()});
    else if (!dimension.dim_param().empty())
      input.dimensions.push_back({.symbol = dimension.dim_param()});
    else
      input.dimensions.push_back({.symbol = concat(info.name(), ":", input.dimensions.size())});
  }
  return input;
}

ArrayType typeOfTensor(const TensorProto &tensor) {
  ElementType byte{tensor.data_type() == TensorProto::INT4 ? 'i' : 'u', 1};
  ArrayType type{hasFourBits(tensor) ? byte : elementTypeFromOnnx(tensor.data_type()),
                 {tensor.dims().begin(), tensor.dims().end()}};
  if (type.shape.size() > kMaxRank)
    throw Error("it has more than ", kMaxRank, " axes");
  type.elementCount(); // Throws on an impossible shape.
  return type;
}

/// A tensor that is not raw bytes keeps its elements in the field for their type.
template <typename Stored, typename Field>
Bytes readField(const Field &field) {
  return Bytes::make(field.size() * sizeof(Stored), [&](std::byte *output) {
    for (auto value : field) {
      auto element = static_cast<Stored>(value);
      std::memcpy(output, &element, sizeof(element));
      output += sizeof(element);
    }
  });
}

Bytes readInline(const TensorProto &tensor) {
  if (tensor.has_raw_data())
    return {nullptr, std::as_bytes(std::span(tensor.raw_data()))};
  switch (tensor.data_type()) {
  case TensorProto::FLOAT:
    return readField<float>(tensor.float_data());
  case TensorProto::DOUBLE:
    return readField<double>(tensor.double_data());
  case TensorProto::INT64:
    return readField<int64_t>(tensor.int64_data());
  case TensorProto::UINT64:
    return readField<uint64_t>(tensor.uint64_data());
  case TensorProto::UINT32:
    return readField<uint32_t>(tensor.uint64_data());
  case TensorProto::INT32:
    return readField<int32_t>(tensor.int32_data());
  case TensorProto::BOOL:
    return readField<bool>(tensor.int32_data());
  default: // Floats of 16 bits are here as their bits, too.
    return typeOfTensor(tensor).element.bytes == 2 ? readField<uint16_t>(tensor.int32_data())
                                                   : readField<uint8_t>(tensor.int32_data());
  }
}

std::string externalEntry(const TensorProto &tensor, std::string_view key) {
  for (const onnx::StringStringEntryProto &entry : tensor.external_data())
    if (entry.key() == key)
      return entry.value();
  return "";
}

uint64_t externalNumber(const TensorProto &tensor, std::string_view key) {
  std::string text = externalEntry(tensor, key);
  uint64_t number = 0;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (!text.empty() && (error != std::errc() || end != text.data() + text.size()))
    throw Error("its external ", key, " ", quote(text), " is not a number");
  return number;
}

/// Runs `action`, and says in any error which tensor it was about.
template <typename Action>
auto aboutTensor(const std::string &name, Action action) {
  try {
    return action();
  } catch (const Error &error) {
    throw Error("tensor ", quote(name), ": ", error.what());
  }
}

/// Calls `visit` with the name and the proto of each initializer and Constant node's tensor.
template <typename Visit>
void forEachStoredTensor(onnx::GraphProto &graph, Visit visit) {
  for (TensorProto &tensor : *graph.mutable_initializer())
    visit(tensor.name(), tensor);
  for (onnx::NodeProto &node : *graph.mutable_node())
    if (node.op_type() == "Constant" && node.output_size() == 1 && node.attribute_size() == 1 &&
        node.attribute(0).has_t())
      visit(node.output(0), *node.mutable_attribute(0)->mutable_t());
}

} // namespace

OnnxFile::OnnxFile(fs::path path)
    : location(std::move(path)), proto(std::make_unique<onnx::ModelProto>()) {
  Bytes bytes = mapFile(location);
  try {
    parseModel(location, bytes, *proto);
    defaultOpset = findDefaultOpset(*proto);
    separated = separateMergedWeights(*proto);
    forEachStoredTensor(*proto->mutable_graph(), [&](const std::string &name, TensorProto &tensor) {
      if (!tensors.emplace(name, &tensor).second)
        throw Error("it stores two tensors named ", quote(name));
    });
    quantizedWeights = std::make_unique<QuantizedWeights>(*proto, *this);
    for (const TensorProto &tensor : proto->graph().initializer())
      tensors.emplace(tensor.name(), &tensor);
  } catch (const Error &error) {
    throw Error("cannot read ", quote(location.string()), ": ", error.what());
  }
}

OnnxFile::~OnnxFile() = default;

std::set<std::string> OnnxFile::copyOutline(onnx::ModelProto &copy) const {
  constexpr size_t kMostCopiedBytes = 4096;
  google::protobuf::RepeatedPtrField<TensorProto> initializers;
  proto->mutable_graph()->mutable_initializer()->Swap(&initializers);
  copy = *proto;
  proto->mutable_graph()->mutable_initializer()->Swap(&initializers);

  std::set<std::string> leftOut;
  for (const TensorProto &tensor : proto->graph().initializer()) {
    TensorProto &outline = *copy.mutable_graph()->add_initializer();
    // Only these types are known to have elements of whole bytes.
    bool isPlain =
        std::ranges::count(std::array{TensorProto::FLOAT, TensorProto::FLOAT16,
                                      TensorProto::BFLOAT16, TensorProto::DOUBLE, TensorProto::INT8,
                                      TensorProto::UINT8, TensorProto::INT32, TensorProto::INT64},
                           tensor.data_type()) > 0;
    if (!isPlain || tensor.ByteSizeLong() <= kMostCopiedBytes ||
        tensor.data_location() == TensorProto::EXTERNAL) {
      outline = tensor;
      continue;
    }
    outline.set_name(*leftOut.insert(tensor.name()).first);
    outline.set_data_type(tensor.data_type());
    *outline.mutable_dims() = tensor.dims();
    *outline.mutable_metadata_props() = tensor.metadata_props();
    if (tensor.has_doc_string())
      outline.set_doc_string(tensor.doc_string());
    if (tensor.has_data_location())
      outline.set_data_location(tensor.data_location());
  }
  return leftOut;
}

std::string OnnxFile::metadata(const char *key) const { return metadataOf(*proto, key); }

std::vector<ModelInput> OnnxFile::inputs() const {
  std::vector<ModelInput> inputs;
  for (const onnx::ValueInfoProto &info : proto->graph().input())
    if (!tensors.contains(info.name()))
      inputs.push_back(aboutTensor(info.name(), [&] { return describeInput(info); }));
  return inputs;
}

std::set<fs::path> OnnxFile::dataFiles() const {
  std::set<fs::path> files;
  for (const auto &[name, tensor] : tensors)
    if (tensor->data_location() == TensorProto::EXTERNAL)
      files.insert(location.parent_path() / externalEntry(*tensor, "location"));
  return files;
}

ArrayType OnnxFile::typeOf(const std::string &tensor) const {
  return aboutTensor(tensor, [&] { return typeOfTensor(*tensors.at(tensor)); });
}

bool hasFourBits(const TensorProto &tensor) {
  return tensor.data_type() == TensorProto::INT4 || tensor.data_type() == TensorProto::UINT4;
}

bool OnnxFile::isStandIn(const std::string &tensor) const {
  return quantizedWeights && quantizedWeights->published().contains(tensor);
}

Array OnnxFile::read(const std::string &tensor) const {
  const TensorProto &stored = *tensors.at(tensor);
  ArrayType type = typeOf(tensor);
  if (isStandIn(tensor))
    return roundFloats({{{'f', sizeof(float)}, type.shape},
                        quantizedWeights->published().at(tensor).read(*this).values()},
                       type.element);
  Bytes bytes = readBytes(stored, tensor);
  if (!hasFourBits(stored))
    return {type, bytes};
  return {type, Bytes::make(type.byteCount(), [&](std::byte *output) {
            unsigned sign = type.element.kind == 'i' ? 8 : 0;
            for (uint64_t i = 0, count = type.byteCount(); i < count; ++i) {
              unsigned bits = static_cast<unsigned>(bytes.data()[i / 2]) >> (i % 2 * 4) & 15U;
              output[i] = static_cast<std::byte>((bits ^ sign) - sign);
            }
          })};
}

Array OnnxFile::read(const TensorProto &tensor, const std::string &name) const {
  if (hasFourBits(tensor))
    throw Error("tensor ", quote(name), " has 4 bits, which only the main graph's tensors may");
  Bytes bytes = readBytes(tensor, name);
  return {typeOfTensor(tensor), bytes};
}

Bytes OnnxFile::readBytes(const TensorProto &tensor, const std::string &name) const {
  return aboutTensor(name, [&] {
    ArrayType type = typeOfTensor(tensor);
    uint64_t size = hasFourBits(tensor) ? (type.byteCount() + 1) / 2 : type.byteCount();
    Bytes bytes = tensor.data_location() == TensorProto::EXTERNAL ? readExternal(tensor, size)
                                                                  : readInline(tensor);
    if (bytes.size() != size)
      throw Error("it has ", bytes.size(), " bytes, and ", type.name(), " takes ", size);
    return bytes;
  });
}

Bytes OnnxFile::readExternal(const TensorProto &tensor, uint64_t bytes) const {
  // Judged by its spelling, not by where links lead: model caches link both files elsewhere.
  fs::path relative = fs::path(externalEntry(tensor, "location")).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..")
    throw Error("its external data ", quote(relative.string()), " is outside the model's folder");
  fs::path file = location.parent_path() / relative;
  if (!externalFiles.contains(file))
    externalFiles.emplace(file, mapFile(file));
  // Some exporters leave the length out, or write 0.
  uint64_t length = externalNumber(tensor, "length");
  uint64_t offset = externalNumber(tensor, "offset");
  try {
    return externalFiles.at(file).slice(offset, length == 0 ? bytes : length);
  } catch (const Error &error) {
    throw Error("cannot read ", quote(file.string()), ": ", error.what());
  }
}

std::string formatDimensions(const std::vector<Dimension> &dimensions) {
  return join(dimensions,
              [](const Dimension &x) { return x.symbol.empty() ? concat(x.size) : x.symbol; });
}

} // namespace gpipe
