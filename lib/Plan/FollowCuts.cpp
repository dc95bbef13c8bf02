#include "Plan/FollowCuts.h"

namespace gpipe {
namespace {

bool isForwardUnit(const KernelGraph::Kernel &kernel) {
  return kernel.kind == RunKind::Forward && kernel.unit >= 0;
}

/// By kernel: the buffer of the largest global that it reads, or -1. Kernels of constants, which
/// are repeated beside their readers, pass theirs on.
std::vector<int> largestGlobals(const ProgramGraph &program) {
  const KernelGraph &graph = program.graph;
  std::vector<int> largest;
  for (const KernelGraph::Kernel &kernel : graph.kernels) {
    int best = -1;
    for (int input : kernel.inputs) {
      int producer = graph.buffers[input].producer;
      int global = program.tensors[input] ? input : -1;
      if (producer >= 0 && graph.kernels[producer].unit < 0)
        global = largest[producer];
      if (global >= 0 &&
          (best < 0 || graph.buffers[global].sentBytes > graph.buffers[best].sentBytes))
        best = global;
    }
    largest.push_back(best);
  }
  return largest;
}

/// Where the main program's forward pass does what.
class Whereabouts {
public:
  Whereabouts(const ProgramGraph &main, const std::vector<int> &chunkOf) {
    for (auto [number, kernel, largest] :
         llvm::enumerate(main.graph.kernels, largestGlobals(main))) {
      if (!isForwardUnit(kernel))
        continue;
      for (int input : kernel.inputs)
        if (main.tensors[input] && input != largest)
          reads[main.tensors[input]].push_back(chunkOf[kernel.unit]);
      if (largest >= 0)
        reads[main.tensors[largest]].push_back(chunkOf[kernel.unit]);
      for (llvm::StringRef node : main.nodesOf(static_cast<int>(number)))
        nodes[node] = chunkOf[kernel.unit];
    }
  }

  /// The n-th call for a weight gives the chunk of its n-th read, since layers may share it.
  std::optional<int> ofNextRead(mlir::StringAttr weight) {
    auto found = reads.find(weight);
    if (found == reads.end())
      return std::nullopt;
    return found->second[std::min(asked[weight]++, found->second.size() - 1)];
  }

  std::optional<int> ofLast(llvm::ArrayRef<llvm::StringRef> names) const {
    for (llvm::StringRef name : llvm::reverse(names))
      if (auto found = nodes.find(name); found != nodes.end())
        return found->second;
    return std::nullopt;
  }

private:
  llvm::DenseMap<mlir::Attribute, std::vector<int>> reads;
  llvm::DenseMap<mlir::Attribute, size_t> asked;
  llvm::StringMap<int> nodes;
};

} // namespace

std::vector<int> followCuts(const ProgramGraph &other, const ProgramGraph &main,
                            const std::vector<int> &chunkOf) {
  const KernelGraph &graph = other.graph;
  Whereabouts whereabouts(main, chunkOf);
  auto forEachProducer = [&](const KernelGraph::Kernel &kernel, auto visit) {
    for (int input : kernel.inputs)
      if (int producer = graph.unitOf(input); producer >= 0)
        visit(producer);
  };

  // Library calls read the large weights, and come in one order in both programs. So they go where
  // their weights are, and the kernels between them must stay between.
  std::vector<int> wanted(graph.units), latest(graph.units, *llvm::max_element(chunkOf));
  for (auto [number, kernel, largest] : llvm::enumerate(graph.kernels, largestGlobals(other))) {
    if (!isForwardUnit(kernel) || kernel.results.empty())
      continue;
    std::optional<int> chunk =
        largest >= 0 ? whereabouts.ofNextRead(other.tensors[largest]) : std::nullopt;
    if (chunk && kernel.isLibraryCall)
      latest[kernel.unit] = *chunk;
    if (!chunk)
      chunk = whereabouts.ofLast(other.nodesOf(static_cast<int>(number)));
    wanted[kernel.unit] = chunk.value_or(0);
  }
  for (const KernelGraph::Kernel &kernel : llvm::reverse(graph.kernels))
    if (isForwardUnit(kernel))
      forEachProducer(
          kernel, [&](int unit) { latest[unit] = std::min(latest[unit], latest[kernel.unit]); });

  std::vector<int> chunks(graph.units);
  for (const KernelGraph::Kernel &kernel : llvm::make_filter_range(graph.kernels, isForwardUnit)) {
    int &chunk = chunks[kernel.unit] =
        std::max(chunks[kernel.unit], std::min(wanted[kernel.unit], latest[kernel.unit]));
    forEachProducer(kernel, [&](int unit) { chunk = std::max(chunk, chunks[unit]); });
  }
  return chunks;
}

} // namespace gpipe
