#include "Routines/FusedLaunches.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace gpipe {

SmallVector<Value> buffersOf(pipe::LaunchOp launch) {
  SmallVector<Value> buffers(launch.getInputs());
  llvm::append_range(buffers, launch.getResults());
  return buffers;
}

FusedLaunch::FusedLaunch(ArrayRef<pipe::LaunchOp> launches, SymbolTable &routines) {
  llvm::MapVector<StringRef, SmallVector<pipe::LaunchOp>> byKernel;
  for (pipe::LaunchOp launch : launches)
    byKernel[launch.getRoutine()].push_back(launch);

  for (auto &[name, members] : byKernel) {
    Group &group =
        groups.emplace_back(Group{routines.lookup<pipe::KernelOp>(name), std::ssize(members)});
    auto values = llvm::map_to_vector<1>(members, buffersOf);
    for (unsigned number = 0; number < values.front().size(); ++number) {
      bool isShared = llvm::all_of(
          values, [&](ArrayRef<Value> member) { return member[number] == values.front()[number]; });
      group.arguments.push_back({buffers.size(), isShared});
      for (size_t member = 0; member < (isShared ? 1 : members.size()); ++member)
        buffers.push_back({values[member][number], members[member], number});
    }
  }
}

std::string FusedLaunch::signature() const {
  std::string text;
  llvm::raw_string_ostream os(text);
  for (Group group : groups) {
    os << group.kernel.getSymName() << " " << group.members;
    for (Argument argument : group.arguments)
      os << " " << argument.first << (argument.isShared ? "s" : "");
    os << "\n";
  }
  return text;
}

FusedLaunchTable::FusedLaunchTable(ModuleOp module) : routines(module) {
  module.walk([&](pipe::LaunchOp launch) {
    if (launch.getJoins() || pipe::fusedWith(launch).size() == 1)
      return;
    FusedLaunch fused(pipe::fusedWith(launch), routines);
    if (numbers.try_emplace(fused.signature(), distinct.size()).second)
      distinct.push_back(std::move(fused));
  });
}

std::pair<std::string, FusedLaunch> FusedLaunchTable::find(pipe::LaunchOp first) {
  FusedLaunch fused(pipe::fusedWith(first), routines);
  return {nameOf(numbers.at(fused.signature())), fused};
}

} // namespace gpipe
