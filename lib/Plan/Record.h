// Writes a plan into a program.

#pragma once

#include "Plan/Planner.h"
#include "pipe/Pipe.h"

namespace gpipe {

/// `graph` is that of `program`, or of the program that it is a copy of.
void recordPlan(pipe::ProgramOp program, const KernelGraph &graph, const Ranks &ranks,
                const Plan &plan);

/// Adds what was tried, and why the plan won. `seating` is a further reason, or empty.
void recordSearch(pipe::ProgramOp program, const PlanSearch &search, const std::string &seating);

} // namespace gpipe
