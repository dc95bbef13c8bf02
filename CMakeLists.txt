cmake_minimum_required(VERSION 3.25)
project(gpipe VERSION 0.1.0 LANGUAGES C CXX)

option(GPIPE_BUILD_TESTS "Build the unit tests and configure the lit tests" ON)
option(GPIPE_FUZZ "Instrument everything for libFuzzer, which needs Clang" OFF)

include(cmake/Options.cmake)
if(GPIPE_FUZZ)
  set(sanitizers address,signed-integer-overflow,integer-divide-by-zero,float-cast-overflow)
  add_compile_options(-fsanitize=fuzzer-no-link,${sanitizers} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${sanitizers})
endif()

# The runtime comes first, before MLIR's headers are in sight: it must not depend on them.
add_subdirectory(runtime)

include(cmake/Mlir.cmake)
add_subdirectory(dialects)
add_subdirectory(lib)
add_subdirectory(tools)
include(cmake/Install.cmake)

if(GPIPE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
  add_subdirectory(bench)
  add_subdirectory(devtools)
endif()
