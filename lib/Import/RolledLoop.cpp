#include "Import/RolledLoop.h"

#include "Import/Ops/Compositions.h"
#include "nn/Loops.h"

using namespace mlir;

namespace gpipe {
namespace {

using Values = std::vector<GraphValue>;

/// So few steps are faster unrolled, and a cut can go between them.
constexpr int64_t kMostUnrolledSteps = 8;
/// Each looks through the whole model, so a loop without end around one must soon meet the limit on
/// unrolling.
constexpr int64_t kMostLoops = 512;

auto opsAfter(Operation *last) {
  return llvm::make_range(std::next(last->getIterator()), last->getBlock()->end());
}

bool haveSameTypes(ArrayRef<GraphValue> carried, ArrayRef<GraphValue> results) {
  return llvm::all_of(results,
                      [](const GraphValue &x) { return x.tensor && nn::sizeOf(x.tensor) > 0; }) &&
         llvm::all_of(llvm::zip(carried, results), [](auto pair) {
           auto [before, after] = pair;
           return before.tensor.getType() == after.tensor.getType() &&
                  before.mayWrap == after.mayWrap;
         });
}

/// A body takes its entry of a tensor with the step's number. As a lookup, its gradient would be as
/// large as the tensor in every step.
void stepThroughLookups(Operation *last, Value number, nn::LoopAttr loop) {
  nn::Loops loops(*last->getBlock());
  for (Operation &op : opsAfter(last)) {
    auto gather = dyn_cast<nn::GatherOp>(op);
    if (!gather || loops.of(gather.getTable()) || nn::sizeOf(gather.getIndices()) != 1 ||
        nn::viewedTensor(gather.getIndices()) != nn::viewedTensor(number) ||
        nn::shapeOf(gather.getTable())[gather.getAxis()] < loop.getLength())
      continue;
    nn::Builder b(gather);
    Value entries = b.moveAxis(gather.getTable(), gather.getAxisAttr().getInt(), 0);
    Value entry = nn::entryOf(b, b.slice(entries, 0, 0, loop.getLength()), loop);
    gather.replaceAllUsesWith(b.reshape(entry, nn::shapeOf(gather)));
  }
}

} // namespace

std::optional<Values> rollLoop(nn::Builder &b, int64_t steps, ArrayRef<GraphValue> carried,
                               ArrayRef<GraphValue> sequences, LoopBody body) try {
  auto hasElements = [](const GraphValue &x) { return x.tensor && nn::sizeOf(x.tensor) > 0; };
  if (steps <= kMostUnrolledSteps || !llvm::all_of(carried, hasElements) ||
      !llvm::all_of(sequences, hasElements))
    return std::nullopt;
  Block &block = *b.builder.getInsertionBlock();
  int64_t loopNumber = nn::unusedLoopNumber(block);
  if (loopNumber >= kMostLoops)
    return std::nullopt;
  Operation *last = &block.back();
  // After as many steps as there are carries, each has read all that it ever will.
  Values entries(sequences), witnesses(carried);
  for (GraphValue &entry : entries)
    entry.tensor = dropAxis(b, b.slice(entry.tensor, 0, 0, 1), 0);
  for (size_t step = 0; step < std::max<size_t>(carried.size(), 1); ++step) {
    witnesses = body(ArrayRef(witnesses).take_front(carried.size()), entries);
    if (!haveSameTypes(carried, witnesses))
      return std::nullopt;
  }
  if (llvm::any_of(opsAfter(last), [](Operation &op) {
        return nn::dependsOnMode(&op) || isa<nn::LoopEdge, nn::CustomGradientOp>(op);
      }))
    return std::nullopt;

  last = &block.back();
  auto loop = nn::LoopAttr::get(b.builder.getContext(), loopNumber, steps, 1, false, 0, 0);
  Values carries(carried);
  for (auto [carry, witness] : llvm::zip(carries, witnesses))
    carry.tensor =
        b.create<nn::CarryOp>(carry.tensor.getType(), carry.tensor, witness.tensor, loop);
  for (auto [entry, sequence] : llvm::zip_equal(entries, sequences))
    entry.tensor = nn::entryOf(b, sequence.tensor, loop);
  Values results = body(carries, entries);
  if (!haveSameTypes(carried, results))
    return std::nullopt;
  for (auto [number, result] : llvm::enumerate(results))
    result.tensor = number < carries.size()
                        ? b.create<nn::AdvanceOp>(result.tensor.getType(), carries[number].tensor,
                                                  result.tensor, loop)
                        : nn::stackEntries(b, result.tensor, loop);
  for (auto [entry, sequence] : llvm::zip_equal(entries, sequences))
    if (sequence.tensor.getDefiningOp<nn::IotaOp>())
      stepThroughLookups(last, entry.tensor, loop);
  return results;
} catch (const Error &) {
  return std::nullopt; // If the fault is the model's, unrolling meets it too.
}

} // namespace gpipe
