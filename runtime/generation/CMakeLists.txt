target_sources(gpipe_runtime_core PRIVATE Generator.cpp Prompts.cpp Scheduler.cpp Step.cpp)
