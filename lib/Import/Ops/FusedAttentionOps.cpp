// ONNX Runtime's attention ops, spelt out so that `--nn-recognize-attention` finds them again.
// Tensors of heads are [samples, heads, positions, depth].

#include "Import/Node.h"

#include <cmath>

using namespace mlir;

namespace gpipe {
namespace {

using nn::Predicate;
using nn::rankOf;
using nn::Shape;
using nn::shapeOf;

constexpr std::array<int64_t, 4> kSwapHeads{0, 2, 1, 3};

Value inputOfRanks(Node &node, size_t index, std::initializer_list<int64_t> ranks) {
  if (!llvm::is_contained(ranks, rankOf(node.input(index))))
    throw Error("input ", index, " cannot have shape ", formatShape(shapeOf(node.input(index))));
  return node.input(index);
}

/// From [samples, positions, heads * depth] to [samples, positions, heads, depth].
Value separateHeads(nn::Builder &b, Value x, int64_t heads) {
  ArrayRef<int64_t> shape = shapeOf(x);
  if (heads < 1 || shape[2] % heads != 0)
    throw Error("cannot divide ", shape[2], " features into ", heads, " heads");
  return b.reshape(x, {shape[0], shape[1], heads, shape[2] / heads});
}

Value toHeads(nn::Builder &b, Value x, int64_t heads) {
  return b.transpose(separateHeads(b, x, heads), kSwapHeads);
}

Value fromHeads(nn::Builder &b, Value x) {
  ArrayRef<int64_t> shape = shapeOf(x);
  return b.reshape(b.transpose(x, kSwapHeads), {shape[0], shape[2], shape[1] * shape[3]});
}

//===--- Rotary embeddings ---===//

struct Rotation {
  /// `positions` is [samples or 1, positions], and the tables are [any position, pairs].
  Rotation(Node &node, Value positions, size_t firstTable, bool interleaved)
      : b(node.b), interleaved(interleaved) {
    for (auto [index, table] : {std::pair{firstTable, &cos}, {firstTable + 1, &sin}}) {
      Value rows = node.call("Gather", {inputOfRanks(node, index, {2}), positions});
      Shape shape(shapeOf(rows));
      *table = b.reshape(pair(rows, rows), {shape[0], shape[1], 1, 2 * shape[2]});
    }
  }

  /// `x` is [samples, positions, heads, depth]. Features beyond the tables' pairs stay as they are.
  Value apply(Value x) const {
    int64_t width = shapeOf(cos).back(), half = width / 2, depth = shapeOf(x).back();
    Value first = b.slice(x, 3, 0, half, interleaved ? 2 : 1);
    Value second = b.slice(x, 3, interleaved ? 1 : half, half, interleaved ? 2 : 1);
    Value turned = b.mul(pair(b.unary(nn::UnaryKind::Neg, second), first), sin);
    Value rotated = b.add(b.mul(b.slice(x, 3, 0, width), cos), turned);
    return width == depth ? rotated : b.concat({rotated, b.slice(x, 3, width, depth - width)}, 3);
  }

private:
  Value pair(Value first, Value second) const {
    Shape columns(shapeOf(first)), joined(columns);
    if (!interleaved)
      return b.concat({first, second}, rankOf(first) - 1);
    columns.push_back(1);
    joined.back() *= 2;
    return b.reshape(
        b.concat({b.reshape(first, columns), b.reshape(second, columns)}, rankOf(first)), joined);
  }

  nn::Builder &b;
  bool interleaved;
  Value cos, sin;
};

/// Input `index`: all positions, or only the first. Without it they count from 0.
Value positionsFrom(Node &node, size_t index, int64_t length) {
  Value counted = node.b.positions({1, length}, 1, node.b.builder.getI64Type());
  if (!node.hasInput(index))
    return counted;
  Value given = node.b.cast(inputOfRanks(node, index, {0, 1, 2}), nn::elementOf(counted));
  return rankOf(given) == 2 && shapeOf(given)[1] == length
             ? given
             : node.b.add(counted, node.b.reshape(given, {1, 1}));
}

Value rotaryEmbedding(Node &node) {
  nn::Builder &b = node.b;
  if (node.integer("is_packed_batching", 0) != 0)
    throw Error("packed batches are not supported");
  Value x = inputOfRanks(node, 0, {3, 4});
  int64_t width = 2 * shapeOf(inputOfRanks(node, 2, {2})).back();
  int64_t heads = node.integer("num_heads", 0), rotated = node.integer("rotary_embedding_dim", 0);
  if (width == 0 || (rotated != 0 && rotated != width))
    throw Error("its tables do not have a column for each pair of rotated features");
  Value rows = rankOf(x) == 4 ? b.transpose(x, kSwapHeads)
                              : separateHeads(b, x, heads > 0 ? heads : shapeOf(x)[2] / width);
  Rotation rotation(node, positionsFrom(node, 1, shapeOf(rows)[1]), 2,
                    node.integer("interleaved", 0) != 0);
  rows = rotation.apply(rows);
  return rankOf(x) == 4 ? b.transpose(rows, kSwapHeads) : b.reshape(rows, shapeOf(x));
}

//===--- Attention ---===//

struct Attention {
  Node &node;
  Value query, key, value;
  /// Added to the scores.
  SmallVector<Value> masks;

  int64_t queries() const { return shapeOf(query)[2]; }
  int64_t keys() const { return shapeOf(key)[2]; }

  void prependPast(Value pastKey, Value pastValue) {
    if (nn::sizeOf(pastKey) == 0)
      return;
    key = node.b.concat({pastKey, key}, 2);
    value = node.b.concat({pastValue, value}, 2);
  }

  void hideUnless(Value visible, double penalty) {
    nn::Builder &b = node.b;
    masks.push_back(b.select(visible, b.full({}, b.builder.getF32Type(), 0),
                             b.full({}, b.builder.getF32Type(), penalty)));
  }

  /// The queries are the last of the keys. Each sees `window` keys up to itself, or all if that is
  /// 0.
  void hideFuture(int64_t window = 0) {
    nn::Builder &b = node.b;
    Shape shape{1, 1, queries(), keys()};
    Value own = b.add(b.positions(shape, 2, b.builder.getI32Type()),
                      static_cast<double>(keys() - queries()));
    Value other = b.positions(shape, 3, b.builder.getI32Type());
    Value visible = b.compare(Predicate::Le, other, own);
    if (window > 0 && window < keys())
      visible = b.binary(nn::BinaryKind::And, visible,
                         b.compare(Predicate::Lt, b.sub(own, other), static_cast<double>(window)));
    hideUnless(visible, -INFINITY);
  }

  /// Input `index` has each sample's end and perhaps then its start, or is 0 at what is hidden.
  void hidePadding(size_t index) {
    nn::Builder &b = node.b;
    Value mask = inputOfRanks(node, index, {1, 2, 3}), visible;
    int64_t samples = shapeOf(query)[0];
    if (rankOf(mask) > 1) {
      int64_t rows = rankOf(mask) == 3 ? shapeOf(mask)[1] : 1;
      visible = b.reshape(b.compare(Predicate::Gt, mask, 0),
                          {shapeOf(mask)[0], 1, rows, shapeOf(mask).back()});
    } else if (nn::sizeOf(mask) == samples || nn::sizeOf(mask) == 2 * samples) {
      Value position = b.positions({1, 1, 1, keys()}, 3, nn::elementOf(mask));
      auto bound = [&](int64_t first) {
        return b.reshape(b.slice(mask, 0, first, samples), {samples, 1, 1, 1});
      };
      visible = b.compare(Predicate::Lt, position, bound(0));
      if (nn::sizeOf(mask) > samples)
        visible = b.binary(nn::BinaryKind::And, visible,
                           b.compare(Predicate::Ge, position, bound(samples)));
    } else {
      throw Error("a mask of shape ", formatShape(shapeOf(mask)), " is not supported");
    }
    hideUnless(visible, node.real("mask_filter_value", -10000));
  }

  /// `sink`, if given, is a score for each head that takes weight and has no value.
  Value compute(Value sink = {}) const {
    nn::Builder &b = node.b;
    double scale = node.real("scale", 0), cap = node.real("softcap", 0);
    Value scores = b.mul(b.matmul(query, b.swapLastAxes(forEachQueryHead(key))),
                         scale != 0 ? scale : 1 / std::sqrt(shapeOf(query)[3]));
    if (cap > 0)
      scores = b.mul(b.unary(nn::UnaryKind::Tanh, b.mul(scores, 1 / cap)), cap);
    for (Value mask : masks)
      scores = b.add(scores, b.broadcast(mask, shapeOf(scores)));
    if (sink) {
      Shape column(shapeOf(scores));
      column.back() = 1;
      scores =
          b.concat({scores, b.broadcast(b.reshape(sink, {nn::sizeOf(sink), 1, 1}), column)}, 3);
    }
    Value weights = b.slice(b.make<nn::SoftmaxOp>(scores), 3, 0, keys());
    return fromHeads(b, b.matmul(weights, forEachQueryHead(value)));
  }

  void givePresent() const {
    for (auto [output, tensor] : llvm::zip(llvm::drop_begin(node.outputs), std::array{key, value}))
      output.tensor = tensor;
  }

private:
  Value forEachQueryHead(Value x) const {
    ArrayRef<int64_t> shape = shapeOf(x);
    int64_t heads = shapeOf(query)[1];
    if (shape[1] == heads)
      return x;
    if (shape[1] == 0 || heads % shape[1] != 0)
      throw Error("cannot share ", shape[1], " key heads among ", heads, " query heads");
    Value single = node.b.reshape(x, {shape[0], shape[1], 1, shape[2], shape[3]});
    return node.b.reshape(
        node.b.broadcast(single, {shape[0], shape[1], heads / shape[1], shape[2], shape[3]}),
        {shape[0], heads, shape[2], shape[3]});
  }
};

/// Splits the last axis.
std::array<Value, 3> splitInThree(nn::Builder &b, Value x, ArrayRef<int64_t> sizes) {
  int64_t axis = rankOf(x) - 1, total = shapeOf(x).back();
  if (sizes.size() != 3 ||
      llvm::any_of(sizes, [&](int64_t size) { return size < 1 || size > total; }) ||
      sizes[0] + sizes[1] + sizes[2] != total)
    throw Error("cannot split ", total, " features into ", formatShape(sizes));
  return {b.slice(x, axis, 0, sizes[0]), b.slice(x, axis, sizes[0], sizes[1]),
          b.slice(x, axis, sizes[0] + sizes[1], sizes[2])};
}

int64_t headsOf(Node &node, const char *attribute) {
  int64_t heads = node.integer(attribute);
  if (heads < 1 || !llvm::isInt<24>(heads))
    throw Error(attribute, " cannot be ", heads);
  return heads;
}

/// Padding comes after the tokens, where the causal mask hides it from them.
Value groupQueryAttention(Node &node) {
  nn::Builder &b = node.b;
  if (node.hasInput(3) && nn::sizeOf(node.input(3)) > 0)
    throw Error("its past must be empty");
  if (node.integer("causal", 1) == 0)
    throw Error("it must be causal");
  if (llvm::any_of(llvm::seq<size_t>(12, 16), [&](size_t index) { return node.hasInput(index); }))
    throw Error("a quantised cache, and norms of queries and keys, are not supported");
  int64_t heads = headsOf(node, "num_heads"), keyHeads = headsOf(node, "kv_num_heads");
  Value first = inputOfRanks(node, 0, {3});
  int64_t depth = shapeOf(first)[2] / (heads + 2 * keyHeads);
  auto parts = node.hasInput(1)
                   ? std::array{first, inputOfRanks(node, 1, {3}), inputOfRanks(node, 2, {3})}
                   : splitInThree(b, first, {heads * depth, keyHeads * depth, keyHeads * depth});
  Value query = separateHeads(b, parts[0], heads), key = separateHeads(b, parts[1], keyHeads);
  if (node.integer("do_rotary", 0) != 0) {
    // In a prompt, ONNX Runtime reads only the first position, and counts on from there.
    Value positions = b.positions({1, shapeOf(query)[1]}, 1, b.builder.getI64Type());
    if (node.hasInput(9))
      positions =
          b.add(positions,
                b.slice(b.cast(inputOfRanks(node, 9, {2}), nn::elementOf(positions)), 1, 0, 1));
    Rotation rotation(node, positions, 7, node.integer("rotary_interleaved", 0) != 0);
    query = rotation.apply(query);
    key = rotation.apply(key);
  }
  Attention attention{node, b.transpose(query, kSwapHeads), b.transpose(key, kSwapHeads),
                      toHeads(b, parts[2], keyHeads)};
  attention.hideFuture(node.integer("local_window_size", -1));
  if (node.hasInput(10))
    attention.masks.push_back(node.floatInput(10));
  attention.givePresent();
  if (node.hasInput(11))
    return attention.compute(node.floatInput(11));
  return attention.compute(
      node.integer("smooth_softmax", 0) == 1 ? b.full({1}, nn::elementOf(query), 0) : Value());
}

/// `padding` and `bias` are the numbers of the inputs that mask the scores.
Value finish(Attention &attention, size_t padding, size_t bias) {
  Node &node = attention.node;
  if (node.integer("unidirectional", 0) != 0)
    attention.hideFuture();
  if (node.hasInput(padding))
    attention.hidePadding(padding);
  if (node.hasInput(bias))
    attention.masks.push_back(node.floatInput(bias));
  return attention.compute();
}

Value multiHeadAttention(Node &node) {
  nn::Builder &b = node.b;
  if (node.hasInput(8) || node.hasInput(9))
    throw Error("a past that shares its buffer with the present is not supported");
  int64_t heads = headsOf(node, "num_heads");
  std::array parts{inputOfRanks(node, 0, {3}), inputOfRanks(node, 1, {3, 4}),
                   inputOfRanks(node, 2, {3, 4})};
  auto widthOf = [&](Value x) { return shapeOf(x).back() * (rankOf(x) == 4 ? heads : 1); };
  std::array<Value, 3> biases{};
  if (node.hasInput(3))
    biases = splitInThree(b, inputOfRanks(node, 3, {1}), llvm::map_to_vector(parts, widthOf));
  // Keys and values that are in heads already have had their bias.
  for (auto [part, bias] : llvm::zip(parts, biases))
    if (rankOf(part) == 3)
      part = toHeads(b, bias ? b.add(part, bias) : part, heads);

  Attention attention{node, parts[0], parts[1], parts[2]};
  if (node.hasInput(6))
    attention.prependPast(inputOfRanks(node, 6, {4}), inputOfRanks(node, 7, {4}));
  attention.givePresent();
  return finish(attention, /*padding=*/4, /*bias=*/5);
}

/// With the projection of its input.
Value selfAttention(Node &node) {
  nn::Builder &b = node.b;
  if (node.integer("do_rotary", 0) != 0 || node.integer("past_present_share_buffer", 0) != 0)
    throw Error("rotary embeddings and a shared buffer for the past are not supported");
  int64_t heads = headsOf(node, "num_heads");
  Value all = node.call("MatMul", {inputOfRanks(node, 0, {3}), inputOfRanks(node, 1, {2})});
  if (node.hasInput(2))
    all = b.add(all, inputOfRanks(node, 2, {1}));
  auto parts = splitInThree(
      b, all, node.integers("qkv_hidden_sizes").value_or(Shape(3, shapeOf(all)[2] / 3)));
  Attention attention{node, toHeads(b, parts[0], heads), toHeads(b, parts[1], heads),
                      toHeads(b, parts[2], heads)};

  // The past and the present have the keys and the values on a first axis.
  if (node.hasInput(4)) {
    Value past = inputOfRanks(node, 4, {5});
    auto half = [&](int64_t which) {
      return b.reshape(b.slice(past, 0, which, 1), shapeOf(past).drop_front());
    };
    attention.prependPast(half(0), half(1));
  }
  if (node.outputs.size() > 1) {
    auto stacked = [&](Value x) { return node.call("Unsqueeze", {x, b.integers(0)}); };
    node.outputs[1].tensor = b.concat({stacked(attention.key), stacked(attention.value)}, 0);
  }
  return finish(attention, /*padding=*/3, /*bias=*/5);
}

} // namespace

void addFusedAttentionHandlers(HandlerTable &table) {
  table.add("com.microsoft.RotaryEmbedding", 1, rotaryEmbedding, "No packed batches");
  table.add("com.microsoft.GroupQueryAttention", 1, groupQueryAttention,
            "Causal, with an empty past; no quantised cache or norms");
  table.add("com.microsoft.MultiHeadAttention", 1, multiHeadAttention,
            "No packed inputs or shared buffers");
  table.add("com.microsoft.Attention", 1, selfAttention, "No rotary embedding or shared buffer");
}

} // namespace gpipe
