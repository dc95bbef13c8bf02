// This host's processor and memory, and how ranks divide them.

#pragma once

#include "Cost/Devices/Cluster.h"

namespace gpipe {

/// All of the cores that this process may use, at nominal prices. `shareCpu` gives it its memory.
Device hostCpu();

/// Has the CPU devices of `host` share its cores. Those with no memory of their own get even shares
/// of what this process may use.
void shareCpu(Host &host);

} // namespace gpipe
