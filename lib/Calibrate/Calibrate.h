// Measures this host's devices and links, and writes a device file.

#pragma once

#include <filesystem>
#include <ostream>
#include <string>

namespace gpipe {

/// The flags of `gpipe-calibrate`. What is empty is chosen for the host.
struct CalibrateOptions {
  std::filesystem::path output;
  std::string target, precision;
  /// About how long it all takes, unless the shortest measurement takes longer.
  int seconds = 50;
  /// How many hosts like this one the file describes, and a file with the link between them.
  int hosts = 1;
  std::filesystem::path network;
};

/// Reports to `out`, and throws `Error`. The file appears only if all went well.
void calibrate(const CalibrateOptions &options, std::ostream &out);

} // namespace gpipe
