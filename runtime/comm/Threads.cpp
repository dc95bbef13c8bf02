#include "comm/Threads.h"

#include "comm/HostCommunicator.h"
#include "formats/Error.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

namespace gpipe::runtime {
namespace {

/// What the threads share.
class Hub {
public:
  explicit Hub(std::function<void()> onChange) : onChange(std::move(onChange)) {}

  void post(int rank, const Parcel &parcel, const Countdown &countdown) {
    std::unique_lock lock(mutex);
    if (failure)
      throwFailure(lock);
    ++*countdown;
    auto [from, to] = parcel.sends ? std::pair(rank, parcel.peer) : std::pair(parcel.peer, rank);
    auto entry = unmatched.try_emplace({from, to, parcel.tag}).first;
    std::list<Posting> &queue = entry->second;
    if (queue.empty() || queue.front().parcel.sends == parcel.sends)
      return queue.push_back({parcel, countdown});

    Posting other = std::move(queue.front());
    if (queue.pop_front(); queue.empty())
      unmatched.erase(entry);
    const Parcel &send = parcel.sends ? parcel : other.parcel;
    const Parcel &receive = parcel.sends ? other.parcel : parcel;
    if (send.bytes.size() != receive.bytes.size() || send.identity != receive.identity) {
      lock.unlock();
      fail(std::make_exception_ptr(
          Error("rank ", from, " sends what rank ", to, " does not expect")));
      lock.lock();
      throwFailure(lock);
    }
    ++copying;
    lock.unlock();
    std::ranges::copy(send.bytes, receive.bytes.begin());
    lock.lock();
    if (--copying == 0 && failure)
      copied.notify_all();
    lower(lock, {&countdown, &other.countdown});
  }

  void await(const Countdown &countdown) {
    // Ranks that split ops meet after every few kernels, and a core that has gone idle is slow to
    // wake.
    constexpr std::chrono::milliseconds kSpin(1);
    using Clock = std::chrono::steady_clock;
    for (auto end = Clock::now() + kSpin; *countdown > 0 && !hasFailed && Clock::now() < end;)
      std::this_thread::yield();
    std::unique_lock lock(mutex);
    std::condition_variable woken;
    auto entry = waiters.emplace(countdown.get(), &woken);
    woken.wait(lock, [&] { return *countdown == 0 || failure; });
    waiters.erase(entry);
    if (failure)
      throwFailure(lock);
  }

  void lower(const Countdown &countdown) {
    std::unique_lock lock(mutex);
    lower(lock, {&countdown});
  }

  void fail(std::exception_ptr cause) {
    std::unique_lock lock(mutex);
    if (!hasFailed.exchange(true))
      failure = cause;
    for (auto [countdown, waiter] : waiters)
      waiter->notify_one();
    lock.unlock();
    onChange();
  }

  std::atomic<bool> hasFailed = false;

private:
  struct Posting {
    Parcel parcel;
    Countdown countdown;
  };

  /// Wakes only the threads whose wait is over: with many ranks, most are waiting.
  void lower(std::unique_lock<std::mutex> &lock, std::initializer_list<const Countdown *> all) {
    bool endsAny = false;
    for (const Countdown *countdown : all) {
      if (--**countdown > 0)
        continue;
      endsAny = true;
      for (auto [next, end] = waiters.equal_range(countdown->get()); next != end; ++next)
        next->second->notify_one();
    }
    lock.unlock();
    if (endsAny)
      onChange();
  }

  [[noreturn]] void throwFailure(std::unique_lock<std::mutex> &lock) {
    copied.wait(lock, [&] { return copying == 0; });
    std::rethrow_exception(failure);
  }

  std::function<void()> onChange;
  std::mutex mutex;
  std::condition_variable copied;
  /// By the countdown that each waits for.
  std::multimap<const void *, std::condition_variable *> waiters;
  /// By sender, receiver and tag: all sends, or all receives.
  std::map<std::tuple<int, int, int>, std::list<Posting>> unmatched;
  int copying = 0;
  std::exception_ptr failure;
};

class ThreadTransport final : public Transport {
public:
  ThreadTransport(std::shared_ptr<Hub> hub, int rank) : hub(std::move(hub)), rank(rank) {}

  void post(const Parcel &parcel, const Countdown &countdown) override {
    hub->post(rank, parcel, countdown);
  }
  void await(const Countdown &countdown) override { hub->await(countdown); }
  void lower(const Countdown &countdown) override { hub->lower(countdown); }
  bool hasFailed() const override { return hub->hasFailed; }
  void fail(std::exception_ptr cause) override { hub->fail(cause); }

private:
  std::shared_ptr<Hub> hub;
  int rank;
};

} // namespace

std::vector<std::unique_ptr<Communicator>> connectThreads(int ranks,
                                                          std::function<void()> onChange) {
  auto hub = std::make_shared<Hub>(std::move(onChange));
  std::vector<std::unique_ptr<Communicator>> communicators(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    communicators[rank] =
        makeCommunicator(std::make_shared<ThreadTransport>(hub, rank), rank, ranks);
  return communicators;
}

} // namespace gpipe::runtime
