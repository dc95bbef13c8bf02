#include "Passes.h"
#include "nn/Builder.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_RECOMPUTEELEMENTWISEPASS
#include "gpipe/Passes.h.inc"

namespace {

using namespace nn;

/// Longer than any activation function, and short enough to stay cheaper than memory traffic.
constexpr int kLongestChain = 16;

bool isBackward(Operation *op) {
  return phaseOf(op) == Phase::InputGradient || phaseOf(op) == Phase::WeightGradient;
}

bool isReadBackward(Value tensor, function_ref<bool(Operation *)> by) {
  return llvm::any_of(readersOf(tensor), [&](OpOperand *reader) {
    return isBackward(reader->getOwner()) && by(reader->getOwner());
  });
}

class Recomputer {
public:
  /// Notes whether the result of a forward op can be recomputed.
  void classify(Operation *op) {
    Value result = op->getResult(0);
    if (isReadBackward(result, isLibraryCall))
      return; // It has to be in memory anyway.
    Chain chain;
    for (Value operand : op->getOperands()) {
      Value input = viewedTensor(operand);
      if (!isLarge(input, op))
        continue;
      Chain inner = chains.contains(input) ? chains.at(input) : Chain{input, 0};
      if (chain.root && inner.root && chain.root != inner.root)
        return;
      chain = {chain.root ? chain.root : inner.root, std::max(chain.length, inner.length + 1)};
    }
    // A mask is cheaper to keep than the floats that it comes from, unless those are kept too.
    bool costsMemory = chain.root && bytesOf(chain.root) > bytesOf(result) &&
                       !isReadBackward(chain.root, [](Operation *) { return true; });
    if (chain.length <= kLongestChain && !costsMemory)
      chains[result] = chain;
  }

  /// `value` as the op at `b` should read it.
  Value rebuild(nn::Builder &b, Value value) {
    if (!chains.contains(viewedTensor(value)))
      return value;
    std::pair key(value, b.phase);
    if (Value known = copies.lookup(key))
      return known;
    Operation *op = value.getDefiningOp();
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return isView(op) || isLarge(viewedTensor(operand), op) ? rebuild(b, operand) : operand;
    });
    Operation *copy = b.builder.clone(*op);
    copy->setOperands(operands);
    b.tag(copy);
    return copies[key] = copy->getResult(0);
  }

private:
  /// An elementwise function, `length` ops deep, of `root` and of tensors that cost little to keep.
  struct Chain {
    Value root;
    int length = 1;
  };

  static bool isLarge(Value input, Operation *reader) {
    return !isSource(input.getDefiningOp()) && sizeOf(input) >= sizeOf(reader->getResult(0));
  }

  DenseMap<Value, Chain> chains;
  DenseMap<std::pair<Value, Phase>, Value> copies;
};

struct RecomputeElementwise : impl::RecomputeElementwisePassBase<RecomputeElementwise> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    Recomputer recomputer;
    for (Operation &op : body) {
      if (isBackward(&op)) {
        nn::Builder b(&op);
        // What is broadcast costs little to keep.
        for (OpOperand &operand : op.getOpOperands())
          if (sizeOf(viewedTensor(operand.get())) >= sizeOf(operand.get()))
            operand.set(recomputer.rebuild(b, operand.get()));
      } else if (isElementwise(&op) && phaseOf(&op) == Phase::Forward) {
        recomputer.classify(&op);
      }
    }
    eraseDeadOps(body);
  }
};

} // namespace
} // namespace gpipe
