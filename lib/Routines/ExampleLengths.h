// What a routine on packed rows costs, for samples as long as those of --example.

#pragma once

#include "Cost/Workload.h"
#include "pipe/Pipe.h"

namespace gpipe {

class ExampleLengths {
public:
  /// Without an example, all samples are whole.
  explicit ExampleLengths(mlir::ModuleOp module);

  /// The mean share of a sample's positions that are real, to this power.
  double share(double power = 1) const;
  /// The share of a routine's operations that it really does. That of a loop's is left to
  /// `stepsOf`.
  double shareOfWork(mlir::Operation *routine) const;

  /// `workload` is the routine's at full size.
  double predictUs(Workload workload, mlir::Operation *routine, const Device &device) const;
  double stepsOf(pipe::LoopOp loop, pipe::ProgramOp program) const;

private:
  std::vector<double> shares;
};

} // namespace gpipe
