#include "Cost/Gpu/Coefficients.h"

#include "gpipe/CostData.h"

#include <nlohmann/json.hpp>

#include <map>

using nlohmann::json;

namespace gpipe {
namespace {

/// Sets the coefficients that `groups` has.
void overwrite(GpuCoefficients &coefficients, const json &groups) {
  for (auto &[name, value] : coefficients.named())
    if (json::json_pointer path("/" + name); groups.contains(path))
      *value = groups.at(path);
}

struct Fitted {
  Fitted() {
    json data = json::parse(kCoefficientsJson);
    any.corrections.fill(1);
    overwrite(any, data.at("any_gpu"));
    for (const auto &[gpu, own] : data.at("gpus").items())
      overwrite(gpus.emplace(gpu, any).first->second, own);
    for (const auto &[fabric, link] : data.at("links").items())
      links[fabric] = {link.at("latency_us"), link.at("bytes_per_us")};
    for (const auto &[fabric, list] : data.at("rings").items())
      for (const json &ring : list)
        rings[fabric][ring.at("ranks")] = {ring.at("launch_us"), ring.at("step_us"),
                                           ring.at("eager_bytes_per_us"), ring.at("setup_us"),
                                           ring.at("bytes_per_us")};
  }

  GpuCoefficients any{};
  std::map<std::string, GpuCoefficients> gpus;
  std::map<std::string, Link> links;
  std::map<std::string, std::map<int, Ring>> rings;
};

const Fitted &fitted() {
  static const Fitted instance;
  return instance;
}

} // namespace

std::vector<std::pair<std::string, double *>> GpuCoefficients::named() {
  std::vector<std::pair<std::string, double *>> all;
  auto add = [&](const std::string &group,
                 std::initializer_list<std::pair<const char *, double *>> members) {
    for (auto [name, value] : members)
      all.emplace_back(group + "/" + name, value);
  };
  for (auto [group, c] : {std::pair{"tensor", &tensor}, std::pair{"plain", &plain}})
    add(group, {{"efficiency", &c->efficiency},
                {"sm_bytes_per_us", &c->smBytesPerUs},
                {"sm_bytes_exponent", &c->smBytesExponent},
                {"start_us", &c->startUs},
                {"tile_us", &c->tileUs},
                {"step_us", &c->stepUs},
                {"fill_steps", &c->fillSteps},
                {"store_cost", &c->storeCost},
                {"wave_loss", &c->waveLoss},
                {"split_us", &c->splitUs},
                {"split_cost", &c->splitCost},
                {"part_us", &c->partUs},
                {"short_sum", &c->shortSum},
                {"memory_efficiency", &c->memoryEfficiency},
                {"ramp_us", &c->rampUs},
                {"cache_share", &c->cacheShare},
                {"result_cache_share", &c->resultCacheShare},
                {"cache_cost", &c->cacheCost},
                {"rereads", &c->rereads},
                {"exposure", &c->exposure},

                {"tflops_per_watt", &c->tflopsPerWatt},
                {"process_exponent", &c->processExponent},
                {"burst_us", &c->burstUs}});
  for (auto [group, c] : {std::pair{"tensor_convolution", &tensorConvolution},
                          std::pair{"plain_convolution", &plainConvolution}})
    add(group, {{"forward_cost", &c->forwardCost},
                {"input_gradient_cost", &c->inputGradientCost},
                {"filter_gradient_cost", &c->filterGradientCost},
                {"stride_cost", &c->strideCost},
                {"fused_winograd_cost", &c->fusedWinogradCost},
                {"winograd_cost", &c->winogradCost},
                {"transform_cost", &c->transformCost},
                {"filter_cost", &c->filterCost},
                {"least_tile", &c->leastTile}});
  add("kernel", {{"launch_us", &kernel.launchUs},
                 {"memory_efficiency", &kernel.memoryEfficiency},
                 {"cache_share", &kernel.cacheShare},
                 {"cache_cost", &kernel.cacheCost},
                 {"rereads", &kernel.rereads},
                 {"long_row", &kernel.longRow},
                 {"row_us", &kernel.rowUs},
                 {"dual_issue", &kernel.dualIssue},
                 {"exposure", &kernel.exposure}});
  for (size_t i = 0; i < corrections.size(); ++i)
    all.emplace_back("corrections/" + std::to_string(i), &corrections[i]);
  return all;
}

const GpuCoefficients &coefficientsOf(const std::string &name) {
  auto found = fitted().gpus.find(name);
  return found == fitted().gpus.end() ? fitted().any : found->second;
}

std::optional<Link> fittedLink(const std::string &name) {
  auto found = fitted().links.find(name);
  return found == fitted().links.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Ring> fittedRing(const std::string &name, int ranks) {
  auto found = fitted().rings.find(name);
  if (found == fitted().rings.end())
    return std::nullopt;
  auto ring = found->second.lower_bound(ranks);
  return (ring == found->second.end() ? std::prev(ring) : ring)->second;
}

} // namespace gpipe
