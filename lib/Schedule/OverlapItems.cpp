#include "Schedule/OverlapItems.h"
#include "Passes.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_OVERLAPCOLLECTIVESPASS
#include "gpipe/Passes.h.inc"

std::vector<OverlapItem> overlapItemsOf(ArrayRef<Operation *> ops, const SymbolTable &routines) {
  std::vector<OverlapItem> items(ops.size());
  DenseMap<Operation *, int> numbers;
  for (auto [op, item] : llvm::zip_equal(ops, items)) {
    for (Value input : op->getOperands())
      if (auto producer = numbers.find(input.getDefiningOp()); producer != numbers.end())
        item.inputs.push_back(producer->second);
    numbers.try_emplace(op, numbers.size());
    auto launch = dyn_cast<pipe::LaunchOp>(op);
    if (launch && pipe::isAsynchronous(launch, routines))
      item.kind =
          pipe::gathersGlobal(launch, routines) ? OverlapItem::Gather : OverlapItem::Collective;
    if (!launch || !launch.getAccumulates() || launch.getNumResults() > 1)
      continue;
    // Waiting keeps its operands alive, which only these two are worth.
    auto library = routines.lookup<pipe::LibraryOp>(launch.getRoutineAttr().getAttr());
    if (library ||
        llvm::any_of(item.inputs, [&](int x) { return items[x].kind == OverlapItem::Collective; }))
      item = {OverlapItem::Accumulation, item.inputs,
              library ? library.getWork().contractionFlops : 0};
  }
  return items;
}

namespace {

struct OverlapCollectives : impl::OverlapCollectivesPassBase<OverlapCollectives> {
  static void reorder(Block &body, const SymbolTable &routines) {
    auto ops = llvm::to_vector(llvm::make_pointer_range(body.without_terminator()));
    // Globals stay behind, and so come before the gathers that move up.
    llvm::erase_if(ops, llvm::IsaPred<pipe::UseOp>);
    for (int number : orderForOverlap(overlapItemsOf(ops, routines)))
      ops[number]->moveBefore(body.getTerminator());
  }

  void runOnOperation() override {
    SymbolTable routines(getOperation());
    for (auto program : getOperation().getOps<pipe::ProgramOp>())
      for (auto fragment : program.getOps<pipe::FragmentOp>())
        if (fragment.getKind() != pipe::FragmentKind::Update &&
            pipe::waitsForOthers(fragment, routines))
          reorder(*fragment.getBody(), routines);
  }
};

} // namespace
} // namespace gpipe
