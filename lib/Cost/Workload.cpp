#include "Cost/Workload.h"

#include "Cost/Cpu/CpuCost.h"
#include "Cost/Devices/Catalogue.h"
#include "Cost/Gpu/GpuModel.h"

namespace gpipe {

static_assert(std::variant_size_v<Workload> == kWorkloadFamilies.size());

double predictUs(const Workload &workload, const Device &device) {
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
