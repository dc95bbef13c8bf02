add_library(gpipe_comm STATIC
  Collectives.cpp Communicator.cpp Forking.cpp DeadlineTimer.cpp HostCommunicator.cpp Launcher.cpp
  MpiTransport.cpp Neighbours.cpp Processes.cpp Reductions.cpp RelayedMpi.cpp SharedMemoryMpi.cpp
  Texts.cpp Threads.cpp)
target_link_libraries(gpipe_comm PUBLIC gpipe_formats Threads::Threads ${CMAKE_DL_LIBS})
if(TARGET gpipe_mpi)
  add_dependencies(gpipe_comm gpipe_mpi)
  set_source_files_properties(Launcher.cpp PROPERTIES
    COMPILE_DEFINITIONS "GPIPE_BUILT_PLUGIN=\"$<TARGET_FILE:gpipe_mpi>\"")
endif()
