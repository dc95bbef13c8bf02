# One archive holds the executor and the layers above it: data, checkpoints and commands.
add_library(gpipe_runtime_core STATIC
  Actions.cpp  Cancellation.cpp Collective.cpp CollectiveQueue.cpp Holding.cpp Context.cpp ProcessExchange.cpp Device.cpp Executor.cpp
  GradientMeter.cpp HostMemory.cpp Job.cpp IoStaging.cpp Profile.cpp Rank.cpp
  RankMemory.cpp Recordings.cpp Residents.cpp RoutineSet.cpp Turns.cpp Team.cpp Trace.cpp)
target_link_libraries(gpipe_runtime_core PUBLIC gpipe_comm
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
