#include "core/ProcessExchange.h"

#include "comm/Processes.h"
#include "comm/Texts.h"
#include "core/Job.h"

#include <utility>

namespace gpipe::runtime {
ProcessExchange::ProcessExchange(const Session &first) : session(&first) {
  agreeOnProgram(session->program);
  checkProcessCount(session->program);
  processes = Processes::current()->world().split(0, 0);
  if (session->observers.trace) // Hosts share no clock, but all are here at about the same time.
    session->observers.trace->restartClock();
}

std::vector<GradientSummary> ProcessExchange::share(const GradientSummary &own) {
  Packet packet;
  packet.put(own.overflowed);
  for (const auto &[weight, squaredNorm] : own.squaredNorms) {
    packet.putText(weight);
    packet.put(squaredNorm);
  }
  std::vector<GradientSummary> all;
  for (const std::string &text : gatherTexts(*processes, packet.bytes, /*forAll=*/true)) {
    PacketReader reader{text};
    all.push_back({reader.take<bool>()});
    while (!reader.rest.empty()) {
      std::string weight(reader.takeText());
      all.back().squaredNorms[weight] = reader.take<double>();
    }
  }
  return all;
}

Feed ProcessExchange::withholdingOutputs(const Feed &feed) {
  Feed withholding = feed;
  withholding.write = [this](int output, MicroBatch microBatch, const std::byte *tensor) {
    outbox.put(output);
    outbox.put(microBatch);
    outbox.putText({reinterpret_cast<const char *>(tensor),
                    typeOf(session->pipeline.outputs.items[output].tensor).byteCount()});
  };
  return withholding;
}

ProcessExchange::BatchReport ProcessExchange::takeReport(int64_t batch) {
  auto &[trace, profile] = session->observers;
  Packet observations;
  if (rank() > 0) {
    observations.putText(trace ? trace->takeEvents(rank()) : "");
    observations.putText(profile ? profile->packRank(rank()) : "");
  }
  return {batch, std::exchange(outbox, {}).bytes, observations.bytes};
}

int ProcessExchange::deliver(const BatchReport &report, const Feed &feed) {
  Packet packet;
  packet.put(report.batch);
  packet.put(signalOfThisProcess());
  packet.bytes += report.outputs;
  bool forAll = session->pipeline.name != names::kInfer;
  std::vector<std::string> texts = gatherTexts(*processes, packet.bytes, forAll);
  int signal = 0;
  for (int sender = 0; sender < std::ssize(texts); ++sender) {
    PacketReader reader{texts[sender]};
    if (auto batch = reader.take<int64_t>(); batch != report.batch)
      throw Error("rank ", sender, " is at step ", batch + 1, ", and rank ", rank(), " at step ",
                  report.batch + 1, "; all hosts must see the same checkpoint");
    signal = std::max(signal, reader.take<int>());
    writeOutputs(reader, feed);
  }
  if (!forAll)
    processes->run(Call::broadcast(&signal, &signal, 1, DataType::I32, 0));
  if (session->options.timesWork)
    observe(report.observations);
  return signal;
}

void ProcessExchange::writeOutputs(PacketReader outputs, const Feed &feed) const {
  while (!outputs.rest.empty()) {
    auto output = outputs.take<int>();
    auto microBatch = outputs.take<MicroBatch>();
    std::string aligned(outputs.takeText());
    feed.write(output, microBatch, reinterpret_cast<const std::byte *>(aligned.data()));
  }
}

void ProcessExchange::observe(const std::string &observations) {
  auto &[trace, profile] = session->observers;
  std::vector<std::string> texts = gatherTexts(*processes, observations, /*forAll=*/false);
  for (int sender = 0; sender < std::ssize(texts); ++sender) {
    if (texts[sender].empty())
      continue;
    PacketReader reader{texts[sender]};
    std::string_view events = reader.takeText(), tallies = reader.takeText();
    if (trace)
      trace->addEvents(sender, events);
    if (profile)
      profile->unpackRank(sender, tallies);
  }
}

Bytes ProcessExchange::broadcast(const Bytes &own, size_t size, int holder) {
  return Bytes::make(size, [&](std::byte *bytes) {
    processes->run(Call::broadcast(own.data(), bytes, size, DataType::U8, holder));
  });
}

} // namespace gpipe::runtime
