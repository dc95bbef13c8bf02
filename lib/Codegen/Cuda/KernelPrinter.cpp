// The body is printed as sections: what runs once for an item, and what runs at each step along its
// row. A section loads its packs, computes their elements in an unrolled loop, and stores its
// packs.

#include "Codegen/Cuda/KernelPrinter.h"

#include "Codegen/Cuda/Expressions.h"
#include "nn/Numbers.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace gpipe {
namespace {

using Ops = ArrayRef<Operation *>;

/// 32 bits where every index fits, since a GPU emulates 64-bit arithmetic.
StringRef indexTypeOf(pipe::KernelOp kernel) {
  constexpr int64_t kMostOvershoot = 1 << 20;
  int64_t largest = nn::product(kernel.getSpace()) + kMostOvershoot;
  for (Operation &op : *kernel.getBody())
    if (pipe::AccessAttr access = pipe::accessOf(&op)) {
      int64_t reach = std::abs(access.getOffset());
      for (auto [size, stride] : llvm::zip(kernel.getSpace(), access.getStrides()))
        reach += size * std::abs(stride);
      largest = std::max(largest, reach);
    }
  return llvm::isInt<32>(largest) ? "int" : "int64_t";
}

/// At the first element of a pack.
std::string offsetOf(pipe::AccessAttr access) {
  SmallVector<std::string> terms;
  for (auto [axis, stride] : llvm::enumerate(access.getStrides()))
    if (stride != 0)
      terms.push_back(stride == 1 ? formatv("i{0}", axis).str()
                                  : formatv("i{0} * {1}", axis, stride).str());
  if (access.getOffset() != 0 || terms.empty())
    terms.push_back(std::to_string(access.getOffset()));
  return llvm::join(terms, " + ");
}

std::string combinerOf(pipe::ReduceOp reduce) {
  StringRef kind = stringifyEnum(reduce.getKind());
  return reduce.getKind() == nn::Reduction::Sum ? kind.str() : (kind + "imum").str();
}

std::string identityOf(pipe::ReduceOp reduce) {
  auto identity = nn::toAttribute(RankedTensorType::get({}, reduce.getType()),
                                  nn::identityOf(reduce.getKind(), reduce.getType()));
  return cudaLiteral(cast<TypedAttr>(identity.getSplatValue<Attribute>()));
}

bool isNarrow(Type element) { return element.isBF16() || element.isF16(); }

bool isSum(Operation *op) {
  auto store = dyn_cast<pipe::StoreOp>(op);
  return store && store.getSums();
}

bool takesRows(pipe::KernelOp kernel) {
  pipe::BoundAttr bound = pipe::kBound.of(kernel);
  return bound && bound.getCut() == pipe::Cut::Row;
}

class KernelPrinter {
public:
  KernelPrinter(pipe::KernelOp kernel, raw_indented_ostream &os)
      : kernel(kernel), map(kernel), os(os), indexType(indexTypeOf(kernel)),
        rowLength(nn::product(kernel.getRowSpace())), rowEnd(std::to_string(rowLength)) {
    if (map.sumRows == 0)
      rowEnd = liveOf(rowLength);
    for (BlockArgument buffer : kernel.getBody()->getArguments()) {
      names[buffer] = formatv("b{0}", buffer.getArgNumber());
      quick |= isNarrow(cast<MemRefType>(buffer.getType()).getElementType());
    }
    for (Operation &op : *kernel.getBody())
      if (auto constant = dyn_cast<arith::ConstantOp>(op))
        names[constant] = cudaLiteral(constant.getValue());
      else
        numbers.try_emplace(&op, numbers.size());
    chooseCachedLoads();
    for (Operation &op : llvm::reverse(*kernel.getBody()))
      if (isa<arith::ConstantOp>(op) || onlyGuardsPacks(&op))
        spelledInPlace.insert(&op);
  }

  LogicalResult print(KernelForm form) {
    printSignature(form);
    os.indent();
    printPosition();
    if (map.sumRows > 0)
      beginRowsOfSums();
    else if (map.repeats > 1)
      beginRepeats();
    for (Operation *load : cached)
      os << formatv("{0} p{1}[{2}];\n", packOf(storedElementOf(load)), numbers[load], steps());
    for (const RowPass &pass : map.passes)
      if (failed(printSection(pass.once, /*oncePerRow=*/true)) || failed(printSweep(pass.each)))
        return failure();
    if (map.sumRows > 0)
      endRowsOfSums();
    else if (map.repeats > 1)
      os.unindent() << "}\n";
    os.unindent() << "}\n\n";
    return success();
  }

private:
  //===--- Choices ---===//

  auto sums() { return llvm::make_filter_range(kernel.getOps<pipe::StoreOp>(), isSum); }

  int64_t steps() const { return llvm::divideCeilSigned(rowLength, map.rowThreads * map.width); }

  /// How much of a loop runs, if it is the one that the kernel's bound cuts.
  std::string liveOf(int64_t length) const {
    if (!takesRows(kernel))
      return std::to_string(length);
    return formatv("{0}(rows) * {1}", indexType, length / pipe::kBound.of(kernel).getCapacity());
  }

  /// A row that several passes read stays in registers, as far as they go.
  void chooseCachedLoads() {
    constexpr int64_t kMostElements = 32, kMostBytes = 256;
    if (!map.alongRow || steps() * map.width > kMostElements)
      return;
    int64_t bytes = 0;
    for (auto load : kernel.getOps<pipe::LoadOp>()) {
      auto reads = [&](const RowPass &pass) { return llvm::is_contained(pass.each, load); };
      // What all rows share is in the cache anyway.
      bool isShared = llvm::all_of(load.getAccess().getStrides().drop_back(kernel.getRowRank()),
                                   [](int64_t stride) { return stride == 0; });
      if (llvm::count_if(map.passes, reads) < 2 || isShared || !movesPacks(load))
        continue;
      bytes += steps() * map.width * nn::bytesOf(storedElementOf(load));
      if (bytes <= kMostBytes)
        cached.insert(load);
    }
  }

  /// The guard of a pad, if it is the same for all elements of a pack.
  std::optional<std::string> guardOfPack(Value guard) const {
    if (auto both = guard.getDefiningOp<arith::AndIOp>()) {
      auto lhs = guardOfPack(both.getLhs()), rhs = guardOfPack(both.getRhs());
      return lhs && rhs ? std::optional(*lhs + " && " + *rhs) : std::nullopt;
    }
    auto compare = guard.getDefiningOp<arith::CmpIOp>();
    auto position = compare ? compare.getLhs().getDefiningOp<pipe::IndexOp>() : nullptr;
    APInt end;
    if (!position || compare.getPredicate() != arith::CmpIPredicate::ult ||
        !matchPattern(compare.getRhs(), m_ConstantInt(&end)))
      return std::nullopt;
    pipe::AccessAttr access = position.getAccess();
    if (access.getStrides()[map.packedAxis] != 0 &&
        (!map.isPackable(access) || end.urem(map.width) != 0))
      return std::nullopt;
    return formatv("u{0}({1}) < {2}", cudaType(position.getType()), offsetOf(access),
                   end.getZExtValue());
  }

  bool movesPacks(Operation *op) const {
    auto load = dyn_cast<pipe::LoadOp>(op);
    return isa<pipe::LoadOp, pipe::StoreOp>(op) && map.isPackable(pipe::accessOf(op)) &&
           (!load || !load.getGuard() || guardOfPack(load.getGuard()));
  }

  bool isPacked(Operation *op) const {
    return (map.width > 1 && movesPacks(op) && !isSum(op)) || cached.contains(op);
  }

  bool onlyGuardsPacks(Operation *op) const {
    return isa<pipe::IndexOp, arith::CmpIOp, arith::AndIOp>(op) &&
           llvm::all_of(op->getUsers(), [&](Operation *user) {
             return spelledInPlace.contains(user) || (isa<pipe::LoadOp>(user) && isPacked(user));
           });
  }

  //===--- The thread's place ---===//

  /// The grid of partial sums is small, so it must be resident all at once.
  int64_t residentBlocks() {
    constexpr int64_t kThreads = 512, kMostSums = 32, kMostElements = 16;
    int64_t elements = steps() * map.width;
    bool fits =
        elements <= kMostElements &&
        llvm::count_if(*kernel.getBody(), [](Operation &op) { return isSum(&op); }) * elements <=
            kMostSums;
    if (map.sumRows == 0 || !fits)
      return 1;
    // One sum of an elementwise result leaves the registers for twice the blocks.
    constexpr int64_t kResidentGrid = 384;
    bool isLight = !map.alongRow && llvm::hasSingleElement(sums());
    return (isLight && map.blocks() > kResidentGrid ? 2 : 1) * kThreads / map.threads;
  }

  void printSignature(KernelForm form) {
    SmallVector<std::string> parameters;
    if (form == KernelForm::Called)
      parameters.push_back("int block");
    for (BlockArgument buffer : kernel.getBody()->getArguments())
      parameters.push_back(
          formatv("{0}{1} *__restrict__ {2}",
                  pipe::writesBuffer(kernel, buffer.getArgNumber()) ? "" : "const ",
                  cudaType(cast<MemRefType>(buffer.getType()).getElementType()), names[buffer]));
    if (map.parts > 1)
      parameters.push_back("Scratch scratch");
    if (takesRows(kernel))
      parameters.push_back("int64_t rows");
    if (form == KernelForm::Called)
      os << "__device__ __forceinline__ void ";
    else
      os << "__global__ void " << launchBounds(map.threads, residentBlocks()) << " ";
    os << kernel.getSymName() << "(\n    " << llvm::join(parameters, ",\n    ") << ") {\n";
    if (form == KernelForm::Launched)
      os << "  const int block = blockIdx.x;\n";
  }

  void printPosition() {
    std::string tile = "block", within = "threadIdx.x";
    if (map.parts > 1) {
      os << formatv("const int tile = block % {0}, part = block / {0};\n", map.tiles());
      tile = "tile";
    }
    if (map.rowThreads > 1) {
      int64_t divisor = map.alongRow ? map.rowThreads : map.itemsInBlock();
      os << formatv("const int lane = threadIdx.x {0} {1};\n", map.alongRow ? '%' : '/', divisor);
      within += formatv(" {0} {1}", map.alongRow ? '/' : '%', divisor);
    }
    os << formatv("const {0} item = {0}({1}) * {2} + int({3});\n", indexType, tile,
                  map.itemsInBlock(), within);

    std::string first = "item";
    bool isRagged = map.items % map.itemsInBlock() != 0;
    if (isRagged && (map.alongRow || map.rowThreads == 1)) {
      // Threads that share a row leave together, so no shuffle or barrier misses one.
      os << formatv("if (item >= {0})\n  return;\n", map.items);
    } else if (isRagged) {
      // These are needed at the barriers.
      os << formatv("const bool spare = item >= {0};\n", map.items);
      first = "(spare ? 0 : item)";
      hasSpares = true;
    }
    if (map.sumRows > 0 || map.repeats > 1)
      return;
    if (!map.alongRow && map.width > 1)
      first += formatv(" * {0}", map.width);
    printCoordinates(first, kernel.getParallelSpace(), 0);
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

  //===--- Threads that take several rows ---===//

  void beginRepeats() {
    ArrayRef<int64_t> rows = kernel.getSpace().drop_back();
    int64_t packs = kernel.getSpace().back() / map.width;
    printCoordinates(formatv("item % {0} * {1}", packs, map.width).str(), kernel.getSpace().back(),
                     rows.size());
    os << formatv("#pragma unroll\nfor (int next = 0; next < {0}; ++next) {{\n", map.repeats);
    os.indent() << formatv("const {0} row = item / {1} * {2} + next;\n", indexType, packs,
                           map.repeats);
    printCoordinates("row", rows, 0);
  }

  void beginRowsOfSums() {
    ArrayRef<int64_t> columns = kernel.getColumnSpace();
    ArrayRef<int64_t> rows = kernel.getSpace().drop_back(columns.size());
    int64_t packs = map.items / map.sumRows;
    for (pipe::StoreOp sum : sums())
      os << formatv("{0} p{1}[{2}] = {{};\n", packOf(storedElementOf(sum)), numbers[sum], steps());
    if (!map.alongRow) {
      os << "constexpr int step = 0;\n";
      printCoordinates(formatv("item % {0} * {1}", packs, map.width).str(), columns, rows.size());
    }
    os << formatv("#pragma unroll {0}\nfor ({1} row = item / {2}; row < {3}; row += {4}) {{\n",
                  map.alongRow ? 1 : 4, indexType, packs, liveOf(nn::product(rows)), map.sumRows);
    os.indent();
    printCoordinates("row", rows, 0);
  }

  void endRowsOfSums() {
    os.unindent() << "}\n";
    if (map.alongRow)
      printLoopHeader();
    std::string first = map.alongRow ? formatv("item * {0} + r", rowLength).str()
                                     : formatv("item * {0}", map.width).str();
    for (pipe::StoreOp sum : sums())
      os << formatv("store({0} + {1}, p{2}[step]);\n", names[sum.getBuffer()], first, numbers[sum]);
    if (map.alongRow)
      os.unindent() << "}\n";
  }

  //===--- Sweeps along the row ---===//

  LogicalResult printSweep(Ops ops) {
    if (ops.empty())
      return success();
    SmallVector<pipe::ReduceOp> reductions;
    for (Operation *op : ops)
      if (auto reduce = dyn_cast<pipe::ReduceOp>(op))
        reductions.push_back(reduce);
    for (pipe::ReduceOp reduce : reductions) {
      std::string name = variableOf(reduce);
      if (map.alongRow)
        os << formatv("{0} {1} = {2};\n", cudaType(reduce.getType()), name, identityOf(reduce));
      else
        os << formatv("auto {0} = repeat<{1}>({2});\n", name, map.width, identityOf(reduce));
      names[reduce] = map.alongRow ? name : name + elementOfPack(map.width);
    }

    printLoopHeader();
    printCoordinates("r", kernel.getRowSpace(), kernel.getParallelSpace().size());
    if (failed(printSection(ops, /*oncePerRow=*/false)))
      return failure();
    os.unindent() << "}\n";
    if (map.rowThreads > 1)
      combineThreads(reductions);
    return success();
  }

  void printLoopHeader() {
    int64_t width = map.alongRow ? map.width : 1, stride = map.rowThreads * map.parts * width;
    std::string first = map.rowThreads > 1 ? "lane" : "0";
    if (map.rowThreads > 1 && width > 1)
      first += formatv(" * {0}", width);
    if (map.parts > 1)
      first += formatv(" + part * {0}", map.rowThreads);
    if (cached.empty() && map.sumRows == 0) {
      os << formatv("#pragma unroll 4\nfor ({0} r = {1}; r < {2}; r += {3}) {{\n", indexType,
                    hasSpares ? formatv("spare ? {0} : {1}", rowLength, first).str() : first,
                    rowEnd, stride);
      os.indent();
      return;
    }
    os << formatv("#pragma unroll\nfor (int step = 0; step < {0}; ++step) {{\n", steps());
    os.indent() << formatv("const int r = step * {0} + {1};\n", stride, first);
    if (rowLength % stride != 0 || takesRows(kernel))
      os << formatv("if (r >= {0})\n  continue;\n", rowEnd);
  }

  void combineThreads(ArrayRef<pipe::ReduceOp> reductions) {
    for (pipe::ReduceOp reduce : reductions)
      os << formatv(map.alongRow ? "{0} = reduceRow<{1}, {2}, {3}>({0});\n"
                                 : "reduceColumns<{1}, {2}, {3}>({0});\n",
                    variableOf(reduce), map.alongRow ? map.rowThreads : map.itemsInBlock(),
                    cudaType(reduce.getType()), combinerOf(reduce));
    if (map.parts == 1)
      return;
    os << formatv("const GridReduction<{0}, {1}, {2}, {3}> meeting(scratch, tile);\n",
                  map.itemsInBlock(), map.width, map.parts, reductions.size());
    for (auto [number, reduce] : llvm::enumerate(reductions))
      os << formatv("meeting.leave({0}, part, {1});\n", number, variableOf(reduce));
    os << "if (!meeting.isLast())\n  return;\n";
    for (auto [number, reduce] : llvm::enumerate(reductions))
      os << formatv("{0} = meeting.collect<{1}>({2}, {3});\n", variableOf(reduce),
                    combinerOf(reduce), number, identityOf(reduce));
  }

  //===--- Sections ---===//

  LogicalResult printSection(Ops all, bool oncePerRow) {
    auto ops =
        llvm::filter_to_vector(all, [&](Operation *op) { return !spelledInPlace.contains(op); });
    if (ops.empty())
      return success();
    width = oncePerRow && map.alongRow ? 1 : map.width;
    storeGuard.clear();
    if (oncePerRow && map.rowThreads > 1)
      storeGuard = hasSpares ? "if (lane == 0 && !spare)\n  " : "if (lane == 0)\n  ";

    // A later section reads these, so they are kept for each element of the pack.
    DenseSet<Operation *> kept;
    for (Operation *op : ops) {
      if (isPacked(op))
        declarePack(op);
      if (oncePerRow && width > 1 && llvm::any_of(op->getUsers(), [&](Operation *user) {
            return !llvm::is_contained(all, user);
          })) {
        os << formatv("{0} {1};\n", packOf(op->getResult(0).getType()), variableOf(op));
        kept.insert(op);
      }
    }

    if (width > 1) {
      os << formatv("#pragma unroll\nfor (int e = 0; e < {0}; ++e) {{\n", width);
      os.indent();
    }
    for (Operation *op : ops)
      if (failed(printOp(op, kept.contains(op))))
        return failure();
    if (width > 1)
      os.unindent() << "}\n";

    for (Operation *op : ops)
      if (auto store = dyn_cast<pipe::StoreOp>(op); store && isPacked(op))
        os << storeGuard
           << formatv("store({0} + {1}, p{2});\n", names[store.getBuffer()],
                      offsetOf(store.getAccess()), numbers[op]);
    return success();
  }

  void declarePack(Operation *op) {
    std::string type = packOf(storedElementOf(op));
    auto load = dyn_cast<pipe::LoadOp>(op);
    if (!load) {
      os << formatv("{0} p{1};\n", type, numbers[op]);
      return;
    }
    std::string value =
        formatv("load<{0}>({1} + {2})", width, names[load.getBuffer()], offsetOf(load.getAccess()));
    if (load.getGuard())
      value = formatv("{0} ? {1} : {2}{{}", guardOfPack(load.getGuard()), value, type);
    if (!cached.contains(op))
      os << formatv("const auto p{0} = {1};\n", numbers[op], value);
    else if (filled.insert(op).second)
      os << formatv("p{0}[step] = {1};\n", numbers[op], value);
  }

  LogicalResult printOp(Operation *op, bool isKept) {
    if (isSum(op)) {
      os << formatv("p{0}[step]{1} += {2};\n", numbers[op], elementOfPack(width),
                    names[op->getOperand(0)]);
      return success();
    }
    if (auto store = dyn_cast<pipe::StoreOp>(op)) {
      Type element = storedElementOf(op);
      std::string value = names[store.getValue()];
      os << (isPacked(op) ? "" : storeGuard)
         << formatv("{0} = {1};\n", elementOf(store),
                    isNarrow(element) ? formatv("{0}({1})", cudaType(element), value).str()
                                      : value);
      return success();
    }
    if (auto reduce = dyn_cast<pipe::ReduceOp>(op)) {
      os << formatv("{0} = {1}({0}, {2});\n", names[reduce], combinerOf(reduce),
                    names[reduce.getInput()]);
      return success();
    }
    std::optional<std::string> value = expressionOf(op);
    if (!value)
      return op->emitOpError("has no CUDA form");
    Value result = op->getResult(0);
    names[result] = variableOf(op) + (isKept ? elementOfPack(width) : "");
    if (!isKept)
      os << formatv("const {0} ", cudaType(result.getType()));
    os << formatv("{0} = {1};\n", names[result], *value);
    return success();
  }

  std::optional<std::string> expressionOf(Operation *op) {
    if (auto index = dyn_cast<pipe::IndexOp>(op))
      return offsetOfElement(index.getAccess());
    if (auto load = dyn_cast<pipe::LoadOp>(op)) {
      std::string value = elementOf(load);
      if (isNarrow(storedElementOf(op)))
        value = "float(" + value + ")";
      return load.getGuard() && !isPacked(op) ? names[load.getGuard()] + " ? " + value + " : 0"
                                              : value;
    }
    return cudaExpression(
        op, llvm::map_to_vector(op->getOperands(), [&](Value x) { return names[x]; }), quick);
  }

  //===--- Names ---===//

  template <typename Op>
  std::string elementOf(Op op) {
    if (!isPacked(op))
      return formatv("{0}[{1}]", names[op.getBuffer()], offsetOfElement(op.getAccess()));
    return formatv("p{0}{1}{2}", numbers[op], cached.contains(op) ? "[step]" : "",
                   elementOfPack(width));
  }

  std::string offsetOfElement(pipe::AccessAttr access) const {
    int64_t stride = width > 1 ? access.getStrides()[map.packedAxis] : 0;
    if (stride == 0)
      return offsetOf(access);
    return offsetOf(access) +
           (stride == 1 ? " + e" : formatv(" + {0}(e) * {1}", indexType, stride).str());
  }

  static const char *elementOfPack(int64_t width) { return width > 1 ? "[e]" : "[0]"; }
  std::string variableOf(Operation *op) const { return formatv("v{0}", numbers.at(op)); }
  std::string packOf(Type element) const {
    return formatv("Pack<{0}, {1}>", cudaType(element), map.width);
  }

  pipe::KernelOp kernel;
  Mapping map;
  raw_indented_ostream &os;
  StringRef indexType;
  int64_t rowLength;
  std::string rowEnd;
  /// Whether 16-bit buffers make the last bits of exp, tanh and erf pointless.
  bool quick = false;
  /// Whether the last block has threads without an item, which stay.
  bool hasSpares = false;

  DenseMap<Operation *, size_t> numbers;
  DenseMap<Value, std::string> names;
  llvm::SetVector<Operation *> cached;
  DenseSet<Operation *> filled, spelledInPlace;

  /// Of the section that is being printed.
  int64_t width = 1;
  std::string storeGuard;
};

} // namespace

std::string launchBounds(int64_t threads, int64_t blocks) {
  return formatv("__launch_bounds__({0}, {1})", threads, blocks);
}

LogicalResult printKernel(pipe::KernelOp kernel, KernelForm form, raw_indented_ostream &os) {
  return KernelPrinter(kernel, os).print(form);
}

} // namespace gpipe
