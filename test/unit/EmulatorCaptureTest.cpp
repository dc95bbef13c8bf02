#include "EmulatorTesting.h"

#include <future>

namespace gpipe::runtime::cuda {
namespace {

__global__ void add(int *sum, int amount) { *sum += amount; }

template <typename Work>
Owned<cudaGraphExec_t> capture(const TestStream &stream, Work work) {
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  work();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream.get(), &graph));
  Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
  return own(cudaGraphInstantiateWithFlags, cudaGraphExecDestroy, graph, 0ULL);
}

void replay(const Owned<cudaGraphExec_t> &graph, const TestStream &stream) {
  check(cudaGraphLaunch(graph.get(), stream.get()));
}

TEST(EmulatorCapture, FreezesArgumentsButNotMemory) {
  Buffer sum, start(1, /*pinned=*/true);
  TestStream stream;
  int *address = sum.get(), amount = 3;
  std::array<void *, 2> arguments{static_cast<void *>(&address), &amount};
  auto graph = capture(stream, [&] {
    stream.copy(sum.get(), start.get());
    check(cudaLaunchKernel(GPIPE_ENTRY(add), 1, 1, arguments.data(), 0, stream.get()));
  });
  stream.finish();
  EXPECT_EQ(sum[0], -1);
  for (amount = 10; amount < 12; ++amount) {
    start[0] = amount;
    replay(graph, stream);
    stream.finish();
    EXPECT_EQ(sum[0], amount + 3);
  }
}

TEST(EmulatorCapture, BranchesForkAndJoin) {
  Buffer a, b;
  auto fork = [&](int *inMain, bool joins) {
    TestStream main, side;
    replay(capture(main,
                   [&] {
                     main.fill(a.get(), 0);
                     side.wait(main.record());
                     side.launch(GPIPE_ENTRY(add), 1, 1, a.get(), 5);
                     side.fill(b.get(), 0);
                     main.fill(inMain, 1);
                     if (joins)
                       main.wait(side.record());
                   }),
           main);
    main.finish();
  };
  Buffer other;
  fork(other.get(), true);
  EXPECT_EQ(a[0], 5);
  EXPECT_FAULT(fork(other.get(), false), "before a stream that it forked has joined");
  EXPECT_FAULT(fork(b.get(), true), "a race");
}

TEST(EmulatorCapture, AnExternalWaitIsForTheLatestRecordAtEachLaunch) {
  Buffer source, copy;
  TestStream main, side;
  Owned<cudaEvent_t> filled = side.record();
  auto graph = capture(main, [&] {
    check(cudaStreamWaitEvent(main.get(), filled.get(), cudaEventWaitExternal));
    main.copy(copy.get(), source.get());
  });
  auto fillAndCopy = [&](bool records) {
    side.fill(source.get(), 0);
    if (records)
      check(cudaEventRecord(filled.get(), side.get()));
    replay(graph, main);
    main.finish();
    side.finish();
  };
  fillAndCopy(true);
  EXPECT_EQ(copy[0], 0);
  EXPECT_FAULT(fillAndCopy(false), "a race");
}

TEST(EmulatorCapture, RefusesWhatWouldInvalidateIt) {
  Buffer buffer;
  TestStream stream, other;
  Owned<cudaEvent_t> outside = other.record(), inside;
  int pageable = 0;
  capture(stream, [&] {
    EXPECT_FAULT(Buffer(), "memory is allocated during a capture");
    EXPECT_FAULT(stream.finish(), "waits for a stream during a capture");
    EXPECT_FAULT(check(cudaEventQuery(outside.get())), "waits for an event during a capture");
    EXPECT_FAULT(stream.copy(buffer.get(), &pageable), "copied during a capture");
    EXPECT_FAULT(stream.wait(outside), "recorded outside it");
    EXPECT_FAULT(capture(stream, [] {}), "in one already");
    EXPECT_EQ(std::async(std::launch::async, [] { return errorOf([] { Buffer(); }); }).get(),
              "no error");
    inside = stream.record();
  });
  EXPECT_FAULT(other.wait(inside), "in a capture, which is over");
  EXPECT_FAULT(check(cudaEventQuery(inside.get())), "last recorded in a capture");
}

TEST(EmulatorCapture, AGraphDoesNotKeepItsMemory) {
  auto buffer = std::make_unique<Buffer<>>();
  TestStream stream;
  auto graph = capture(stream, [&] { stream.fill(buffer->get(), 0); });
  buffer.reset();
  replay(graph, stream);
  EXPECT_FAULT(stream.finish(), "its memory has been freed");
}

} // namespace
} // namespace gpipe::runtime::cuda
