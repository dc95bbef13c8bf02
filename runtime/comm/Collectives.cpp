#include "comm/Collectives.h"

#include "comm/Reductions.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace gpipe::runtime {
namespace {

using Kind = Call::Kind;

/// What an owner receives in one round of a reduction.
constexpr size_t kScratchBytes = size_t{4} << 20U;
constexpr size_t kAlignment = 64;
/// A small tensor has few owners, so that its messages grow with the ranks and not their square.
constexpr size_t kLeastSliceBytes = size_t{16} << 10U;

/// Some of a buffer's bytes.
struct Range {
  size_t first, size;

  template <typename Byte>
  std::span<Byte> of(std::span<Byte> buffer) const {
    return buffer.subspan(first, size);
  }
  /// At most `most` of its bytes, from `offset` on.
  Range part(size_t offset, size_t most) const {
    offset = std::min(offset, size);
    return {first + offset, std::min(most, size - offset)};
  }
};

/// What a rank owns of a call's larger buffer.
Range sliceOf(const Call &call, int rank, int ranks) {
  if (call.kind == Kind::Reduce)
    return {0, rank == call.peer ? call.bytes() : 0};
  if (call.kind != Kind::AllReduce)
    return {rank * call.bytes(), call.bytes()};
  size_t each = std::max((call.count + ranks - 1) / ranks * sizeOf(call.type), kLeastSliceBytes);
  return Range{0, call.bytes()}.part(rank * each, each);
}

void copy(std::span<const std::byte> from, std::span<std::byte> to) {
  if (from.data() != to.data() && !from.empty())
    std::memcpy(to.data(), from.data(), from.size());
}

} // namespace

void Collectives::run(std::span<const Call> calls) {
  for (const Call &call : calls)
    if (call.reduces())
      reduceAtOwners(call);
  endRound();
  for (const Call &call : calls)
    if (call.kind == Kind::Broadcast)
      broadcast(call);
    else if (call.kind == Kind::Barrier)
      barrier();
    else if (call.kind == Kind::AllReduce || !(call.reduces() || call.isMessage()))
      spread(call);
  endRound();
}

// Where a round ends follows from the largest slice, so that it is the same in all ranks.
void Collectives::reduceAtOwners(const Call &call) {
  int rank = circle.rank, ranks = circle.size();
  std::span<const std::byte> input = call.inputOf(rank, ranks);
  Range own = sliceOf(call, rank, ranks);
  std::byte *result =
      call.outputOf(rank, ranks).data() + (call.kind == Kind::AllReduce ? own.first : 0);
  size_t largest = sliceOf(call, call.peer, ranks).size;
  size_t most = std::max(kScratchBytes / ranks / kAlignment, size_t{1}) * kAlignment;
  if (!scratch) // Only the pages that an owner receives into take memory.
    scratch = std::make_unique_for_overwrite<std::byte[]>(most * ranks);

  for (size_t offset = 0; offset < largest; offset += most) {
    size_t room = (std::min(most, largest - offset) + kAlignment - 1) / kAlignment * kAlignment;
    if (scratchUsed + room * ranks > most * ranks)
      endRound();
    std::span<std::byte> received = std::span(scratch.get() + scratchUsed, room * ranks);
    scratchUsed += room * ranks;
    Range mine = own.part(offset, most);
    forEachPeer([&](int peer) {
      exchange(peer, received.subspan(peer * mine.size, mine.size),
               sliceOf(call, peer, ranks).part(offset, most).of(input));
    });
    if (mine.size > 0)
      pieces.push_back({&call, mine.of(input).data(), received.data(), result + offset,
                        mine.size / sizeOf(call.type)});
  }
}

void Collectives::exchange(int peer, std::span<std::byte> received,
                           std::span<const std::byte> sent) {
  if (!received.empty())
    circle.receive(peer, received, round);
  if (!sent.empty())
    circle.send(peer, sent, round);
}

void Collectives::endRound() {
  circle.transport.await(round);
  std::vector<const std::byte *> terms(circle.size());
  for (const auto &[call, own, received, result, count] : pieces) {
    for (int rank = 0; rank < circle.size(); ++rank)
      terms[rank] = rank == circle.rank ? own : received + rank * count * sizeOf(call->type);
    combine(terms, result, count, call->type, call->reduction);
  }
  pieces.clear();
  scratchUsed = 0;
}

/// Fills each slice of the output from the rank that owns it.
void Collectives::spread(const Call &call) {
  int rank = circle.rank, ranks = circle.size();
  std::span<std::byte> output = call.outputOf(rank, ranks);
  auto meantFor = [&](int peer) -> std::span<const std::byte> {
    if (call.kind == Kind::AllReduce)
      return sliceOf(call, rank, ranks).of(output);
    std::span<const std::byte> input = call.inputOf(rank, ranks);
    return call.kind == Kind::AllToAll ? sliceOf(call, peer, ranks).of(input) : input;
  };
  forEachPeer(
      [&](int peer) { exchange(peer, sliceOf(call, peer, ranks).of(output), meantFor(peer)); });
  copy(meantFor(rank), sliceOf(call, rank, ranks).of(output));
}

/// Down a binomial tree.
void Collectives::broadcast(const Call &call) {
  auto ranks = static_cast<unsigned>(circle.size());
  auto rankAt = [&](unsigned place) { return static_cast<int>((place + call.peer) % ranks); };
  unsigned place = (circle.rank + ranks - call.peer) % ranks;
  std::span<std::byte> output = call.outputOf(circle.rank, circle.size());
  if (place == 0) {
    copy(call.inputOf(circle.rank, circle.size()), output);
  } else {
    Countdown arrival = makeCountdown();
    circle.receive(rankAt(place - std::bit_floor(place)), output, arrival);
    circle.transport.await(arrival);
  }
  for (unsigned step = std::bit_ceil(place + 1); place + step < ranks; step *= 2)
    circle.send(rankAt(place + step), output, round);
}

/// After each round, a rank has heard of twice as many others.
void Collectives::barrier() {
  for (int ranks = circle.size(), distance = 1; distance < ranks; distance *= 2) {
    circle.send((circle.rank + distance) % ranks, {}, round);
    circle.receive((circle.rank + ranks - distance) % ranks, {}, round);
    endRound();
  }
}

} // namespace gpipe::runtime
