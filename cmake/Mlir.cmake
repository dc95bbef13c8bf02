# Finds MLIR and defines how the compiler's libraries are built against it.

find_package(MLIR 21.1 REQUIRED CONFIG)
list(APPEND CMAKE_MODULE_PATH "${MLIR_CMAKE_DIR}" "${LLVM_CMAKE_DIR}")
include(TableGen)
include(AddLLVM)
include(AddMLIR)

include_directories(SYSTEM ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS} "${PROJECT_BINARY_DIR}/generated")
include_directories("${PROJECT_SOURCE_DIR}/dialects" "${PROJECT_SOURCE_DIR}/lib"
  "${PROJECT_SOURCE_DIR}/runtime/include")

# The compiler spends its time inside MLIR and LLVM, which are optimised already.
add_compile_options($<$<CONFIG:Release>:-O1>)

# LLVM's default is no RTTI, and a class that has it cannot derive from one that has none.
if(NOT LLVM_ENABLE_RTTI)
  add_compile_options(-fno-rtti)
endif()

# Without this flag, ccache cannot cache a file that uses a precompiled header.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-fpch-preprocess)
endif()

add_custom_target(gpipe_generated)

# Parsing MLIR's core and the dialects is much of the cost of a source file, so all share one parse.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/precompiled.cpp" CONTENT "")
add_library(gpipe_precompiled OBJECT "${PROJECT_BINARY_DIR}/generated/precompiled.cpp")
target_precompile_headers(gpipe_precompiled PRIVATE
  <mlir/IR/Builders.h> <mlir/IR/BuiltinOps.h> <mlir/IR/IRMapping.h> <mlir/IR/Matchers.h>
  <mlir/IR/OpImplementation.h> <mlir/IR/PatternMatch.h> <mlir/Pass/Pass.h>
  <mlir/Interfaces/InferTypeOpInterface.h> <mlir/Interfaces/SideEffectInterfaces.h>
  <llvm/ADT/TypeSwitch.h> <llvm/Support/FormatVariadic.h> <filesystem> <sstream> <nn/Builder.h>
  <pipe/Pipe.h>)
add_dependencies(gpipe_precompiled gpipe_generated)

# gpipe_tablegen(TARGET SOURCE.td OUTPUT_FOLDER  NAME "FLAGS" [NAME "FLAGS" ...])
function(gpipe_tablegen target source folder)
  set(LLVM_TARGET_DEFINITIONS "${source}")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/generated/${folder}")
  file(RELATIVE_PATH output "${CMAKE_CURRENT_BINARY_DIR}" "${PROJECT_BINARY_DIR}/generated/${folder}")
  while(ARGN)
    list(POP_FRONT ARGN name flags)
    separate_arguments(flags)
    mlir_tablegen("${output}/${name}" ${flags})
  endwhile()
  add_public_tablegen_target(${target})
  add_dependencies(gpipe_generated ${target})
endfunction()

# gpipe_use_mlir(TARGET) is for a target that includes the dialects.
function(gpipe_use_mlir target)
  target_link_libraries(${target} PUBLIC MLIRIR)
  target_precompile_headers(${target} REUSE_FROM gpipe_precompiled)
  add_dependencies(${target} gpipe_generated)
endfunction()

# gpipe_library(FOLDER [PLAIN] [USES FOLDER...] [LINK LIBRARY...]) makes gpipe_FOLDER of all the
# sources in a folder. A plain one includes no dialect.
function(gpipe_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 ARG PLAIN "" "USES;LINK")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  add_library(gpipe_${folder} STATIC ${sources})
  list(TRANSFORM ARG_USES PREPEND gpipe_)
  target_link_libraries(gpipe_${folder} PUBLIC ${ARG_USES} ${ARG_LINK})
  gpipe_unify(gpipe_${folder})
  if(NOT ARG_PLAIN)
    gpipe_use_mlir(gpipe_${folder})
  endif()
endfunction()
