// How a rank's fragments get their inputs, and hand over their outputs.

#pragma once

#include "core/Device.h"
#include "core/Feed.h"
#include "core/RankMemory.h"

#include <map>
#include <optional>
#include <set>

namespace gpipe::runtime {

/// Inputs and outputs, by their numbers in the pipeline.
struct PortSet {
  std::set<int> inputs, outputs;
};

/// On the host, the feed reads and writes the arena itself, and this holds no memory. A device gets
/// a step's batch at addresses that never change, so that recorded runs can read it, and the next
/// batch lands beside it while the step computes. A large output is staged too: it goes to the host
/// while the next run computes, and to the feed after that. With a loan, fragments copy from and to
/// that.
class IoStaging {
public:
  IoStaging(const gpipe_pipeline &pipeline, int rank, const PortSet &ports, Platform &platform,
            RankMemory &memory);

  /// Says that another pipeline has overwritten the batch on the device.
  void forgetBatch() {
    hostBatch = -1;
    close();
  }

  /// Starts a step, while the device is at rest. `feed` must last until it ends.
  void open(int64_t batch, const Feed &feed);
  /// Reads the hyperparameters again, likewise at rest.
  void readHyperparameters() const;

  // These return the copy that the device must make, if there is one.

  std::optional<Copy> read(int input, int microBatch, void *buffer) const;
  std::optional<Copy> write(int output, int microBatch, const void *buffer) const;

  /// Whether, in the present step, the output goes to the caller's memory on a GPU.
  bool goesToGpu(int output) const { return feed && feed->outputsOnGpu.contains(output); }
  /// Does that in place of `write`.
  void writeToGpu(int output, int microBatch, const void *buffer) const;
  /// Forgets the feed of the step before.
  void close() { feed = nullptr; }

  /// Hands over what a run wrote and did not stage, once the device has finished it.
  void deliver(const std::set<int> &written, int microBatch) const;

  /// Whether `write` copies it to where a download may still be reading.
  bool isStagedOutput(int output) const;
  bool stagesAny(const std::set<int> &written) const;
  /// Starts to download what the run just issued has staged, and hands over the download before.
  void download(const std::set<int> &written, int microBatch);
  bool owesOutputs() const { return !owed.empty(); }
  void dropOutputs() { owed.clear(); }

  /// Reads the next batch into host memory, unless that is done or the feed cannot.
  void readNext();
  /// Uploads a newly read batch at once, and puts it in place after the work so far.
  void refill();

private:
  /// A port's tensors for one step.
  struct PortBuffers {
    PortBuffers(const gpipe_port &port, int tensors, Platform &platform);

    size_t offsetOf(int microBatch) const { return microBatch % tensors * tensorBytes; }
    std::byte *onHost(int microBatch) const { return host.get() + offsetOf(microBatch); }

    int tensors;
    size_t tensorBytes;
    /// Outputs have only the first. So have hyperparameters, which can depend on the previous step.
    /// A staged output has the last too, and two tensors on the host, which its downloads
    /// alternate.
    Memory host, next, current;
    int downloads = 0;
  };

  MicroBatch inFeed(int64_t inBatch, int microBatch) const {
    return {inBatch, replica * pipeline.micro_batches + microBatch};
  }
  bool isStaged(int input) const {
    return inputs.at(input).current && !(feed && feed->inputsOnGpu.contains(input));
  }
  bool isHandedOver(int output, int microBatch) const;
  void readBatch(int64_t wanted);
  void fill(int input, int64_t wanted) const;
  void handOver(int output, int microBatch, const void *tensor) const;

  const gpipe_pipeline &pipeline;
  int replica;
  Device &device;
  const RankLoan *loan;
  bool isDirect;
  /// The ranks that share a sample have the same outputs, so only the first hands them over.
  bool handsOver;
  std::map<int, PortBuffers> inputs, outputs;
  /// The calls of the feed that await the latest download.
  std::vector<std::function<void()>> owed;
  const Feed *feed = nullptr;
  int64_t batch = -1, hostBatch = -1;
  bool isUploaded = false;
};

} // namespace gpipe::runtime
