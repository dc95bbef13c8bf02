// The CPU's attention against a plain softmax.

#include "../AttentionCases.h"
#include "cpu/Exchange.h"
#include "cpu/Routines.h"

#include <gtest/gtest.h>

namespace gpipe::attention_cases {
namespace {

void executeOnCpu(const gpipe_routine &routine, std::vector<Bytes> &contents) {
  runtime::cpu::Exchange exchange(/*helps=*/false);
  runtime::Routine pass = runtime::cpu::prepareAttention(routine, exchange, SIZE_MAX);
  std::vector<void *> buffers;
  buffers.reserve(contents.size());
  for (Bytes &bytes : contents)
    buffers.push_back(bytes.data());
  pass.run(buffers.data(), Bytes(pass.workspaceBytes, std::byte{0xff}).data());
}

TEST(CpuAttention, TakesAnyStructure) {
  std::mt19937 random(1);
  auto pick = [&]<typename T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int trial = 0; trial < 300; ++trial) {
    gpipe_int queries = pick({5, 9, 70, 200});
    Case c{.type = pick({GPIPE_F32, GPIPE_F32, GPIPE_BF16, GPIPE_F16}),
           .samples = 3,
           .keyHeads = pick({1, 2}),
           .queries = queries,
           .keys = pick({queries, queries, gpipe_int{100}}),
           .depth = pick({4, 20}),
           .valueDepth = pick({3, 16}),
           .layout = pick({Layout::ByPosition, Layout::ByHead, Layout::Odd})};
    // In 16 bits, the rounding of the output shows in the gradients of so few rows.
    c.type = queries < 70 ? GPIPE_F32 : c.type;
    Problem problem(c = withStructure(c, random));
    SCOPED_TRACE(describe(c));
    expectPlainResults(run(problem, executeOnCpu), problem);
  }
}

} // namespace
} // namespace gpipe::attention_cases
