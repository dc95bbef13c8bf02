// Counts what the CPU's vector loops do for a fused kernel.

#pragma once

#include "Cost/Cpu/CpuModel.h"
#include "pipe/Pipe.h"

namespace gpipe {

CpuLoops countCpuLoops(pipe::KernelOp kernel);

} // namespace gpipe
