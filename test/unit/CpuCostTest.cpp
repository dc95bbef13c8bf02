// The CPU's cost model: its fit, its hosts, its steps, and the keys of profiles.

#include "Cost/Cpu/CpuCost.h"
#include "Cost/Cpu/CpuFit.h"
#include "Cost/Cpu/Step.h"
#include "Cost/Devices/CpuHost.h"
#include "formats/ControlGroups.h"
#include "formats/Files.h"

#include <gtest/gtest.h>

#include <random>

namespace gpipe {
namespace {

Cluster cpus(int cores, int ranks, std::vector<CpuModel::Team> teams = {}) {
  Device device{.name = "chip", .isCpu = true, .memoryBytes = 600, .cpu = {cores, 1, teams}};
  Fabric fabric{"", {1, 1e4}};
  return {"host", {{{{device, ranks, fabric}}, fabric}}, fabric};
}

CpuModel::Team teamAt(int threads, double price) {
  return {threads, std::vector<double>(kCpuItems, price)};
}

class TemporaryFolder : public testing::Test {
protected:
  void TearDown() override { fs::remove_all(root); }

  fs::path write(const fs::path &file, std::string_view text) {
    fs::create_directories((root / file).parent_path());
    writeFile(root / file, text);
    return root / file;
  }

  fs::path root = fs::path(testing::TempDir()) / ("gpipe-cpu-" + std::to_string(getpid()));
};

/// A machine that is far from nominal, and is described without the model's counts.
double imaginaryUs(const Workload &workload) {
  if (const auto *p = std::get_if<MatmulWork>(&workload))
    return 2 + 2.0 * p->m * p->n * p->k / 9e3 + 4.0 * p->k * p->n / 2e3;
  const auto &kernel = std::get<KernelWork>(workload);
  return 1 + (kernel.bytesRead + kernel.bytesWritten) / 40e3;
}

TEST(CpuFit, PredictsShapesThatItHasNotSeen) {
  std::mt19937 random(1);
  auto draw = [&](int index) -> Workload {
    auto size = [&] { return int64_t{16} << random() % 8; };
    if (index % 2 == 0)
      return MatmulWork{.m = size(), .n = size(), .k = size()};
    int64_t points = size() * size() * 16;
    return KernelWork{.points = points, .bytesRead = 8.0 * points, .bytesWritten = 4.0 * points};
  };
  std::normal_distribution<double> noise(1, 0.05);
  std::vector<Profile::Routine> routines;
  for (int index = 0; index < 300; ++index) {
    Workload workload = draw(index);
    routines.push_back({{workload}, 3, 3 * imaginaryUs(workload) * noise(random)});
  }
  CpuModel fitted{.teams = {{1, fitCpuPrices(routines, 1)}}};
  // A step is a sum, so the fit weighs each launch by its time. The families are judged apart.
  for (int family : {0, 1}) {
    double errorUs = 0, totalUs = 0;
    for (int index = 0; index < 50; ++index) {
      Workload workload = draw(family);
      errorUs += std::abs(predictCpuUs(workload, fitted) - imaginaryUs(workload));
      totalUs += imaginaryUs(workload);
    }
    EXPECT_LT(errorUs / totalUs, 0.05) << family;
  }
}

TEST(CpuCost, ThreadsDivideOnlyLargeWork) {
  auto speedUp = [](const Workload &workload) {
    return predictCpuUs(workload, {.cores = 1}) / predictCpuUs(workload, {.cores = 4});
  };
  EXPECT_NEAR(speedUp(MatmulWork{.m = 1024, .n = 1024, .k = 1024}), 4, 0.05);
  // Five matrices take four threads two turns.
  EXPECT_NEAR(speedUp(MatmulWork{.m = 512, .n = 512, .k = 512, .batch = 5}), 2.5, 0.05);
  EXPECT_EQ(speedUp(KernelWork{.points = 1000, .bytesRead = 4000, .cpu = {.items = 10}}), 1);
  EXPECT_LE(speedUp(KernelWork{.points = 1 << 20, .bytesRead = 4 << 20, .cpu = {.items = 1}}), 1);
}

TEST(CpuCost, InterpolatesBetweenMeasuredTeams) {
  auto price = [](int threads) {
    return pricesOf({.cores = threads, .teams = {teamAt(2, 1), teamAt(8, 3)}}).front();
  };
  EXPECT_EQ(price(1), 1);
  EXPECT_EQ(price(2), 1);
  EXPECT_DOUBLE_EQ(price(4), 2);
  EXPECT_DOUBLE_EQ(price(8), 3);
  EXPECT_EQ(price(64), 3);
}

TEST(CpuCost, OnlyLoneThreadsHalveLargeGemms) {
  MatmulWork large{.m = 256, .n = 256, .k = 256}, small{.m = 255, .n = 256, .k = 256};
  EXPECT_TRUE(isHalved(large, cpus(2, 2).device(0)));
  EXPECT_FALSE(isHalved(small, cpus(2, 2).device(0)));
  EXPECT_FALSE(isHalved(large, cpus(4, 2).device(0)));
  EXPECT_FALSE(isHalved(large, parseDevices("H100").device(0)));
}

TEST(Step, RanksDivideTheHostAnew) {
  for (auto [ranks, threads] : {std::pair{1, 8}, {2, 4}, {3, 2}, {12, 1}}) {
    Cluster cluster = forRanks(cpus(8, 2), ranks);
    ASSERT_EQ(cluster.size(), ranks);
    EXPECT_EQ(cluster.device(ranks - 1).cpu.threads(), threads);
    EXPECT_EQ(cluster.device(0).memoryBytes, 1200 / ranks);
  }
  EXPECT_EQ(forRanks(parseDevices("4xH100"), 2).size(), 4);
  EXPECT_EQ(hostCluster(false, 4).device(3).memoryBytes,
            hostCluster(false, 1).device(0).memoryBytes / 4);
}

TEST(Step, FollowsWhatRanksShare) {
  constexpr double kSecond = 1e6, kHost = 100;
  std::vector<RankLoad> plain(4, {.busyUs = 0.8 * kSecond});
  EXPECT_NEAR(predictStepUs(cpus(4, 4), kSecond, plain), kSecond, kHost);
  EXPECT_NEAR(predictStepUs(cpus(2, 4), kSecond, plain), 1.6 * kSecond, kHost);
  EXPECT_NEAR(predictStepUs(parseDevices("4xH100"), kSecond, plain), kSecond, kHost);
  EXPECT_NEAR(predictStepUs(parseDevices("H100"), kSecond, plain), 3.2 * kSecond, kHost);

  // Help shortens a step, but cannot do more than keep every core busy.
  std::vector<RankLoad> gemms(4, {.busyUs = 0.8 * kSecond, .matmulUs = 0.8 * kSecond});
  EXPECT_LT(predictStepUs(cpus(4, 4), kSecond, gemms), 0.95 * kSecond);
  EXPECT_GT(predictStepUs(cpus(4, 4), kSecond, gemms), 0.8 * kSecond);
  EXPECT_NEAR(predictStepUs(cpus(3, 4), 2 * kSecond, gemms), 2 * kSecond, kHost);
}

TEST(Step, BatchesOfInferenceOverlapOnACpu) {
  constexpr double kSecond = 1e6, kHost = 100;
  // Eight whole batches pass two stages of a second each in nine seconds.
  std::vector<RankLoad> stages(2, {.busyUs = kSecond});
  EXPECT_NEAR(predictBatchUs(cpus(2, 2), 2 * kSecond, stages), 9 * kSecond / 8, kHost);
  EXPECT_NEAR(predictBatchUs(cpus(1, 2), 2 * kSecond, stages), 2 * kSecond, kHost);
  EXPECT_NEAR(predictBatchUs(parseDevices("2xH100"), 2 * kSecond, stages), 2 * kSecond, kHost);
}

using ControlGroups = TemporaryFolder;

TEST_F(ControlGroups, TheTightestAncestorCounts) {
  EXPECT_FALSE(readControlGroupLimits(root).cores);
  write("proc/self/cgroup", "0::/jobs/mine\n");
  write("sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  write("sys/fs/cgroup/jobs/memory.max", "9000\n");
  write("sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/jobs/mine/memory.max", "7000\n");
  EXPECT_EQ(readControlGroupLimits(root).cores, 3);
  EXPECT_EQ(readControlGroupLimits(root).memoryBytes, 7000);
}

TEST_F(ControlGroups, VersionOne) {
  write("proc/self/cgroup", "4:memory:/box\n2:cpu,cpuacct:/box\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_FALSE(readControlGroupLimits(root).cores);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(readControlGroupLimits(root).cores, 4);
  EXPECT_EQ(readControlGroupLimits(root).memoryBytes, 5000);
}

using CpuFile = TemporaryFolder;

TEST_F(CpuFile, KeepsCoresAndPrices) {
  Cluster written = cpus(6, 2, {teamAt(3, 0.25), teamAt(6, 0.5)});
  Host host = written.hosts().front();
  host.groups.front().device.memoryBytes = 1 << 30;
  written = {"host", {host}, written.network()};
  EXPECT_EQ(parseDevices(write("host.json", formatDeviceFile(written))).device(1),
            written.device(1));
}

TEST_F(CpuFile, RejectsBadTeams) {
  for (auto [teams, complaint] :
       {std::pair{R"({"threads": 1, "nanoseconds": {"lanch": 1}})", "lanch"},
        {R"({"threads": 1, "nanoseconds": {"launch": -1}})", "launch"},
        {R"({"threads": 0, "nanoseconds": {}})", "threads"},
        {R"({"threads": 1})", "nanoseconds"},
        {R"({"threads": 2, "nanoseconds": {}}, {"threads": 2, "nanoseconds": {}})", "rising"}})
    try {
      parseDevices(write("bad.json", R"({"version": 1, "devices": [{"cpu": {"teams": [)" +
                                         std::string(teams) + "]}}]}"));
      ADD_FAILURE() << teams;
    } catch (const std::runtime_error &error) {
      EXPECT_NE(std::string(error.what()).find(complaint), std::string::npos) << error.what();
    }
}

TEST(ProfileKeys, KeepAllThatPredictionsNeed) {
  using enum ConvolutionWork::Pass;
  for (const Workload &workload : std::initializer_list<Workload>{
           MatmulWork{300, 500, 700, 6, 2, true, true, true, Arithmetic::Bf16},
           ConvolutionWork{
               FilterGradient, 2, 32, 64, 4, {3, 20, 30}, {1, 10, 15}, {3, 3, 5}, {1, 2, 2}},
           AttentionWork{2, 8, 4, 100, 200, 64, 32, true, true, true, Arithmetic::F16},
           KernelWork{
               1 << 20, 512, 3, true, 4e6, 2e6, 1e6, 9e6, {9, 8e5, 7, 6, 5, 4, 3.5, 2, 1, 10}},
           PoolWork{true, true, 9, 40000, 10000, Arithmetic::Bf16},
           LookupWork{true, true, 300, 2048, int64_t{1} << 33}}) {
    std::optional<Workload> read = parseWorkload(formatWorkload(workload));
    ASSERT_TRUE(read) << formatWorkload(workload);
    for (const char *name : {"cpu", "H100"}) {
      Device device = parseDevices(name).device(0);
      EXPECT_EQ(predictUs(*read, device), predictUs(workload, device)) << formatWorkload(workload);
    }
  }
  for (const char *bad : {"", "GEMM m=1", "matmul m", "matmul m=-1", "matmul m=1e300",
                          "matmul m=nan", "matmul q=1", "matmul arithmetic=9"})
    EXPECT_FALSE(parseWorkload(bad)) << bad;
}

} // namespace
} // namespace gpipe
