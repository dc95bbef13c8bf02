target_sources(gpipe_emulator PRIVATE
  emulator/Accesses.cpp emulator/Capture.cpp emulator/Declarations.cpp emulator/Fiber.cpp
  emulator/Grid.cpp emulator/Library.cpp emulator/Machine.cpp emulator/Memory.cpp
  emulator/Races.cpp emulator/Report.cpp emulator/Settings.cpp emulator/SharedMemory.cpp
  emulator/Stalls.cpp emulator/Streams.cpp emulator/cudart/Copies.cpp
  emulator/cudart/Devices.cpp emulator/cudart/Events.cpp emulator/cudart/Launches.cpp
  emulator/nccl/Api.cpp emulator/nccl/Arithmetic.cpp emulator/nccl/World.cpp
  emulator/graphs/Backend.cpp emulator/graphs/Convolution.cpp emulator/graphs/Descriptor.cpp
  emulator/graphs/Engine.cpp emulator/graphs/Fields.cpp emulator/graphs/Operations.cpp
  emulator/graphs/Graph.cpp emulator/graphs/Interpreter.cpp
  emulator/libraries/CublasLt.cpp emulator/libraries/Numerics.cpp)

# How the host compiler builds a `.cu` file, the runtime's own or a generated one.
# Accesses.cpp has the sanitizer's hooks, so programs are linked without it. A pack that was split
# into scalars would hide its alignment from them.
set(options -include "${CMAKE_CURRENT_SOURCE_DIR}/include/gpipe/emulated.h" -Wno-unknown-pragmas)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND options -fsanitize=thread -U__SANITIZE_THREAD__ -Wno-tsan
    --param=tsan-instrument-func-entry-exit=0 -fno-tree-sra)
else()
  message(NOTICE "Only with GCC does the CUDA emulator check the loads and stores of kernels.")
endif()
set(GPIPE_EMULATED_KERNEL_OPTIONS ${options} CACHE INTERNAL "")
