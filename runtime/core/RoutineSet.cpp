#include "core/RoutineSet.h"

#include "formats/Error.h"

namespace gpipe::runtime {
namespace {

bool runsInCore(const gpipe_routine &routine) {
  return routine.function == GPIPE_LOOP || routine.function == GPIPE_COLLECTIVE;
}

/// The rows that a loop goes over, where its bound has so many live ones.
gpipe_int lengthOf(const gpipe_routine &loop, gpipe_int rows) {
  return rows > 0 ? loop.loop.length / loop.bound.capacity * rows : loop.loop.length;
}

/// Cuts the loop that the routine's bound names. A generated kernel reads `rows` itself.
void cutToRows(gpipe_routine &routine, std::span<gpipe_operand> operands, gpipe_int rows) {
  gpipe_bound &bound = routine.bound;
  bound.rows = rows;
  auto cut = [&](gpipe_int &size) { size = size / bound.capacity * rows; };
  if (rows == bound.capacity || bound.cut == GPIPE_UNCUT || routine.function == GPIPE_KERNEL ||
      runsInCore(routine))
    return;
  for (gpipe_int buffer : items(bound.prefixes))
    cut(operands[buffer].bytes);
  if (routine.function == GPIPE_GATHER || routine.function == GPIPE_SCATTER_ADD) {
    cut(bound.cut == GPIPE_CUT_BATCH ? routine.lookup.outer : routine.lookup.indices);
  } else if (routine.function == GPIPE_SAMPLE) {
    cut(routine.sampler.rows);
  } else if (routine.function == GPIPE_SORT || routine.function == GPIPE_SCAN ||
             routine.function == GPIPE_SUPPRESS) {
    gpipe_row_pass &pass = routine.row_pass;
    cut(bound.cut == GPIPE_CUT_BATCH ? pass.rows : pass.length);
    pass.count = std::min(pass.count, pass.length);
  } else if (routine.function == GPIPE_CACHED_ATTENTION) {
    routine.attention.query_rows = routine.attention.key_rows = rows;
  } else if (routine.function == GPIPE_CROSS_ATTENTION) {
    routine.attention.query_rows = rows;
  } else if (routine.function != GPIPE_MATMUL) {
    cut(routine.window.input[2]);
    cut(routine.window.output[2]);
  } else if (gpipe_matmul &gemm = routine.matmul; bound.cut == GPIPE_CUT_BATCH) {
    cut(gemm.batch[gemm.batch[0] > 1 ? 0 : 1]);
  } else {
    cut(bound.cut == GPIPE_CUT_M ? gemm.m : gemm.k);
  }
}

/// All the rows that an extent can give a bound, but for its capacity.
std::vector<gpipe_int> smallerExtents(const gpipe_bound &bound, ExtentLadder ladder) {
  std::vector<gpipe_int> all;
  for (gpipe_int rows = 0; (rows = extentFor(rows + 1, bound.capacity, ladder)) < bound.capacity;)
    all.push_back(rows);
  return all;
}

/// The live rows that a loop's last chunk can have.
std::set<gpipe_int> lastChunksOf(const gpipe_routine &loop) {
  std::set<gpipe_int> all;
  if (exchangesRows(loop))
    for (gpipe_int rows : smallerExtents({.capacity = loop.loop.chunk}, kPackingLadder))
      all.insert(rows);
  else
    for (gpipe_int rows : smallerExtents(loop.bound, kPackingLadder))
      all.insert((lengthOf(loop, rows) - 1) % loop.loop.chunk + 1);
  return all;
}

} // namespace

RoutineSet::RoutineSet(const gpipe_program &program, std::span<const gpipe_int> numbers,
                       Device &device, CollectiveQueue &collectives, ExpertExchange &exchange,
                       Prepare prepare, ExtentLadder ladder, bool preparesAllSizes,
                       size_t workspaceLimit)
    : program(program), device(device), collectives(collectives), exchange(exchange),
      prepare(std::move(prepare)), ladder(ladder), isPreparedAhead(preparesAllSizes),
      workspaceLimit(workspaceLimit), sizes(program.routines.count) {
  for (gpipe_int number : numbers) {
    atSize(static_cast<int>(number), program.routines.items[number].bound.capacity);
    if (exchangesRows(program.routines.items[number]))
      exchange.reserve(program.routines.items[number].loop);
    if (preparesAllSizes)
      prepareAllSizes(static_cast<int>(number));
  }
  mostWorkspace = 0;
  for (gpipe_int number : numbers)
    mostWorkspace = std::max(mostWorkspace, workspaceOf(static_cast<int>(number)));
}

void RoutineSet::prepareAllSizes(int number) {
  const gpipe_routine &routine = program.routines.items[number];
  if (routine.function == GPIPE_LOOP) {
    for (gpipe_int rows : lastChunksOf(routine))
      for (const gpipe_call &call : items(routine.loop.calls))
        atSize(call.routine, std::min(rows, program.routines.items[call.routine].bound.capacity));
  } else if (routine.bound.extent != kChunkExtent) {
    for (gpipe_int rows : smallerExtents(routine.bound, ladder))
      atSize(number, rows);
  }
}

size_t RoutineSet::workspaceOf(int number) const {
  const gpipe_routine &routine = program.routines.items[number];
  size_t most = 0;
  if (routine.function == GPIPE_LOOP) {
    for (const gpipe_call &call : items(routine.loop.calls))
      most = std::max(most, workspaceOf(call.routine));
    return routine.loop.scratch_bytes + most;
  }
  if (!isPreparedAhead && routine.bound.capacity > 0 && routine.workspace_bytes > 0)
    most = std::max<size_t>(routine.workspace_bytes, workspaceLimit);
  for (const auto &[rows, sized] : sizes[number])
    most = std::max({most, sized.prepared.workspaceBytes,
                     sized.starting ? sized.starting->prepared.workspaceBytes : 0});
  return most;
}

const RoutineSet::Sized &RoutineSet::atSize(int number, gpipe_int rows) {
  const gpipe_routine &whole = program.routines.items[number];
  if (whole.bound.cut == GPIPE_UNCUT && rows < whole.bound.capacity)
    rows = 0; // It needs to know only that some are not live.
  if (auto found = sizes[number].find(rows); found != sizes[number].end())
    return found->second;
  auto operands = items(whole.operands);
  Sized &sized = sizes[number][rows] = {whole, {operands.begin(), operands.end()}};
  sized.routine.operands.items = sized.operands.data();
  cutToRows(sized.routine, sized.operands, rows);
  if (!runsInCore(whole))
    sized.prepared = prepare(number, sized.routine);
  if (canStartSum(number)) {
    Sized &starting = *(sized.starting = std::make_unique<Sized>(sized.routine, sized.operands));
    starting.routine.operands.items = starting.operands.data();
    starting.routine.matmul.accumulate = 0;
    starting.operands.back().use = GPIPE_WRITES;
    starting.prepared = prepare(number, starting.routine);
  }
  if (sized.prepared.workspaceBytes > mostWorkspace)
    throw Error("at ", rows, " rows, ", quote(whole.name),
                " needs more workspace than the plan has");
  return sized;
}

// A host prepares sizes inside its steps, and gains too little to prepare each twice.
bool RoutineSet::canStartSum(int number) const {
  const gpipe_routine &routine = program.routines.items[number];
  return isPreparedAhead && routine.function == GPIPE_MATMUL && routine.matmul.accumulate &&
         routine.matmul.experts == 0;
}

void RoutineSet::startSum(int number, void *const *buffers, std::span<const gpipe_int> extents,
                          std::byte *workspace) {
  const gpipe_routine &routine = program.routines.items[number];
  gpipe_int rows = liveRows(extents, routine.bound.extent, routine.bound.capacity);
  if (rows > 0 || routine.bound.capacity == 0)
    return atSize(number, rows).starting->prepared.run(buffers, workspace);
  run(number, buffers, extents, workspace);
  device.zero(buffers[routine.operands.count - 1], items(routine.operands).back().bytes);
}

void RoutineSet::run(int number, void *const *buffers, std::span<const gpipe_int> extents,
                     std::byte *workspace) {
  if (std::optional<Trip> trip = start(number, buffers, extents, workspace)) {
    takeRounds(*trip);
    finish(*trip);
  }
}

std::optional<Trip> RoutineSet::start(int number, void *const *buffers,
                                      std::span<const gpipe_int> extents, std::byte *workspace) {
  const gpipe_routine &routine = program.routines.items[number];
  gpipe_int rows = liveRows(extents, routine.bound.extent, routine.bound.capacity);
  bool isIdle = rows == 0 && routine.bound.capacity > 0;
  if (exchangesRows(routine)) { // Even if it is idle, other ranks may have rows for this one.
    Trip trip{routine.loop, {buffers, buffers + routine.operands.count}, workspace};
    clearTotals(routine, buffers);
    exchange.start(trip, isIdle ? 0 : lengthOf(routine, rows));
    return trip;
  }
  if (isIdle)
    collectives.finish(0); // The program counts this one among those that are under way.
  else if (routine.function == GPIPE_LOOP)
    runLoop(routine, buffers, lengthOf(routine, rows), workspace);
  else if (routine.function == GPIPE_COLLECTIVE)
    collectives.start(routine, rows, buffers);
  else
    atSize(number, rows).prepared.run(buffers, workspace);
  return std::nullopt;
}

void RoutineSet::takeRounds(Trip &trip) {
  exchange.takeRounds(trip, [this, &trip](gpipe_int live) {
    makeCalls(trip.loop, trip.buffers.data(), live, trip.scratch);
  });
}

void RoutineSet::rehearse(int number, void *const *buffers, std::byte *workspace) {
  const gpipe_routine &routine = program.routines.items[number];
  if (routine.function == GPIPE_KERNEL || routine.function == GPIPE_COLLECTIVE ||
      !rehearsed.insert(number).second)
    return;
  if (exchangesRows(routine))
    forEachCall(routine.loop, buffers, workspace, [&](int call, void *const *own) {
      rehearse(call, own, workspace + routine.loop.scratch_bytes);
      run(call, own, {}, workspace + routine.loop.scratch_bytes);
    });
  else if (routine.function == GPIPE_LOOP)
    for (gpipe_int rows : lastChunksOf(routine))
      runLoop(routine, buffers, rows, workspace);
  else
    for (const auto &[rows, sized] : sizes[number]) {
      if (sized.starting)
        sized.starting->prepared.run(buffers, workspace);
      if (sized.starting || rows < routine.bound.capacity)
        sized.prepared.run(buffers, workspace);
    }
}

void RoutineSet::forEachCall(const gpipe_loop &loop, void *const *buffers, std::byte *workspace,
                             const std::function<void(int, void *const *)> &visit) {
  for (const gpipe_call &call : items(loop.calls)) {
    places.clear();
    for (auto [own, offset] : items(call.buffers))
      places.push_back(own < 0 ? workspace + offset : buffers[own]);
    visit(call.routine, places.data());
  }
}

void RoutineSet::makeCalls(const gpipe_loop &loop, void *const *buffers, gpipe_int live,
                           std::byte *workspace) {
  auto runCall = [&](int call, void *const *own) {
    run(call, own, {&live, 1}, workspace + loop.scratch_bytes);
    if (waitsForOthers(program, program.routines.items[call]))
      collectives.finish(0);
  };
  forEachCall(loop, buffers, workspace, std::cref(runCall));
}

void RoutineSet::clearTotals(const gpipe_routine &routine, void *const *buffers) {
  for (gpipe_int total : items(routine.loop.totals))
    device.zero(buffers[total], routine.operands.items[total].bytes);
}

void RoutineSet::runLoop(const gpipe_routine &routine, void *const *buffers, gpipe_int rows,
                         std::byte *workspace) {
  const gpipe_loop &loop = routine.loop;
  auto buffer = [&](gpipe_int number) { return static_cast<std::byte *>(buffers[number]); };
  std::vector<Copy> copies;
  auto flush = [&] {
    if (!copies.empty())
      device.copy(copies);
    copies.clear();
  };

  clearTotals(routine, buffers);
  for (const auto &[slice, first, next] : items(loop.carries))
    copies.push_back({workspace + slice.offset, buffer(first), static_cast<size_t>(slice.bytes)});
  gpipe_int steps = (rows + loop.chunk - 1) / loop.chunk;
  for (gpipe_int count = 0; count < steps; ++count) {
    gpipe_int step = loop.reverse ? steps - 1 - count : count;
    gpipe_int live = std::min(loop.chunk, rows - step * loop.chunk);
    auto liveBytes = [&](gpipe_int bytes) {
      return static_cast<size_t>(bytes / loop.chunk * live);
    };
    for (auto [own, offset, bytes] : items(loop.stepped))
      copies.push_back({workspace + offset, buffer(own) + step * bytes, liveBytes(bytes)});
    flush();
    makeCalls(loop, buffers, live, workspace);
    for (auto [own, offset, bytes] : items(loop.stacked))
      copies.push_back({buffer(own) + step * bytes, workspace + offset, liveBytes(bytes)});
    flush(); // A stack may take what the next copies replace.
    for (const auto &[slice, first, from] : items(loop.carries))
      copies.push_back({count + 1 < steps ? workspace + slice.offset : buffer(slice.buffer),
                        workspace + from, static_cast<size_t>(slice.bytes)});
  }
  flush();
}

} // namespace gpipe::runtime
