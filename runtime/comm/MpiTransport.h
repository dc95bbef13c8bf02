// Carries parcels between processes, and ends them all if one fails, leaves or falls silent.

#pragma once

#include "comm/DeadlineTimer.h"
#include "comm/Neighbours.h"
#include "comm/Transport.h"

#include <deque>
#include <map>
#include <set>
#include <string>

namespace gpipe::runtime {

/// A thread of its own keeps MPI advancing while the rank computes. It also sends a heartbeat to
/// the next rank, so a slow step trips nothing, and the cost does not grow with the job.
///
/// A process that fails tells all others. Each withdraws its receives, and only once all have do
/// waits throw, so no buffer is freed under MPI. Where a process is lost there can be no such
/// agreement: MPI is left alone from then on, and every process exits within two seconds.
class MpiTransport final : public Transport {
public:
  /// Waits for all processes.
  MpiTransport();
  ~MpiTransport() override;

  void post(const Parcel &parcel, const Countdown &countdown) override;
  void await(const Countdown &countdown) override;
  void lower(const Countdown &countdown) override;
  bool hasFailed() const override { return isBroken; }
  void fail(std::exception_ptr cause) override;
  void throwIfFailed();
  bool hasLostOne() const { return isLost; }
  bool isRunning() const { return phase == Phase::Running && !isLost; }

  /// Waits until no process will post any more, and throws if one of them failed.
  void finish();

  /// Letters need no receive. Those of one sender arrive in order.
  void sendLetter(int peer, std::string text);
  std::optional<std::string> takeLetter();

  const Mpi::Place &place() const { return ownPlace; }
  Neighbours &neighbours() { return *hostMates; }

private:
  /// What processes tell each other about themselves.
  enum class Notice : char { Alive, Finished, Failed, Misused, Lost };
  /// How far the processes have agreed: that none will post, and then that none needs MPI.
  enum class Phase : uint8_t { Running, Settling, Settled, Parting, Parted };

  struct Pending {
    /// Unless it is a parcel, only its peer is set.
    Parcel parcel;
    std::function<void()> onCompletion;
    bool isParcel = false;
  };

  struct Letter {
    int sender;
    std::string text;
    bool isComplete = false;
  };
  using Inbox = std::deque<Letter>;

  void connect();
  void leave();
  void serve(const std::stop_token &stop);
  void waitUntil(const std::function<bool()> &isDone);
  void readLastNotices();
  /// Any thread may call this, with or without the lock.
  void lose(const std::string &reason, bool isWitness);

  // The rest need the lock.

  uint64_t track(Pending pending);
  bool advance();
  void complete(const Mpi::Completion &completion);
  void mail(int tag, int peer, std::string text);
  std::optional<Letter> collect(int tag, Inbox &inbox);
  void tellAll(Notice notice, const std::string &text);
  void read(const Letter &letter);
  void expectHeartbeat();
  void noteFailure(std::exception_ptr cause, bool isOwn);
  void noticeAbandonment();
  void agree();

  std::shared_ptr<Mpi> mpi;
  Mpi::Place ownPlace{};
  std::optional<Neighbours> hostMates;
  Seconds limit;

  std::mutex mutex;
  std::map<uint64_t, Pending> pendings;
  uint64_t tickets = 0;
  Inbox notices, letters;
  std::string previousHost;
  /// The ranks that finished well before this one, and for how long a parcel has needed one.
  std::set<int> finishedRanks;
  int ticksAbandoned = 0;
  std::exception_ptr failure;
  bool isFinishing = false, isLeaving = false;
  /// Whether any process had failed when it settled.
  int verdict = 0;
  std::atomic<Phase> phase = Phase::Running;
  std::atomic<bool> isBroken = false;

  std::once_flag losing;
  std::string loss;
  std::atomic<bool> isLost = false, witnessedLoss = false;
  DeadlineTimer silence, lastResort;
  std::jthread server;
};

} // namespace gpipe::runtime
