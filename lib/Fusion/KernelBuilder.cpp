#include "Fusion/KernelBuilder.h"

#include "Routines/ScalarOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace gpipe {
namespace {

using nn::sizeOf;

/// Joins the names of the ops that say most about a kernel, for profiles and generated code.
std::string nameKernel(const OpCluster &cluster) {
  constexpr size_t kMostWords = 3;
  llvm::SetVector<StringRef> words;
  for (Operation *op : cluster.ops)
    TypeSwitch<Operation *>(op)
        .Case<nn::UnaryOp, nn::ReduceOp>(
            [&](auto op) { words.insert(stringifyEnum(op.getKind())); })
        .Case<nn::PadOp, nn::PartialSumsOp, nn::AccumulateOp, nn::TotalOp, nn::AssignOp>(
            [&](auto op) { words.insert(op->getName().stripDialect()); });
  if (words.empty())
    words.insert("elementwise");
  return "fused_" + llvm::join(words.getArrayRef().take_back(kMostWords), "_");
}

class KernelBuilder {
public:
  explicit KernelBuilder(const OpCluster &cluster)
      : cluster(cluster), members(cluster.ops.begin(), cluster.ops.end()),
        b(UnknownLoc::get(cluster.ops.front()->getContext()), cluster.ops.front()->getContext()),
        space(cluster.space.shape()) {
    if (cluster.space.size() == cluster.rowLength)
      space.insert(space.begin(), 1);
    int rowRank = 0;
    while (nn::product(ArrayRef(space).take_back(rowRank)) < cluster.rowLength)
      ++rowRank;
    auto kernel = b.create<pipe::KernelOp>(nameKernel(cluster), space, rowRank);
    built.routine = kernel.getOperation();
    body = b.createBlock(&kernel.getBodyRegion());
  }

  BuiltRoutine build() && {
    for (Operation *op : cluster.ops)
      emit(op);
    return std::move(built);
  }

private:
  void emit(Operation *op) {
    auto read = [&](Value operand) {
      return readThrough(operand, layoutOf(operand), domainOf(op));
    };
    if (auto assign = dyn_cast<nn::AssignOp>(op)) {
      // Every old value is read before any new one is written.
      for (auto [weight, value] :
           llvm::zip(assign.getWeights(), llvm::map_to_vector(assign.getValues(), read)))
        b.create<pipe::StoreOp>(value, inputBuffer(weight), wholeOf(weight));
      return;
    }
    Value tensor = op->getResult(0), scalar;
    if (nn::addsInPlace(op)) {
      Value term = read(op->getOperand(0)), sum = resultBuffer(tensor);
      Value before = b.create<pipe::LoadOp>(sum, wholeOf(tensor), Value());
      b.create<pipe::StoreOp>(b.create<arith::AddFOp>(before, term), sum, wholeOf(tensor));
      return;
    }
    if (isa<nn::PartialSumsOp>(op)) {
      Layout columns(0, {{domainOf(op) / cluster.columns, 0}, {cluster.columns, 1}});
      Value term = read(op->getOperand(0));
      b.create<pipe::StoreOp>(term, resultBuffer(tensor), accessOf(columns, domainOf(op)),
                              /*sums=*/true);
      return;
    }
    if (auto pad = dyn_cast<nn::PadOp>(op))
      scalar = readPadded(pad);
    else if (auto reduce = dyn_cast<nn::ReduceOp>(op))
      scalar = reduceRow(reduce, read(reduce.getInput()));
    else
      scalar = buildScalarOp(b, op, llvm::map_to_vector(op->getOperands(), read));
    scalars[tensor] = scalar;
    if (llvm::any_of(nn::readersOf(tensor),
                     [&](OpOperand *x) { return !members.contains(x->getOwner()); }))
      b.create<pipe::StoreOp>(scalar, resultBuffer(tensor), wholeOf(tensor));
  }

  Value reduceRow(nn::ReduceOp reduce, Value element) {
    return cluster.rowLength == 1 ? element : b.create<pipe::ReduceOp>(reduce.getKind(), element);
  }

  /// The index map of `layout`, which covers `domain` points: the whole space, or one a row.
  pipe::AccessAttr accessOf(const Layout &layout, int64_t domain) {
    return pipe::AccessAttr::get(
        b.getContext(), layout.offset,
        layout.repeatEach(cluster.space.size() / domain).stridesOver(space));
  }

  pipe::AccessAttr wholeOf(Value tensor) {
    return accessOf(Layout::contiguous(sizeOf(tensor)), sizeOf(tensor));
  }

  Value readThrough(Value view, const Layout &layout, int64_t domain, Value guard = {}) {
    Value tensor = nn::viewedTensor(view);
    if (Value computed = scalars.lookup(tensor))
      return computed;
    Type element = nn::elementOf(tensor);
    pipe::AccessAttr access = accessOf(layout, domain);
    std::tuple<Value, Attribute, Value> key{tensor, access, guard};
    Value scalar = reads.lookup(key);
    if (scalar)
      return scalar;
    if (nn::uniformValue(tensor)) {
      auto constant = cast<DenseElementsAttr>(tensor.getDefiningOp<nn::ConstantOp>().getValue());
      scalar = buildConstant(b, element, nn::toNumbers(constant).front());
    } else if (tensor.getDefiningOp<nn::IotaOp>()) {
      scalar = b.create<pipe::IndexOp>(element, access);
    } else if (isRepeatedInKernels(tensor.getDefiningOp())) {
      auto operands = llvm::map_to_vector(tensor.getDefiningOp()->getOperands(),
                                          [&](Value x) { return readThrough(x, layoutOf(x), 1); });
      scalar = buildScalarOp(b, tensor.getDefiningOp(), operands);
    } else {
      return reads[key] = b.create<pipe::LoadOp>(inputBuffer(tensor), access, guard);
    }
    if (guard)
      scalar = b.create<arith::SelectOp>(guard, scalar, buildConstant(b, element, {}));
    return reads[key] = scalar;
  }

  Value readPadded(nn::PadOp pad) {
    PaddedRead read = describePad(pad).value();
    Type index = b.getIntegerType(llvm::isInt<32>(sizeOf(pad)) ? 32 : 64);
    Value inside;
    for (const PaddedRead::Bound &bound : read.bounds) {
      // Unsigned, so that one comparison checks both ends.
      Layout fromFirst(-bound.first, bound.position.runs);
      Value position = b.create<pipe::IndexOp>(index, accessOf(fromFirst, sizeOf(pad)));
      Value holds = b.create<arith::CmpIOp>(arith::CmpIPredicate::ult, position,
                                            buildConstant(b, index, {bound.end - bound.first}));
      inside = inside ? b.create<arith::AndIOp>(inside, holds) : holds;
    }
    return readThrough(pad.getInput(), read.layout, sizeOf(pad), inside);
  }

  Value insertBuffer(size_t position, Value tensor) {
    return body->insertArgument(position, MemRefType::get(sizeOf(tensor), nn::storageOf(tensor)),
                                b.getLoc());
  }

  Value inputBuffer(Value tensor) {
    size_t position = llvm::find(built.inputs, tensor) - built.inputs.begin();
    if (position < built.inputs.size())
      return body->getArgument(position);
    built.inputs.push_back(tensor);
    return insertBuffer(position, tensor);
  }

  Value resultBuffer(Value tensor) {
    built.results.push_back(tensor);
    return insertBuffer(body->getNumArguments(), tensor);
  }

  const OpCluster &cluster;
  DenseSet<Operation *> members;
  ImplicitLocOpBuilder b;
  nn::Shape space;
  Block *body = nullptr;
  BuiltRoutine built;
  DenseMap<Value, Value> scalars;
  DenseMap<std::tuple<Value, Attribute, Value>, Value> reads;
};

} // namespace

BuiltRoutine buildKernel(const OpCluster &cluster) { return KernelBuilder(cluster).build(); }

} // namespace gpipe
