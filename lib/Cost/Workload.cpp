#include "Cost/Workload.h"

#include "Cost/Cpu/CpuCost.h"
#include "Cost/Devices/Catalogue.h"
#include "Cost/Gpu/GpuModel.h"
#include "gpipe/contract.h"

#include <utility>

namespace gpipe {

static_assert(std::variant_size_v<Workload> == kWorkloadFamilies.size());

/// In terms of plain GEMMs. One of a single row takes as long as moving its matrix does.
static double predictQuantizedUs(MatmulWork gemm, const Device &device) {
  int64_t bits = std::exchange(gemm.weightBits, 0);
  MatmulWork moving = gemm;
  moving.m = 1;
  int64_t most = device.isCpu ? runtime::cpu::kMostDirectRows : runtime::cuda::kMostDirectRows;
  if (gemm.m > most || !gemm.transposedB)
    return predictUs(gemm, device) + predictUs(moving, device);
  moving.arithmetic = Arithmetic::F32;
  moving.n = std::max<int64_t>(gemm.n * bits / 32, 1);
  // Unpacking an element costs about as much as two rows do. Where tensor cores take the rows, it
  // is all of the work, and costs as much as twelve on an H100.
  bool onTensorCores = !device.isCpu && elementBytes(gemm.arithmetic) == 2 &&
                       hasTensorCores(device.gpu, Arithmetic::Bf16);
  MatmulWork computing{
      .m = onTensorCores ? 12 : gemm.m + 2, .n = gemm.n, .k = gemm.k, .batch = gemm.batch};
  return std::max(predictUs(moving, device),
                  contractionFlops(computing) / peakFlopsPerUs(device, Arithmetic::F32));
}

double predictUs(const Workload &workload, const Device &device) {
  if (const auto *gemm = std::get_if<MatmulWork>(&workload); gemm && gemm->weightBits > 0)
    return predictQuantizedUs(*gemm, device);
  double scale = device.scale[workload.index()];
  if (device.isCpu)
    return scale * predictCpuUs(workload, device.cpu);
  GpuModel model(device.gpu, coefficientsOf(device.gpu.like), GpuModel::Duty::Sustained);
  return scale * std::visit([&](const auto &work) { return model.timeUs(work); }, workload);
}

double peakFlopsPerUs(const Device &device, Arithmetic arithmetic) {
  if (!device.isCpu)
    return GpuModel(device.gpu, coefficientsOf(device.gpu.like)).peakFlopsPerUs(arithmetic);
  constexpr int64_t kSide = 8192;
  MatmulWork gemm{.m = kSide, .n = kSide, .k = kSide, .arithmetic = arithmetic};
  return contractionFlops(gemm) / predictUs(gemm, device);
}

} // namespace gpipe
