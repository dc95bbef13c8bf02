#include "Verify/VerifyGlobals.h"

#include "formats/Error.h"

using namespace mlir;

namespace gpipe {
namespace {

/// A global, on a rank.
using RankGlobal = std::pair<int, StringRef>;

/// Null unless `buffer` is a global, or a shard of one.
pipe::UseOp useBehind(Value buffer) {
  return pipe::definitionOf(buffer).getDefiningOp<pipe::UseOp>();
}

void forEachUse(pipe::ProgramOp program, function_ref<void(RankGlobal, pipe::UseOp)> visit) {
  for (auto fragment : program.getOps<pipe::FragmentOp>())
    for (auto use : fragment.getOps<pipe::UseOp>())
      visit({fragment.getRank(), use.getGlobal()}, use);
}

void verifyWrites(pipe::ProgramOp program, bool isOwner) {
  DenseSet<RankGlobal> written;
  DenseSet<StringRef> writtenAnywhere;
  // Fragments stand in the order in which they run.
  for (auto fragment : program.getOps<pipe::FragmentOp>())
    for (auto launch : fragment.getOps<pipe::LaunchOp>()) {
      for (Value input : launch.getInputs())
        if (pipe::UseOp use = useBehind(input);
            use && written.contains({fragment.getRank(), use.getGlobal()}))
          throw Error("rank ", fragment.getRank(), " uses @", use.getGlobal().str(),
                      " after it has written it");
      ArrayRef<int> writes = launch.getWrites().value_or(ArrayRef<int>());
      for (int input : writes) {
        StringRef global = useBehind(launch.getInputs()[input]).getGlobal();
        if (!isOwner || fragment.getKind() != pipe::FragmentKind::Update)
          throw Error("it writes @", global.str(), ", which only the main program's update may");
        written.insert({fragment.getRank(), global});
        writtenAnywhere.insert(global);
      }
    }
  forEachUse(program, [&](RankGlobal held, pipe::UseOp) {
    if (writtenAnywhere.contains(held.second) && !written.contains(held))
      throw Error("rank ", held.first, " holds @", held.second.str(),
                  ", and only other ranks update theirs");
  });
}

/// A step starts with only the rank's own shard of each weight up to date.
void verifyGathers(pipe::RankOp rank, const pipe::ProgramIndex &index) {
  pipe::FragmentOp update = index.fragment(rank.getRank(), pipe::FragmentKind::Update);
  if (!update)
    return;
  auto globalOf = [](Value shard) { return useBehind(shard).getGlobalAttr(); };
  // By global, the launches of the next run that come before it is whole.
  DenseMap<Attribute, int> stale;
  for (auto shard : update.getOps<pipe::ShardOp>())
    if (!shard.getAlone())
      stale[globalOf(shard)] = INT_MAX;
  for (Operation &action : *rank.getBody()) {
    if (auto finish = dyn_cast<pipe::FinishOp>(action))
      if (pipe::CollectiveOp gather = index.collectives[finish.getCollective()];
          gather.getKind() == nn::CollectiveKind::AllGather)
        for (Value shard : gather.getBuffers())
          stale[globalOf(shard)] = finish.getAfter().value_or(0);
    auto run = dyn_cast<pipe::RunOp>(action);
    if (!run || stale.empty())
      continue;
    for (auto [global, launches] : pipe::firstReadsOf(index.fragment(run)))
      if (launches < stale.lookup(global))
        throw Error("rank ", rank.getRank(), " reads @",
                    cast<FlatSymbolRefAttr>(global).getValue().str(), " before it has gathered it");
    for (auto [global, launches] : llvm::to_vector(stale))
      if (launches < INT_MAX)
        stale.erase(global);
  }
}

void verifyAgreement(pipe::ProgramOp program, pipe::ProgramOp main) {
  DenseMap<RankGlobal, int64_t> offsets;
  forEachUse(main, [&](RankGlobal held, pipe::UseOp use) {
    std::optional<pipe::Address> address = pipe::addressOf(use);
    pipe::ShardOp shard = pipe::shardTakenFrom(use);
    if (address && address->frame == GPIPE_WEIGHT_FRAME && !(shard && shard.getAlone()))
      offsets[held] = address->offset;
  });
  forEachUse(program, [&](RankGlobal held, pipe::UseOp use) {
    auto [frame, offset] = pipe::addressOf(use).value();
    if (frame != GPIPE_COPY_FRAME &&
        (frame != GPIPE_WEIGHT_FRAME || offsets.lookup_or(held, -1) != offset))
      throw Error("rank ", held.first, " looks for @", held.second.str(), " at ", offset,
                  " in frame ", frame, ", where @", main.getSymName().str(), " does not keep it");
  });
}

} // namespace

void verifyGlobals(pipe::ProgramOp program) {
  pipe::ProgramOp main = pipe::mainProgramOf(program->getParentOfType<ModuleOp>());
  verifyWrites(program, program == main);
  pipe::ProgramIndex index(program);
  for (pipe::RankOp rank : index.ranks)
    verifyGathers(rank, index);
  if (program != main)
    verifyAgreement(program, main);
}

} // namespace gpipe
