// What every communicator must do. Linked with the CPU target it tests threads, under mpirun
// MPI, and with `--processes=N` forked processes. Linked with the CUDA target it tests NCCL.

#include "comm/Forking.h"
#include "comm/Processes.h"
#include "core/Device.h"
#include "core/Team.h"
#include "formats/Error.h"
#include "formats/Half.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <gtest/gtest.h>
#include <numeric>

namespace gpipe::runtime {
namespace {

using Values = std::vector<double>;
using Kind = Call::Kind;

constexpr std::array kTypes{DataType::F32, DataType::F16, DataType::BF16, DataType::F64,
                            DataType::U8,  DataType::I32, DataType::I64};

/// Calls `visit` with a function that stores a number as `type`, and one that reads it back.
template <typename Visit>
void withCodec(DataType type, Visit visit) {
  auto plain = [&]<typename Stored>(Stored) {
    visit([](double value) { return static_cast<Stored>(value); },
          [](Stored stored) { return static_cast<double>(stored); });
  };
  switch (type) {
  case DataType::F32:
    return plain(float{});
  case DataType::F16:
    return visit(toFloat16, fromFloat16);
  case DataType::BF16:
    return visit(toBfloat16, fromBfloat16);
  case DataType::F64:
    return plain(double{});
  case DataType::U8:
    return plain(uint8_t{});
  case DataType::I32:
    return plain(int32_t{});
  case DataType::I64:
    return plain(int64_t{});
  }
}

/// An array on a rank's device.
class Tensor {
public:
  Tensor(Device &device, DataType type, const Values &values)
      : device(device), type(type), count(values.size()),
        memory(device.allocate(count * sizeof(double))) {
    withCodec(type, [&](auto store, auto) {
      std::vector<decltype(store(0))> stored(count + 1);
      std::ranges::transform(values, stored.begin(), store);
      device.copyNow({at(0), stored.data(), count * sizeOf(type)});
    });
  }

  std::byte *at(size_t element) const { return memory.get() + element * sizeOf(type); }
  Values read() const {
    Values values(count);
    withCodec(type, [&](auto store, auto load) {
      std::vector<decltype(store(0))> stored(count + 1);
      device.copyNow({stored.data(), at(0), count * sizeOf(type)});
      std::transform(stored.begin(), stored.end() - 1, values.begin(), load);
    });
    return values;
  }

private:
  Device &device;
  DataType type;
  size_t count;
  Memory memory;
};

/// Small whole numbers, so that sums are exact in every type and order.
Values valuesOf(int rank, size_t count, DataType type = DataType::F32) {
  Values values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = static_cast<double>((i * (rank + 3) + i / 23 + rank * 5) % 23) -
                (type == DataType::U8 ? 0 : 11);
  return values;
}

Values slice(const Values &values, size_t first, size_t count) {
  return {values.data() + first, values.data() + first + count};
}

/// Runs `body` as each rank of this process, and throws the first error.
void onEveryRank(const std::function<void(Device &, Communicator &)> &body, int threads = 3) {
  Processes *processes = Processes::current();
  std::unique_ptr<Platform> platform =
      openPlatform(processes ? processes->world().size() : threads, {});
  int members = processes ? 1 : threads;
  std::vector<std::unique_ptr<Device>> devices(members);
  Team team(members, [&] { platform->abort(); });
  std::shared_ptr<Team> closing(&team, [&](Team *all) {
    all->run([&](int member) { devices[member]->disconnect(); });
    all->run([&](int member) { devices[member].reset(); });
  });
  team.run([&](int member) {
    devices[member] = platform->openDevice(processes ? processes->world().rank() : member, [] {});
  });
  team.run([&](int member) { body(*devices[member], *devices[member]->communicator()); });
}

/// What a collective must give `rank`, worked out plainly. Empty for none.
Values expectedOf(const Call &call, int rank, int ranks, size_t inputCount) {
  Values result;
  for (int source = 0; source < ranks; ++source) {
    Values input = valuesOf(source, inputCount, call.type);
    if (call.kind == Kind::ReduceScatter || call.kind == Kind::AllToAll)
      input = slice(input, rank * call.count, call.count);
    if (call.kind == Kind::Broadcast && source != call.peer)
      continue;
    if (!call.reduces() || source == 0)
      result.insert(result.end(), input.begin(), input.end());
    else
      for (size_t i = 0; i < call.count; ++i)
        result[i] = call.reduction == Reduction::Sum   ? result[i] + input[i]
                    : call.reduction == Reduction::Max ? std::max(result[i], input[i])
                                                       : std::min(result[i], input[i]);
  }
  return call.kind == Kind::Reduce && rank != call.peer ? Values() : result;
}

/// A collective with its buffers. One more element guards the end of the output.
struct Trial {
  static constexpr double kGuard = 77;

  Trial(Device &device, const Communicator &communicator, Call wanted, bool isInPlace)
      : call(wanted) {
    int rank = communicator.rank(), ranks = communicator.size();
    bool scatters = call.kind == Kind::ReduceScatter, gathers = call.kind == Kind::AllGather;
    size_t inputCount = call.count * (scatters || call.kind == Kind::AllToAll ? ranks : 1);
    Values input = valuesOf(rank, inputCount, call.type);
    Values result = expectedOf(call, rank, ranks, inputCount);
    size_t inputAt = isInPlace && gathers ? rank * call.count : 0;
    size_t outputAt = !isInPlace ? inputCount : scatters ? rank * call.count : 0;

    expected.assign(std::max(inputAt + inputCount, outputAt + result.size()) + 1, kGuard);
    std::ranges::copy(input, expected.data() + inputAt);
    tensor.emplace(device, call.type, expected);
    std::ranges::copy(result, expected.data() + outputAt);
    call.input = tensor->at(inputAt);
    call.output = tensor->at(outputAt);
  }

  void check() const {
    EXPECT_TRUE(tensor->read() == expected)
        << call.name() << " of " << call.count << ", type " << static_cast<int>(call.type)
        << ", operator " << static_cast<int>(call.reduction) << ", root " << call.peer;
  }

  Call call;
  std::optional<Tensor> tensor;
  Values expected;
};

constexpr std::array kCollectives{Kind::AllReduce, Kind::AllGather,     Kind::Reduce,
                                  Kind::Broadcast, Kind::ReduceScatter, Kind::AllToAll};

void tryCollective(Device &device, Communicator &communicator, Call call) {
  if (call.kind != Kind::Reduce && call.kind != Kind::Broadcast)
    call.peer = 0;
  for (bool isInPlace : {false, true}) {
    Trial trial(device, communicator, call, isInPlace && call.kind != Kind::AllToAll);
    communicator.run(trial.call);
    trial.check();
  }
}

TEST(Communicator, EveryCollectiveInEveryType) {
  onEveryRank([](Device &device, Communicator &world) {
    int turn = 0;
    for (Kind kind : kCollectives)
      for (DataType type : kTypes)
        tryCollective(device, world, {kind, {}, {}, 37, type, {}, ++turn % world.size()});
  });
}

TEST(Communicator, MaximumAndMinimum) {
  onEveryRank([](Device &device, Communicator &world) {
    for (Reduction reduction : {Reduction::Max, Reduction::Min})
      for (DataType type : kTypes)
        tryCollective(device, world, {Kind::AllReduce, {}, {}, 29, type, reduction});
  });
}

TEST(Communicator, FewerElementsThanRanksAndMoreThanOneRoundHolds) {
  onEveryRank([](Device &device, Communicator &world) {
    for (Kind kind : kCollectives)
      for (size_t count : {0, 1, kind == Kind::AllReduce ? 600'001 : 200'003})
        tryCollective(device, world, {kind, {}, {}, count, DataType::F64, {}, 1});
  });
}

TEST(Communicator, OtherNumbersOfRanks) {
  for (int threads : {2, 5, 8})
    onEveryRank(
        [](Device &device, Communicator &world) {
          for (Kind kind : kCollectives)
            tryCollective(device, world, {kind, {}, {}, 11, DataType::I32, {}, world.size() - 1});
          world.run(Call::barrier());
        },
        threads);
}

TEST(Communicator, GroupsOfCollectivesAreInFlightTogether) {
  onEveryRank([](Device &device, Communicator &world) {
    std::vector<Trial> trials;
    std::vector<Call> calls;
    for (size_t count = 1; count < 3000; count = 3 * count + 1)
      for (Kind kind : kCollectives)
        calls.push_back(trials
                            .emplace_back(device, world, Call{kind, {}, {}, count, DataType::BF16},
                                          kind != Kind::AllToAll)
                            .call);
    std::unique_ptr<Request> first = world.start(std::span(calls).first(10));
    std::unique_ptr<Request> second = world.start(std::span(calls).subspan(10));
    second->wait();
    first->wait();
    EXPECT_TRUE(first->isComplete());
    for (const Trial &trial : trials)
      trial.check();
  });
}

TEST(Communicator, MessagesKeepTheirOrderAroundARing) {
  onEveryRank([](Device &device, Communicator &world) {
    int next = (world.rank() + 1) % world.size();
    int previous = (world.rank() + world.size() - 1) % world.size();
    for (DataType type : kTypes) {
      Tensor sent(device, type, valuesOf(world.rank(), 50'000, type));
      Tensor received(device, type, Values(50'000)), own(device, type, Values(5));
      // All send first, which only a group allows.
      world.run(std::array{Call::send(sent.at(0), 7, type, next),
                           Call::send(sent.at(7), 49'993, type, next),
                           Call::send(sent.at(0), 5, type, world.rank()),
                           Call::receive(own.at(0), 5, type, world.rank()),
                           Call::receive(received.at(0), 7, type, previous),
                           Call::receive(received.at(7), 49'993, type, previous)});
      EXPECT_TRUE(received.read() == valuesOf(previous, 50'000, type));
      EXPECT_EQ(own.read(), valuesOf(world.rank(), 5, type));
    }
  });
}

TEST(Communicator, ABarrierWaitsForTheLastRank) {
  onEveryRank([](Device &device, Communicator &world) {
    using namespace std::chrono_literals;
    auto now = [] { return std::chrono::duration<double>(Time::clock::now().time_since_epoch()); };
    world.run(Call::barrier());
    if (world.rank() == 1)
      std::this_thread::sleep_for(50ms);
    double arrival = now().count();
    world.run(Call::barrier());
    double departure = now().count();
    Tensor latest(device, DataType::F64, {arrival});
    world.run(Call::allReduce(latest.at(0), latest.at(0), 1, DataType::F64, Reduction::Max));
    EXPECT_GE(departure, latest.read().front());
  });
}

TEST(Communicator, SplitOrdersByKeyAndKeepsTrafficApart) {
  onEveryRank([](Device &device, Communicator &world) {
    int rank = world.rank();
    std::unique_ptr<Communicator> alike = world.split(rank % 2, -rank);
    std::unique_ptr<Communicator> others = world.split(rank == 0 ? -1 : 4, 0);
    EXPECT_EQ(others == nullptr, rank == 0);
    Values members;
    for (int member = world.size() - 1; member >= 0; --member)
      if (member % 2 == rank % 2)
        members.push_back(member);
    ASSERT_EQ(alike->size(), std::ssize(members));
    EXPECT_EQ(members[alike->rank()], rank);

    Tensor own(device, DataType::I32, {static_cast<double>(rank)});
    Tensor all(device, DataType::I32, Values(members.size()));
    Trial trial(device, world, {Kind::AllReduce, {}, {}, 100, DataType::F32}, true);
    std::unique_ptr<Request> request = world.start({&trial.call, 1});
    alike->run(Call::allGather(own.at(0), all.at(0), 1, DataType::I32));
    request->wait();
    EXPECT_EQ(all.read(), members);
    trial.check();
    if (others) {
      EXPECT_EQ(others->rank(), rank - 1);
      tryCollective(device, *others, {Kind::ReduceScatter, {}, {}, 9, DataType::F16});
    }
  });
}

TEST(Communicator, AllRanksGetTheSameBitsAndTheHostAddsInOrder) {
  onEveryRank([](Device &device, Communicator &world) {
    auto termsOf = [](int rank) {
      Values terms = valuesOf(rank, 1000);
      for (double &term : terms)
        term = static_cast<float>(term / (3 + 4 * rank));
      return terms;
    };
    Tensor sum(device, DataType::F32, termsOf(world.rank()));
    world.run(Call::allReduce(sum.at(0), sum.at(0), 1000, DataType::F32));
    Values own = sum.read(), inOrder(1000);
    world.run(Call::broadcast(sum.at(0), sum.at(0), 1000, DataType::F32, 0));
    EXPECT_EQ(own, sum.read());
    for (int rank = 0; rank < world.size(); ++rank)
      std::ranges::transform(inOrder, termsOf(rank), inOrder.begin(), [](double a, double b) {
        return static_cast<float>(a) + static_cast<float>(b);
      });
    for (size_t i = 0; i < own.size(); ++i)
      ASSERT_NEAR(own[i], inOrder[i], GPIPE_ADDS_IN_ORDER ? 0 : 1e-5);
  });
}

TEST(Communicator, ACallThatMakesNoSenseIsRefusedAndHarmsNothing) {
  onEveryRank([](Device &device, Communicator &world) {
    Tensor tensor(device, DataType::F32, Values(100));
    for (const Call &call : {Call::send(tensor.at(0), 1, DataType::F32, world.size()),
                             Call::broadcast(tensor.at(0), tensor.at(0), 1, DataType::F32, -1),
                             Call::allReduce(tensor.at(0), tensor.at(1), 2, DataType::F32),
                             Call::allReduce(nullptr, tensor.at(0), 2, DataType::F32),
                             Call::allGather(tensor.at(1), tensor.at(0), 2, DataType::F32),
                             Call::allToAll(tensor.at(0), tensor.at(0), 2, DataType::F32)})
      EXPECT_THROW(world.run(call), Error) << call.name();
    tryCollective(device, world, {Kind::AllReduce, {}, {}, 3, DataType::F32});
  });
}

// Under MPI each of these ends the job, and so needs a launch of its own.

TEST(CommunicatorEnds, AbortReleasesEveryRank) {
  onEveryRank([](Device &device, Communicator &world) {
    std::unique_ptr<Communicator> related = world.split(0, 0);
    auto goOn = [&] {
      related->run(Call::barrier());
      if (world.rank() == 1)
        world.abort();
      related->run(Call::barrier());
    };
    EXPECT_THROW(goOn(), std::exception);
  });
}

TEST(CommunicatorEnds, EndsThatDifferInSizeAreAnError) {
  std::string message;
  try {
    onEveryRank([](Device &device, Communicator &world) {
      Tensor tensor(device, DataType::F32, Values(4));
      try {
        if (world.rank() < 2)
          world.run(world.rank() == 0 ? Call::send(tensor.at(0), 3, DataType::F32, 1)
                                      : Call::receive(tensor.at(0), 4, DataType::F32, 0));
        world.run(Call::barrier());
      } catch (const Error &) {
        if (Processes::current())
          Processes::current()->fail(std::current_exception());
        throw;
      }
    });
  } catch (const Error &error) {
    message = error.what();
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "rank 0 sends", message);
}

} // namespace
} // namespace gpipe::runtime

int main(int argc, char **argv) {
  constexpr std::string_view kFlag = "--processes=";
  testing::InitGoogleTest(&argc, argv);
  if (argc == 2 && std::string_view(argv[1]).starts_with(kFlag))
    gpipe::runtime::forkRanks(std::stoi(argv[1] + kFlag.size()));
  return RUN_ALL_TESTS();
}
