// The prices of a CPU's work, for any number of threads.

#include "Cost/Cpu/CpuCost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gpipe {
namespace {

struct NominalPrice {
  std::string_view name;
  double nanoseconds;
};

/// By `CpuItem`: round figures for a busy core of a server with 512-bit vectors.
constexpr auto kNominal = std::to_array<NominalPrice>({
    {"launch", 500},
    {"team_start", 3000},
    {"product_call", 1500},
    {"product_flop", 0.011},
    {"left_byte", 0.05},
    {"transposed_left_byte", 0.09},
    {"right_byte", 0.06},
    {"transposed_right_byte", 0.09},
    {"result_byte", 0.05},
    {"sum_byte", 0.09},
    {"convolution_flop", 0.012},
    {"input_gradient_flop", 0.012},
    {"filter_gradient_flop", 0.012},
    {"filter_byte", 0.2},
    {"filter_gradient_byte", 0.2},
    {"image_byte", 0.06},
    {"strided_image_byte", 0.2},
    {"saved_image_byte", 0.06},
    {"depthwise_flop", 0.02},
    {"unrolled_group", 1500},
    {"unrolled_element", 0.3},
    {"winograd_flop", 0.014},
    {"winograd_tile", 5},
    {"winograd_filter", 8},
    {"bf16_flop", 0.013},
    {"f16_flop", 0.015},
    {"operation", 0.1},
    {"division", 1},
    {"polynomial", 7},
    {"library_call", 150},
    {"lane_reduction", 8},
    {"gather", 15},
    {"scatter", 20},
    {"conflict", 25},
    {"jump", 3},
    {"near_byte", 0.03},
    {"far_byte", 0.05},
    {"attention_flop", 0.012},
    {"attention_score", 0.4},
    {"attention_byte", 0.15},
    {"pool_tap", 0.3},
    {"pool_gradient_tap", 0.5},
    {"lookup_row", 4},
    {"lookup_byte", 0.15},
    {"output_byte", 1},
    {"widened_element", 0.5},
});
static_assert(kNominal.size() == kCpuItems);

std::vector<double> nominalPrices() {
  std::vector<double> prices(kCpuItems);
  std::ranges::transform(kNominal, prices.begin(),
                         [](const NominalPrice &price) { return price.nanoseconds / 1000; });
  return prices;
}

} // namespace

std::string_view nameOf(CpuItem item) { return kNominal[static_cast<size_t>(item)].name; }

std::vector<double> pricesOf(const CpuModel &cpu) {
  if (cpu.teams.empty())
    return nominalPrices();
  auto above = std::ranges::lower_bound(cpu.teams, cpu.threads(), {}, &CpuModel::Team::threads);
  if (above == cpu.teams.begin())
    return above->prices;
  auto below = above - 1;
  if (above == cpu.teams.end())
    return below->prices;
  double position = std::log(1.0 * cpu.threads() / below->threads) /
                    std::log(1.0 * above->threads / below->threads);
  std::vector<double> prices(kCpuItems);
  std::ranges::transform(below->prices, above->prices, prices.begin(),
                         [&](double low, double high) { return std::lerp(low, high, position); });
  return prices;
}

double predictCpuUs(const Workload &workload, const CpuModel &cpu) {
  std::vector<double> counts = countCpuItems(workload, cpu.threads()), prices = pricesOf(cpu);
  return std::inner_product(counts.begin(), counts.end(), prices.begin(), 0.0);
}

} // namespace gpipe
