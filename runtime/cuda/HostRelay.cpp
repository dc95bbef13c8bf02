#include "cuda/HostRelay.h"

#include <vector>

namespace gpipe::runtime::cuda {

bool HostRelay::wait(size_t ticket, Device &device) {
  auto posted = groups.find(ticket);
  if (posted == groups.end())
    return false;
  std::vector<Call> calls(posted->second.begin(), posted->second.end());
  groups.erase(posted); // Another pipeline may use the ticket for a message.
  auto inputOf = [&](const Call &call) { return call.inputOf(hosts->rank(), hosts->size()); };
  auto outputOf = [&](const Call &call) { return call.outputOf(hosts->rank(), hosts->size()); };
  auto padded = [](size_t bytes) { return (bytes + 255) / 256 * 256; };

  size_t bytes = 0;
  for (const Call &call : calls)
    bytes += padded(inputOf(call).size()) + padded(outputOf(call).size());
  if (bytes > stagingBytes) {
    device.synchronize();
    staging = platform.allocateHost(stagingBytes = bytes);
  }

  std::vector<Copy> down, up;
  std::byte *next = staging.get();
  for (Call &call : calls) {
    down.push_back({next, call.input, inputOf(call).size()});
    call.input = next;
    next += padded(down.back().bytes);
    up.push_back({call.output, next, outputOf(call).size()});
    call.output = next;
    next += padded(up.back().bytes);
  }
  device.copy(down);
  device.synchronize();
  hosts->run(calls);
  device.copy(up);
  device.synchronize();
  return true;
}

} // namespace gpipe::runtime::cuda
