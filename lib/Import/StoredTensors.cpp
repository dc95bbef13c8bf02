#include "Import/StoredTensors.h"

#include "Import/Types.h"
#include "Onnx/GpipeDomain.h"
#include "Onnx/Modules.h"
#include "Onnx/NodeOrder.h"
#include "Onnx/Weights/QuantizedWeights.h"
#include "Onnx/Weights/TensorRoles.h"
#include "Onnx/Weights/TiedWeights.h"
#include "Support/Globs.h"
#include "formats/Error.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace gpipe {
namespace {

/// Larger tensors stay out of the IR. Shape arithmetic never needs one.
constexpr uint64_t kMaxConstantElements = 4096;

/// As the value of `--unfreeze`, makes the tensors of Constant nodes count as initializers.
constexpr const char *kConstantNodes = "@constants";

/// As in "'a', 'b', 'c' and 4 more".
std::string listSome(ArrayRef<std::string> items) {
  constexpr size_t kShown = 3;
  std::string text = llvm::join(items.take_front(kShown), ", ");
  return items.size() > kShown ? concat(text, " and ", items.size() - kShown, " more") : text;
}

/// The stored tensors that one glob of `--freeze` or `--unfreeze` stands for.
struct Matches {
  std::vector<std::string> byName;
  /// Weights that train by default, by the nodes and modules that read them.
  std::vector<std::string> byLayer;
  /// Those of `byLayer` that the glob would name, had the exporter kept their names.
  std::vector<std::string> byFormerName;
};

Matches findMatches(const std::string &glob, const OnnxFile &file, const GraphIndex &graph,
                    const TensorRoles &defaults, const NodeModules &modules) {
  Matches matches;
  for (const auto &[name, tensor] : file.storedTensors()) {
    if (holdsFloats(*tensor) && matchesGlob(glob, name))
      matches.byName.push_back(name);
    bool inLayer = false, wasNamed = false;
    for (NodeInput use : graph.readers(name)) {
      inLayer |= matchesNode(glob, nameOf(*use.node), modules);
      wasNamed |= isOneOf(use.node, {"MatMul", "Gemm", "Conv", "ConvTranspose"}) &&
                  use.index == 1 && matchesFormerName(glob, name, nameOf(*use.node), modules);
    }
    if ((!inLayer && !wasNamed) || defaults.of(name) != nn::WeightRole::Trained)
      continue;
    matches.byLayer.push_back(name);
    if (wasNamed)
      matches.byFormerName.push_back(name);
  }
  return matches;
}

/// They are read as bytes, which makes no difference to these ops alone.
void checkFourBitTensors(const OnnxFile &file, const GraphIndex &graph) {
  for (const auto &[name, tensor] : file.storedTensors())
    for (NodeInput use :
         hasFourBits(*tensor) ? graph.uses.lookup(name) : SmallVector<NodeInput, 1>())
      if (!isOneOf(use.node, {"DequantizeLinear", "Cast"}))
        throw Error("node ", quote(nameOf(*use.node)), " (", use.node->op_type(), ") reads ",
                    quote(name), ", whose integers of 4 bits can only be dequantised or cast");
}

} // namespace

StoredTensors::StoredTensors(const OnnxFile &file, const TrainingSelection &selection)
    : file(file) {
  GraphIndex graph(file.model().graph());
  TensorRoles defaults(file, graph);
  bool promotes = llvm::is_contained(selection.unfreeze, kConstantNodes);
  std::set<const onnx::TensorProto *> initializers(graph.initializers.begin(),
                                                   graph.initializers.end());
  std::vector<std::string> promotable;
  for (const auto &[name, tensor] : file.storedTensors()) {
    std::optional<nn::WeightRole> role = defaults.of(name);
    if (role && (promotes || initializers.contains(tensor)))
      roles[name] = *role;
    else if (role == nn::WeightRole::Trained)
      promotable.push_back(quote(name));
    if (role && defaults.repeatsParameter(name))
      repeated.insert(name);
    if (role && !selection.adapts && metadataOf(*tensor, kRoleKey) == "frozen_parameter")
      roles[name] = nn::WeightRole::Frozen;
  }
  for (const std::string &name : llvm::make_first_range(file.quantized().published()))
    roles[name] = nn::WeightRole::Frozen;
  checkFourBitTensors(file, graph);
  // A small buffer would be a constant.
  for (const onnx::NodeProto *node : graph.nodes)
    if (isGpipeOp(*node, "Assign"))
      roles.try_emplace(inputOf(node, 0).str(), nn::WeightRole::Frozen);
  bool hadWeights = trainsAny();
  tieWeights(defaults);
  applyGlobs(selection.freeze, nn::WeightRole::Frozen, graph, defaults);
  unfrozen = applyGlobs(selection.unfreeze, nn::WeightRole::Trained, graph, defaults);
  findMasks(graph, defaults);
  warnAboutMergedWeights(graph);
  warnAboutUniformSharedWeights(graph);
  if (selection.trains)
    detached = findDetachedInputs(file.model().graph());
  if (selection.trains && !hadWeights && !trainsAny() && !promotable.empty())
    throw Error("there is nothing to train: the model holds its weights in Constant nodes (",
                listSome(promotable), "); train them with --unfreeze ", kConstantNodes,
                ", or name some with --unfreeze");
}

bool StoredTensors::trains(const std::string &name) const {
  auto role = roles.find(name);
  return role != roles.end() && role->second == nn::WeightRole::Trained;
}

bool StoredTensors::trainsAny() const {
  return llvm::is_contained(llvm::make_second_range(roles), nn::WeightRole::Trained);
}

void StoredTensors::findMasks(const GraphIndex &graph, const TensorRoles &defaults) {
  for (const auto &[name, tensor] : file.storedTensors()) {
    int rank = tensor->dims_size();
    if (rank < 2 || tensor->dims(rank - 1) < 2 ||
        tensor->dims(rank - 1) != tensor->dims(rank - 2) || llvm::is_contained(tensor->dims(), 0) ||
        trains(name) || file.isStandIn(name) || defaults.of(name) == nn::WeightRole::Trained ||
        llvm::any_of(
            graph.uses.lookup(name),
            [](NodeInput use) { return isGpipeOp(*use.node, "Assign"); }) ||
        !graph.reaches(name,
                       {"Add", "Sub", "Mul", "Div", "Where", "Max", "And", "Or", "Not", "Equal",
                        "Less", "Greater"},
                       {"Softmax", "Attention", "MultiHeadAttention"}))
      continue;
    try {
      if (std::optional<StoredBand> band = StoredBand::find(file.read(name)))
        masks.emplace(name, *band);
    } catch (const Error &) {
      continue; // Planning goes on without the weights' file.
    }
  }
}

void StoredTensors::tieWeights(const TensorRoles &defaults) {
  // A captured module has each of its tensors once.
  if (!file.metadata(kGraphKeyKey).empty())
    return;
  TiedWeights tied = findTiedWeights(file);
  std::vector<std::string> pairs;
  for (const auto &[copy, original] : tied.originals)
    if (trains(copy) && trains(original) && !defaults.isMarkedParameter(copy) &&
        !file.separatedWeights().contains(copy)) {
      originals[copy] = original;
      roles.erase(copy);
      pairs.push_back(concat(quote(copy), " to ", quote(original)));
    }
  if (!pairs.empty())
    notes.push_back(concat(
        "Note: a weight that is the exact transpose of another is tied to it: ", listSome(pairs),
        ". Checkpoints hold the second, and gpipe-export "
        "writes both."));
  if (tied.areUnknown)
    notes.emplace_back("Note: the weights cannot be read, so this plan does not tie a transposed "
                       "copy of an embedding to it, as compiling would.");
}

/// For what `separateMergedWeights` found no reason to separate.
void StoredTensors::warnAboutMergedWeights(const GraphIndex &graph) {
  std::vector<std::string> pairs;
  for (const onnx::NodeProto *node : graph.nodes)
    if (isOneOf(node, {"Identity"}) && node->input_size() == 1 && node->output_size() == 1 &&
        trains(node->input(0)) && graph.uses.at(node->input(0)).size() > 1)
      pairs.push_back(concat(quote(node->output(0)), " with ", quote(node->input(0))));
  if (!pairs.empty())
    notes.push_back(concat(
        "Note: layers share weights, which train as one: ", listSome(pairs),
        ". If they only start equal, export with do_constant_folding=False, which shows that."));

  std::vector<std::string> frozen;
  for (const std::string &name : llvm::make_first_range(roles)) {
    auto isReadAsPair = [&](int first) {
      return llvm::any_of(graph.readers(name), [&](NodeInput use) {
        return isOneOf(use.node, {"BatchNormalization"}) &&
               (use.index == first || use.index == first + 1);
      });
    };
    if (isReadAsPair(/*scale and bias*/ 1) && isReadAsPair(/*mean and variance*/ 3))
      frozen.push_back(quote(name));
  }
  if (!frozen.empty())
    notes.push_back(concat("Warning: the exporter merged weights with running statistics, so they "
                           "do not train: ",
                           listSome(frozen), ". Export with keep_initializers_as_inputs=True."));
}

/// Without its metadata, the newer exporter's merging leaves no trace. But nobody ties weights that
/// hold one value, as the scales and biases of a fresh model do.
void StoredTensors::warnAboutUniformSharedWeights(const GraphIndex &graph) {
  auto isUniform = [&](const std::string &name) {
    try {
      Array array = file.read(name);
      return std::ssize(array.bytes.span) > array.type.element.bytes && holdsOneValue(array);
    } catch (const Error &) {
      return false; // Planning goes on without the weights' file.
    }
  };
  bool hasRecords =
      !moduleTensors(file.model().graph()).empty() || !file.metadata(kGraphKeyKey).empty();
  auto isIdentity = [](NodeInput use) { return isOneOf(use.node, {"Identity"}); };
  auto computes = [](NodeInput use) { return !isOneOf(use.node, {"Shape", "Size"}); };
  std::vector<std::string> names;
  for (const std::string &name : llvm::make_first_range(roles)) {
    auto uses = graph.uses.lookup(name);
    if (trains(name) && !hasRecords && llvm::count_if(uses, computes) > 1 &&
        llvm::none_of(uses, isIdentity) && isUniform(name))
      names.push_back(quote(name));
  }
  if (!names.empty())
    notes.push_back(concat(
        "Warning: several nodes share weights that hold a single value, so the exporter probably "
        "merged equal ones, which will train as one: ",
        listSome(names), ". Export with optimize=False to separate them."));
}

std::map<std::string, std::string> StoredTensors::optionalWeights() const {
  std::map<std::string, std::string> optional = file.separatedWeights();
  for (const auto &[name, tensor] : file.storedTensors())
    if (!metadataOf(*tensor, kOptionalKey).empty() || masks.contains(name))
      optional[name] = "";
  for (const std::string &name : file.quantized().optionalTensors())
    optional[name] = "";
  return optional;
}

std::set<std::string> StoredTensors::applyGlobs(const std::vector<std::string> &globs,
                                                nn::WeightRole role, const GraphIndex &graph,
                                                const TensorRoles &defaults) {
  if (globs.empty())
    return {};
  bool unfreezes = role == nn::WeightRole::Trained;
  const char *flag = unfreezes ? "--unfreeze" : "--freeze";
  auto holderOf = [&](const std::string &name) {
    return originals.contains(name) ? originals.at(name) : name;
  };
  NodeModules modules = recordedModules(file);
  std::set<std::string> matched, renamed;
  for (const std::string &glob : globs) {
    Matches matches = findMatches(glob, file, graph, defaults, modules);
    const auto &names = matches.byName.empty() ? matches.byLayer : matches.byName;
    if (names.empty() && !(unfreezes && glob == kConstantNodes))
      throw Error(flag, " ", quote(glob),
                  " matches no float tensor of the model, and no node or module with a weight");
    for (const std::string &name : names)
      matched.insert(holderOf(name));
    renamed.insert(matches.byFormerName.begin(), matches.byFormerName.end());
  }
  for (const std::string &name : matched)
    if (unfreezes || roles.contains(name))
      roles[name] = role;

  std::vector<std::string> missed;
  for (const std::string &name : renamed)
    if (!matched.contains(holderOf(name)))
      missed.push_back(
          concat(quote(name), " of node ", quote(nameOf(*graph.readers(name)[0].node))));
  if (!missed.empty())
    notes.push_back(concat("Warning: ", flag, " misses weights that the exporter renamed: ",
                           listSome(missed), ". Give it their nodes or modules too."));
  return matched;
}

Value StoredTensors::materialize(nn::Builder &b, const std::string &name) const {
  if (auto original = originals.find(name); original != originals.end())
    return b.swapLastAxes(materialize(b, original->second));
  if (auto mask = masks.find(name); mask != masks.end())
    return mask->second.build(b);

  MLIRContext *context = b.builder.getContext();
  ArrayType type = file.typeOf(name);
  auto role = roles.find(name);
  if (type.elementCount() == 0 ||
      (role == roles.end() && type.elementCount() <= kMaxConstantElements))
    return b.constant(toConstant(context, file.read(name)));
  auto op = b.create<nn::WeightOp>(toTensorType(context, type),
                                   role == roles.end() ? nn::WeightRole::Frozen : role->second,
                                   name, DenseI64ArrayAttr());
  if (file.isStandIn(name) && !trains(name))
    if (std::optional<Encoding> encoding = file.quantized().published().at(name).encoding())
      setEncoding(op, *encoding);
  if (role == roles.end() && type.element.bytes == 1 && type.element.kind != 'b')
    nn::setStorage(op, b.builder.getIntegerType(8, type.element.kind == 'i'));
  Value weight = op;
  return repeated.contains(name) ? b.broadcast(b.slice(weight, 0, 0, 1), type.shape) : weight;
}

} // namespace gpipe
