target_sources(gpipe_runtime_core PRIVATE
  Column.cpp DataSet.cpp Formula.cpp Offsets.cpp PackedBatch.cpp Positions.cpp
  Sampler.cpp Shard.cpp Tokens.cpp)
