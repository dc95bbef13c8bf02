#include "comm/MpiTransport.h"

#include "formats/Error.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <unistd.h>
#include <utility>

namespace gpipe::runtime {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kNoticeTag = 0, kLetterTag = 1, kFirstParcelTag = 2;
/// MPI counts in an int.
constexpr size_t kMostBytes = size_t{1} << 30U;
/// How often the transport's thread looks: while something is in flight, and otherwise.
constexpr auto kBusyTick = 2ms, kIdleTick = 20ms;
/// After a loss, the time to tell the others, and then to remove unfinished files.
constexpr auto kTimeToTell = 200ms, kTimeToUnwind = 800ms;

std::string hostName() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

void printError(const std::string &message) {
  std::fprintf(stderr, "%s: error: %s\n", program_invocation_short_name, message.c_str());
}

[[noreturn]] void awaitExit() {
  while (true)
    ::pause();
}

} // namespace

MpiTransport::MpiTransport() : mpi(loadMpi()), limit(timeLimit(1min)) {
  connect();
  expectHeartbeat();
  server = std::jthread(std::bind_front(&MpiTransport::serve, this));
}

void MpiTransport::connect() {
  // Starting many processes takes longer than a heartbeat should.
  Seconds patience = std::max<Seconds>(limit, 20s);
  silence.start(patience, [patience] {
    printError(
        concat("the other ranks did not all start within ", patience.count(),
               " s; if that is normal, raise GPIPE_TIMEOUT, and to run alone, set GPIPE_MPI=off"));
    ::_exit(1);
  });
  auto seconds = static_cast<unsigned>(std::ceil(std::min(patience.count(), 1e6)));
  auto beforeEnd = [](void *self) { static_cast<MpiTransport *>(self)->leave(); };
  if (const char *error = mpi->start(ownPlace, seconds, beforeEnd, this))
    throw Error("MPI does not start: ", error);
  if (ownPlace.size != launchedProcesses())
    throw Error("the launcher started ", launchedProcesses(), " processes, and MPI sees ",
                ownPlace.size,
                "; give srun --mpi=pmix, build the plug-in for this launcher, or set GPIPE_MPI=off "
                "to run alone");
  hostMates.emplace(*mpi, ownPlace);
}

MpiTransport::~MpiTransport() { leave(); }

void MpiTransport::leave() {
  if (!server.joinable())
    return;
  {
    std::scoped_lock lock(mutex);
    isFinishing = isLeaving = true;
  }
  std::fflush(nullptr);
  waitUntil([&] { return phase == Phase::Parted || isLost; });
  if (isLost)
    awaitExit();
  server.request_stop();
  server.join();
}

void MpiTransport::finish() {
  {
    std::scoped_lock lock(mutex);
    isFinishing = true;
  }
  waitUntil([&] { return isBroken || (phase >= Phase::Settled && verdict == 0); });
  throwIfFailed();
}

void MpiTransport::post(const Parcel &parcel, const Countdown &countdown) {
  std::unique_lock lock(mutex);
  if (failure || isLost) {
    lock.unlock();
    waitUntil([&] { return hasFailed(); });
    throwIfFailed();
  }
  if (isFinishing)
    throw Error("MPI is used after it has ended");
  size_t offset = 0;
  do {
    Parcel piece = parcel;
    piece.bytes = parcel.bytes.subspan(offset, std::min(kMostBytes, parcel.bytes.size() - offset));
    ++*countdown;
    mpi->post(track({piece, [countdown] { --*countdown; }, true}), piece.sends, piece.bytes.data(),
              static_cast<int>(piece.bytes.size()), piece.peer, kFirstParcelTag + piece.tag);
  } while ((offset += kMostBytes) < parcel.bytes.size());
  // A receive whose send is there copies now, and frees the sender.
  advance();
  hostMates->wake(parcel.peer);
}

void MpiTransport::await(const Countdown &countdown) {
  waitUntil([&] { return *countdown == 0 || isBroken; });
  throwIfFailed();
}

void MpiTransport::lower(const Countdown &countdown) {
  --*countdown;
  hostMates->wake(ownPlace.rank);
}

void MpiTransport::fail(std::exception_ptr cause) {
  {
    std::scoped_lock lock(mutex);
    if (phase != Phase::Running && !failure)
      return;
    noteFailure(cause, /*isOwn=*/true);
  }
  waitUntil([&] { return hasFailed(); });
}

void MpiTransport::throwIfFailed() {
  if (!isBroken)
    return;
  if (isLost)
    throw Error(loss);
  std::rethrow_exception(failure);
}

void MpiTransport::sendLetter(int peer, std::string text) {
  if (text.size() > kMostBytes)
    throw Error("a letter of ", text.size(), " bytes is too long for MPI");
  std::scoped_lock lock(mutex);
  if (!isLost && phase == Phase::Running)
    mail(kLetterTag, peer, std::move(text));
}

std::optional<std::string> MpiTransport::takeLetter() {
  std::scoped_lock lock(mutex);
  std::optional<Letter> letter =
      isLost || phase != Phase::Running ? std::nullopt : collect(kLetterTag, letters);
  return letter ? std::optional(std::move(letter->text)) : std::nullopt;
}

// Spinning for long would take the core from a neighbour or a collective, and on a busy host each
// yield costs a time slice. So it sleeps, for an eighth of the time so far, or until it is woken.
void MpiTransport::waitUntil(const std::function<bool()> &isDone) {
  for (Clock::time_point start = Clock::now();;) {
    uint32_t seen = hostMates->timesWoken();
    if (isDone())
      return;
    if (std::scoped_lock lock(mutex); !isLost && advance()) {
      start = Clock::now();
      continue;
    }
    if (Seconds waited = Clock::now() - start; waited > 30us)
      hostMates->sleep(seen, std::min<Seconds>(waited / 8, 1ms));
  }
}

void MpiTransport::serve(const std::stop_token &stop) {
  Seconds period = std::min<Seconds>(limit / 10, 1s);
  Clock::time_point lastBeat, lastCheck, finishedAt;
  bool hasToldOfFinishing = false;
  while (!isLost && phase != Phase::Parted && !stop.stop_requested()) {
    std::unique_lock lock(mutex);
    Clock::time_point now = Clock::now();
    if (now - lastBeat > period) {
      lastBeat = now;
      mail(kNoticeTag, (ownPlace.rank + 1) % ownPlace.size,
           static_cast<char>(Notice::Alive) + hostName());
    }
    advance();
    if (now - lastCheck >= kIdleTick) {
      lastCheck = now;
      while (std::optional<Letter> letter = collect(kNoticeTag, notices))
        read(*letter);
      noticeAbandonment();
    }
    // As a rule all finish together, which saves a notice from each to each.
    if (!isFinishing)
      finishedAt = now;
    else if (phase == Phase::Settling && now - finishedAt > 1s &&
             !std::exchange(hasToldOfFinishing, true))
      tellAll(Notice::Finished, "");
    bool isBusy = !pendings.empty();
    lock.unlock();
    std::this_thread::sleep_for(isBusy ? kBusyTick : kIdleTick);
  }
  if (!isLost)
    return readLastNotices();

  std::unique_lock lock(mutex);
  if (witnessedLoss) {
    tellAll(Notice::Lost, loss);
    Mpi::Completion ignored{};
    for (auto end = Clock::now() + kTimeToTell; Clock::now() < end;
         std::this_thread::sleep_for(1ms))
      while (mpi->poll(ignored))
        continue;
  }
  isBroken = true;
  lock.unlock();
  std::this_thread::sleep_for(kTimeToUnwind);
  if (witnessedLoss && !isUnderOpenMpi())
    mpi->abort(1); // Only the launcher can end a process that is stopped.
  ::_exit(1);
}

/// MPI must not end with a message unread, and heartbeats go on until their senders have parted.
void MpiTransport::readLastNotices() {
  std::this_thread::sleep_for(kIdleTick);
  std::scoped_lock lock(mutex);
  while (collect(kNoticeTag, notices))
    continue;
  for (Mpi::Completion ignored{}; mpi->poll(ignored);)
    continue;
}

void MpiTransport::lose(const std::string &reason, bool isWitness) {
  std::call_once(losing, [&] {
    if (isWitness) {
      printError(reason);
      interruptLauncherIfStuck();
    }
    loss = reason;
    witnessedLoss = isWitness;
    isLost = true;
    lastResort.start(2s, [] { ::_exit(1); });
  });
}

void MpiTransport::expectHeartbeat() {
  silence.start(limit, [this, host = previousHost] {
    lose(concat("rank ", (ownPlace.rank + ownPlace.size - 1) % ownPlace.size,
                host.empty() ? "" : ", on " + quote(host) + ",", " has been silent for ",
                limit.count(), " s: it has died, is stopped or cannot be reached (GPIPE_TIMEOUT ",
                "sets the limit)"),
         /*isWitness=*/true);
  });
}

uint64_t MpiTransport::track(Pending pending) {
  pendings.emplace(++tickets, std::move(pending));
  return tickets;
}

/// Returns whether anything completed.
bool MpiTransport::advance() {
  if (phase == Phase::Parted)
    return false;
  agree();
  bool hasChanged = false;
  for (Mpi::Completion completion{}; mpi->poll(completion); hasChanged = true)
    complete(completion);
  if (hasChanged)
    hostMates->wake(ownPlace.rank);
  return hasChanged;
}

void MpiTransport::complete(const Mpi::Completion &completion) {
  auto [parcel, onCompletion, isParcel] = std::move(pendings.extract(completion.ticket).mapped());
  if (completion.error)
    return lose(concat("rank ", ownPlace.rank, " has lost ",
                       parcel.peer < 0 ? "the others" : concat("rank ", parcel.peer), ": ",
                       completion.error),
                /*isWitness=*/true);
  if (completion.isCancelled)
    return;
  if (isParcel && !parcel.sends &&
      (completion.isTooLong || std::cmp_not_equal(completion.bytes, parcel.bytes.size())))
    return noteFailure(std::make_exception_ptr(Error("rank ", parcel.peer, " sends what rank ",
                                                     ownPlace.rank, " does not expect")),
                       /*isOwn=*/true);
  onCompletion();
  if (isParcel && !parcel.sends)
    hostMates->wake(parcel.peer);
}

void MpiTransport::mail(int tag, int peer, std::string text) {
  auto kept = std::make_shared<std::string>(std::move(text));
  mpi->post(track({{.peer = peer}, [kept] {}}), true, kept->data(), static_cast<int>(kept->size()),
            peer, tag);
}

std::optional<MpiTransport::Letter> MpiTransport::collect(int tag, Inbox &inbox) {
  for (int sender = 0, bytes = 0; mpi->probe(tag, sender, bytes);) {
    Letter &letter = inbox.emplace_back(Letter{sender, std::string(bytes, '\0')});
    mpi->post(track({{.peer = sender}, [&letter] { letter.isComplete = true; }}), false,
              letter.text.data(), bytes, sender, tag);
  }
  if (!inbox.empty() && !inbox.front().isComplete)
    advance();
  // A letter that is stuck holds up only those of its own sender.
  std::set<int> stuck;
  for (Letter &letter : inbox) {
    if (!letter.isComplete)
      stuck.insert(letter.sender);
    if (letter.sender < 0 || stuck.contains(letter.sender))
      continue;
    Letter taken{std::exchange(letter.sender, -1), std::move(letter.text)};
    while (!inbox.empty() && inbox.front().sender < 0)
      inbox.pop_front();
    return taken;
  }
  return std::nullopt;
}

void MpiTransport::tellAll(Notice notice, const std::string &text) {
  for (int peer = 0; peer < ownPlace.size; ++peer)
    if (peer != ownPlace.rank)
      mail(kNoticeTag, peer, static_cast<char>(notice) + text);
}

void MpiTransport::read(const Letter &letter) {
  std::string text = letter.text.substr(1), told = concat("rank ", letter.sender, ": ", text);
  if (text.starts_with("rank "))
    told = text;
  switch (static_cast<Notice>(letter.text.front())) {
  case Notice::Alive:
    previousHost = text;
    if (phase != Phase::Parted)
      expectHeartbeat();
    return;
  case Notice::Finished:
    finishedRanks.insert(letter.sender);
    return;
  case Notice::Failed:
    return noteFailure(std::make_exception_ptr(Error(told)), /*isOwn=*/false);
  case Notice::Misused:
    return noteFailure(std::make_exception_ptr(UsageError(told)), /*isOwn=*/false);
  case Notice::Lost:
    return lose(text, /*isWitness=*/false);
  }
}

void MpiTransport::noteFailure(std::exception_ptr cause, bool isOwn) {
  if (failure || isLost)
    return;
  failure = cause;
  for (const auto &[ticket, pending] : pendings)
    if (pending.isParcel && !pending.parcel.sends)
      mpi->cancel(ticket);
  if (!isOwn)
    return;
  try {
    std::rethrow_exception(cause);
  } catch (const UsageError &error) {
    tellAll(Notice::Misused, error.what());
  } catch (const Aborted &) {
    tellAll(Notice::Failed, concat("rank ", ownPlace.rank, " has aborted"));
  } catch (const std::exception &error) {
    tellAll(Notice::Failed, describeFailure(error));
  } catch (...) {
    tellAll(Notice::Failed, concat("rank ", ownPlace.rank, " has failed"));
  }
}

/// A parcel for a rank that has finished can only be one that is just completing.
void MpiTransport::noticeAbandonment() {
  auto abandoned = std::ranges::find_if(pendings, [&](const auto &entry) {
    return entry.second.isParcel && finishedRanks.contains(entry.second.parcel.peer);
  });
  ticksAbandoned = abandoned == pendings.end() ? 0 : ticksAbandoned + 1;
  if (ticksAbandoned > 1s / kIdleTick && phase == Phase::Running)
    noteFailure(std::make_exception_ptr(Error("rank ", abandoned->second.parcel.peer,
                                              " has finished, and rank ", ownPlace.rank,
                                              " still waits for it; all must do the same steps")),
                /*isOwn=*/true);
}

void MpiTransport::agree() {
  auto begin = [&](Phase during, Phase after) {
    phase = during;
    auto end = [this, after] {
      if (after == Phase::Parted)
        silence.cancel();
      phase = after;
    };
    mpi->postMaximum(track({{.peer = -1}, end}), &verdict);
  };
  auto isReceive = [](const auto &entry) {
    return entry.second.isParcel && !entry.second.parcel.sends;
  };
  if (phase == Phase::Running &&
      (failure ? std::ranges::none_of(pendings, isReceive) : isFinishing)) {
    verdict = failure != nullptr;
    begin(Phase::Settling, Phase::Settled);
  }
  if (phase >= Phase::Settled && failure && !isBroken.exchange(true))
    hostMates->wake(ownPlace.rank);
  if (phase == Phase::Settled && isLeaving)
    begin(Phase::Parting, Phase::Parted);
}

} // namespace gpipe::runtime
