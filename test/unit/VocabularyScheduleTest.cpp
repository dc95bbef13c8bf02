// Every schedule takes in the chunks of a split vocabulary.

#include "Schedule/Simulator.h"
#include "Schedule/Vocabulary.h"

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>
#include <span>

namespace gpipe {
namespace {

/// With all that a model's chunks may need of each other.
PipelineCosts costsOf(const ScheduleForm &form,
                      const std::function<double(bool isBody)> &duration) {
  VocabularyChunks chunks = VocabularyChunks::of(form.placement);
  PipelineCosts costs;
  for (int chunk = 0; chunk <= chunks.loss(); ++chunk) {
    bool isBody = chunk >= chunks.ofBody(0) && chunk < chunks.head(0);
    costs.durations.push_back(
        {duration(isBody), duration(isBody), 0, form.splitsBackward ? duration(isBody) : 0, 0});
    for (int earlier = 0; earlier < chunk; ++earlier) {
      bool areParts =
          chunk < chunks.ofBody(0) || (earlier >= chunks.head(0) && chunk < chunks.loss());
      if (!areParts || earlier == chunks.lookup(0))
        costs.dependencies.push_back({earlier, RunKind::Forward, chunk, RunKind::Forward, 0});
      if (!areParts || earlier == chunks.head(0))
        costs.dependencies.push_back({chunk, RunKind::Backward, earlier, RunKind::Backward, 0});
    }
  }
  return costs;
}

TEST(VocabularySchedule, FinishesWithEachRunOnceAndInOrder) {
  std::mt19937 random(0);
  for (std::string_view name : kScheduleNames)
    for (int ranks : {2, 3, 5})
      for (int microBatches : {1, 2, 3, 4, 11}) {
        ScheduleForm form = withVocabulary(formOf(name, ranks));
        PipelineCosts costs = costsOf(form, [&](bool) { return random() % 4 * 10; });
        Schedule schedule = buildSchedule(name, form, microBatches, costs);
        EXPECT_NO_THROW(simulate(schedule, costs)) << name << ranks << microBatches;
        std::map<std::pair<int, RunKind>, int> counts;
        for (const std::vector<FragmentRun> &order : schedule.orders)
          for (FragmentRun run : std::span(order).first(order.size() - 1))
            EXPECT_EQ(run.microBatch, (counts[{run.chunk, run.kind}]++));
        EXPECT_EQ(counts.size(), form.placement.size() * (form.splitsBackward ? 3 : 2));
        for (auto [fragment, count] : counts)
          EXPECT_EQ(count, microBatches);
      }
}

TEST(VocabularySchedule, KeepsTheRanksBusy) {
  ScheduleForm form = withVocabulary(formOf("1f1b", 8));
  PipelineCosts costs = costsOf(form, [](bool isBody) { return isBody ? 100 : 5; });
  EXPECT_LT(simulate(buildSchedule("1f1b", form, 128, costs), costs).bubble, 0.15);
}

} // namespace
} // namespace gpipe
