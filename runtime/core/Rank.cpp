#include "core/Rank.h"

#include "core/Actions.h"

#include <algorithm>
#include <cmath>
#include <iostream>

namespace gpipe::runtime {
namespace {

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
      replica(replicaOf(pipeline, number)), positions(positionsOf(pipeline.mesh, number)),
      extents(pipeline.micro_batches), arena(takeArena()),
      flags(session.platform.allocateHost((1 + program.routines.count) * sizeof(int))),
      frames(locateFrames()), portsOfFragments(findPorts()),
      io(pipeline, number, unionOf(portsOfFragments), session.platform, memory),
      routines(program, items(tables.routines), device, launchedCollectives, exchange,
               std::bind_front(&Rank::prepareRoutine, this),
               generates(pipeline) ? kGenerationLadder : kPackingLadder, !session.platform.isHost(),
               session.options.overridesPlan ? session.options.workspaceLimit : 0),
      dispatcher(tables, memory, routines, launchedCollectives, io, *session.cancellation),
      startingActions(tables.actions.count) {
  checkAllocation();
  if (session.observers.profile)
    session.observers.profile->noteDevice(number, device, memory.plannedBytes());
  if (session.measuresGradients)
    meter.emplace(pipeline, number, framesOf(pipeline.micro_batches - 1), session.platform);
  clearFlags();
  for (int fragment = 0; fragment < tables.fragments.count; ++fragment) {
    DryRun run(program, pipeline, runOf(fragment, 0));
    if (run.waitsForOthers)
      jointFragments.insert(fragment);
    for (auto [routine, result] : run.launches)
      if (routines.canStartSum(routine))
        sums.noteStarted(result);
  }
  size_t tickets = ticketOf(tables.transfers.count, 0);
  for (const gpipe_collective &collective : items(tables.collectives))
    collectives.emplace_back(collective, framesOf(pipeline.micro_batches - 1), pipeline.mesh,
                             number, tickets++);
  device.reserveTickets(tickets);
  for (const gpipe_action &action : items(tables.actions)) {
    if (action.verb == GPIPE_PAUSE) {
      startingActions = actions.size();
    } else if (!memory.loan && session.pausesBeforeUpdate() && isUpdate(tables, action)) {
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

Routine Rank::prepareRoutine(int index, const gpipe_routine &routine) {
  session.cancellation->check();
  Routine prepared = device.prepare(routine, badIndexFlag(index));
  if (routine.function == GPIPE_GATHER || routine.function == GPIPE_SCATTER_ADD)
    lookups.insert(index);
  if (session.options.timesRoutines && session.observers.profile)
    timeRoutine(index, routine, prepared);
  return prepared;
}

/// A profile prices routines at full size, so one that is cut counts for that much more.
void Rank::timeRoutine(int index, const gpipe_routine &description, Routine &routine) {
  const gpipe_bound &bound = description.bound;
  double weight =
      bound.rows > 0 ? static_cast<double>(bound.capacity) / static_cast<double>(bound.rows) : 1;
  if (bound.rows == 0 && bound.capacity > 0) // Its share of the work is not known.
    return;
  routine.run = [this, index, weight, run = routine.run](void *const *buffers,
                                                         std::byte *workspace) {
    device.notify([this](Time start) { routineStart = start; });
    run(buffers, workspace);
    device.notify([this, index, weight](Time end) {
      if (steps > 0)
        session.observers.profile->addRoutine(number, index, steps > 1,
                                              weight * Interval{routineStart, end}.microseconds());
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
    return {name, [this, run = pieceOf(action)] { dispatcher.issue(run); },
            isUpdate(tables, action)};
  if (action.verb == GPIPE_PAUSE)
    return {name, [] {}};
  if (action.verb == GPIPE_START)
    return {name, [this, subject] { collectives[subject].start(device); }};
  if (action.verb == GPIPE_FINISH)
    return {name, [this, subject] { collectives[subject].finish(device); }};
  size_t ticket = ticketOf(subject, action.micro_batch);
  if (action.verb == GPIPE_WAIT)
    return {name, [this, ticket] { device.wait(ticket); }};
  return {name, makePost(subject, action.micro_batch, ticket)};
}

std::function<void()> Rank::makePost(int subject, int microBatch, size_t ticket) {
  const gpipe_transfer &transfer = tables.transfers.items[subject];
  std::vector<std::span<std::byte>> buffers;
  for (const gpipe_buffer &buffer : items(transfer.buffers))
    buffers.push_back(locate(buffer, framesOf(microBatch), positions));
  gpipe_int ordinal = std::count_if(tables.transfers.items, &transfer, [&](const auto &earlier) {
    return earlier.peer == transfer.peer && earlier.sends == transfer.sends;
  });
  gpipe_int identity = ordinal * pipeline.micro_batches + microBatch;
  int peer = peerOf(pipeline, number, transfer);
  // A process that cannot read its data takes all rows for live, and its peer would not know.
  bool trims = !Processes::current() || !session.survivesBadData || generates(pipeline);
  return [this, &transfer, microBatch, ticket, peer, buffers, identity, trims]() mutable {
    for (size_t index = 0; trims && index < buffers.size(); ++index)
      if (const gpipe_buffer &whole = transfer.buffers.items[index]; whole.capacity > 0) {
        gpipe_int rows = liveRows(extents[microBatch], whole.extent, whole.capacity);
        // No message is empty, even of an encoder that did not run.
        buffers[index] = {buffers[index].data(), static_cast<size_t>(std::max<gpipe_int>(
                                                     whole.bytes / whole.capacity * rows, 1))};
      }
    device.post(ticket, Message{transfer.sends != 0, peer, buffers, identity});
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
  std::vector<Memory> borrowed = borrow();
  io.refill();
  sums.clear();
  dispatcher.rehearses = true;
  for (int fragment = 0; fragment < tables.fragments.count; ++fragment)
    performLatest(GPIPE_RUN, fragment);
  dispatcher.rehearses = false;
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

// NCCL would have to capture a collective on all its ranks at once, and could not name a stall.
void Rank::recordRuns() {
  if (memory.loan) // Its addresses change from pass to pass.
    return;
  for (size_t index = 0; index < actions.size(); ++index)
    if (const gpipe_action &action = tables.actions.items[index];
        action.verb == GPIPE_RUN && !jointFragments.contains(action.subject))
      recordedRuns[index] =
          recordings.add(pieceOf(action), DryRun(program, pipeline, pieceOf(action)));
  chooseRecordings({});
  device.synchronize();
}

// The caller's arrays on a GPU are elsewhere in each call, so no recording can write to them.
void Rank::chooseRecordings(const Feed &feed) {
  for (auto [index, run] : recordedRuns) {
    const gpipe_action &action = tables.actions.items[index];
    bool writesToGpu =
        std::ranges::any_of(portsOfFragments[action.subject].outputs,
                            [&](int output) { return feed.outputsOnGpu.contains(output); });
    actions[index].issue = writesToGpu ? makeAction(action).issue : recordings.issueFor(run);
  }
  hasUnrecordedRuns = !feed.outputsOnGpu.empty();
}

void Rank::openBatch(int64_t newBatch, const Feed &feed, bool startsSums) {
  batch = newBatch;
  ++steps;
  bool hasExtents = pipeline.packings.count > 0 || generates(pipeline);
  if (hasExtents)
    for (int microBatch = 0; microBatch < pipeline.micro_batches; ++microBatch)
      extents[microBatch] = feed.extentsOf({batch, replica * pipeline.micro_batches + microBatch});
  io.close();
  if (std::exchange(dispatcher.startsSums, startsSums) != startsSums || hasExtents ||
      hasUnrecordedRuns || !feed.outputsOnGpu.empty())
    chooseRecordings(feed);
  io.open(batch, feed);
}

// Every transfer still happens, so the order that was proved holds.
void Rank::runForward(int64_t newBatch, const Feed &feed) {
  dropOutputs();
  openBatch(newBatch, feed, dispatcher.startsSums);
  for (size_t index = 0; index < actions.size(); ++index) {
    const gpipe_action &action = tables.actions.items[index];
    if (action.verb == GPIPE_RUN
            ? tables.fragments.items[action.subject].kind == GPIPE_FORWARD
            : !isCollective(action) ||
                  tables.collectives.items[action.subject].kind == GPIPE_ALL_GATHER)
      perform(index, actions[index]);
  }
  device.synchronize();
  deliverOutputs();
}

void Rank::startStep(int64_t newBatch, const Feed &feed, bool accumulates) {
  dropOutputs();
  streamStep(newBatch, feed, accumulates);
  deliverOutputs();
}

void Rank::streamStep(int64_t newBatch, const Feed &feed, bool accumulates) {
  openBatch(newBatch, feed, !accumulates);
  *overflowFlag() = 0;
  if (accumulates)
    sums.leaveOneCopy();
  else
    sums.clear();
  for (size_t index = 0; index < startingActions; ++index)
    perform(index, actions[index]);
  inspectAccumulators();
  io.readNext();
  io.refill();
  device.synchronize();
  poll();
}

std::vector<Memory> Rank::borrow() {
  std::vector<Memory> all;
  if (!memory.loan)
    return all;
  auto add = [&](void *start, size_t bytes) {
    if (start)
      all.push_back(device.borrow({static_cast<std::byte *>(start), bytes}));
  };
  for (const gpipe_resident &resident : items(tables.residents))
    if (resident.frame == GPIPE_WEIGHT_FRAME)
      add(memory.loan->weights.at(resident.offset),
          Holding::inMemory(resident, pipeline.mesh, number).placeOf(bytesOf(resident.tensor)));
  for (auto [lent, ports] : {std::pair{&memory.loan->inputs, pipeline.inputs.items},
                             {&memory.loan->outputs, pipeline.outputs.items}})
    for (const auto &[port, tensors] : *lent)
      for (void *tensor : tensors)
        add(tensor, bytesOf(ports[port].tensor));
  return all;
}

void Rank::runPass(bool isBackward) {
  std::vector<Memory> borrowed = borrow();
  ++steps;
  if (!isBackward)
    sums.clear();
  for (size_t index = isBackward ? startingActions : 0;
       index < (isBackward ? actions.size() : startingActions); ++index)
    perform(index, actions[index]);
  device.synchronize();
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

void Rank::gatherWeights() {
  Action gather{"all-gather of the weights", [this] {
                  for (int index = 0; index < tables.collectives.count; ++index)
                    if (tables.collectives.items[index].kind == GPIPE_ALL_GATHER) {
                      collectives[index].start(device);
                      collectives[index].finish(device);
                    }
                }};
  device.perform(gather);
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
  if (isRun && entry.end_launch == 0 && io.stagesAny(portsOfFragments[entry.subject].outputs))
    io.download(portsOfFragments[entry.subject].outputs, entry.micro_batch);
}

bool Rank::admitRun(const gpipe_action &run) {
  // Queued work cannot be taken back, and must finish before the weights can be read. So only one
  // run waits behind the current one, which is enough to keep the device busy.
  while (session.cancellation->keepsWeights() && runsQueued > 1) {
    io.readNext();
    device.advance();
  }
  if (isUpdate(tables, run))
    return session.cancellation->beginUpdate();
  // The stage's other ranks may have begun this run already.
  return !session.cancellation->isRequested() || jointFragments.contains(run.subject);
}

void Rank::afterAction(size_t index, Time end) {
  const auto &[verb, subject, microBatch, firstLaunch, endLaunch, lane] =
      tables.actions.items[index];
  auto &[trace, profile] = session.observers;
  if (trace)
    trace->add(number, index, batch + 1, {actionStart, end});
  if (verb != GPIPE_RUN)
    return;
  --runsQueued;
  Time &runStart = runStarts[lane];
  if (firstLaunch == 0)
    runStart = actionStart;
  else if (lane != 0)
    runStart += actionStart - pieceEnds[lane];
  pieceEnds[lane] = end;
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
      if (std::string_view node = lookup.node; node.ends_with(names::kBoundSuffix))
        return concat("node ", quote(node.substr(0, node.size() - names::kBoundSuffix.size())),
                      lookup.entries == 1
                          ? " has inputs whose sizes do not suit each other"
                          : concat(" gives a size beyond its bound of ", lookup.entries - 1,
                                   "; compile with a larger --bound"));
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
  GradientMeter own(pipeline, number, framesOf(pipeline.micro_batches - 1), session.platform);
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
    if (const std::string &method = routines.methodOf(static_cast<int>(index)); !method.empty())
      os << "rank " << number << ", " << program.routines.items[index].name << ": " << method
         << "\n";
}

} // namespace gpipe::runtime
