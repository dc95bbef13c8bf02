// The part of the executor that fills and reads the ranks' memory, and hands it from one pipeline
// to the next.

#include "comm/Processes.h"
#include "core/Executor.h"

namespace gpipe::runtime {

void Executor::open(const gpipe_pipeline &pipeline) {
  if (turns.contains(&pipeline))
    return;
  Session own = &pipeline == &session.pipeline ? session
                                               : Session{session.program,
                                                         pipeline,
                                                         session.platform,
                                                         session.options,
                                                         unobserved,
                                                         /*measuresGradients=*/false,
                                                         /*survivesBadData=*/true,
                                                         session.cancellation};
  Turn &turn =
      turns.emplace(&pipeline, Turn{own, std::vector<std::unique_ptr<Rank>>(memories.size())})
          .first->second;
  // A pipeline that cannot be opened leaves the others as they were.
  try {
    failTogether([&] {
      std::vector<std::exception_ptr> failures(memories.size());
      runRanks([&](int rank) {
        try {
          turn.ranks[rank] = std::make_unique<Rank>(turn.session, *memories[rank], rank);
        } catch (const Error &) {
          failures[rank] = std::current_exception();
        }
      });
      for (const std::exception_ptr &failure : failures)
        if (failure)
          std::rethrow_exception(failure);
    });
  } catch (const Error &) {
    runRanks([&](int rank) { turn.ranks[rank].reset(); });
    turns.erase(&pipeline);
    throw;
  }
  current = &turn;
  hasCopies = false;
  if (session.platform.isHost())
    return;
  // In turn: a rank that is still allocating could not serve a peer's transfer, and a first
  // launch that waits for the whole device could spoil a recording on it.
  together([&] {
    runRanks([&](int rank) {
      turn.ranks[rank]->takeTurn();
      turn.ranks[rank]->rehearse();
    });
    runRanks([&](int rank) { turn.ranks[rank]->recordRuns(); });
  });
}

void Executor::switchTo(const gpipe_pipeline &pipeline) {
  open(pipeline);
  if (hasTurn(pipeline))
    return;
  current = &turns.at(&pipeline);
  hasCopies = false;
  if (exchange)
    exchange->switchTo(current->session);
  // No signal stops this, since there may be steps to save.
  together([&] {
    if (&pipeline != &session.pipeline)
      runRanks([&](int rank) { turns.at(&session.pipeline).ranks[rank]->gatherWeights(); });
    fillCopies(pipeline);
  });
  reportFaults();
  hasCopies = true;
}

void Executor::fillCopies(const gpipe_pipeline &pipeline) {
  auto forEachCopy = [&](const std::function<void(RankMemory &, const gpipe_resident &)> &visit) {
    runRanks([&](int rank) {
      for (const gpipe_resident &resident : items(tablesOf(pipeline, rank).residents))
        if (resident.frame == GPIPE_COPY_FRAME)
          visit(*memories[rank], resident);
    });
  };
  std::set<std::string_view> copied;
  for (const gpipe_rank &stage : items(pipeline.ranks))
    for (const gpipe_resident &resident : items(stage.residents))
      if (resident.frame == GPIPE_COPY_FRAME && isWeight(resident))
        copied.insert(resident.tensor.name);

  runRanks([&](int rank) { current->ranks[rank]->takeTurn(); });
  if (trains(session.pipeline) && !copied.empty())
    for (const LazyArray &weight : residents(GPIPE_TRAINED)) {
      if (copied.erase(weight.name) == 0)
        continue;
      ArrayFile now(
          "the trained weights",
          {{weight.name, [array = Array{weight.type, weight.fetch()}] { return array; }}});
      forEachCopy([&](RankMemory &memory, const gpipe_resident &resident) {
        if (isWeight(resident) && resident.tensor.name == weight.name)
          memory.load(resident, now);
      });
    }
  forEachCopy([&](RankMemory &memory, const gpipe_resident &resident) {
    if (resident.role == GPIPE_CONSTANT)
      memory.loadConstant(resident);
    else if (copied.contains(resident.tensor.name))
      tryReading([&] { memory.load(resident, source.value()); });
  });
}

void Executor::forEachStored(int rank,
                             const std::function<void(const gpipe_resident &)> &visit) const {
  std::set<std::pair<gpipe_frame, gpipe_int>> seen;
  for (const gpipe_pipeline *pipeline : pipelines)
    for (const gpipe_resident &resident : items(tablesOf(*pipeline, rank).residents))
      if (resident.frame < GPIPE_STORE_FRAMES &&
          seen.emplace(resident.frame, resident.offset).second)
        visit(resident);
}

/// A run may take up momentum from the checkpoint of one without.
static bool lacksMomentum(const ArrayFile &file, const gpipe_resident &resident) {
  return resident.role == GPIPE_OPTIMIZER_STATE && !file.contains(resident.tensor.name) &&
         std::string_view(resident.tensor.name).starts_with(concat(names::kMomentumBuffer, "/"));
}

void Executor::load(const ArrayFile &weights, const ArrayFile *optimizerState) {
  auto fileFor = [&](const gpipe_resident &resident) {
    const ArrayFile *file = resident.role == GPIPE_OPTIMIZER_STATE ? optimizerState : &weights;
    bool isStored = isWeight(resident) || resident.role == GPIPE_OPTIMIZER_STATE;
    return isStored && file && !lacksMomentum(*file, resident) ? file : nullptr;
  };
  for (const gpipe_rank &stage : items(session.pipeline.ranks))
    for (const gpipe_resident &resident : items(stage.residents))
      if (const ArrayFile *file = fileFor(resident))
        checkShape(*file, resident);
  setSource(weights);
  auto loadRank = [&](int rank) {
    forEachStored(rank, [&](const gpipe_resident &resident) {
      if (const ArrayFile *file = fileFor(resident))
        memories[rank]->load(resident, *file);
      else
        memories[rank]->clear(resident);
    });
  };
  interruptibly([&] { runRanks(loadRank); });
}

void Executor::setSource(const ArrayFile &weights) {
  source = weights;
  hasCopies = false;
}

void Executor::store(const ArrayFile &weights) {
  auto storeRank = [&](int rank) {
    forEachStored(rank, [&](const gpipe_resident &resident) {
      if (isWeight(resident) && weights.contains(resident.tensor.name))
        memories[rank]->load(resident, weights);
    });
  };
  hasCopies = false;
  interruptibly([&] { runRanks(storeRank); });
}

std::vector<LazyArray> Executor::residents(gpipe_role role) {
  Holders holders(session.pipeline, role);
  std::vector<LazyArray> arrays;
  for (const gpipe_resident *tensor : holders.tensors())
    arrays.push_back({tensor->tensor.name, typeInFiles(*tensor),
                      [this, own = holders.of(tensor->tensor.name)] { return fetchWhole(own); }});
  return arrays;
}

Bytes Executor::fetchWhole(std::span<const Holders::Holder> holders) {
  const gpipe_resident &tensor = *holders.front().resident;
  size_t bytes = typeOf(tensor.tensor).byteCount();
  if (Holding::upToDate(tensor, session.pipeline.mesh, holders.front().rank).isWhole())
    return inFileOrder(tensor, fetch(holders.front(), 0, bytes));
  return inFileOrder(
      tensor, Bytes::make(bytes, [&](std::byte *whole) {
        for (Holders::Holder holder : holders) {
          Holding held = Holding::upToDate(*holder.resident, session.pipeline.mesh, holder.rank);
          held.scatter(fetch(holder, held.placeOf(0), held.placeOf(bytes)).span, 0, {whole, bytes});
        }
      }));
}

Bytes Executor::fetch(Holders::Holder holder, size_t first, size_t end) {
  Bytes contents;
  runRanks([&](int rank) {
    if (rank != holder.rank)
      return;
    // The caller may copy the tensor, which then takes the place of its gradient.
    if (&current->session.pipeline == &session.pipeline)
      current->ranks[rank]->discardAccumulators();
    contents = memories[rank]->fetch(*holder.resident, first, end);
  });
  return exchange ? exchange->broadcast(contents, end - first, holder.rank) : contents;
}

} // namespace gpipe::runtime
