#include "Schedule/Overlap.h"

#include <deque>

#include "llvm/ADT/STLExtras.h"

namespace gpipe {

std::vector<int> orderForOverlap(llvm::ArrayRef<OverlapItem> items) {
  // About half of a transformer's layer. Each holds a weight, or a gradient's operands, meanwhile.
  constexpr size_t kGathersAhead = 4, kMostWaiting = 4;
  std::vector<int> order, gathers;
  for (int number = 0; number < std::ssize(items); ++number)
    if (items[number].kind == OverlapItem::Gather)
      gathers.push_back(number);
  std::deque<int> waiting;
  double waitingWork = 0;
  auto release = [&] {
    waitingWork -= items[order.emplace_back(waiting.front())].work;
    waiting.pop_front();
  };
  size_t gathersDue = 0, gathersStarted = 0;
  int finished = -1;
  for (int number = 0; number < std::ssize(items); ++number) {
    const OverlapItem &item = items[number];
    if (item.kind == OverlapItem::Gather) {
      for (++gathersDue; gathersStarted < std::min(gathersDue + kGathersAhead, gathers.size());)
        order.push_back(gathers[gathersStarted++]);
      continue;
    }
    if (item.kind == OverlapItem::Accumulation) {
      waitingWork += items[waiting.emplace_back(number)].work;
      if (waiting.size() > kMostWaiting)
        release();
      continue;
    }
    // The other half is for the next collective, which may follow with nothing between.
    for (int input : item.inputs)
      if (items[input].kind == OverlapItem::Collective && input > finished) {
        finished = input;
        for (double rest = waitingWork / 2; !waiting.empty() && waitingWork > rest;)
          release();
      }
    order.push_back(number);
  }
  order.insert(order.end(), waiting.begin(), waiting.end());
  return order;
}

std::vector<double> exposedTimes(llvm::ArrayRef<OverlapItem> items, llvm::ArrayRef<double> times) {
  std::vector<double> exposed(items.size()), ends(items.size());
  double now = 0;
  int last = -1;
  auto await = [&](int number) {
    exposed[number] += std::max(ends[number] - now, 0.0);
    now = std::max(now, ends[number]);
  };
  for (int number : orderForOverlap(items)) {
    llvm::for_each(items[number].inputs, await);
    if (items[number].isAsynchronous()) {
      ends[number] = std::max(now, last < 0 ? 0 : ends[last]) + times[number];
      last = number;
    } else {
      now += times[number];
    }
  }
  if (last >= 0)
    await(last);
  return exposed;
}

} // namespace gpipe
