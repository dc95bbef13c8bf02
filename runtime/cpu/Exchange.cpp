#include "cpu/Exchange.h"

#include "formats/Error.h"

#include <algorithm>
#include <utility>

namespace gpipe::runtime::cpu {

static void copy(const Message &send, const Message &receive) {
  auto size = [](std::span<std::byte> buffer) { return buffer.size(); };
  if (!std::ranges::equal(send.buffers, receive.buffers, {}, size, size))
    throw Error("rank ", receive.peer, " sends what rank ", send.peer, " does not expect");
  for (size_t i = 0; i < send.buffers.size(); ++i)
    std::ranges::copy(send.buffers[i], receive.buffers[i].begin());
}

/// An exception must not leave while the other half still uses the offer.
static std::exception_ptr attempt(const std::function<void(int)> &runHalf, int half) {
  try {
    runHalf(half);
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

void Exchange::post(int rank, Posting &posting) {
  const Message &message = posting.message;
  std::unique_lock lock(mutex);
  if (aborted)
    throw Aborted();
  posting.complete = false;
  posting.next = nullptr;
  Queue &queue = queues[message.sends ? rank * ranks + message.peer : message.peer * ranks + rank];
  if (!queue.oldest || queue.oldest->message.sends == message.sends) {
    (queue.oldest ? queue.newest->next : queue.oldest) = &posting;
    queue.newest = &posting;
    return;
  }

  Posting &other = *std::exchange(queue.oldest, queue.oldest->next);
  lock.unlock();
  copy(message.sends ? message : other.message, message.sends ? other.message : message);
  lock.lock();
  posting.complete = other.complete = true;
  changed.notify_all();
}

void Exchange::wait(const Posting &posting) {
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [&] { return posting.complete || aborted || offer; });
    if (aborted)
      throw Aborted();
    if (posting.complete)
      return;
    Offer &taken = *std::exchange(offer, nullptr);
    lock.unlock();
    std::exception_ptr failure = attempt(taken.runHalf, 1);
    lock.lock();
    taken.failure = failure;
    taken.done = true;
    changed.notify_all();
  }
}

void Exchange::share(const std::function<void(int)> &runHalf) {
  Offer mine{runHalf};
  std::unique_lock lock(mutex);
  bool offered = helps && !offer;
  if (offered) {
    offer = &mine;
    changed.notify_all();
  }
  lock.unlock();
  std::exception_ptr failure = attempt(runHalf, 0);

  lock.lock();
  bool taken = offered && offer != &mine;
  if (taken)
    changed.wait(lock, [&] { return mine.done; });
  else if (offered)
    offer = nullptr;
  lock.unlock();
  if (failure || mine.failure)
    std::rethrow_exception(failure ? failure : mine.failure);
  if (!taken)
    runHalf(1);
}

void Exchange::abort() {
  std::scoped_lock lock(mutex);
  aborted = true;
  changed.notify_all();
}

} // namespace gpipe::runtime::cpu
