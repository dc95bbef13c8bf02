// Shows what the cost model predicts for each launch.

#include "PassErrors.h"
#include "Passes.h"
#include "Routines/Describe.h"
#include "formats/Error.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace gpipe {
#define GEN_PASS_DEF_PRINTCOSTSPASS
#include "gpipe/Passes.h.inc"

namespace {

void printCosts(ModuleOp module, const Cluster &cluster, raw_ostream &out) {
  out << "program\tphase\troutine\tflops\tbytes";
  for (int number = 0; number < cluster.size(); ++number)
    out << '\t' << cluster.device(number).name;
  out << '\n';

  SymbolTable routines(module);
  module.walk([&](pipe::LaunchOp launch) {
    Workload workload = describeLaunch(launch, routines.lookup<pipe::Routine>(launch.getRoutine()));
    out << llvm::formatv("{0}\t{1}\t{2}\t{3:f0}\t{4:f0}",
                         launch->getParentOfType<pipe::ProgramOp>().getSymName(),
                         nn::stringifyPhase(launch.getPhase()), launch.getRoutine(),
                         contractionFlops(workload), compulsoryBytes(workload));
    for (int number = 0; number < cluster.size(); ++number)
      out << llvm::formatv("\t{0:f2}", predictUs(workload, cluster.device(number)));
    out << '\n';
  });
}

struct PrintCosts : impl::PrintCostsPassBase<PrintCosts> {
  using Base::Base;

  void runOnOperation() override {
    markAllAnalysesPreserved();
    if (failed(diagnoseErrors(getOperation(), [&] {
          printCosts(getOperation(), parseDevices(devices), llvm::errs());
        })))
      signalPassFailure();
  }
};

} // namespace
} // namespace gpipe
