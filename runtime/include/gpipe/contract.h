// All that the compiler and the runtime must agree on. It is the only header of the runtime that
// the compiler includes, apart from the file formats.

#pragma once

#include "gpipe/contract/Alignment.h"
#include "gpipe/contract/CpuBlocking.h"
#include "gpipe/contract/CudaLimits.h"
#include "gpipe/contract/Extents.h"
#include "gpipe/contract/Generation.h"
#include "gpipe/contract/Mesh.h"
#include "gpipe/contract/Names.h"
#include "gpipe/contract/NcclBuffers.h"
#include "gpipe/contract/Quantized.h"
#include "gpipe/contract/Routed.h"
#include "gpipe/contract/Scores.h"
#include "gpipe/contract/Staging.h"
#include "gpipe/launch.h"
#include "gpipe/program.h"
