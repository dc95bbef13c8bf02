#include "Plan/Pins.h"

#include "Plan/VocabularyUnits.h"
#include "Support/Globs.h"
#include "formats/Error.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace gpipe {
namespace {

NodeModules nodeModulesOf(mlir::ModuleOp module) {
  NodeModules modules;
  if (auto known = nn::kNodeModules.of(module))
    for (mlir::NamedAttribute node : known)
      modules[node.getName().str()] = llvm::cast<mlir::StringAttr>(node.getValue()).str();
  return modules;
}

/// The nodes of each unit's forward work.
std::vector<SmallVector<StringRef>> nodesByUnit(const ProgramGraph &program) {
  std::vector<SmallVector<StringRef>> nodes(program.graph.units);
  for (auto [number, kernel] : llvm::enumerate(program.graph.kernels))
    if (kernel.kind == RunKind::Forward && kernel.unit >= 0)
      nodes[kernel.unit].append(program.nodesOf(static_cast<int>(number)));
  return nodes;
}

/// The nodes that `glob` names, by themselves, by their module or by one around that, each with its
/// unit.
std::vector<std::pair<int, StringRef>> findNodes(ArrayRef<SmallVector<StringRef>> nodes,
                                                 const std::string &glob,
                                                 const NodeModules &modules, StringRef flag) {
  auto isNamed = [&](StringRef node) { return matchesNode(glob, node, modules); };
  std::vector<std::pair<int, StringRef>> found;
  for (auto [unit, names] : llvm::enumerate(nodes))
    for (StringRef node : llvm::make_filter_range(names, isNamed))
      found.emplace_back(unit, node);
  if (found.empty())
    throw Error(flag.str(), " ", quote(glob),
                " names no node or module that is computed from the data; --plan lists the nodes");
  return found;
}

std::string describe(ArrayRef<StringRef> nodes) {
  return nodes.empty() ? "the loss" : "node " + quote(nodes.back());
}

/// For each unit, those that may not be in a later chunk.
std::vector<std::vector<int>> findPredecessors(const KernelGraph &graph) {
  std::vector<std::vector<int>> predecessors(graph.units);
  for (auto [number, buffer] : llvm::enumerate(graph.buffers)) {
    int producer = graph.unitOf(static_cast<int>(number));
    if (producer < 0)
      continue;
    for (int reader : buffer.readers)
      if (int unit = graph.kernels[reader].unit; unit > producer)
        predecessors[unit].push_back(producer);
      else if (unit >= 0 && graph.kernels[buffer.producer].kind == RunKind::Backward)
        predecessors[producer].push_back(unit);
  }
  return predecessors;
}

class PlanFollower {
public:
  PlanFollower(const ProgramGraph &program, const SavedPlan &saved,
               const std::vector<int> &placement)
      : saved(saved), placement(placement), nodes(nodesByUnit(program)),
        predecessors(findPredecessors(program.graph)) {
    for (auto [rank, stage] : llvm::enumerate(saved.stages)) {
      for (const std::string &node : stage.nodes)
        places[node].rank = static_cast<int>(rank);
      for (const SavedPlan::Stage::Chunk &chunk : stage.chunks)
        if (chunk.number < std::ssize(placement) && placement[chunk.number] == int(rank))
          for (const std::string &node : chunk.nodes)
            places[node].chunk = chunk.number;
    }
    // Kernels of constants are repeated, so their nodes say nothing of where a unit is.
    for (auto [number, kernel] : llvm::enumerate(program.graph.kernels))
      if (kernel.kind == RunKind::Forward && kernel.unit < 0)
        for (StringRef node : program.nodesOf(static_cast<int>(number)))
          places.erase(node);
  }

  /// Whether the planner's own numbers still give the lists of nodes.
  bool isUnedited() const {
    const std::vector<int> &chunks = saved.kernelChunks;
    auto exists = [&](int chunk) { return chunk >= 0 && chunk < std::ssize(placement); };
    if (chunks.size() != nodes.size() || !llvm::all_of(chunks, exists))
      return false;
    llvm::StringMap<int> firstChunks;
    for (auto [chunk, names, earlier] : llvm::zip(chunks, nodes, predecessors)) {
      if (llvm::any_of(earlier, [&, own = chunk](int unit) { return chunks[unit] > own; }))
        return false;
      for (StringRef node : names) {
        int &first = firstChunks.try_emplace(node, chunk).first->second;
        first = std::min(first, chunk);
      }
    }
    return llvm::all_of(firstChunks, [&](const auto &entry) {
      auto place = places.find(entry.first());
      return place == places.end() || place->second.rank == placement[entry.second];
    });
  }

  /// A unit goes to the latest place that any of its nodes is listed for, and that its readers
  /// allow.
  std::vector<int> follow(std::vector<std::string> &notes) const {
    std::vector<int> chunks(nodes.size()), floors(nodes.size());
    std::vector<bool> isFree;
    llvm::StringSet<> seen;
    for (size_t unit = 0; unit < nodes.size(); ++unit) {
      const int *last = std::to_address(llvm::max_element(
          predecessors[unit], [&](int a, int b) { return chunks[a] < chunks[b]; }));
      int earliest = predecessors[unit].empty() ? 0 : chunks[*last];
      SmallVector<std::pair<int, StringRef>> wishes;
      for (StringRef node : nodes[unit])
        if (auto place = places.find(node); place != places.end() && seen.insert(node).second)
          wishes.push_back({chunkFor(place->second, earliest), node});
      chunks[unit] = earliest;
      for (StringRef node : nodes[unit])
        if (auto place = places.find(node); place != places.end())
          chunks[unit] = std::max(chunks[unit], chunkFor(place->second, earliest));
      isFree.push_back(wishes.empty());
      if (wishes.empty())
        continue;
      auto [first, latest] = std::ranges::minmax(wishes, llvm::less_first());
      floors[unit] = first.first;
      if (latest.first < earliest && pullBack(static_cast<int>(unit), latest.first, floors, chunks))
        earliest = latest.first;
      if (latest.first < earliest)
        throw Error("the saved plan has node ", quote(latest.second), " on stage ",
                    placement[latest.first], ", before ", describe(nodes[*last]),
                    ", which it needs, on stage ", placement[earliest]);
      if (placement[first.first] != placement[chunks[unit]] && notes.empty())
        notes.push_back(concat("Note: node ", quote(first.second), " runs on stage ",
                               placement[chunks[unit]],
                               ", since it shares a kernel with a node "
                               "there."));
    }
    fillEmptyChunks(chunks, isFree);
    return chunks;
  }

private:
  /// Moves a unit, and those that it needs, back to `chunk`, unless that is below one's floor.
  bool pullBack(int unit, int chunk, const std::vector<int> &floors,
                std::vector<int> &chunks) const {
    std::vector<int> moved = chunks, pending{unit};
    while (!pending.empty()) {
      int next = pending.back();
      pending.pop_back();
      if (moved[next] <= chunk)
        continue;
      if (floors[next] > chunk)
        return false;
      moved[next] = chunk;
      llvm::append_range(pending, predecessors[next]);
    }
    chunks = std::move(moved);
    return true;
  }

  /// A chunk lists no node if it has only the loss, or the end of a node that starts earlier.
  void fillEmptyChunks(std::vector<int> &chunks, const std::vector<bool> &isFree) const {
    for (int empty = static_cast<int>(placement.size()) - 1; empty > 0; --empty) {
      if (llvm::is_contained(chunks, empty))
        continue;
      auto before = llvm::find_if(llvm::reverse(chunks), [&](int chunk) { return chunk < empty; });
      if (before != chunks.rend() && isFree[chunks.rend() - before - 1])
        *before = empty;
    }
  }

  struct Place {
    int rank = 0;
    std::optional<int> chunk;
  };

  /// A node that was moved to a rank takes the first of its chunks that is late enough.
  int chunkFor(const Place &place, int earliest) const {
    if (place.chunk)
      return *place.chunk;
    int found = 0;
    for (int chunk = 0; chunk < std::ssize(placement); ++chunk)
      if (placement[chunk] == place.rank) {
        found = chunk;
        if (chunk >= earliest)
          break;
      }
    return found;
  }

  const SavedPlan &saved;
  const std::vector<int> &placement;
  std::vector<SmallVector<StringRef>> nodes;
  std::vector<std::vector<int>> predecessors;
  llvm::StringMap<Place> places;
};

} // namespace

void addPins(const ProgramGraph &program, const CompileOptions &options, mlir::ModuleOp module,
             int ranks, PlanConstraints &constraints) {
  if (options.pins.empty() && options.cuts.empty())
    return;
  NodeModules modules = nodeModulesOf(module);
  std::vector<SmallVector<StringRef>> nodes = nodesByUnit(program);
  std::vector<UnitRole> roles = rolesOfUnits(program.graph);
  auto isInBody = [&](int unit) { return roles[unit].kind == UnitRole::Body; };
  llvm::StringSet<> spreadNodes;
  for (int unit : llvm::seq<int>(nodes.size()))
    if (!isInBody(unit))
      spreadNodes.insert_range(nodes[unit]);
  auto spread = [](const char *flag, StringRef glob) {
    return Error(
        flag, " ", quote(glob),
        " names the embedding or the head, which --split-vocabulary spreads over all stages");
  };
  llvm::StringMap<int> pinned;
  for (const std::string &pin : options.pins) {
    auto [glob, number] = StringRef(pin).rsplit('=');
    int rank = 0;
    if (number.getAsInteger(10, rank) || rank < 0 || rank >= ranks)
      throw UsageError("--pin takes GLOB=STAGE, with a stage from 0 to ", ranks - 1, ", not ",
                       quote(pin));
    constraints.pinnedRanks.resize(nodes.size(), -1);
    auto found = findNodes(nodes, glob.str(), modules, "--pin");
    if (llvm::all_of(found, [&](const auto &x) { return spreadNodes.contains(x.second); }))
      throw spread("--pin", glob);
    for (auto [unit, node] : found) {
      if (int other = pinned.try_emplace(node, rank).first->second; other != rank)
        throw Error("--pin puts node ", quote(node), " on stages ", other, " and ", rank);
      // The end of one layer is often fused with the start of the next.
      constraints.pinnedRanks[unit] = std::max(constraints.pinnedRanks[unit], rank);
    }
  }
  for (const std::string &cut : options.cuts) {
    int unit = findNodes(nodes, cut, modules, "--cut").front().first;
    if (!isInBody(unit))
      throw spread("--cut", cut);
    if (llvm::none_of(llvm::seq(unit), [&](int x) { return isInBody(x) && !nodes[x].empty(); }))
      throw Error("--cut ", quote(cut),
                  " is at the start of the model, so nothing comes before it");
    if (!llvm::is_contained(constraints.cuts, unit))
      constraints.cuts.push_back(unit);
  }
  llvm::sort(constraints.cuts);
}

std::vector<std::string> followSavedPlan(const ProgramGraph &program, const SavedPlan &saved,
                                         const std::vector<int> &placement,
                                         PlanConstraints &constraints) {
  PlanFollower follower(program, saved, placement);
  std::vector<std::string> notes;
  bool isUnedited = follower.isUnedited();
  constraints.chunkOf = isUnedited ? saved.kernelChunks : follower.follow(notes);
  auto body = llvm::seq(static_cast<int>(placement.size()));
  if (program.graph.splitsVocabulary) {
    // Its nodes are on all stages, whichever lists them.
    VocabularyChunks chunks = VocabularyChunks::of(placement);
    body = llvm::seq(chunks.ofBody(0), chunks.head(0));
    for (auto [role, chunk] : llvm::zip(rolesOfUnits(program.graph), constraints.chunkOf))
      chunk = role.chunkIn(chunks, std::clamp(chunk - chunks.ofBody(0), 0, chunks.body - 1));
  }
  for (int chunk : body)
    if (!llvm::is_contained(constraints.chunkOf, chunk))
      throw Error("the saved plan leaves ",
                  placement.size() > saved.stages.size() ? "a chunk of " : "", "stage ",
                  placement[chunk], " without a kernel; give it nodes, or remove it");

  if (isUnedited && llvm::all_of(saved.stages, [](auto &stage) { return stage.memoryBytes > 0; }))
    for (const SavedPlan::Stage &stage : saved.stages)
      constraints.memory.push_back(stage.memoryBytes);

  const KernelGraph &graph = program.graph;
  auto canRecompute = [&](int64_t buffer) {
    return buffer >= 0 && buffer < std::ssize(graph.buffers) &&
           graph.isRecomputable(static_cast<int>(buffer));
  };
  if (isUnedited && constraints.recompute == Recompute::Auto && !saved.recomputed.empty() &&
      llvm::all_of(saved.recomputed, canRecompute)) {
    constraints.recomputed.resize(graph.buffers.size());
    for (int64_t buffer : saved.recomputed)
      constraints.recomputed[buffer] = true;
  }
  return notes;
}

} // namespace gpipe
