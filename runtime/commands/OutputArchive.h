// Writes each micro-batch's outputs to their places in an .npz file.

#pragma once

#include "commands/Run.h"
#include "formats/Zip.h"

namespace gpipe::runtime {

class OutputArchive {
public:
  OutputArchive(const fs::path &path, const Run &run);

  /// Any rank may call this.
  void write(int output, MicroBatch microBatch, const std::byte *tensor);
  void commit();

private:
  struct Output {
    PortStrides layout;
    /// For all samples, as the file has it.
    ArrayType type;
    size_t member = 0, headerBytes = 0;
    /// An output whose size depends on the data waits in memory, and so do its sizes.
    bool waits = false;
    std::vector<std::byte> held;
  };

  Output *find(std::string_view name);
  void reserve(Output &output);
  void addCut(Output &output, Output &sizes);

  ZipWriter archive;
  const Run &run;
  std::vector<Output> outputs;
  std::mutex mutex;
};

} // namespace gpipe::runtime
