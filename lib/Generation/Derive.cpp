// Works back from each attention, and from the logits, and computes what they read for a step's
// rows.

#include "Batching/Rebatch.h"
#include "Generation/Decoder.h"
#include "Import/Ops/Compositions.h"
#include "Lengths/OpsOnRows.h"
#include "Lengths/PackedRows.h"
#include "PassErrors.h"
#include "Passes.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
#define GEN_PASS_DEF_DERIVEGENERATIONPASS
#include "gpipe/Passes.h.inc"

namespace {

class StepDeriver {
public:
  StepDeriver(ModelOp model, const DeriveGenerationPassOptions &options)
      : model(model), decoder(model), slots(options.slots) {
    if (options.cacheTokens > 0 && options.cacheTokens < decoder.length)
      throw Error("--cache-tokens must hold one request's context of ", decoder.length, " tokens");
    mlir::Builder b(model);
    // Each slot may decode in a step, which should leave room for a prompt.
    auto rows = static_cast<int64_t>(llvm::alignTo(
        std::min(std::max(options.rows, 2 * slots), slots * decoder.length), kRowQuantum));
    // A single row would leave the routines no loop to cut.
    for (int64_t capacity : {rows, std::max<int64_t>(slots, 2)})
      packings.push_back(PackingAttr::get(b.getContext(), decoder.length, capacity, 0, 0, 0,
                                          /*exact=*/true, false, false, 1, b.getArrayAttr({}),
                                          b.getArrayAttr({})));
    int64_t pages = std::min(pagesFor(std::max(options.cacheTokens, decoder.length)),
                             slots * pagesFor(decoder.length));
    generation = GenerationAttr::get(b.getContext(), decoder.length, slots, pages,
                                     decoder.tokens.getNameAttr());
  }

  void run() {
    for (Operation &op : *model.getBody())
      successors[&op] = op.getNextNode();
    // In the model's order, so that the recursion is only one layer deep.
    for (AttentionOp attention : llvm::to_vector(model.getOps<AttentionOp>()))
      if (decoder.followsTokens(attention.getResult()))
        cache(attention);
    Value logits = decoder.logits.getValue();
    int64_t words = shapeOf(logits).back(), rows = capacityOf(kSampledRows);
    Value sampled = rowsOf(logits, {{0, words, decoder.length}}, kSampledRows);
    nn::Builder b(decoder.logits);
    b.location = logits.getLoc();
    Value tokens = b.make<SampleOp>(
        RankedTensorType::get(rows, b.builder.getI64Type()), b.reshape(sampled, {rows, words}),
        input(concat(names::kRowDraws, kSampledRows), {rows, kDrawWords}, 32));
    b.create<OutputOp>(StringRef(names::kNewTokens), tokens, b.builder.getI64IntegerAttr(0));
    decoder.logits.erase();
    eraseDeadOps(*model.getBody());
    kPackings.set(model, b.builder.getArrayAttr({packings[kAllRows], packings[kSampledRows]}));
    kGeneration.set(model, generation);
  }

private:
  int64_t capacityOf(int packing) const { return packings[packing].getCapacity(); }

  InputOp input(std::string_view name, ArrayRef<int64_t> shape, int bits) {
    InputOp &known = inputs[name];
    auto b = OpBuilder::atBlockBegin(model.getBody());
    if (!known)
      known = b.create<InputOp>(
          b.getUnknownLoc(), RankedTensorType::get(shape, b.getIntegerType(bits)),
          InputSource::Packing, StringRef(name), b.getI64IntegerAttr(0), IntegerAttr());
    return known;
  }
  InputOp rowInput(std::string_view kind, int packing) {
    return input(concat(kind, packing), capacityOf(packing), 64);
  }

  /// Rows are made out of the model's order, so each needs its own `PackedRows`.
  PackedRows packedRows(int packing) const { return {model, packing, packings[packing]}; }

  [[noreturn]] static void refuseMixing(Operation *op) {
    throw Error("--generate needs a model whose positions meet only in causal attention, shifts "
                "and convolutions, and  ",
                describe(op), " mixes them in another way");
  }

  /// For what all rows of a step share.
  void checkIsShared(Value value, Operation *reader) const {
    if (decoder.followsTokens(value))
      refuseMixing(viewedTensor(value).getDefiningOp() == decoder.tokens
                       ? reader
                       : viewedTensor(value).getDefiningOp());
    if (InputOp other = decoder.otherInputOf(value))
      throw Error("--generate takes further inputs only as the keys of cross-attention, and ",
                  describe(reader), " reads ", quote(other.getName()),
                  " in another way; fix it with --constant, or leave it out of the model");
  }

  /// Null unless `op` makes each position from one position of its operands.
  Value repeat(nn::Builder &b, Operation *op, TokenRead read, int packing) {
    std::optional<SmallVector<TokenRead>> reads = readsOfTokens(op, read.strides, 1);
    if (auto gemm = dyn_cast<MatmulOp>(op); gemm && !reads)
      return multiplyColumns(b, gemm, read, packing);
    if (!reads)
      return {};
    for (TokenRead &own : *reads)
      own.shift += read.shift;

    llvm::SaveAndRestore blamed(lastMove, movesPositions(*reads, read) ? op : lastMove);
    if (auto conv = dyn_cast<ConvOp>(op))
      return convolve(b, conv, reads->front(), packing);

    SmallVector<Value> rows;
    for (auto [operand, own] : llvm::zip_equal(op->getOperands(), *reads)) {
      if (!own.strides.isAbsent()) {
        rows.push_back(rowsOf(operand, own, packing));
        continue;
      }
      checkIsShared(operand, op);
      rows.push_back(isa<GatherOp, MatmulOp, RoutedMatmulOp>(op)
                         ? Value()
                         : packedRows(packing).pack(b, operand, {}, 0));
    }
    if (auto gemm = dyn_cast<MatmulOp>(op))
      return multiplyRows(b, gemm, rows);
    if (auto gemm = dyn_cast<RoutedMatmulOp>(op))
      return routeRows(b, gemm, rows);
    if (auto gather = dyn_cast<GatherOp>(op))
      return gatherRows(b, gather, rows);
    if (isa<SliceOp>(op) || !movesPositions(*reads, read))
      return repeatOnRows(b, op, read.strides, 1, rows);
    PackedRows own = packedRows(packing);
    return joinAlongPositions(b, op, read.strides, 1, own, rows, *reads);
  }

  static bool movesPositions(ArrayRef<TokenRead> reads, TokenRead result) {
    return llvm::any_of(reads, [&](TokenRead own) {
      return own.shift != result.shift || own.reach > 0 ||
             own.strides.length != result.strides.length;
    });
  }

  /// As a sum over its taps.
  Value convolve(nn::Builder &b, ConvOp conv, TokenRead read, int packing) {
    checkIsShared(conv.getFilter(), conv);
    ArrayRef<int64_t> filter = shapeOf(conv.getFilter());
    int64_t rows = capacityOf(packing), groups = conv.getGroupsAttr().getInt();
    bool isDepthwise = groups == filter[0] && filter[2] == 1;
    if (groups > 1 && !isDepthwise)
      return {};
    Value sum;
    for (int64_t tap = 0; tap < filter[1];
         ++tap, read.shift += conv.getWindow().getDilations()[0]) {
      Value x = b.reshape(rowsOf(conv.getInput(), {read.strides, read.shift}, packing),
                          {rows, groups * filter[2]});
      x = packedRows(packing).keepWithin(b, x, read.shift, read.strides.length);
      Value weights =
          b.swapLastAxes(b.reshape(b.slice(conv.getFilter(), 1, tap, 1), {filter[0], filter[2]}));
      Value term = isDepthwise ? b.mul(x, weights) : b.matmul(x, weights);
      sum = sum ? b.add(sum, term) : term;
    }
    return sum;
  }

  /// For each of all rows, what its request had in `rows` so many positions earlier. That is
  /// attention to one key, so it needs no other kind of cache.
  Value lookBack(nn::Builder &b, Value rows, int64_t distance) {
    if (!isFloat(rows)) {
      // Two floats hold 46 bits.
      Type real = b.builder.getF32Type(), wide = b.builder.getI64Type();
      Value whole = b.cast(rows, wide), unit = b.fullLike(whole, 0x1p22), high = b.div(whole, unit);
      auto earlier = [&](Value part) {
        return b.cast(lookBack(b, b.cast(part, real), distance), wide);
      };
      Value low = earlier(b.sub(whole, b.mul(high, unit)));
      return b.cast(b.add(b.mul(earlier(high), unit), low), elementOf(rows));
    }
    int64_t count = capacityOf(kAllRows), width = sizeOf(rows) / count,
            depth = std::min(width, kDeepestCachedHead);
    while (width % depth != 0)
      --depth;
    Value zeros = b.full({1, count, width / depth, 1}, elementOf(rows), 0);
    auto scores = ScoresAttr::get(b.builder.getContext(), 1, decoder.length, decoder.length,
                                  b.builder.getF32FloatAttr(1), distance, -distance, nullptr,
                                  /*safe=*/true, false, 0, false, nullptr);
    return b.reshape(attend(b, {zeros, zeros, b.reshape(rows, {1, count, width / depth, depth})},
                            {}, scores, false),
                     shapeOf(rows));
  }

  /// `tables` are the bias, the mask and the segments.
  Value attend(nn::Builder &b, std::array<Value, 3> heads, std::array<Value, 3> tables,
               ScoresAttr scores, bool isCross) {
    Shape shape(shapeOf(heads[0]));
    shape.back() = shapeOf(heads[2]).back();
    Value pages = isCross ? input(names::kEncodedSlot, 1, 32)
                          : input(names::kPageTable, {slots, pagesFor(decoder.length)}, 32);
    return b.make<CachedAttentionOp>(
        typeOf(heads[0]).clone(shape), heads[0], heads[1], heads[2], tables[0], tables[1],
        tables[2], rowInput(names::kRowSlots, kAllRows), rowInput(names::kRowPositions, kAllRows),
        pages, Value(), scores, isCross);
  }

  /// A rotary embedding's angles are a product with a column for each position.
  Value multiplyColumns(nn::Builder &b, MatmulOp gemm, TokenRead read, int packing) {
    ArrayRef<int64_t> lhs = shapeOf(gemm.getLhs());
    if (read.strides.position != 1 || shapeOf(gemm).back() != read.strides.length ||
        product(lhs.drop_back(2)) != 1)
      return {};
    checkIsShared(gemm.getLhs(), gemm);
    return b.matmul(
        b.reshape(rowsOf(gemm.getRhs(), read, packing), {capacityOf(packing), lhs.back()}),
        b.swapLastAxes(b.reshape(gemm.getLhs(), lhs.take_back(2))));
  }

  Value tokensOfRows(nn::Builder &b) {
    InputOp tokens = rowInput(names::kRowTokens, kAllRows);
    tokens.setEntriesAttr(decoder.tokens.getEntriesAttr());
    tokens.setLookupAttr(decoder.tokens.getLookupAttr());
    return b.cast(tokens, elementOf(decoder.tokens));
  }

  Value makeRows(nn::Builder &b, Value value, TokenRead read, int packing) {
    Operation *op = value.getDefiningOp();
    // A tensor of another length is a slice or a padding of one whose positions are the tokens'.
    bool isShifted =
        decoder.followsTokens(value) && read.shift != 0 && read.strides.length == decoder.length;
    if (isShifted && read.shift > 0)
      throw Error("--generate needs a causal model, and ", describe(lastMove),
                  " lets a position see later ones");
    if (packing == kSampledRows && decoder.followsTokens(value) &&
        (isShifted || op == decoder.tokens ||
         (!isView(op) && known.contains(keyOf(value, read, kAllRows)))))
      return packedRows(kAllRows).lookUp(b, rowsOf(value, read, kAllRows),
                                         rowInput(names::kRowSources, kSampledRows));
    if (isShifted) {
      Value rows = rowsOf(value, {read.strides}, kAllRows);
      return lookBack(b, rows, -read.shift);
    }
    if (op == decoder.tokens)
      return tokensOfRows(b);
    if (Value rows = value == op->getResult(0) ? repeat(b, op, read, packing) : nullptr)
      return rows;
    if (decoder.followsTokens(value))
      refuseMixing(op);
    checkIsShared(value, *value.user_begin());
    return packedRows(packing).pack(b, value, read.strides, read.shift);
  }

  using Key = std::tuple<Value, int64_t, int64_t, int>;
  static Key keyOf(Value value, TokenRead read, int packing) {
    return {value, read.strides.position, read.shift, packing};
  }

  /// For each row of a packing, what `value` has at that row's position.
  Value rowsOf(Value value, TokenRead read, int packing) {
    if (Value rows = known.lookup(keyOf(value, read, packing)))
      return rows;
    // Launches then come in the model's order, by which the step follows the other programs' cuts.
    nn::Builder b(value.getDefiningOp());
    b.builder.setInsertionPoint(successors.at(value.getDefiningOp()));
    Value rows = b.reshape(makeRows(b, value, read, packing),
                           packedShape(value, read.strides, 1, capacityOf(packing)));
    return known[keyOf(value, read, packing)] = rows;
  }

  void checkCanCache(AttentionOp attention, bool isCross) const {
    ScoresAttr scores = attention.getScores();
    if (!isCross && scores.getAhead() > 0)
      throw Error("--generate needs a causal model, and the attention at ", describe(attention),
                  " lets a position see later ones");
    if (scores.getSamples() != 1 || scores.getDropout() || scores.getQueries() != decoder.length ||
        (!isCross && scores.getKeys() != decoder.length))
      refuseMixing(attention);
    if (int64_t depth = std::max(shapeOf(attention.getKey())[3], shapeOf(attention.getValue())[3]);
        depth > kDeepestCachedHead)
      throw Error("--generate takes heads of at most ", kDeepestCachedHead,
                  " elements, and those at ", describe(attention), " have ", depth);
    for (Value table : {Value(attention.getBias()), Value(attention.getSegments())})
      if (table)
        checkIsShared(table, attention);
  }

  void cache(AttentionOp attention) {
    Value mask = attention.getMask();
    bool isCross = !decoder.followsTokens(attention.getKey()) &&
                   !decoder.followsTokens(attention.getValue()) &&
                   !(mask && decoder.followsTokens(mask));
    checkCanCache(attention, isCross);
    nn::Builder b(attention);
    b.builder.setInsertionPoint(successors.at(attention));
    int64_t rows = capacityOf(kAllRows), heads = shapeOf(attention.getQuery())[2];
    auto headsOf = [&](Value whole) {
      return b.reshape(rowsOf(whole, {samplesFirst(whole)}, kAllRows),
                       {1, rows, shapeOf(whole)[2], shapeOf(whole)[3]});
    };
    Value query = headsOf(attention.getQuery());
    Value key = isCross ? attention.getKey() : headsOf(attention.getKey());
    Value value = isCross ? attention.getValue() : headsOf(attention.getValue());
    // Only the mask's first row counts, since no key outside the structure is read.
    if (mask && isCross)
      mask = b.transpose(b.slice(mask, 1, 0, 1), {0, 3, 2, 1});
    else if (mask)
      mask = b.reshape(b.slice(rowsOf(mask, {{0, 1, decoder.length}}, kAllRows), 2, 0, 1),
                       {1, rows, heads, 1});
    Value whole = attention.getResult();
    Value result =
        attend(b, {query, key, value}, {attention.getBias(), mask, attention.getSegments()},
               attention.getScores(), isCross);
    known[keyOf(whole, {samplesFirst(whole)}, kAllRows)] =
        b.reshape(result, packedShape(whole, samplesFirst(whole), 1, rows));
  }

  ModelOp model;
  Decoder decoder;
  int64_t slots;
  SmallVector<PackingAttr, 2> packings;
  GenerationAttr generation;
  llvm::StringMap<InputOp> inputs;
  DenseMap<Key, Value> known;
  /// Of each of the model's own ops. What stands for one goes before that.
  DenseMap<Operation *, Operation *> successors;
  /// The innermost op that moves positions, among those whose operands are being made.
  Operation *lastMove = nullptr;
};

/// A step can look back along the positions only by shifts.
void expandScans(ModelOp model) {
  for (ScanOp scan : llvm::to_vector(model.getOps<ScanOp>())) {
    nn::Builder b(scan);
    scan.replaceAllUsesWith(scanByShifts(b, BinaryKind::Add, scan.getInput(), rankOf(scan) - 1,
                                         /*reverse=*/false, b.full({}, elementOf(scan), 0)));
    scan.erase();
  }
}

struct DeriveGeneration : impl::DeriveGenerationPassBase<DeriveGeneration> {
  using Base::Base;

  void runOnOperation() override {
    ModelOp model = getOperation();
    if (model.getSymName() != StringRef(names::kGenerate) || kGeneration.isOn(model))
      return markAllAnalysesPreserved();
    auto derive = [&] {
      if (model.getMicroBatchSize() != 1 || slots < 1 || rows < 1)
        throw Error(
            "generation is derived from one sample, for a positive number of slots and rows");
      expandScans(model);
      StepDeriver(model, {slots, rows, cacheTokens}).run();
    };
    if (failed(diagnoseErrors(model, derive)))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
