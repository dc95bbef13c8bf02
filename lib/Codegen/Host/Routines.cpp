#include "Codegen/Host/Routines.h"

#include "Codegen/Host/CText.h"
#include "Cost/Profiles/ProfileFile.h"
#include "Routines/Describe.h"
#include "Routines/Workspace.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace gpipe {
namespace {

std::string describeLibraryCall(pipe::LibraryOp call) {
  StringRef member = llvm::StringSwitch<StringRef>(call.getFunction())
                         .Case("matmul", "matmul")
                         .Cases("gather", "scatter_add", "lookup")
                         .Cases("attention", "attention_grad", "attention")
                         .Default("window");
  auto fields = llvm::map_range(call.getParameters(), [](NamedAttribute parameter) {
    std::string value = TypeSwitch<Attribute, std::string>(parameter.getValue())
                            .Case([](IntegerAttr number) { return llvm::itostr(number.getInt()); })
                            .Case([](FloatAttr number) {
                              return formatv("{0:e9}", number.getValueAsDouble()).str();
                            })
                            .Case([](DenseI64ArrayAttr list) { return "{" + cNumbers(list) + "}"; })
                            .Case([](StringAttr text) { return cString(text); });
    return formatv(".{0} = {1}", parameter.getName().strref(), value).str();
  });
  return formatv("{0}, .{1} = {{{2}}", enumerator(call.getFunction()), member,
                 llvm::join(fields, ", "));
}

StringRef useOf(FusedLaunch::Buffer buffer, SymbolTable &routines) {
  if (buffer.number >= buffer.launch.getNumOperands())
    return pipe::isAccumulated(buffer.value) ? "updates" : "writes";
  auto kernel = routines.lookup<pipe::KernelOp>(buffer.launch.getRoutine());
  return kernel && pipe::writesBuffer(kernel, buffer.number) ? "updates" : "reads";
}

} // namespace

HostRoutines::HostRoutines(ModuleOp module) : routines(module), fusedLaunches(module) {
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
      bool forCuda = launch->getParentOfType<pipe::ProgramOp>().getDevice() == "gpu";
      traits[name] = {formatWorkload(describeLaunch(launch, routine)),
                      workspaceReserve(launch, routine, forCuda)};
    }
    auto call = dyn_cast<pipe::LibraryOp>(*routine);
    add(name, call ? describeLibraryCall(call) : nextKernel(), buffers, name);
  }
  for (auto [number, fused] : llvm::enumerate(fusedLaunches.distinct)) {
    SmallVector<StringRef> members;
    for (FusedLaunch::Group group : fused.groups)
      members.append(group.members, group.kernel.getSymName());
    add(FusedLaunchTable::nameOf(number), nextKernel(), fused.buffers, members);
  }
}

void HostRoutines::add(StringRef name, StringRef function, ArrayRef<FusedLaunch::Buffer> buffers,
                       ArrayRef<StringRef> members) {
  auto operands = llvm::map_to_vector<0>(buffers, [&](FusedLaunch::Buffer buffer) -> std::string {
    return formatv("{{{0}, {1}, {2}}",
                   enumerator(formatv("{0}", nn::elementOf(buffer.value)).str()),
                   nn::bytesOf(buffer.value), enumerator(useOf(buffer, routines)));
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
