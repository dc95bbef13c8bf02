target_sources(gpipe_runtime_core PRIVATE Saver.cpp SharedFile.cpp)
