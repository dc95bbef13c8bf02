#include "Support/Options.h"
#include "formats/Error.h"

#include <gmock/gmock.h>

namespace gpipe {
namespace {

TEST(PassOptions, ReadBackAsTheyWereWritten) {
  CompileOptions written{.stages = 3, .offloadOptimizer = true, .memoryBytes = 1234567};
  written.pins = {"a b=1", R"(it's "quoted" \ =0)"};
  written.classAxis = -1;
  written.lora.alpha = 1.0 / 3;
  CompileOptions read;
  EXPECT_THAT(parsePassOptions(formatPassOptions(written) + " other", read),
              testing::ElementsAre("other"));
  EXPECT_EQ(read.stages, 3);
  EXPECT_TRUE(read.offloadOptimizer);
  EXPECT_EQ(read.memoryBytes, 1234567);
  EXPECT_EQ(read.pins, written.pins);
  EXPECT_EQ(read.classAxis, -1);
  EXPECT_EQ(read.lora.alpha, written.lora.alpha);
  EXPECT_EQ(formatPassOptions({}), "");
}

TEST(PassOptions, RefuseWhatTheCommandLineRefuses) {
  CompileOptions options;
  for (const char *text :
       {"stages=0", "stages=two", "precision=f8", "memory=much", "library=maybe"})
    EXPECT_THROW(parsePassOptions(text, options), UsageError) << text;
}

} // namespace
} // namespace gpipe
