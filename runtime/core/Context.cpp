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

gpipe_int gpipe_replica(gpipe_context *context) { return context->replica; }

namespace gpipe::runtime {

Survey::Survey(const gpipe_program &program, const gpipe_pipeline &pipeline, const StageRun &run)
    : program(program), pipeline(pipeline) {
  replica = run.replica;
  run.stage(this, run.frames);
}

void Survey::launch(int routine, void *const *buffers) {
  addresses.insert(addresses.end(), buffers,
                   buffers + program.routines.items[routine].operands.count);
}

void Survey::readInput(int input, void *buffer) {
  ports.inputs.insert(input);
  addresses.push_back(buffer);
  hasBatchedPorts |= pipeline.inputs.items[input].batch_axis >= 0;
}

void Survey::writeOutput(int output, const void *buffer) {
  ports.outputs.insert(output);
  addresses.push_back(buffer);
  hasBatchedPorts |= pipeline.outputs.items[output].batch_axis >= 0;
}

Launcher::Launcher(Device &device, std::vector<Routine> routines, const Mailbox &mailbox,
                   Brake &brake)
    : routines(std::move(routines)), device(device), mailbox(mailbox), brake(brake) {
  size_t workspaceBytes = 0;
  for (const Routine &routine : this->routines)
    workspaceBytes = std::max(workspaceBytes, routine.workspaceBytes);
  workspace = device.allocate(workspaceBytes);
}

void Launcher::issue(const StageRun &run, bool launches) {
  current = run;
  replica = run.replica;
  launched = 0;
  isLaunching = launches;
  run.stage(this, run.frames);
  flushCopies();
}

void Launcher::launch(int routine, void *const *buffers) {
  bool isDue = isLaunching && isInPiece();
  ++launched;
  if (!isDue)
    return;
  brake.check();
  flushCopies();
  routines[routine].run(buffers, workspace.get());
}

void Launcher::readInput(int input, void *buffer) {
  if (!isInPiece())
    return;
  if (std::optional<Copy> copy = mailbox.read(input, current.microBatch, buffer))
    add(*copy);
}

void Launcher::writeOutput(int output, const void *buffer) {
  if (!isInPiece())
    return;
  if (std::optional<Copy> copy = mailbox.write(output, current.microBatch, buffer))
    add(*copy);
}

bool Launcher::Ranges::overlaps(const void *start, size_t bytes) const {
  auto first = reinterpret_cast<uintptr_t>(start);
  auto after = ends.lower_bound(first + bytes);
  return after != ends.begin() && std::prev(after)->second > first;
}

void Launcher::Ranges::add(const void *start, size_t bytes) {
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

void Launcher::add(const Copy &copy) {
  if (written.overlaps(copy.to, copy.bytes) || written.overlaps(copy.from, copy.bytes) ||
      read.overlaps(copy.to, copy.bytes))
    flushCopies();
  copies.push_back(copy);
  if (copy.bytes == 0)
    return;
  written.add(copy.to, copy.bytes);
  read.add(copy.from, copy.bytes);
}

void Launcher::flushCopies() {
  if (!copies.empty())
    device.copy(copies);
  copies.clear();
  written.ends.clear();
  read.ends.clear();
}

} // namespace gpipe::runtime
