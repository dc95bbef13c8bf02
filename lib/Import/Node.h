// What a handler sees of one ONNX node, and the table of handlers.

#pragma once

#include "formats/Array.h"
#include "formats/Error.h"
#include "nn/Builder.h"

#include <map>
#include <variant>

namespace onnx {
class AttributeProto;
class NodeProto;
} // namespace onnx

namespace gpipe {

class OnnxFile;
class Sizes;

/// What a name in the graph stands for: a tensor, or a sequence of them.
struct GraphValue {
  mlir::Value tensor;
  std::optional<llvm::SmallVector<mlir::Value, 0>> sequence;
  /// The type that the model gives the elements, where it is known and matters.
  std::optional<ElementType> element;
  /// Whether it is a uint64 that may have reached 2^63, where its stand-in turns negative.
  bool mayWrap = false;
  /// Whether a cast has just narrowed it to 16 bits, which its stand-in does not show.
  bool wasNarrowed = false;
  /// If the tensor is bounded, the real size of each axis, or null where that is its own.
  llvm::SmallVector<mlir::Value, 0> counts;
};

/// Accessors throw `Error` on a malformed node. The importer adds the node's name to the message.
class Node {
public:
  using Value = mlir::Value;

  Node(const OnnxFile &file, const onnx::NodeProto &proto, nn::Builder &b,
       std::vector<GraphValue> inputs);

  nn::Builder &b;
  /// A handler returns its first output, and puts any others here.
  std::vector<GraphValue> outputs;
  /// Null within a `call`.
  Sizes *sizes = nullptr;

  size_t inputCount() const { return inputs.size(); }
  bool hasInput(size_t index) const { return index < inputs.size() && inputs[index].tensor; }
  /// Whether an output beyond the first has a name.
  bool hasFurtherOutputs() const;
  Value input(size_t index) const;
  /// The model's own type of an input, which may be narrower than the one that it is computed in.
  ElementType declaredType(size_t index) const;
  /// An input as it is, whatever it stands for.
  const GraphValue &anyInput(size_t index) const;
  GraphValue &editInput(size_t index) { return inputs[index]; }
  Value floatInput(size_t index) const;
  /// An input with at least `rank` axes.
  Value inputOfRank(size_t index, int64_t rank) const;
  llvm::SmallVector<Value> allInputs() const;
  llvm::ArrayRef<Value> sequenceInput(size_t index) const;

  /// The elements of an input that must be known at compile time.
  nn::Shape knownIntegers(size_t index) const;
  int64_t knownInteger(size_t index) const;
  llvm::SmallVector<float> knownReals(size_t index) const;
  double knownScalar(size_t index) const;
  /// A list that older opsets give as an attribute, and newer ones as an input.
  std::optional<nn::Shape> integersFrom(const char *attribute, size_t index) const;

  bool has(const char *name) const { return find(name) != nullptr; }
  int64_t integer(const char *name, std::optional<int64_t> fallback = std::nullopt) const;
  float real(const char *name, float fallback) const;
  std::string text(const char *name, const char *fallback) const;
  std::vector<std::string> texts(const char *name) const;
  std::optional<nn::Shape> integers(const char *name) const;
  llvm::SmallVector<float> reals(const char *name) const;
  /// Null if the attribute is absent.
  Value tensor(const char *name) const;
  /// An attribute that names an ONNX element type.
  mlir::Type elementType(const char *name) const;

  /// Imports another op in this node's place, by its newest rules, with these attributes alone.
  using Attribute = std::pair<const char *, std::variant<int64_t, float, const char *>>;
  Value call(const char *op, llvm::ArrayRef<Value> operands,
             llvm::ArrayRef<Attribute> attributes = {}) const;

private:
  const onnx::AttributeProto *find(const char *name) const;
  const onnx::AttributeProto *find(const char *name, int type) const;

  const OnnxFile &file;
  const onnx::NodeProto &proto;
  std::vector<GraphValue> inputs;
};

/// Makes a negative axis positive, and checks that it is one of `rank`.
int64_t resolveAxis(int64_t axis, int64_t rank);
/// Likewise for a list, which may not repeat an axis.
nn::Shape resolveAxes(nn::Shape axes, int64_t rank);
nn::Shape commonShape(llvm::ArrayRef<int64_t> lhs, llvm::ArrayRef<int64_t> rhs);
/// Returns `shape` if a tensor can have it.
nn::Shape checkedShape(nn::Shape shape);

/// A tensor that is part of the program, as those inside functions and branches are.
mlir::Value inlineTensor(nn::Builder &b, const Array &array);

struct Handler {
  std::function<mlir::Value(Node &)> import;
  /// The forms of the op that are refused, for the manual.
  const char *limits = "";
};

/// Handlers by op and by the first opset that they serve. Each serves until the next takes over. An
/// op of another domain goes by `DOMAIN.OP`.
class HandlerTable {
public:
  static const HandlerTable &get();

  void add(const char *op, int64_t sinceOpset, std::function<mlir::Value(Node &)> import,
           const char *limits = "") {
    byOp[op][sinceOpset] = {std::move(import), limits};
  }
  const Handler *find(const std::string &op, int64_t opset) const;

  std::map<std::string, std::map<int64_t, Handler>> byOp;
};

void addElementwiseHandlers(HandlerTable &table);
void addTypeHandlers(HandlerTable &table);
void addIntegerHandlers(HandlerTable &table);
void addSequenceHandlers(HandlerTable &table);
void addFusedAttentionHandlers(HandlerTable &table);
void addFusedLayerHandlers(HandlerTable &table);
void addShapeHandlers(HandlerTable &table);
void addIndexingHandlers(HandlerTable &table);
void addReductionHandlers(HandlerTable &table);
void addTrigonometricHandlers(HandlerTable &table);
void addEinsumHandlers(HandlerTable &table);
void addDetHandlers(HandlerTable &table);
void addScatterHandlers(HandlerTable &table);
void addTopKHandlers(HandlerTable &table);
void addPoolingHandlers(HandlerTable &table);
void addGridSampleHandlers(HandlerTable &table);
void addRecurrentHandlers(HandlerTable &table);
void addLayerHandlers(HandlerTable &table);
void addResizeHandlers(HandlerTable &table);
void addTrainingHandlers(HandlerTable &table);
void addRandomHandlers(HandlerTable &table);
void addExpertHandlers(HandlerTable &table);
void addSelectionHandlers(HandlerTable &table);
void addFourierHandlers(HandlerTable &table);
void addSamplingHandlers(HandlerTable &table);
void addCtcHandlers(HandlerTable &table);
void addGpipeHandlers(HandlerTable &table);

} // namespace gpipe
