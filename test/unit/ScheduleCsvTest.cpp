#include "ScheduleTesting.h"

#include "formats/Error.h"

#include <gtest/gtest.h>

#include <optional>

namespace gpipe {
namespace {

std::string reformat(const std::string &text) {
  return formatScheduleCsv(readScheduleCsv(text, "s.csv"));
}

TEST(ScheduleCsv, EveryScheduleReadsBack) {
  std::vector<std::string_view> names(kScheduleNames.begin(), kScheduleNames.end());
  names.emplace_back("forward");
  for (std::string_view name : names)
    for (int ranks : {1, 3})
      for (int microBatches : {1, 2, 11}) {
        ScheduleForm form = formOf(name, ranks);
        Schedule schedule = buildSchedule(name, form, microBatches, evenChain(form, {1, 2, 3}));
        addRecomputation(schedule, /*exceptLast=*/true);
        Schedule read = readScheduleCsv(formatScheduleCsv(schedule), "s.csv");
        EXPECT_EQ(read.orders, schedule.orders);
        EXPECT_EQ(read.placement, form.placement);
        EXPECT_EQ(read.splitsBackward, form.splitsBackward);
        EXPECT_TRUE(read.notes.empty());
      }
}

TEST(ScheduleCsv, ReadsTheSameHoweverItIsWritten) {
  for (const char *text : {
           "\xEF\xBB\xBF"
           "0F0,0F1,,,0B0,0B1\r\n\r\n, 1F0 ,\t1B0,\"1F1\",1B1\r\n,,,\r\n",
           "0f0\t0f1\t\t0b0\t0b1\n1F0\t1B0\t1F1\t1B1",
           "0F0,0F1,0B0,0B1\n1F1,1B0,1F2,1B1", // As PyTorch lists 1F1B.
           "0F0;0F1;;0B0;0B1\r;1F0;1B0;1F1;1B1",
           "0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0B1,0REDUCE_GRAD,0RESHARD\n"
           "1RECV_F0,1F0,1B0,1SEND_B0,(1F1;1B1)OVERLAP_F_B\n",
       })
    EXPECT_EQ(reformat(text), "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n");
}

TEST(ScheduleCsv, SplitsWholeBackwardRunsAmongSplitOnes) {
  EXPECT_EQ(reformat("0F0,0B0\n1F0,1I0,1W0"), "0F0,0I0,0W0\n1F0,1I0,1W0\n");
}

TEST(ScheduleCsv, RenumbersFirstInFirstOut) {
  Schedule schedule = readScheduleCsv("0F0,0F1,0B1,0B0\n1F1,1F0,1B1,1B0", "s.csv");
  EXPECT_EQ(formatScheduleCsv(schedule), "0F0,0F1,0B0,0B1\n1F0,1F1,1B0,1B1\n");
  EXPECT_EQ(schedule.notes.size(), 1);
}

TEST(ScheduleCsv, ShuffledSchedulesThatAreAcceptedStillFinishWithSkips) {
  std::mt19937 random(4);
  int renumbered = 0, refused = 0;
  for (int trial = 0; trial < 400; ++trial) {
    std::string_view name = kScheduleNames[random() % kScheduleNames.size()];
    ScheduleForm form = formOf(name, 1 + random() % 3);
    PipelineCosts costs = randomCosts(form, random);
    Schedule schedule = buildSchedule(name, form, 4, costs);
    for (std::vector<FragmentRun> &order : schedule.orders)
      std::swap(order[random() % 4], order[random() % 4]);
    std::optional<Schedule> read;
    try {
      read = readScheduleCsv(formatScheduleCsv(schedule), "s.csv");
    } catch (const Error &) {
      ++refused;
      continue;
    }
    renumbered += std::ssize(read->notes);
    EXPECT_NO_THROW(simulate(*read, costs));
  }
  EXPECT_GT(renumbered, 20);
  EXPECT_GT(refused, 20);
}

TEST(ScheduleCsv, NamesTheFault) {
  for (const auto &[text, message] : std::initializer_list<std::pair<std::string, const char *>>{
           {" \n,,\n", "it has no runs"},
           {std::string("0\0F\0", 4), "it is not UTF-8 text"},
           {"0F0,0B0\n1F0,1X0", "in the row of rank 1, the cell '1X0' is not a chunk"},
           {"0F-1", "the cell '0F-1'"},
           {"0F", "the cell '0F'"},
           {"0F99999999999", "the cell '0F99999999999'"},
           {"0F0 0B0", "the cell '0F0 0B0'"},
           {"0F0,(0F1;0B0", "the cell '(0F1;0B0'"},
           {"0F0,0B0\n1UNSHARD", "rank 1 has no runs"},
           {"0F0\n0B0", "chunk 0 is on both rank 0 and rank 1"},
           {"0F0\n2000000000F0", "no rank runs chunk 1"},
           {"0F0,0F0,0B0", "0F0 appears twice"},
           {"0F0,0F1,0B0", "0B1 is missing"},
           {"0F0,0F2000000000", "0F1 is missing"},
           {"0F0,0I0", "0W0 is missing"},
           {"0F0,0B0,0W0", "0W0 repeats a part of 0B0"},
           {"0F0,0W0,0I0", "0W0 comes before 0I0"},
           {"1F0,0F0", "rank 0 is at 1F0, which needs 0F0 from rank 0"},
           // Renumbering would mend this one, but it is not what its author meant.
           {"0F0,0B0,0F1,0B1\n1F1,1B1,1F0,1B0", "rank 0 is at 0B0, which needs 1B0 from rank 1\n"
                                                "  rank 1 is at 1F1, which needs 0F1 from rank 0"},
       }) {
    std::string error;
    try {
      readScheduleCsv(text, "s.csv");
    } catch (const Error &thrown) {
      error = thrown.what();
    }
    EXPECT_TRUE(error.starts_with("cannot use the schedule 's.csv': ")) << text;
    EXPECT_NE(error.find(message), std::string::npos) << error;
  }
}

} // namespace
} // namespace gpipe
