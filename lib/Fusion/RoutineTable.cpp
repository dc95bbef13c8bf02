#include "Fusion/RoutineTable.h"

#include "Fusion/LibraryCalls.h"

using namespace mlir;

namespace gpipe {
namespace {

int64_t bytesMoved(Value value) { return nn::sizeOf(value) * nn::bytesOf(nn::storageOf(value)); }

BuiltRoutine buildLibraryCall(const OpCluster &cluster) {
  Operation *op = cluster.ops.front();
  DescribedCall call = describeLibraryCall(op, /*accumulates=*/cluster.ops.size() > 1);
  BuiltRoutine built;
  built.results = cluster.ops.back()->getResults();
  for (Value operand : op->getOperands())
    built.inputs.push_back(nn::viewedTensor(operand));

  int64_t bytes = 0;
  for (Value result : built.results)
    bytes += bytesMoved(result) * (cluster.ops.size() > 1 ? 2 : 1);
  for (Value operand : op->getOperands())
    bytes += std::min(bytesMoved(operand), bytesMoved(nn::viewedTensor(operand)));
  // A lookup touches only the entries that it names.
  if (isa<nn::GatherOp, nn::ScatterAddOp>(op))
    bytes = 2 * bytesMoved(isa<nn::GatherOp>(op) ? op->getResult(0) : op->getOperand(0));

  OpBuilder builder(op->getContext());
  built.routine =
      builder
          .create<pipe::LibraryOp>(
              builder.getUnknownLoc(), pipe::nameOf(pipe::functionOf(call.parameters)),
              std::visit([](Attribute x) { return x; }, call.parameters), call.flops, bytes)
          .getOperation();
  return built;
}

} // namespace

BuiltRoutine buildRoutine(const OpCluster &cluster) {
  return nn::isLibraryCall(cluster.ops.front()) ? buildLibraryCall(cluster) : buildKernel(cluster);
}

StringAttr RoutineTable::intern(OwningOpRef<Operation *> routine, FunctionType buffers) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  routine->print(stream, OpPrintingFlags().useLocalScope().assumeVerified());
  stream << buffers;
  auto [entry, isNew] = names.try_emplace(text);
  if (isNew) {
    StringRef stem = SymbolTable::getSymbolName(*routine);
    entry->second = builder.getStringAttr(stem + "_" + Twine(names.size() - 1));
    SymbolTable::setSymbolName(*routine, entry->second);
    builder.insert(routine.release());
  }
  return entry->second;
}

pipe::LaunchOp RoutineTable::launch(OpBuilder &b, Location location, nn::Phase phase,
                                    BuiltRoutine built, function_ref<Value(Value)> bufferOf) {
  auto inputs = llvm::map_to_vector(built.inputs, bufferOf);
  auto results =
      llvm::map_to_vector(built.results, [](Value x) -> Type { return nn::storedTypeOf(x); });
  SmallVector<int> writes;
  if (auto kernel = dyn_cast<pipe::KernelOp>(*built.routine))
    writes = llvm::filter_to_vector(llvm::seq<int>(inputs.size()),
                                    [&](int input) { return pipe::writesBuffer(kernel, input); });
  Operation *last = built.results.empty() ? nullptr : built.results.back().getDefiningOp();
  auto loop = dyn_cast<pipe::LoopOp>(*built.routine);
  bool accumulates = loop ? loop.getAccumulates() : nn::addsInPlace(last);
  StringAttr routine =
      intern(std::move(built.routine), b.getFunctionType(ValueRange(inputs).getTypes(), results));
  auto launch =
      b.create<pipe::LaunchOp>(location, results, phase, routine, inputs, accumulates, nullptr);
  if (auto accumulate = dyn_cast_if_present<nn::AccumulateOp>(last))
    launch.setGradientOfAttr(accumulate.getGradientOfAttr());
  if (nn::HoldingAttr holding = last ? nn::kHolding.of(last) : nullptr)
    nn::kHolding.set(launch, holding);
  if (!writes.empty())
    launch.setWrites(writes);
  return launch;
}

} // namespace gpipe
