#include "Plan/SavedPlan.h"

#include "Report/PlanSummary.h"
#include "formats/Error.h"
#include "formats/Files.h"

#include <gmock/gmock.h>

#include <unistd.h>

namespace gpipe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

SavedPlan readText(std::string_view text) {
  PendingPath removed(fs::path(testing::TempDir()) / concat("plan-", ::getpid(), ".json"));
  writeFile(removed.path(), text);
  return readPlan(removed.path());
}

TEST(SavedPlan, ComesBackAsItWasWritten) {
  PlanSummary written{.schedule = "mine.csv",
                      .recompute = "auto",
                      .actions = "0F0,0B0\n1F0,1B0\n",
                      .batch = 12,
                      .microBatchSize = 3,
                      .stages = {{"L4", {{0, {"a\n\"", "b"}}, {2, {"d"}}}}, {"T4", {{1, {"c"}}}}},
                      .kernelChunks = {0, -1, 2},
                      .recomputed = {1LL << 60}};
  SavedPlan plan = readText(formatPlanAsJson(written));
  EXPECT_EQ(std::tie(plan.schedule, plan.recompute, plan.actions, plan.batch, plan.microBatchSize,
                     plan.kernelChunks, plan.recomputed),
            std::tie(written.schedule, written.recompute, written.actions, written.batch,
                     written.microBatchSize, written.kernelChunks, written.recomputed));
  ASSERT_EQ(plan.stages.size(), 2);
  EXPECT_THAT(plan.stages[0].nodes, ElementsAre("a\n\"", "b", "d"));
  for (auto [saved, stage] : llvm::zip(plan.stages, written.stages)) {
    EXPECT_EQ(saved.device, stage.device);
    ASSERT_EQ(saved.chunks.size(), stage.chunks.size());
    for (auto [read, chunk] : llvm::zip(saved.chunks, stage.chunks))
      EXPECT_EQ(std::tie(read.number, read.nodes), std::tie(chunk.number, chunk.nodes));
  }
}

TEST(SavedPlan, ReadsThoseOfTheFirstRelease) {
  SavedPlan plan = readPlan(fs::path(GPIPE_TEST_DATA) / "first-plan.json");
  EXPECT_EQ(plan.schedule, "1f1b");
  EXPECT_EQ(plan.batch, 8);
  EXPECT_EQ(plan.microBatchSize, 1);
  ASSERT_EQ(plan.stages.size(), 2);
  EXPECT_EQ(plan.stages[0].nodes.size(), 8);
  EXPECT_THAT(plan.stages[0].chunks, IsEmpty());
}

TEST(SavedPlan, ReadsOneTypedOnWindows) {
  SavedPlan plan = readText("\xef\xbb\xbf\r\n { \"version\": 1.0,\r\n\r\n \"stages\": "
                            "[{\"nodes\": [\"a\", \"a\"]}, {\"nodes\": []}] } \r\n");
  ASSERT_EQ(plan.stages.size(), 2);
  EXPECT_THAT(plan.stages[0].nodes, ElementsAre("a"));
  EXPECT_EQ(plan.schedule, "");
  EXPECT_EQ(plan.batch, 0);
}

TEST(SavedPlan, FollowsANodeThatWasMoved) {
  SavedPlan plan = readText(R"({"version": 1, "stages": [
    {"nodes": ["a", "d"], "chunks": [{"number": 0, "nodes": ["a", "b"]},
                                     {"number": 2, "nodes": ["d"]}]},
    {"nodes": ["b", "c"], "chunks": [{"number": 1}]}]})");
  EXPECT_THAT(plan.stages[0].chunks[0].nodes, ElementsAre("a"));
  EXPECT_THAT(plan.stages[1].chunks[0].nodes, ElementsAre("b", "c"));
}

TEST(SavedPlan, NamesWhatIsWrong) {
  auto with = [](std::string_view rest) { return concat(R"({"version": 1, )", rest, "}"); };
  std::pair<std::string, std::string> cases[] = {
      {"", "is not valid JSON"},
      {"{\n\"version\": 1,\n}", "line 3"},
      {"[\"\xff\x1b\"]", "ill-formed UTF-8"},
      {std::string(100'000, '['), "levels deep"},
      {"[]", "expected an object"},
      {"{}", "'version' is missing"},
      {R"({"version": 2, "stages": 7})", "version 2, and this gpipe reads version 1; upgrade"},
      {R"({"version": "1"})", "'version' must be a whole number"},
      {with(R"("stages": [])"), "'stages' must be a list of one or more"},
      {with(R"("stages": {})"), "'stages' must be a list"},
      {with(R"("stages": [["a"]])"), "stages[0]: expected an object"},
      {with(R"("stages": [{"node": ["a"]}])"), "stages[0]: 'nodes' is missing"},
      {with(R"("stages": [{"nodes": ["a", 7]}])"), "stages[0]: nodes[1] must be a name"},
      {with(R"("stages": [{"nodes": "a"}])"), "'nodes' must be a list"},
      {with(R"("stages": [{"nodes": [], "nodes": ["a"]}])"), "'nodes' twice"},
      {with(R"("stages": [{"nodes": ["\u001b"]}, {"nodes": ["\u001b"]}])"),
       "node '\\x1b' is in two stages, 0 and 1"},
      {with(R"("stages": [{"nodes": [], "chunks": [{"number": 0}, {"number": 0}]}])"),
       "two chunks have the number 0"},
      {with(R"("batch": 2.5)"), "'batch' must be a whole number"},
      {with(R"("batch": 1e30)"), "'batch' must be a whole number"},
      {with(R"("micro_batch_size": -1)"), "'micro_batch_size' must be a whole number"},
      {with(R"("kernel_chunks": [0, 4294967296])"), "kernel_chunks[1] must be a whole number"},
      {with(R"("recomputed": [1.0, 1.5])"), "recomputed[1] must be a whole number"},
  };
  for (const auto &[text, message] : cases)
    EXPECT_THAT([&] { readText(text); },
                ThrowsMessage<Error>(AllOf(HasSubstr("plan-"), HasSubstr(message))));
}

} // namespace
} // namespace gpipe
