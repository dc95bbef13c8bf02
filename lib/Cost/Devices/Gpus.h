// What this host's NVIDIA driver offers. Asking the driver makes CUDA_VISIBLE_DEVICES count.

#pragma once

#include "Cost/Devices/Cluster.h"

namespace gpipe {

/// The architecture of each GPU, as in 90 for sm_90. Empty without a driver.
std::vector<int> listGpus();

/// Each GPU, as the catalogue has it, or else as well as the driver's figures describe it.
std::vector<Device> describeGpus();

} // namespace gpipe
