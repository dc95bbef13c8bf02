// Prints fused kernels as CUDA C++.

#include "Codegen/Cuda/Expressions.h"
#include "Codegen/RowPasses.h"
#include "gpipe/Codegen/Emitters.h"
#include "nn/Numbers.h"

#include "mlir/Support/IndentedOstream.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace gpipe {
namespace {

constexpr int64_t kBlockThreads = 256, kWarpThreads = 32;

/// A thread takes a row alone if neighbouring rows lie side by side in memory, so that loads
/// coalesce. Otherwise a warp shares it, or a block if it is long.
int64_t threadsForRow(pipe::KernelOp kernel) {
  constexpr int64_t kShortRow = 8, kLongRow = 1024;
  int64_t length = nn::product(kernel.getRowSpace());
  if (length <= kShortRow || readsAcrossRows(kernel))
    return 1;
  return length <= kLongRow ? kWarpThreads : kBlockThreads;
}

int64_t blocksOf(pipe::KernelOp kernel) {
  return llvm::divideCeilSigned(nn::product(kernel.getParallelSpace()) * threadsForRow(kernel),
                                kBlockThreads);
}

/// 32 bits where every index fits, since a GPU emulates 64-bit arithmetic.
StringRef indexTypeOf(pipe::KernelOp kernel) {
  int64_t largest = nn::product(kernel.getSpace()) + kBlockThreads;
  for (Operation &op : *kernel.getBody())
    if (pipe::AccessAttr access = pipe::accessOf(&op)) {
      int64_t reach = std::abs(access.getOffset());
      for (auto [size, stride] : llvm::zip(kernel.getSpace(), access.getStrides()))
        reach += size * std::abs(stride);
      largest = std::max(largest, reach);
    }
  return llvm::isInt<32>(largest) ? "int" : "int64_t";
}

class KernelPrinter {
public:
  KernelPrinter(pipe::KernelOp kernel, raw_indented_ostream &os)
      : kernel(kernel), os(os), rowThreads(threadsForRow(kernel)), indexType(indexTypeOf(kernel)) {
    for (BlockArgument buffer : kernel.getBody()->getArguments())
      names[buffer] = formatv("b{0}", buffer.getArgNumber());
    for (auto [number, op] : llvm::enumerate(*kernel.getBody()))
      for (Value result : op.getResults())
        names[result] = formatv("v{0}", number);
  }

  LogicalResult print() {
    printSignature();
    os.indent();
    printPosition();
    for (const RowPass &pass : planRowPasses(kernel))
      if (failed(printOps(pass.once, /*oncePerRow=*/true)) || failed(printLoop(pass.each)))
        return failure();
    os.unindent() << "}\n\n";
    return success();
  }

private:
  void printSignature() {
    os << formatv("__global__ void __launch_bounds__({0}) {1}(", kBlockThreads,
                  kernel.getSymName());
    llvm::interleave(
        kernel.getBody()->getArguments(), os,
        [&](BlockArgument buffer) {
          bool written = llvm::any_of(buffer.getUsers(), llvm::IsaPred<pipe::StoreOp>);
          os << formatv("\n    {0}{1} *__restrict__ {2}", written ? "" : "const ",
                        cudaType(cast<MemRefType>(buffer.getType()).getElementType()),
                        names[buffer]);
        },
        ",");
    os << ") {\n";
  }

  void printPosition() {
    int64_t rows = nn::product(kernel.getParallelSpace());
    std::string within =
        rowThreads == 1 ? "threadIdx.x" : formatv("threadIdx.x / {0}", rowThreads).str();
    os << formatv("const {0} item = {0}(blockIdx.x) * {1} + {2};\n", indexType,
                  kBlockThreads / rowThreads, within);
    // Threads that share a row leave together, so no shuffle or barrier misses one.
    if (rows * rowThreads % kBlockThreads != 0)
      os << formatv("if (item >= {0})\n  return;\n", rows);
    if (rowThreads > 1)
      os << formatv("const int lane = threadIdx.x % {0};\n", rowThreads);
    printCoordinates("item", kernel.getParallelSpace(), 0);
  }

  void printCoordinates(StringRef linear, ArrayRef<int64_t> sizes, size_t firstAxis) {
    for (auto [axis, size] : llvm::enumerate(sizes)) {
      os << formatv("[[maybe_unused]] const {0} i{1} = {2}", indexType, firstAxis + axis, linear);
      if (int64_t inner = nn::product(sizes.drop_front(axis + 1)); inner > 1)
        os << " / " << inner;
      if (axis > 0)
        os << " % " << size;
      os << ";\n";
    }
  }

  LogicalResult printLoop(ArrayRef<Operation *> ops) {
    if (ops.empty())
      return success();
    SmallVector<pipe::ReduceOp> reductions;
    for (Operation *op : ops)
      if (auto reduce = dyn_cast<pipe::ReduceOp>(op))
        reductions.push_back(reduce);
    for (pipe::ReduceOp reduce : reductions) {
      auto identity = nn::toAttribute(RankedTensorType::get({}, reduce.getType()),
                                      nn::identityOf(reduce.getKind(), reduce.getType()));
      os << formatv("{0} {1} = {2};\n", cudaType(reduce.getType()), names[reduce],
                    cudaLiteral(cast<TypedAttr>(identity.getSplatValue<Attribute>())));
    }
    os << formatv("for ({0} r = {1}; r < {2}; r += {3}) {{\n", indexType,
                  rowThreads > 1 ? "lane" : "0", nn::product(kernel.getRowSpace()), rowThreads);
    os.indent();
    printCoordinates("r", kernel.getRowSpace(), kernel.getParallelSpace().size());
    if (failed(printOps(ops, /*oncePerRow=*/false)))
      return failure();
    os.unindent() << "}\n";
    if (rowThreads > 1)
      for (pipe::ReduceOp reduce : reductions)
        os << formatv("{0} = reduceRow<{1}, {2}, {3}>({0});\n", names[reduce], rowThreads,
                      cudaType(reduce.getType()), combinerOf(reduce));
    return success();
  }

  LogicalResult printOps(ArrayRef<Operation *> ops, bool oncePerRow) {
    for (Operation *op : ops) {
      if (auto store = dyn_cast<pipe::StoreOp>(op)) {
        os << (oncePerRow && rowThreads > 1 ? "if (lane == 0)\n  " : "")
           << formatv("{0} = {1};\n", element(store), names[store.getValue()]);
      } else if (auto reduce = dyn_cast<pipe::ReduceOp>(op)) {
        os << formatv("{0} = {1}({0}, {2});\n", names[reduce], combinerOf(reduce),
                      names[reduce.getInput()]);
      } else if (std::optional<std::string> value = expressionOf(op)) {
        os << formatv("const {0} {1} = {2};\n", cudaType(op->getResult(0).getType()),
                      names[op->getResult(0)], *value);
      } else {
        return op->emitOpError("has no CUDA form");
      }
    }
    return success();
  }

  std::optional<std::string> expressionOf(Operation *op) {
    if (auto index = dyn_cast<pipe::IndexOp>(op))
      return offsetOf(index.getAccess());
    if (auto load = dyn_cast<pipe::LoadOp>(op))
      return load.getGuard() ? formatv("{0} ? {1} : 0", names[load.getGuard()], element(load)).str()
                             : element(load);
    return cudaExpression(
        op, llvm::map_to_vector(op->getOperands(), [&](Value x) { return names[x]; }));
  }

  template <typename Op>
  std::string element(Op op) {
    return formatv("{0}[{1}]", names[op.getBuffer()], offsetOf(op.getAccess()));
  }

  static std::string offsetOf(pipe::AccessAttr access) {
    SmallVector<std::string> terms;
    for (auto [axis, stride] : llvm::enumerate(access.getStrides()))
      if (stride != 0)
        terms.push_back(stride == 1 ? formatv("i{0}", axis).str()
                                    : formatv("i{0} * {1}", axis, stride).str());
    if (access.getOffset() != 0 || terms.empty())
      terms.push_back(std::to_string(access.getOffset()));
    return llvm::join(terms, " + ");
  }

  static StringRef combinerOf(pipe::ReduceOp reduce) {
    if (reduce.getKind() == nn::Reduction::Sum)
      return "sum";
    return reduce.getKind() == nn::Reduction::Max ? "maximum" : "minimum";
  }

  pipe::KernelOp kernel;
  raw_indented_ostream &os;
  int64_t rowThreads;
  StringRef indexType;
  DenseMap<Value, std::string> names;
};

} // namespace

LogicalResult emitCuda(ModuleOp module, raw_ostream &stream) {
  if (auto models = module.getOps<nn::ModelOp>(); !models.empty())
    return (*models.begin()).emitOpError("has no kernels yet; run --nn-fuse first");
  raw_indented_ostream os(stream);
  os << "// Generated by gpipe.\n\n#include \"gpipe/kernels.cuh\"\n\nnamespace gpipe::cuda {\n\n";
  for (auto kernel : module.getOps<pipe::KernelOp>())
    if (failed(KernelPrinter(kernel, os).print()))
      return failure();

  os << "const Kernel &generatedKernel(int index) {\n  static const Kernel kernels[] = {\n";
  for (auto kernel : module.getOps<pipe::KernelOp>())
    os << formatv("      {{GPIPE_ENTRY({0}), {1}, {2}, {3}},\n", kernel.getSymName(),
                  kernel.getBody()->getNumArguments(), blocksOf(kernel), kBlockThreads);
  os << "      {}};\n  return kernels[index];\n}\n\n} // namespace gpipe::cuda\n";
  return success();
}

} // namespace gpipe
