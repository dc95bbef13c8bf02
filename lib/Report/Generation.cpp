// Predicts the steps of generation, from the program's launches at the rows that a step really has.

#include "Plan/GrowCaches.h"
#include "Plan/Ranks.h"
#include "Report/PlanSummary.h"
#include "Routines/Describe.h"
#include "nn/Collectives.h"
#include "pipe/LibraryCalls.h"

#include <numeric>

using namespace mlir;

namespace gpipe {
namespace {

struct GenerationStep {
  int64_t rows, sampledRows;
  /// What each row's request has had, on average.
  int64_t keys;
  bool encodes = false;

  int64_t rowsIn(int extent) const {
    return extent == kEncoderExtent ? int64_t{encodes}
                                    : (extent == rowsExtent(kAllRows) ? rows : sampledRows);
  }
};

class StepPredictor {
public:
  StepPredictor(pipe::ProgramOp program, const Ranks &ranks)
      : program(program), ranks(ranks), symbols(program->getParentOp()) {}

  /// By rank, with the transfers that it sends.
  std::vector<double> timesOf(const GenerationStep &step) const {
    std::vector<double> times(ranks.size());
    for (auto fragment : ProgramOp(program).getOps<pipe::FragmentOp>())
      for (auto launch : fragment.getOps<pipe::LaunchOp>())
        times[fragment.getRank()] += timeOf(launch, fragment.getRank(), step);
    for (auto transfer : ProgramOp(program).getOps<pipe::TransferOp>()) {
      double bytes = 0;
      for (Value sent : transfer.getInputs())
        bytes += static_cast<double>(nn::bytesOf(sent)) *
                 liveShareOf(pipe::definitionOf(sent).getDefiningOp<pipe::LaunchOp>(), step);
      times[transfer.getSource()] +=
          ranks.link(transfer.getSource(), transfer.getTarget()).transferUs(bytes);
    }
    return times;
  }

private:
  using ProgramOp = pipe::ProgramOp;

  double liveShareOf(pipe::LaunchOp launch, const GenerationStep &step) const {
    pipe::BoundAttr bound = launch ? pipe::kBound.of(symbols.lookup(launch.getRoutine())) : nullptr;
    return bound ? static_cast<double>(step.rowsIn(bound.getExtent())) /
                       static_cast<double>(bound.getCapacity())
                 : 1;
  }

  double timeOf(pipe::LaunchOp launch, int rank, const GenerationStep &step) const {
    double share = liveShareOf(launch, step);
    auto scaled = [&](int64_t size) {
      return std::max<int64_t>(std::llround(share * static_cast<double>(size)), 1);
    };
    if (share == 0)
      return 0;
    if (pipe::isAsynchronous(launch, symbols)) {
      nn::CollectiveAttr call = pipe::collectiveOf(launch, symbols);
      return ranks.collectiveUs(
          rank, nn::forRuntime(call.getGroup()),
          call.getKind() == nn::CollectiveKind::AllReduce ? Collective::AllReduce
                                                          : Collective::AllGather,
          scaled(std::max(nn::bytesOf(launch.getOperand(0)), nn::bytesOf(launch.getResult(0)))));
    }
    const Device &device = ranks.device(rank);
    auto routine = symbols.lookup<pipe::Routine>(launch.getRoutine());
    if (pipe::cacheOf(launch, symbols)) {
      auto call = cast<pipe::CachedAttentionAttr>(cast<pipe::LibraryOp>(*routine).getParameters());
      gpipe_attention a = forRuntime(call);
      return predictUs(describeCachedAttention(a, step.rows, call.getCross() ? a.keys : step.keys,
                                               nn::bytesOf(nn::elementOf(launch.getOperand(0)))),
                       device);
    }
    Workload work = describeLaunch(launch, routine);
    if (auto *gemm = std::get_if<MatmulWork>(&work); gemm && share < 1) {
      int64_t &size = pipe::kBound.of(routine).getCut() == pipe::Cut::Batch ? gemm->batch : gemm->m;
      size = scaled(size);
      return predictUs(work, device);
    }
    double leastUs = predictUs(KernelWork{}, device);
    return (launch.getJoins() ? 0 : leastUs) +
           share * std::max(predictUs(work, device) - leastUs, 0.0);
  }

  pipe::ProgramOp program;
  const Ranks &ranks;
  SymbolTable symbols;
};

double sumOf(const std::vector<double> &times) { return std::reduce(times.begin(), times.end()); }

/// The chunks of a prompt follow each other through the stages.
double firstTokenUs(const StepPredictor &predictor, int64_t prompt, int64_t rows) {
  std::vector<double> ends;
  for (int64_t done = 0; done < prompt; done += rows) {
    int64_t chunk = std::min(rows, prompt - done);
    std::vector<double> times = predictor.timesOf({chunk, 1, done + chunk / 2 + 1, done == 0});
    ends.resize(times.size());
    double arrival = 0;
    for (auto [end, us] : llvm::zip_equal(ends, times))
      arrival = end = std::max(end, arrival) + us;
  }
  return ends.back();
}

} // namespace

void noteGeneration(PlanSummary &plan, ModuleOp module, const Ranks &ranks) {
  auto program = module.lookupSymbol<pipe::ProgramOp>(names::kGenerate);
  if (!program)
    return;
  nn::GenerationAttr sizes = nn::kGeneration.of(program);
  constexpr int64_t kLongestPrompt = 1024;
  int64_t prompt = std::min(sizes.getLength() / 2, kLongestPrompt);
  int64_t busy = std::clamp<int64_t>(sizes.getPages() / pagesFor(2 * prompt), 1, sizes.getSlots());
  PlanSummary::Generation &summary = plan.generation.emplace(
      PlanSummary::Generation{.context = sizes.getLength(),
                              .requests = sizes.getSlots() * plan.replicas,
                              .cacheTokens = sizes.getPages() * kPageKeys * plan.replicas,
                              .promptTokens = prompt,
                              .peakBytes = peakBytesBesideStore(program),
                              .busyRequests = busy * plan.replicas});
  for (CacheBytes bytes : cacheBytesOf(program))
    summary.cacheBytes.push_back(bytes.all);

  StepPredictor predictor(program, ranks);
  summary.firstTokenUs = firstTokenUs(
      predictor, prompt, cast<nn::PackingAttr>(nn::kPackings.of(program)[kAllRows]).getCapacity());
  summary.tokensPerSecond = 1e6 / sumOf(predictor.timesOf({1, 1, prompt}));
  // Each stage works on another group, unless it has several chunks and so waits for its own step.
  int64_t group = llvm::divideCeilSigned(busy, ranks.size());
  std::vector<double> times = predictor.timesOf({group, group, prompt});
  double stepUs = std::ssize(program.getRanksOfChunks()) > ranks.size() ? sumOf(times)
                                                                        : *llvm::max_element(times);
  summary.busyTokensPerSecond =
      1e6 * static_cast<double>(summary.busyRequests) /
      std::max(sumOf(times), stepUs * static_cast<double>(llvm::divideCeilSigned(busy, group)));
}

} // namespace gpipe
