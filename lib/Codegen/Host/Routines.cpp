#include "Codegen/Host/Routines.h"

#include "Codegen/Host/CText.h"
#include "Codegen/Host/LibraryCalls.h"
#include "Cost/Profiles/ProfileFile.h"
#include "Routines/Describe.h"
#include "Routines/Workspace.h"

#include "Codegen/Host/Loops.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace gpipe {
namespace {

StringRef useOf(FusedLaunch::Buffer buffer, const SymbolTable &symbols) {
  if (buffer.number >= buffer.launch.getNumOperands())
    return pipe::isAccumulated(buffer.value) ? "updates" : "writes";
  if (pipe::UseOp cache = pipe::cacheOf(buffer.launch, symbols); cache && buffer.value == cache)
    return "updates";
  ArrayRef<int> writes = buffer.launch.getWrites().value_or(ArrayRef<int>());
  return llvm::is_contained(writes, static_cast<int>(buffer.number)) ? "updates" : "reads";
}

} // namespace

HostRoutines::HostRoutines(ModuleOp module) : symbols(module), fusedLaunches(module) {
  llvm::StringMap<pipe::LaunchOp> launches;
  module.walk([&](pipe::LaunchOp launch) { launches[launch.getRoutine()] = launch; });

  int kernels = 0;
  auto nextKernel = [&] { return formatv("GPIPE_KERNEL, .kernel = {0}", kernels++).str(); };
  for (auto routine : module.getOps<pipe::Routine>()) {
    StringRef name = SymbolTable::getSymbolName(routine);
    SmallVector<FusedLaunch::Buffer> buffers;
    if (pipe::LaunchOp launch = launches.lookup(name)) {
      for (Value buffer : buffersOf(launch))
        buffers.push_back({buffer, launch, static_cast<unsigned>(buffers.size())});

      traits[name] = {formatWorkload(describeLaunch(launch, routine)),
                      workspaceReserve(launch, routine, pipe::mainProgramOf(module).getTarget())};
    }
    auto call = dyn_cast<pipe::LibraryOp>(*routine);
    auto loop = dyn_cast<pipe::LoopOp>(*routine);
    std::string function =
        call ? describeLibraryCall(call) : (loop ? describeLoop(loop) : nextKernel());
    if (pipe::BoundAttr bound = pipe::kBound.of(routine))
      function += formatv(
          ",\n .bound = {{{0}, {1}, {2}, {3}, {2}}",
          bound.getCut() == pipe::Cut::Uncut ? "GPIPE_UNCUT"
                                             : "GPIPE_CUT_" + stringifyEnum(bound.getCut()).upper(),
          bound.getExtent(), bound.getCapacity(), cList(bound.getPrefixes().asArrayRef()));
    add(name, function, buffers, name);
  }
  for (auto [number, fused] : llvm::enumerate(fusedLaunches.distinct)) {
    SmallVector<StringRef> members;
    for (FusedLaunch::Group group : fused.groups)
      members.append(group.members, group.kernel.getSymName());
    std::string function = nextKernel();
    if (pipe::BoundAttr bound = pipe::kBound.of(fused.groups.front().kernel))
      function += formatv(",\n .bound = {{GPIPE_CUT_ROW, {0}, {1}, .rows = {1}}", bound.getExtent(),
                          bound.getCapacity());
    add(FusedLaunchTable::nameOf(number), function, fused.buffers, members);
  }
}

void HostRoutines::add(StringRef name, StringRef function, ArrayRef<FusedLaunch::Buffer> buffers,
                       ArrayRef<StringRef> members) {
  auto operands = llvm::map_to_vector<0>(buffers, [&](FusedLaunch::Buffer buffer) -> std::string {
    return formatv("{{{0}, {1}, {2}}",
                   enumerator(formatv("{0}", nn::elementOf(buffer.value)).str()),
                   nn::bytesOf(buffer.value), enumerator(useOf(buffer, symbols)));
  });
  int64_t workspaceBytes = 0;
  std::vector<std::string> keys;
  for (StringRef member : members) {
    workspaceBytes += traits[member].workspaceBytes;
    keys.push_back(cString(traits[member].key));
  }
  numbers[name] = std::ssize(names);
  names.push_back(name.str());
  entries.push_back(formatv(
      "{{{0}, .name = {1},\n .operands = {2},\n .workspace_bytes = {3}, .keys = {4}}", function,
      cString(name), cList("gpipe_operand", operands), workspaceBytes, cList("gpipe_text", keys)));
}

HostRoutines::Call HostRoutines::callOf(pipe::LaunchOp launch) {
  if (pipe::fusedWith(launch).size() == 1)
    return {launch.getRoutine().str(), numbers.at(launch.getRoutine()), buffersOf(launch)};
  auto [name, fused] = fusedLaunches.find(launch);
  return {
      name, numbers.at(name),
      llvm::map_to_vector(fused.buffers, [](FusedLaunch::Buffer buffer) { return buffer.value; })};
}

} // namespace gpipe
