#include "Cost/Devices/Cluster.h"

#include "formats/Error.h"
#include "formats/Files.h"

#include <gmock/gmock.h>

#include <numeric>

#include <unistd.h>

namespace gpipe {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kGib = int64_t{1} << 30;

Cluster readFile(std::string_view text) {
  PendingPath file(fs::path(testing::TempDir()) / concat("devices-", getpid(), ".json"));
  writeFile(file.path(), text);
  return parseDevices(file.path().string());
}

std::vector<int> firstDevices(int count) {
  std::vector<int> devices(count);
  std::iota(devices.begin(), devices.end(), 0);
  return devices;
}

TEST(DeviceSpec, KnowsNamesInAnySpelling) {
  for (auto [given, name] : {std::pair{"h100-sxm", "H100-SXM"},
                             {"H100", "H100-SXM"},
                             {"a100", "A100-SXM4-80GB"},
                             {"A100-PCIE-40GB", "A100-PCIe-40GB"},
                             {"V100", "V100-SXM2"},
                             {"4090", "RTX4090"},
                             {"RTX 3090", "RTX3090"},
                             {"titanxp", "TitanXp"},
                             {"A10", "A10"},
                             {"NVIDIA H100 80GB HBM3", "H100-SXM"},
                             {"NVIDIA GeForce RTX 5090", "RTX5090"},
                             {"NVIDIA RTX A6000", "A6000"},
                             {"Tesla T4", "T4"}})
    EXPECT_EQ(parseDevices(given).device(0).name, name);
  EXPECT_FALSE(findGpu("NVIDIA H100 PCIe"));
}

TEST(DeviceSpec, ReadsCountsAndPrices) {
  Cluster cluster = parseDevices(" 2 x a100@1.5 , 3X4090");
  EXPECT_EQ(cluster.name, "2xA100-SXM4-80GB,3xRTX4090");
  ASSERT_EQ(cluster.size(), 5);
  EXPECT_EQ(cluster.device(1).pricePerHour, 1.5);
  EXPECT_EQ(cluster.device(2).pricePerHour, 0);
  EXPECT_THAT(cluster.device(4).memoryBytes,
              testing::AllOf(testing::Gt(22 * kGib), testing::Lt(24 * kGib)));
  EXPECT_TRUE(parseDevices("2xcpu").device(1).isCpu);
}

TEST(DeviceSpec, FillsHostsInOrder) {
  Cluster cluster = parseDevices("20xH100");
  EXPECT_EQ(cluster.hostOf(7), 0);
  EXPECT_EQ(cluster.hostOf(8), 1);
  EXPECT_EQ(cluster.hostOf(19), 2);
  // NVLink 4 carries 450 GB/s each way, and 400 Gb/s are 50 GB/s.
  EXPECT_NEAR(cluster.link(6, 7).bytesPerUs, 375e3, 75e3);
  EXPECT_NEAR(cluster.link(7, 8).bytesPerUs, 40e3, 10e3);

  // Different kinds meet over PCIe 4, which carries 32 GB/s.
  Cluster mixed = parseDevices("2xA100,2xL4");
  EXPECT_GT(mixed.link(0, 1).bytesPerUs, 200e3);
  EXPECT_LT(mixed.link(1, 2).bytesPerUs, 32e3);
  EXPECT_LT(parseDevices("2x4090").link(0, 1).bytesPerUs, mixed.link(2, 3).bytesPerUs);
}

TEST(DeviceSpec, NamesWhatIsWrong) {
  for (auto [spec, cause] : {std::pair{"4xH101", "nearest names are H100-SXM"},
                             {"A100-PCIe-20GB", "A100-PCIe-40GB"},
                             {"0xH100", "count of devices"},
                             {"-1xH100", "count of devices"},
                             {"1.5xH100", "count of devices"},
                             {"99999999999xH100", "count of devices"},
                             {"65536xH100,L4", "more than 65536"},
                             {"4x", "name is missing"},
                             {"H100,", "name is missing"},
                             {" ", "no devices"},
                             {"H100@", "price"},
                             {"H100@nan", "price"},
                             {"H100@-1", "price"},
                             {"H100,cpu", "has both"}})
    EXPECT_THAT([&] { parseDevices(spec); }, ThrowsMessage<UsageError>(HasSubstr(cause))) << spec;
}

constexpr std::string_view kLab = R"({
  "version": 1, "name": "lab", "network": {"latency_us": 50, "gb_per_s": 1},
  "hosts": [
    {"count": 2, "link": "PCIe-3", "devices": [
      {"count": 2, "name": "A6000", "link": {"latency_us": 5, "gb_per_s": 50}},
      {"name": "mine", "like": "L4", "memory_gib": 10, "scale": {"matmul": 2}}]},
    {"devices": [{"name": "new", "sms": 100, "f32_tflops": 50, "bf16_tflops": 400,
                  "memory_gb_per_s": 2000, "memory_gib": 64, "price_per_hour": 3}]}]})";

TEST(DeviceFile, DescribesHostsAndLinks) {
  Cluster cluster = readFile(kLab);
  EXPECT_EQ(cluster.name, "lab");
  ASSERT_EQ(cluster.size(), 7);
  EXPECT_EQ(cluster.device(5).name, "mine");
  EXPECT_EQ(cluster.device(5).memoryBytes, 10 * kGib);
  EXPECT_EQ(cluster.device(5).gpu, findGpu("L4")->gpu);
  EXPECT_EQ(cluster.device(6).pricePerHour, 3);
  EXPECT_DOUBLE_EQ(cluster.link(3, 4).transferUs(1e6), 5 + 20);
  EXPECT_DOUBLE_EQ(cluster.link(2, 3).transferUs(1e6), 50 + 1000);
  EXPECT_EQ(cluster.link(1, 2), parseDevices("2xT4").link(0, 1));
}

TEST(DeviceFile, ReadsWhatItWritesAndWhatWindowsSaves) {
  Cluster cluster = readFile(kLab);
  std::string saved = "\xEF\xBB\xBF";
  for (char character : formatDeviceFile(cluster))
    saved += character == '\n' ? std::string(" \r\n\r\n") : std::string(1, character);
  Cluster again = readFile(saved);
  ASSERT_EQ(again.size(), cluster.size());
  for (int from = 0; from < cluster.size(); ++from) {
    EXPECT_EQ(again.device(from), cluster.device(from));
    for (int to = 0; to < cluster.size(); ++to)
      EXPECT_EQ(again.link(from, to), cluster.link(from, to));
  }
}

TEST(DeviceFile, NamesWhatIsWrong) {
  for (auto [text, cause] : {std::pair{"", "not valid JSON"},
                             {"[]", "expected an object"},
                             {R"({"devices": [{"name": "L4"}]})", "needs \"version\""},
                             {R"({"version": 2})", "not version 2"},
                             {R"({"version": 1})", "'devices' is missing"},
                             {R"({"version": 1, "version": 1})", "twice"}})
    EXPECT_THAT([&] { readFile(text); }, ThrowsMessage<Error>(HasSubstr(cause))) << text;
  for (auto [device, cause] :
       {std::pair{R"({"name": "L5"})", "nearest names are L4"},
        {R"({"name": "L4", "memory_gb": 8})", "devices[0]: unknown field 'memory_gb'"},
        {R"({"name": "L4", "count": 1.5})", "'count' must be a whole number"},
        {R"({"name": "L4", "f32_tflops": 0})", "'f32_tflops' must be a number"},
        {R"({"name": "L4", "memory_gib": "8"})", "'memory_gib' must be a number"},
        {R"({"name": "L4", "link": "USB"})", "PCIe-4-no-P2P"},
        {R"({"name": "L4", "link": {"gb_per_s": 1}})", "needs 'latency_us'"},
        {R"({"name": "a\nb", "like": "L4"})", "one line"},
        {R"({"name": "new", "f32_tflops": 9})", "'memory_gb_per_s' is missing"},
        {R"({"name": "L4"}, {"name": "cpu"})", "not on both"}})
    EXPECT_THAT([&] { readFile(concat(R"({"version": 1, "devices": [)", device, "]}")); },
                ThrowsMessage<Error>(HasSubstr(cause)))
        << device;
}

TEST(Collectives, LargeOnesMoveWhatARingMust) {
  Cluster cluster = readFile(R"({"version": 1, "link": {"latency_us": 1, "gb_per_s": 10},
                                 "devices": [{"name": "L4", "count": 4}]})");
  // 1 GB takes 0.1 s on the link.
  for (auto [collective, share] : {std::pair{Collective::AllReduce, 1.5},
                                   {Collective::AllGather, 0.75},
                                   {Collective::ReduceScatter, 0.75},
                                   {Collective::AllToAll, 0.75},
                                   {Collective::Broadcast, 1.0}})
    EXPECT_NEAR(cluster.collectiveUs(collective, 1e9, firstDevices(4)), share * 1e5, 10);
  EXPECT_EQ(cluster.collectiveUs(Collective::AllReduce, 1e9, firstDevices(1)), 0);
}

TEST(Collectives, MeasurementsTakeThePlaceOfTheRing) {
  Cluster measured = readFile(R"({"version": 1, "devices": [{"name": "L4", "count": 4}],
    "link": {"latency_us": 1, "gb_per_s": 10, "collectives": [
      {"name": "all-reduce", "ranks": 2, "bytes": 5000, "us": 100},
      {"name": "all-reduce", "ranks": 2, "bytes": 1000, "us": 20}]}})");
  for (const Cluster &cluster : {measured, readFile(formatDeviceFile(measured))}) {
    for (auto [bytes, us] : {std::pair{10, 20}, {1000, 20}, {2000, 40}, {50000, 1000}})
      EXPECT_DOUBLE_EQ(cluster.collectiveUs(Collective::AllReduce, bytes, firstDevices(2)), us);
    // Four ranks send half as much again, in three times the steps.
    EXPECT_DOUBLE_EQ(cluster.collectiveUs(Collective::AllReduce, 2000, firstDevices(4)), 60 + 40);
    EXPECT_NEAR(cluster.collectiveUs(Collective::Broadcast, 1e9, firstDevices(4)), 1e5, 10);
  }
  EXPECT_THAT(
      [] {
        readFile(R"({"version": 1, "devices": [{"name": "L4"}], "link":
                {"latency_us": 1, "gb_per_s": 1, "collectives": [{"name": "gather"}]}})");
      },
      ThrowsMessage<Error>(HasSubstr("one of all-reduce")));
}

TEST(Collectives, TheNetworkSetsThePaceBetweenHosts) {
  // Hosts of these share one card of 8 GB/s.
  Cluster cluster = parseDevices("16xL40S");
  EXPECT_NEAR(cluster.collectiveUs(Collective::AllGather, 16e9, firstDevices(16)), 15e9 / 8e3, 1e4);
}

TEST(Collectives, EachDeviceAddsItsOwnNetworkCard) {
  Cluster cluster = parseDevices("32xH100");
  double rate = cluster.link(0, 8).bytesPerUs;
  EXPECT_NEAR(cluster.collectiveUs(Collective::AllGather, 32e9, firstDevices(32)), 31e9 / 8 / rate,
              1e3);
  EXPECT_NEAR(cluster.collectiveUs(Collective::AllGather, 4e9, std::array{0, 8, 16, 24}),
              3e9 / rate, 1e3);
  EXPECT_NEAR(cluster.collectiveUs(Collective::AllToAll, 32e8, firstDevices(32)), 24e8 / rate, 1e3);
}

TEST(Collectives, TreesAndSwitchesShortenAnAllReduce) {
  Cluster cluster = parseDevices("1024xH100");
  auto overTwoRings = [&](double bytes, int ranks) {
    return cluster.collectiveUs(Collective::AllReduce, bytes, firstDevices(ranks)) /
           (2 * cluster.collectiveUs(Collective::AllGather, bytes, firstDevices(ranks)));
  };
  EXPECT_LT(overTwoRings(1e3, 1024), 0.1);
  // As aiconfigurator measured it on eight H100s: 2,111 us, and 1,402 for an all-gather.
  EXPECT_NEAR(overTwoRings(1 << 29, 8), 0.753, 0.05);
}

} // namespace
} // namespace gpipe
