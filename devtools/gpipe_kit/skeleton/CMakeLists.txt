# Many generated programs with one runtime. run.py builds those that it needs.

cmake_minimum_required(VERSION 3.25)
project(gpipe_kit LANGUAGES C CXX)

set(GPIPE_EMITTED_FOR cuda)
include(cmake/Program.cmake)

file(GLOB programs RELATIVE "${PROJECT_SOURCE_DIR}/programs" programs/*)
foreach(program IN LISTS programs)
  gpipe_program(${program} "${PROJECT_SOURCE_DIR}/programs/${program}")
endforeach()

# The timed programs once more, to show what it costs that nvcc may not contract their products.
set(GPIPE_NVCC_GENERATED_FLAGS -fmad=true)
list(FILTER programs INCLUDE REGEX "^(time|rehearse)-")
foreach(program IN LISTS programs)
  file(COPY programs/${program} DESTINATION fmad)
  gpipe_program(${program}-fmad "${PROJECT_BINARY_DIR}/fmad/${program}")
endforeach()
