// Writes a plan into a program.

#pragma once

#include "Plan/Choices.h"
#include "Plan/Planner.h"
#include "pipe/Pipe.h"

namespace gpipe {

/// What the planner was given, and did not choose.
struct PlanContext {
  pipe::Target target;
  int64_t batch;
  bool offloadsOptimizer;
  Divisions divisions;
};

/// `graph` is that of `program`, or of the program that it is a copy of.
void recordPlan(pipe::ProgramOp program, const KernelGraph &graph, const Ranks &ranks,
                const Plan &plan, const PlanContext &given);

/// Adds what was tried, and why the plan won. `mapping` has further reasons, which may be empty.
void recordSearch(pipe::ProgramOp program, const KernelGraph &graph, const PlanSearch &search,
                  llvm::ArrayRef<std::string> mapping);

} // namespace gpipe
