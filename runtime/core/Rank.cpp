#include "core/Rank.h"

#include "core/Actions.h"

#include <algorithm>
#include <cmath>
#include <iostream>

namespace gpipe::runtime {
namespace {

/// Each takes time to make, and device memory. Runs beyond these are issued launch by launch.
constexpr size_t kMostRecordings = 256;

PortSet unionOf(std::vector<PortSet> sets) {
  PortSet all;
  for (PortSet &ports : sets) {
    all.inputs.merge(ports.inputs);
    all.outputs.merge(ports.outputs);
  }
  return all;
}

} // namespace

Rank::Rank(const Session &session, RankMemory &memory, int number)
    : tables(tablesOf(session.pipeline, number)), session(session), memory(memory),
      device(memory.device()), program(session.program), pipeline(session.pipeline), number(number),
      replica(replicaOf(pipeline, number)), arena(takeArena()),
      flags(session.platform.allocateHost((1 + program.routines.count) * sizeof(int))),
      frames(locateFrames()), portsOfFragments(findPorts()),
      io(pipeline, replica, unionOf(portsOfFragments), session.platform, memory),
      dispatcher(memory, prepareRoutines(), io, *session.cancellation),
      startingActions(tables.actions.count) {
  checkAllocation();
  if (session.observers.profile)
    session.observers.profile->noteDevice(number, device, memory.plannedBytes());
  if (session.measuresGradients)
    meter.emplace(tables, replica, framesOf(pipeline.micro_batches - 1), session.platform);
  clearFlags();
  size_t tickets = static_cast<size_t>(tables.transfers.count) * pipeline.micro_batches;
  for (const gpipe_collective &collective : items(tables.collectives))
    collectives.emplace_back(collective, framesOf(pipeline.micro_batches - 1),
                             coordinateOf(pipeline.mesh, number)[collective.axis], tickets++);
  device.reserveTickets(tickets);
  for (const gpipe_action &action : items(tables.actions)) {
    if (session.pausesBeforeUpdate() && isUpdate(tables, action)) {
      startingActions = std::min(startingActions, actions.size());
      skippedUpdate[actions.size()] = {"skipped update", [this, run = pieceOf(action)] {
                                         dispatcher.issue(run, /*launches=*/false);
                                       }};
    }
    actions.push_back(makeAction(action));
  }
}

Memory Rank::takeArena() {
  memory.rewind();
  return memory.takeTransient(tables.arena_bytes);
}

void Rank::takeTurn() {
  memory.poll = [this] { poll(); };
  io.forgetBatch();
}

std::vector<char *> Rank::locateFrames() const {
  int framesEach = tables.frames.count / pipeline.micro_batches;
  std::vector<char *> starts;
  for (int cell = 0; cell < tables.frames.count; ++cell) {
    int frame = cell % framesEach;
    std::byte *start = frame < GPIPE_STORE_FRAMES ? memory.startOf(static_cast<gpipe_frame>(frame))
                                                  : arena.get() + tables.frames.items[cell];
    starts.push_back(reinterpret_cast<char *>(start));
  }
  return starts;
}

std::vector<PortSet> Rank::findPorts() const {
  std::vector<PortSet> ports(tables.fragments.count);
  for (int fragment = 0; fragment < tables.fragments.count; ++fragment)
    ports[fragment] = DryRun(program, pipeline, runOf(fragment, 0)).ports;
  return ports;
}

std::vector<Routine> Rank::prepareRoutines() {
  std::vector<Routine> routines(program.routines.count);
  for (gpipe_int index : items(tables.routines)) {
    session.cancellation->check();
    const gpipe_routine &routine = program.routines.items[index];
    routines[index] = device.prepare(routine, badIndexFlag(index));
    if (routine.function == GPIPE_GATHER || routine.function == GPIPE_SCATTER_ADD)
      lookups.push_back(index);
    if (session.options.timesRoutines && session.observers.profile)
      timeRoutine(static_cast<int>(index), routines[index]);
  }
  return routines;
}

void Rank::timeRoutine(int index, Routine &routine) {
  routine.run = [this, index, run = routine.run](void *const *buffers, std::byte *workspace) {
    device.notify([this](Time start) { routineStart = start; });
    run(buffers, workspace);
    device.notify([this, index](Time end) {
      if (steps > 0)
        session.observers.profile->addRoutine(number, index, steps > 1, {routineStart, end});
    });
  };
}

void Rank::checkAllocation() const {
  size_t allocated = device.allocatedBytes();
  if (allocated <= memory.plannedBytes())
    return;
  std::string excess = concat("rank ", number, " takes ", allocated,
                              " bytes, and its plan has room for ", memory.plannedBytes());
  if (!session.options.overridesPlan)
    throw Error(excess, "; to run it all the same, give --workspace");
  std::cerr << concat("warning: with this --workspace, ", excess, "\n");
}

Action Rank::makeAction(const gpipe_action &action) {
  std::string name = nameOf(pipeline, number, action);
  int subject = action.subject;
  if (action.verb == GPIPE_RUN)
    return {name, [this, run = pieceOf(action)] { dispatcher.issue(run); }};
  if (action.verb == GPIPE_START)
    return {name, [this, subject] { collectives[subject].start(device); }};
  if (action.verb == GPIPE_FINISH)
    return {name, [this, subject] { collectives[subject].finish(device); }};
  size_t ticket = subject * pipeline.micro_batches + action.micro_batch;
  if (action.verb == GPIPE_WAIT)
    return {name, [this, ticket] { device.wait(ticket); }};
  return {name, makePost(subject, action.micro_batch, ticket)};
}

std::function<void()> Rank::makePost(int subject, int microBatch, size_t ticket) {
  const gpipe_transfer &transfer = tables.transfers.items[subject];
  std::vector<std::span<std::byte>> buffers;
  for (const gpipe_buffer &buffer : items(transfer.buffers))
    buffers.push_back(locate(buffer, framesOf(microBatch), replica));
  gpipe_int ordinal = std::count_if(tables.transfers.items, &transfer, [&](const auto &earlier) {
    return earlier.peer == transfer.peer && earlier.sends == transfer.sends;
  });
  gpipe_int identity = ordinal * pipeline.micro_batches + microBatch;
  int peer = peerOf(pipeline, number, transfer);
  return [this, ticket, sends = transfer.sends != 0, peer, buffers, identity] {
    device.post(ticket, Message{sends, peer, buffers, identity});
  };
}

void Rank::rehearse() {
  // Some micro-batches may lack an action, but the latest that has it is the same on both ranks.
  std::map<std::pair<gpipe_verb, int>, std::map<int, std::vector<const Action *>>> pieces;
  for (size_t index = 0; index < actions.size(); ++index) {
    const gpipe_action &action = tables.actions.items[index];
    pieces[{action.verb, action.subject}][action.micro_batch].push_back(&actions[index]);
  }
  auto performLatest = [&](gpipe_verb verb, int subject) {
    if (const auto &byMicroBatch = pieces[{verb, subject}]; !byMicroBatch.empty())
      for (const Action *piece : byMicroBatch.rbegin()->second)
        device.perform(*piece);
  };
  io.refill();
  device.zero(accumulators().data(), accumulators().size());
  for (int fragment = 0; fragment < tables.fragments.count; ++fragment)
    performLatest(GPIPE_RUN, fragment);
  inspectAccumulators();
  device.synchronize();
  clearFlags();
  for (int transfer = 0; transfer < tables.transfers.count; ++transfer) {
    performLatest(GPIPE_POST, transfer);
    performLatest(GPIPE_WAIT, transfer);
    device.synchronize();
  }
  for (int collective = 0; collective < tables.collectives.count; ++collective) {
    performLatest(GPIPE_START, collective);
    performLatest(GPIPE_FINISH, collective);
    device.synchronize();
  }
}

void Rank::recordRuns() {
  std::map<std::tuple<int, int, int, int, std::vector<const void *>>, std::function<void()>>
      recordings;
  for (size_t index = 0; index < actions.size(); ++index) {
    const auto &[verb, fragment, microBatch, first, end] = tables.actions.items[index];
    if (verb != GPIPE_RUN)
      continue;
    std::function<void()> &issue = actions[index].issue;
    DryRun dryRun(program, pipeline, runOf(fragment, microBatch));
    std::tuple work{fragment, first, end, dryRun.hasBatchedPorts ? microBatch : 0,
                    dryRun.addresses};
    if (auto found = recordings.find(work); found != recordings.end())
      issue = found->second;
    else if (recordings.size() < kMostRecordings)
      issue = recordings[work] = device.record(issue);
  }
  device.synchronize();
}

void Rank::startStep(int64_t newBatch, const Feed &feed) {
  batch = newBatch;
  ++steps;
  io.open(batch, feed);
  *overflowFlag() = 0;
  device.zero(accumulators().data(), accumulators().size());
  for (size_t index = 0; index < startingActions; ++index)
    perform(index, actions[index]);
  inspectAccumulators();
  io.readNext();
  io.refill();
  device.synchronize();
  poll();
}

void Rank::finishStep(bool updates) {
  io.readHyperparameters();
  for (size_t index = startingActions; index < actions.size(); ++index)
    if (auto skipped = skippedUpdate.find(index); !updates && skipped != skippedUpdate.end())
      perform(index, skipped->second);
    else if (updates || !isCollective(tables.actions.items[index]))
      perform(index, actions[index]);
  device.synchronize();
}

void Rank::perform(size_t index, const Action &action) {
  poll();
  const gpipe_action &entry = tables.actions.items[index];
  bool isRun = entry.verb == GPIPE_RUN, isTimed = session.options.timesWork;
  if (isRun && !admitRun(entry))
    return;
  if (isTimed)
    device.notify([this](Time start) { actionStart = start; });
  device.perform(action);
  if (isTimed || (isRun && (session.cancellation->keepsWeights() ||
                            !portsOfFragments[entry.subject].outputs.empty()))) {
    runsQueued += isRun;
    device.notify([this, index](Time end) { afterAction(index, end); });
  }
}

bool Rank::admitRun(const gpipe_action &run) {
  // Queued work cannot be taken back, and must finish before the weights can be read. So only one
  // run waits behind the current one, which is enough to keep the device busy.
  while (session.cancellation->keepsWeights() && runsQueued > 1) {
    io.readNext();
    device.advance();
  }
  return isUpdate(tables, run) ? session.cancellation->beginUpdate()
                               : !session.cancellation->isRequested();
}

void Rank::afterAction(size_t index, Time end) {
  const auto &[verb, subject, microBatch, firstLaunch, endLaunch] = tables.actions.items[index];
  auto &[trace, profile] = session.observers;
  if (trace)
    trace->add(number, index, batch + 1, {actionStart, end});
  if (verb != GPIPE_RUN)
    return;
  --runsQueued;
  if (firstLaunch == 0)
    runStart = actionStart;
  if (endLaunch != 0)
    return;
  if (profile)
    profile->addFragment(number, subject, steps > 1, {runStart, end});
  io.deliver(portsOfFragments[subject].outputs, microBatch);
}

void Rank::poll() {
  session.cancellation->check();
  // Indices mean nothing in a rehearsal, or once a peer has skipped the run that makes them.
  if (steps == 0 || session.survivesBadData)
    return;
  std::string fault = describeBadIndex();
  if (fault.empty() || session.cancellation->wasRequested())
    return;
  if (Processes::current()) // The others do not know of it.
    throw Error(fault);
  throw BadIndex(fault);
}

std::string Rank::describeBadIndex() const {
  for (gpipe_int index : lookups)
    if (*badIndexFlag(index) != 0) {
      const gpipe_lookup &lookup = program.routines.items[index].lookup;
      return concat("an index, such as a token id, is out of range for node ", quote(lookup.node),
                    ", which has ", lookup.entries, " entries");
    }
  return "";
}

void Rank::inspectAccumulators() {
  if (pipeline.scales_loss || (session.survivesBadData && !skippedUpdate.empty()))
    device.findNonFinite({reinterpret_cast<const float *>(accumulators().data()),
                          accumulators().size() / sizeof(float)},
                         overflowFlag());
  if (meter)
    meter->measure(device);
}

std::string Rank::findNonFiniteGradient() {
  GradientMeter own(tables, replica, framesOf(pipeline.micro_batches - 1), session.platform);
  own.measure(device);
  device.synchronize();
  SquaredNorms norms;
  own.addTo(norms);
  auto odd = std::ranges::find_if(norms, [](const auto &x) { return !std::isfinite(x.second); });
  return odd == norms.end() ? "" : std::string(odd->first);
}

void Rank::clearFlags() { std::fill(overflowFlag(), badIndexFlag(program.routines.count), 0); }

void Rank::printMethods(std::ostream &os) const {
  for (gpipe_int index : items(tables.routines))
    if (const std::string &method = dispatcher.routines[index].method; !method.empty())
      os << "rank " << number << ", " << program.routines.items[index].name << ": " << method
         << "\n";
}

} // namespace gpipe::runtime
