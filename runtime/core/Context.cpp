#include "core/Context.h"

#include <algorithm>

void gpipe_launch(gpipe_context *context, int routine, void *const *buffers) {
  context->launch(routine, buffers);
}

void gpipe_read_input(gpipe_context *context, int input, void *buffer) {
  context->readInput(input, buffer);
}

void gpipe_write_output(gpipe_context *context, int output, const void *buffer) {
  context->writeOutput(output, buffer);
}

void gpipe_finish(gpipe_context *context, int latest) { context->finish(latest); }

gpipe_int gpipe_shard(gpipe_context *context, gpipe_group group) {
  return context->positions[group];
}

void *gpipe_lent_weight(gpipe_context *context, gpipe_int offset) {
  return context->lentWeight(offset);
}

namespace gpipe::runtime {

DryRun::DryRun(const gpipe_program &program, const gpipe_pipeline &pipeline, const FragmentRun &run)
    : program(program), pipeline(pipeline) {
  positions = run.positions;
  run.fragment->function(this, run.frames);
}

void DryRun::launch(int routine, void *const *buffers) {
  std::span operands = items(program.routines.items[routine].operands);
  addresses.insert(addresses.end(), buffers, buffers + operands.size());
  if (!operands.empty())
    launches.emplace_back(routine, std::span(static_cast<std::byte *>(buffers[operands.size() - 1]),
                                             operands.back().bytes));
  if (const gpipe_bound &bound = program.routines.items[routine].bound; bound.capacity > 0)
    extents.insert(bound.extent);
  waitsForOthers |= runtime::waitsForOthers(program, program.routines.items[routine]);
}

void DryRun::finish(int) {}

void DryRun::readInput(int input, void *buffer) {
  ports.inputs.insert(input);
  addresses.push_back(buffer);
  hasBatchedPorts |= pipeline.inputs.items[input].batch_axis >= 0;
}

void DryRun::writeOutput(int output, const void *buffer) {
  ports.outputs.insert(output);
  addresses.push_back(buffer);
  hasBatchedPorts |= pipeline.outputs.items[output].batch_axis >= 0;
}

Dispatcher::Dispatcher(const gpipe_rank &tables, RankMemory &memory, RoutineSet &routines,
                       CollectiveQueue &collectives, const IoStaging &io,
                       Cancellation &cancellation)
    : routines(routines), collectives(collectives), device(memory.device()), io(io),
      cancellation(cancellation), loan(memory.loan) {
  workspaces[0] = workspaces[1] = memory.takeTransient(routines.workspaceBytes());
  if (std::ranges::count(items(tables.actions), 2, &gpipe_action::lane) > 0)
    workspaces[2] = memory.takeTransient(routines.workspaceBytes());
}

void Dispatcher::issue(const FragmentRun &run, bool launches) {
  if (std::optional<Trip> &trip = trips[run.lane]) {
    if (run.firstLaunch == run.endLaunch)
      return routines.takeRounds(*trip);
    routines.finish(*trip);
    trip.reset();
  }
  current = run;
  positions = run.positions;
  launched = 0;
  isLaunching = launches;
  run.fragment->function(this, run.frames);
  flushCopies();
}

void Dispatcher::launch(int routine, void *const *buffers) {
  bool isDue = isLaunching && isInPiece();
  ++launched;
  if (!isDue)
    return;
  cancellation.check();
  flushCopies();
  std::byte *workspace = workspaces[current.lane].get();
  if (rehearses)
    routines.rehearse(routine, buffers, workspace);
  if (startsSums && current.microBatch == 0 && routines.canStartSum(routine))
    routines.startSum(routine, buffers, *current.extents, workspace);
  else if (current.lane == 0)
    routines.run(routine, buffers, *current.extents, workspace);
  else if (std::optional<Trip> trip = routines.start(routine, buffers, *current.extents, workspace))
    trips[current.lane].emplace(std::move(*trip));
}

void Dispatcher::finish(int latest) {
  if (isInPiece())
    collectives.finish(latest);
}

void Dispatcher::readInput(int input, void *buffer) {
  if (!isInPiece())
    return;
  if (std::optional<Copy> copy = io.read(input, current.microBatch, buffer))
    add(*copy);
}

void Dispatcher::writeOutput(int output, const void *buffer) {
  if (!isInPiece())
    return;
  if (io.goesToGpu(output)) {
    flushCopies();
    io.writeToGpu(output, current.microBatch, buffer);
  } else if (std::optional<Copy> copy = io.write(output, current.microBatch, buffer)) {
    if (io.isStagedOutput(output))
      device.holdForDownload();
    add(*copy);
  }
}

bool Dispatcher::Ranges::overlaps(const void *start, size_t bytes) const {
  auto first = reinterpret_cast<uintptr_t>(start);
  auto after = ends.lower_bound(first + bytes);
  return after != ends.begin() && std::prev(after)->second > first;
}

void Dispatcher::Ranges::add(const void *start, size_t bytes) {
  auto first = reinterpret_cast<uintptr_t>(start), end = first + bytes;
  for (auto after = ends.lower_bound(end);
       after != ends.begin() && std::prev(after)->second > first;) {
    auto joined = std::prev(after);
    first = std::min(first, joined->first);
    end = std::max(end, joined->second);
    ends.erase(joined);
  }
  ends[first] = end;
}

void Dispatcher::add(const Copy &copy) {
  if (written.overlaps(copy.to, copy.bytes) || written.overlaps(copy.from, copy.bytes) ||
      read.overlaps(copy.to, copy.bytes))
    flushCopies();
  copies.push_back(copy);
  if (copy.bytes == 0)
    return;
  written.add(copy.to, copy.bytes);
  read.add(copy.from, copy.bytes);
}

void Dispatcher::flushCopies() {
  if (!copies.empty())
    device.copy(copies);
  copies.clear();
  written.ends.clear();
  read.ends.clear();
}

} // namespace gpipe::runtime
