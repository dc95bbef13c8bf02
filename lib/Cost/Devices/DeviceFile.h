// The JSON that describes devices, hosts and links.

#pragma once

#include "Cost/Devices/Cluster.h"
#include "Support/JsonFields.h"

namespace gpipe {

Cluster readDeviceFile(const std::string &path);

/// Sets what `entry` gives, and leaves the rest of `device` as it is.
void readDeviceFields(JsonFields &entry, Device &device);

/// All but its name and its measurements.
Fabric readFabricFields(JsonFields &entry);

} // namespace gpipe
