// ONNX's RNN, GRU and LSTM, as loops. One tall GEMM applies the input weights to every step.

#include "Import/Node.h"
#include "Import/Ops/Compositions.h"
#include "Import/Ops/ElementwiseOps.h"
#include "nn/Loops.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::Predicate;
using nn::Shape;
using nn::shapeOf;
using nn::UnaryKind;

enum Input : uint8_t { kX, kWeights, kRecurrence, kBias, kLengths, kInitialState, kPeepholes = 7 };

using Activation = std::function<Value(Value)>;

/// Reads the named activations in turn. Each takes the next alpha and beta only if it has a use for
/// them.
class ActivationReader {
public:
  explicit ActivationReader(Node &node)
      : b(node.b), alphas(llvm::reverse(node.reals("activation_alpha"))),
        betas(llvm::reverse(node.reals("activation_beta"))) {}

  Activation read(StringRef name) {
    auto is = [&](StringRef known) { return name.equals_insensitive(known); };
    for (auto [known, kind] : {std::pair{"Sigmoid", UnaryKind::Sigmoid},
                               {"Tanh", UnaryKind::Tanh},
                               {"Relu", UnaryKind::Relu}})
      if (is(known))
        return [&b = b, kind](Value x) { return b.unary(kind, x); };
    if (is("Softplus"))
      return [&b = b](Value x) { return softplus(b, x); };
    if (is("Softsign"))
      return [&b = b](Value x) { return b.div(x, b.add(b.unary(UnaryKind::Abs, x), 1)); };
    if (is("Elu"))
      return [&b = b, alpha = take(alphas, 1)](Value x) { return elu(b, x, alpha); };
    if (is("LeakyRelu"))
      return [&b = b, alpha = take(alphas, 0.01F)](Value x) {
        return leakyRelu(b, x, b.fullLike(x, alpha));
      };
    if (is("ThresholdedRelu"))
      return [&b = b, alpha = take(alphas, 1)](Value x) {
        return b.keepIf(b.compare(Predicate::Gt, x, alpha), x);
      };
    if (is("HardSigmoid"))
      return [&b = b, alpha = take(alphas, 0.2F), beta = take(betas, 0.5F)](Value x) {
        return hardSigmoid(b, x, alpha, beta);
      };
    if (is("Affine"))
      return [&b = b, alpha = take(alphas, 1), beta = take(betas, 0)](Value x) {
        return b.add(b.mul(x, alpha), beta);
      };
    if (is("ScaledTanh"))
      return [&b = b, alpha = take(alphas, 1), beta = take(betas, 1)](Value x) {
        return b.mul(b.unary(UnaryKind::Tanh, b.mul(x, beta)), alpha);
      };
    throw Error("activation ", quote(name), " is unknown");
  }

private:
  static float take(SmallVector<float> &stack, float fallback) {
    return stack.empty() ? fallback : stack.pop_back_val();
  }

  nn::Builder &b;
  SmallVector<float> alphas, betas;
};

/// The hidden state, then an LSTM's cell. Each is [samples, hidden].
using State = SmallVector<Value, 2>;

/// The weights of one direction, and the formulas of one step. `input` is that step's product with
/// the input weights, plus their bias.
struct Cell {
  State rnn(Value input, const State &state) const {
    return {activate(0, b.add(input, recur(state[0], 0, 1)))};
  }

  State gru(Value input, const State &state) const {
    bool resetsLast = node.integer("linear_before_reset", 0) != 0;
    Value recurred = recur(state[0], 0, resetsLast ? 3 : 2);
    auto open = [&](int64_t index) {
      Value direct = gates(input, index);
      return activate(0, b.add(direct, gates(recurred, index)));
    };
    Value update = open(0), reset = open(1);
    Value past =
        resetsLast ? b.mul(reset, gates(recurred, 2)) : recur(b.mul(reset, state[0]), 2, 1);
    Value candidate = activate(1, b.add(gates(input, 2), past));
    return {b.add(candidate, b.mul(update, b.sub(state[0], candidate)))};
  }

  State lstm(Value input, const State &state) const {
    enum Gate : uint8_t { kIn, kOut, kForget, kCandidate };
    Value all = b.add(input, recur(state[0], 0, 4));
    auto open = [&](Gate gate, Value cell) {
      Value sum = gates(all, gate);
      return activate(0, peepholes ? b.add(sum, b.mul(gates(peepholes, gate), cell)) : sum);
    };
    Value in = open(kIn, state[1]);
    Value forget = node.integer("input_forget", 0) != 0 ? b.sub(1, in) : open(kForget, state[1]);
    Value kept = b.mul(forget, state[1]);
    Value cell = b.add(kept, b.mul(in, activate(1, gates(all, kCandidate))));
    Value out = open(kOut, cell);
    return {b.mul(out, activations[2](cell)), cell};
  }

  /// The columns of `count` neighbouring gates.
  Value gates(Value x, int64_t first, int64_t count = 1) const {
    return b.slice(x, nn::rankOf(x) - 1, first * hidden, count * hidden);
  }

  Value recur(Value state, int64_t first, int64_t count) const {
    Value gemm = b.matmul(state, gates(recurrence, first, count));
    return recurrenceBias ? b.add(gemm, gates(recurrenceBias, first, count)) : gemm;
  }

  Value activate(size_t which, Value x) const {
    if (node.has("clip")) {
      Value bound = b.fullLike(x, node.real("clip", 0));
      x = clamp(b, x, b.unary(UnaryKind::Neg, bound), bound);
    }
    return activations[which](x);
  }

  Node &node;
  nn::Builder &b;
  int64_t hidden;
  ArrayRef<Activation> activations;
  Value recurrence, recurrenceBias, peepholes;
};

struct CellKind {
  State (Cell::*step)(Value, const State &) const;
  int64_t gates;
  size_t states;
  std::vector<std::string> defaultActivations;
};

class RecurrentLayer {
public:
  RecurrentLayer(Node &node, const CellKind &kind)
      : node(node), b(node.b), kind(kind), samplesFirst(node.integer("layout", 0) != 0),
        direction(node.text("direction", "forward")),
        directions(direction == "bidirectional" ? 2 : 1) {
    if (!llvm::is_contained({"forward", "reverse", "bidirectional"}, direction))
      throw Error("direction ", quote(direction), " is unknown");
    x = node.floatInput(kX);
    if (nn::rankOf(x) != 3)
      throw Error("its input has shape ", formatShape(shapeOf(x)), ", and needs three axes");
    x = swapLayout(x);
    length = shapeOf(x)[0];
    samples = shapeOf(x)[1];
    hidden = node.integer("hidden_size", shapeOf(node.inputOfRank(kRecurrence, 3)).back());
    if (length < 1)
      throw Error("it has no steps");
    if (hidden < 1 || !llvm::isInt<32>(hidden))
      throw Error("hidden_size ", hidden, " is out of range");
    readActivations();
  }

  Value build() {
    SmallVector<Value> sequences;
    SmallVector<State, 2> finals(kind.states);
    for (int64_t index = 0; index < directions; ++index) {
      State state = initialState(index);
      sequences.push_back(run(index, state));
      for (auto [all, last] : llvm::zip(finals, state))
        all.push_back(insertAxis(b, last, 0));
    }
    for (auto [output, all] : llvm::zip(llvm::drop_begin(node.outputs), finals))
      output.tensor = swapLayout(b.concat(all, 0));
    Value y = b.concat(sequences, 1);
    return samplesFirst ? b.moveAxis(y, 2, 0) : y;
  }

private:
  Value swapLayout(Value tensor) { return samplesFirst ? b.moveAxis(tensor, 0, 1) : tensor; }

  void readActivations() {
    std::vector<std::string> names = node.texts("activations");
    size_t needed = kind.defaultActivations.size() * directions;
    if (names.empty())
      while (names.size() < needed)
        llvm::append_range(names, kind.defaultActivations);
    if (names.size() < needed)
      throw Error("it needs ", needed, " activations");
    ActivationReader reader(node);
    for (const std::string &name : names)
      activations.push_back(reader.read(name));
  }

  Value shapedInput(size_t input, ArrayRef<int64_t> shape) const {
    if (shapeOf(node.input(input)) != shape)
      throw Error("input ", input, " has shape ", formatShape(shapeOf(node.input(input))),
                  " instead of ", formatShape(shape));
    return node.input(input);
  }

  /// One direction's part of an input, which has `shape` for each.
  Value partOf(size_t input, int64_t index, Shape shape) {
    shape.insert(shape.begin(), directions);
    return dropAxis(b, b.slice(shapedInput(input, shape), 0, index, 1), 0);
  }

  State initialState(int64_t index) {
    Shape shape{directions, samples, hidden};
    if (samplesFirst)
      std::swap(shape[0], shape[1]);
    State state;
    for (size_t input = kInitialState; state.size() < kind.states; ++input) {
      Value all =
          node.hasInput(input) ? shapedInput(input, shape) : b.full(shape, nn::elementOf(x), 0);
      state.push_back(dropAxis(b, b.slice(swapLayout(all), 0, index, 1), 0));
    }
    return state;
  }

  /// Advances `state` over the sequence, and returns each step's as [steps, 1, samples, hidden].
  Value run(int64_t index, State &state) {
    int64_t width = kind.gates * hidden, features = shapeOf(x).back();
    size_t perDirection = kind.defaultActivations.size();
    Cell cell{node, b, hidden, ArrayRef(activations).slice(index * perDirection, perDirection)};
    cell.recurrence = b.swapLastAxes(partOf(kRecurrence, index, {width, hidden}));
    if (node.hasInput(kPeepholes))
      cell.peepholes = partOf(kPeepholes, index, {3 * hidden});
    Value weights = b.swapLastAxes(partOf(kWeights, index, {width, features}));
    Value projected = b.matmul(b.reshape(x, {length * samples, features}), weights);
    if (node.hasInput(kBias)) {
      Value biases = partOf(kBias, index, {2 * width});
      projected = b.add(projected, b.slice(biases, 0, 0, width));
      cell.recurrenceBias = b.slice(biases, 0, width, width);
    }
    auto loop = nn::LoopAttr::get(b.builder.getContext(), nn::unusedLoopNumber(*x.getParentBlock()),
                                  length, 1, direction == "reverse" || index == 1, 0, 0);
    Value input = nn::entryOf(b, b.reshape(projected, {length, samples, width}), loop);
    for (Value &carry : state)
      carry = b.create<nn::CarryOp>(carry.getType(), carry, cell.gates(input, 0), loop);
    State next = (cell.*kind.step)(input, state);

    // Past its length, a sample keeps its state and puts out zeros.
    Value running;
    if (node.hasInput(kLengths)) {
      Value lengths = b.reshape(asIndices(b, shapedInput(kLengths, samples)), {1, samples, 1});
      running =
          b.compare(Predicate::Lt, b.positions({length, 1, 1}, 0, nn::elementOf(lengths)), lengths);
      Value now = nn::entryOf(b, running, loop);
      for (auto [after, before] : llvm::zip(next, state))
        after = b.select(now, after, before);
    }
    Value outputs = nn::stackEntries(b, next.front(), loop);
    for (auto [carry, after] : llvm::zip(state, next))
      carry = b.create<nn::AdvanceOp>(carry.getType(), carry, after, loop);
    return insertAxis(b, running ? b.keepIf(running, outputs) : outputs, 1);
  }

  Node &node;
  nn::Builder &b;
  const CellKind &kind;
  bool samplesFirst;
  std::string direction;
  int64_t directions, length, samples, hidden;
  /// [steps, samples, features], whatever the layout.
  Value x;
  std::vector<Activation> activations;
};

} // namespace

void addRecurrentHandlers(HandlerTable &table) {
  for (const auto &[op, kind] : std::initializer_list<std::pair<const char *, CellKind>>{
           {"RNN", {&Cell::rnn, 1, 1, {"Tanh"}}},
           {"GRU", {&Cell::gru, 3, 1, {"Sigmoid", "Tanh"}}},
           {"LSTM", {&Cell::lstm, 4, 2, {"Sigmoid", "Tanh", "Tanh"}}}})
    table.add(op, 7, [kind](Node &n) { return RecurrentLayer(n, kind).build(); });
}

} // namespace gpipe
