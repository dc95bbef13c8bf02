// The models that calibration times: common layers, at sizes that spread over the cost model.

#pragma once

#include "Calibrate/ProbeGraph.h"

namespace gpipe {

/// Every kind of launch, at sizes for a few cores.
void addCpuProbes(ProbeGraph &graph);

/// A few GEMMs and convolutions, which are all that 16-bit precisions price differently.
void addCpuContractionProbes(ProbeGraph &graph);

/// Every family of launch, at sizes that fill a large GPU, or that the emulator gets through.
void addGpuProbes(ProbeGraph &graph, bool isEmulated);

/// Two thin GEMMs, with a tensor of about `bytes` between them. Returns the second one's node.
std::string addLinkProbe(ProbeGraph &graph, int64_t bytes);

} // namespace gpipe
