#include "Onnx/Weights/TensorRoles.h"

#include "Onnx/GpipeDomain.h"
#include "Onnx/Weights/FxRecords.h"
#include "formats/Error.h"

#include "llvm/ADT/StringExtras.h"

using llvm::StringRef;
using onnx::NodeProto;
using onnx::TensorProto;

namespace gpipe {
namespace {

/// Inputs `first` to `last` of an op.
struct Inputs {
  StringRef op;
  int first, last = first;
  bool isMicrosofts = false;
};

/// What configures an op, and is no operand of its arithmetic.
constexpr Inputs kSettings[] = {{"Resize", 1, 3},
                                {"Upsample", 1},
                                {"Range", 0, 2},
                                {"Dropout", 1},
                                {"OneHot", 0, 2},
                                {"QuantizeLinear", 1, 2},
                                {"DequantizeLinear", 1, 2},
                                {"QLinearConv", 0, 8},
                                {"QLinearMatMul", 0, 7}};

/// Rotary tables, and the weights of classes.
constexpr Inputs kTables[] = {{"RotaryEmbedding", 1, 2},
                              {"RotaryEmbedding", 2, 3, true},
                              {"GroupQueryAttention", 7, 8, true},
                              {"NegativeLogLikelihoodLoss", 2},
                              {"SoftmaxCrossEntropyLoss", 2}};

constexpr Inputs kScoreBiases[] = {{"Attention", 3},
                                   {"Attention", 5, 5, true},
                                   {"MultiHeadAttention", 5, 5, true},
                                   {"GroupQueryAttention", 10, 10, true}};

constexpr Inputs kStatistics[] = {{"BatchNormalization", 3, 4}};

bool isMicrosofts(const NodeProto *node) { return node->domain() == "com.microsoft"; }

bool isAmong(NodeInput use, llvm::ArrayRef<Inputs> table) {
  return llvm::any_of(table, [&](const Inputs &inputs) {
    return inputs.op == use.node->op_type() && use.index >= inputs.first &&
           use.index <= inputs.last && inputs.isMicrosofts == isMicrosofts(use.node);
  });
}

bool hasAnyOf(StringRef name, std::initializer_list<StringRef> words) {
  return llvm::any_of(words, [&](StringRef word) { return name.contains_insensitive(word); });
}

bool namesParameter(StringRef name) {
  return hasAnyOf(name, {"weight", "bias", "gamma", "beta", "batch"});
}

bool namesStatistic(StringRef name) {
  return !namesParameter(name) && hasAnyOf(name, {"mean", "std", "variance", "normaliz", "rescal"});
}

int64_t countLongAxes(const TensorProto &tensor) {
  return llvm::count_if(tensor.dims(), [](int64_t size) { return size != 1; });
}

std::map<std::string, std::string> exporterMarks(const onnx::GraphProto &graph) {
  std::map<std::string, std::string> marks;
  for (const TensorProto &tensor : graph.initializer())
    if (std::string role = metadataOf(tensor, kRoleKey); !role.empty())
      marks[tensor.name()] = role == "buffer" ? "BUFFER" : "PARAMETER";
  for (const auto *infos : {&graph.value_info(), &graph.input()})
    for (const onnx::ValueInfoProto &info : *infos)
      for (const onnx::StringStringEntryProto &entry : info.metadata_props())
        if (entry.key() == kExporterMark && entry.value() != "USER_INPUT")
          marks[info.name()] = entry.value();
  return marks;
}

/// The exporter's optimiser lists what it folded into each tensor. This gives such a tensor the
/// mark of those among them that the module had, where a parameter outweighs a buffer.
std::map<std::string, std::string> inheritedMarks(const onnx::GraphProto &graph) {
  llvm::StringMap<std::string> kinds;
  for (const auto &entry : moduleTensors(graph))
    kinds[entry.second.name] = entry.second.kind;

  std::map<std::string, std::string> marks;
  for (const onnx::ValueInfoProto &info : graph.value_info())
    for (const onnx::StringStringEntryProto &entry : info.metadata_props())
      if (entry.key() == "pkg.onnxscript.optimizer.folded_from")
        for (StringRef source : llvm::split(entry.value(), '\''))
          if (kinds.contains(source) && marks[info.name()] != "PARAMETER")
            marks[info.name()] = kinds.at(source);
  return marks;
}

} // namespace

bool holdsFloats(const TensorProto &tensor) {
  return llvm::is_contained(
      {TensorProto::FLOAT, TensorProto::FLOAT16, TensorProto::BFLOAT16, TensorProto::DOUBLE},
      tensor.data_type());
}

TensorRoles::TensorRoles(const OnnxFile &file, const GraphIndex &graph)
    : file(file), graph(graph), marks(exporterMarks(file.model().graph())),
      inherited(inheritedMarks(file.model().graph())) {
  for (const NodeProto *node : graph.nodes) {
    if (isOneOf(node, {"Mul", "Div"}))
      findSpeltOutStatistics(node);
    if (isOneOf(node, {"Add", "Sub"}))
      findRotaryTables(node);
  }
  findInputNormalization();
}

const TensorProto *TensorRoles::storedSource(StringRef name, std::string &found) const {
  found = graph.source(name).str();
  auto tensor = file.storedTensors().find(found);
  return tensor != file.storedTensors().end() && holdsFloats(*tensor->second) ? tensor->second
                                                                              : nullptr;
}

std::optional<std::vector<float>> TensorRoles::valuesOf(const std::string &name) const {
  try {
    Array array = roundFloats(file.read(name), {'f', sizeof(float)});
    std::vector<float> values(array.type.elementCount());
    std::copy_n(array.bytes.data(), array.bytes.size(),
                reinterpret_cast<std::byte *>(values.data()));
    return values;
  } catch (const Error &) {
    return std::nullopt; // Compiling reports it, and planning goes by the graph alone.
  }
}

/// The stored vector `v` if `name` is a multiple of a power of `v + epsilon`, and otherwise "".
std::string TensorRoles::varianceBehind(StringRef name, int depth) const {
  constexpr int kDeepest = 3;
  const NodeProto *node = graph.producer(name);
  if (isOneOf(node, {"Sqrt", "Pow"})) {
    const NodeProto *sum = graph.producer(inputOf(node, 0));
    std::string variance, epsilon;
    if (!isOneOf(sum, {"Add"}))
      return "";
    const TensorProto *vector = storedSource(inputOf(sum, 0), variance);
    const TensorProto *scalar = storedSource(inputOf(sum, 1), epsilon);
    bool addsScalar = scalar ? countLongAxes(*scalar) == 0
                             : isOneOf(graph.producer(inputOf(sum, 1)), {"Constant"});
    return vector && countLongAxes(*vector) <= 1 && addsScalar ? variance : "";
  }
  if (depth < kDeepest && isOneOf(node, {"Reciprocal", "Div", "Mul"}))
    for (int index : {0, 1})
      if (std::string variance = varianceBehind(inputOf(node, index), depth + 1); !variance.empty())
        return variance;
  return "";
}

/// Finds `(x - mean) * scale` and `bias - mean * scale`, where the scale stems from a variance.
void TensorRoles::findSpeltOutStatistics(const NodeProto *node) {
  for (int index : {0, 1}) {
    std::string variance = varianceBehind(inputOf(node, index), 0), mean;
    if (variance.empty() || node->output_size() == 0)
      continue;
    StringRef scaled = inputOf(node, 1 - index);
    const NodeProto *difference = graph.producer(scaled);
    auto subtracts = [](NodeInput use) { return isOneOf(use.node, {"Sub"}) && use.index == 1; };
    if (isOneOf(difference, {"Sub"})
            ? storedSource(inputOf(difference, 1), mean) != nullptr
            : storedSource(scaled, mean) && llvm::any_of(graph.readers(node->output(0)), subtracts))
      statistics.insert({mean, variance});
  }
}

/// Finds `(input - mean) / deviation` and its like. A learned scale or shift of the input looks the
/// same, so one that only multiplies or adds counts if its name or a subtraction before it says so.
void TensorRoles::findInputNormalization() {
  struct Step {
    StringRef value;
    bool awaitsScale = false, isDone = false;
  };
  llvm::SmallVector<Step> steps;
  for (const onnx::ValueInfoProto &input : file.model().graph().input())
    if (!file.storedTensors().contains(input.name()))
      steps.push_back({input.name()});
  llvm::DenseSet<const NodeProto *> seen;
  while (!steps.empty()) {
    Step step = steps.pop_back_val();
    for (auto [node, index] : graph.readers(step.value)) {
      if (!isOneOf(node, {"Sub", "Div", "Mul", "Add"}) || node->output_size() == 0 || index > 1 ||
          (index == 1 && isOneOf(node, {"Div"})) || !seen.insert(node).second)
        continue;
      std::string name;
      const TensorProto *tensor = storedSource(inputOf(node, 1 - index), name);
      if (!tensor)
        continue;
      bool isNamed = namesStatistic(name), scales = isOneOf(node, {"Mul", "Div"});
      bool isUsual = countLongAxes(*tensor) <= 1 && !step.isDone && !namesParameter(name) &&
                     (isOneOf(node, {"Sub", "Div"}) || (scales && step.awaitsScale) ||
                      file.model().producer_name() == "tf2onnx");
      if (tensor->dims().empty()) {
        steps.push_back({node->output(0), step.awaitsScale, step.isDone});
      } else if (isNamed || isUsual) {
        statistics.insert(name);
        steps.push_back({node->output(0), !scales, scales && step.awaitsScale});
      }
    }
  }
}

/// Finds `x * cosines + y * sines`. The squares of the two have the same sum everywhere.
void TensorRoles::findRotaryTables(const NodeProto *node) {
  std::array<std::string, 2> names;
  std::array<const TensorProto *, 2> tables{};
  for (int side : {0, 1}) {
    const NodeProto *product = graph.producer(inputOf(node, side));
    for (int index : {1, 0})
      if (isOneOf(product, {"Mul"}) && !tables[side])
        tables[side] = storedSource(inputOf(product, index), names[side]);
    if (!tables[side] || countLongAxes(*tables[side]) < 2 || isMarkedParameter(names[side]))
      return;
  }
  if (!llvm::equal(tables[0]->dims(), tables[1]->dims()) ||
      !comparedTables.emplace(names[0], names[1]).second)
    return;
  constexpr float kRoundingOfBfloat16 = 0.02F;
  auto cosines = valuesOf(names[0]), sines = valuesOf(names[1]);
  if (cosines && sines)
    for (auto [cosine, sine] : llvm::zip(*cosines, *sines))
      if (std::abs(std::hypot(cosine, sine) / std::hypot(cosines->front(), sines->front()) - 1) >
          kRoundingOfBfloat16)
        return;
  // Weights that all start from one value pass that test too.
  if (!cosines || !llvm::all_equal(*cosines))
    rotaryTables.insert(names.begin(), names.end());
}

bool TensorRoles::isTable(const std::string &name, const TensorProto &tensor) const {
  if (rotaryTables.contains(name))
    return true;
  if (countLongAxes(tensor) == 1) {
    // Frequencies, which are multiplied by positions to give angles.
    auto multiplies = [](NodeInput use) {
      return isOneOf(use.node, {"Mul", "MatMul", "Einsum", "Shape"});
    };
    auto reaches = [&](StringRef op) {
      return graph.reaches(name, {"Mul", "MatMul", "Einsum", "Concat"}, {op});
    };
    return llvm::all_of(graph.readers(name), multiplies) && reaches("Sin") && reaches("Cos");
  }
  // A mask has two values, where a learned bias has many, or starts with one.
  auto biasesScores = [](NodeInput use) { return isAmong(use, kScoreBiases); };
  if (countLongAxes(tensor) < 2 ||
      (llvm::none_of(graph.readers(name), biasesScores) &&
       !graph.reaches(name, {"Add", "Sub", "Mul", "Div", "Where", "Max"}, {"Softmax"})))
    return false;
  std::optional<std::vector<float>> values = valuesOf(name);
  if (!values)
    return tensor.dims(tensor.dims_size() - 1) == tensor.dims(tensor.dims_size() - 2);
  std::set<float> distinct;
  for (float value : *values)
    if (std::isnan(value) || (distinct.insert(value).second && distinct.size() > 2))
      return false;
  return distinct.size() == 2 && distinct.contains(0);
}

/// The newer exporter's folding drops the marks of the weights that it transposes, reshapes or
/// rescales. These are the places where they end up.
bool TensorRoles::isLayerWeight(NodeInput use, const TensorProto &tensor) const {
  if (isMicrosofts(use.node) ||
      isOneOf(use.node, {"MatMul", "Gemm", "Conv", "ConvTranspose", "PRelu"}))
    return use.index > 0;
  if (isOneOf(use.node, {"RNN", "GRU", "LSTM"})) {
    constexpr int kPeepholes = 7;
    return (use.index >= 1 && use.index <= 3) || use.index == kPeepholes;
  }
  if (!isOneOf(use.node, {"Mul", "Add"}) || use.index > 1 || countLongAxes(tensor) != 1)
    return isOneOf(use.node, {"Einsum"});

  // A norm's scale and shift, or a bias.
  auto isNorm = [](const NodeProto *node) {
    return node && StringRef(node->op_type()).ends_with("Normalization");
  };
  const NodeProto *before = graph.producer(inputOf(use.node, 1 - use.index));
  if (isOneOf(use.node, {"Mul"}))
    return isNorm(before);
  if (isOneOf(before, {"Mul"}))
    return isNorm(graph.producer(inputOf(before, 0))) || isNorm(graph.producer(inputOf(before, 1)));
  std::string weight;
  return isOneOf(before, {"MatMul", "Conv", "ConvTranspose"}) &&
         storedSource(inputOf(before, 1), weight);
}

bool TensorRoles::isLayerWeight(const std::string &name) const {
  return llvm::any_of(graph.readers(name), [&](NodeInput use) {
    return isLayerWeight(use, *file.storedTensors().at(name));
  });
}

bool TensorRoles::repeatsParameter(const std::string &name) const {
  const TensorProto &tensor = *file.storedTensors().at(name);
  if (!isFoldedParameter(name) || marks.contains(name) || isLayerWeight(name) ||
      countLongAxes(tensor) < 2 || tensor.dims(0) < 2)
    return false;
  std::optional<std::vector<float>> values = valuesOf(name);
  return values &&
         std::equal(values->begin() + std::ssize(*values) / tensor.dims(0), values->end(),
                    values->begin()) &&
         llvm::any_of(file.inputs(), [&](const ModelInput &input) {
           return !input.dimensions.empty() && input.dimensions.front().size == tensor.dims(0);
         });
}

bool TensorRoles::isMarkedParameter(const std::string &name) const {
  auto mark = marks.find(name);
  return mark != marks.end() && mark->second == "PARAMETER";
}

bool TensorRoles::isFoldedParameter(const std::string &name) const {
  auto mark = inherited.find(name);
  return mark != inherited.end() && mark->second == "PARAMETER";
}

std::optional<nn::WeightRole> TensorRoles::of(const std::string &name) const {
  using enum nn::WeightRole;
  auto stored = file.storedTensors().find(name);
  if (stored == file.storedTensors().end() || !holdsFloats(*stored->second))
    return std::nullopt;
  const TensorProto &tensor = *stored->second;
  llvm::SmallVector<NodeInput> readers = graph.readers(name);
  auto isReadAs = [&](llvm::ArrayRef<Inputs> table) {
    return llvm::any_of(readers, [&](NodeInput use) { return isAmong(use, table); });
  };
  auto isJoinedIntoSetting = [&](NodeInput use) {
    return isOneOf(use.node, {"Concat"}) && use.node->output_size() > 0 &&
           llvm::any_of(graph.readers(use.node->output(0)),
                        [](NodeInput next) { return isAmong(next, kSettings); });
  };

  if (isReadAs(kSettings) || llvm::any_of(readers, isJoinedIntoSetting))
    return std::nullopt;
  if (isReadAs(kStatistics))
    return Frozen;
  if (marks.contains(name))
    return isMarkedParameter(name) ? Trained : Frozen;
  if (tensor.dims().empty())
    return std::nullopt;
  if (inherited.contains(name) && !isFoldedParameter(name))
    return std::nullopt;
  if ((!marks.empty() || !inherited.empty()) && !isFoldedParameter(name) && !isLayerWeight(name))
    return std::nullopt;
  return statistics.contains(name) || isReadAs(kTables) || isTable(name, tensor) ? Frozen : Trained;
}

} // namespace gpipe
