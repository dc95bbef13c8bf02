// The "cpu" object of a device file: a host's cores, and the prices that calibration found.

#pragma once

#include "Cost/Cpu/CpuModel.h"
#include "Support/JsonFields.h"

namespace gpipe {

/// What `entry` leaves out stays as it is, or for a price is nominal.
void readCpuFields(JsonFields &entry, CpuModel &cpu);

nlohmann::ordered_json formatCpuFields(const CpuModel &cpu);

} // namespace gpipe
