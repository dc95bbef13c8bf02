# Records how gpipe-compile builds a program for each target, in ToolchainCommands.h.

set(GPIPE_TOOLCHAIN_PREFIX "" CACHE PATH
  "In a package: the prefix that holds the compiler and libraries, and will hold gpipe too")

find_package(dnnl 3 REQUIRED CONFIG)
find_package(zlib-ng REQUIRED CONFIG)

# Programs take the faster linker that gpipe is built with, which a package does not bring along.
# lld's newer kind of rpath would not hold for what the libraries load.
if(CMAKE_EXE_LINKER_FLAGS MATCHES "-fuse-ld" AND NOT GPIPE_TOOLCHAIN_PREFIX)
  separate_arguments(linker_choice UNIX_COMMAND "${CMAKE_EXE_LINKER_FLAGS}")
  list(FILTER linker_choice INCLUDE REGEX "^(-B.|-fuse-ld)")
  list(APPEND linker_choice -Wl,--disable-new-dtags)
endif()

# libraries(VARIABLE STATIC target... SHARED file...): a target's link flags, with their rpaths.
function(libraries variable)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "STATIC;SHARED")
  set(flags ${linker_choice} -Wl,--start-group)
  foreach(target IN LISTS ARG_STATIC ITEMS gpipe_runtime_core gpipe_comm gpipe_formats)
    list(APPEND flags "$<TARGET_FILE:${target}>")
    add_dependencies(gpipe_runtimes ${target})
  endforeach()
  list(APPEND flags -Wl,--end-group)
  # zlib-ng first: its folder has the C++ library that the compiler came with.
  foreach(file IN ITEMS "$<TARGET_FILE:zlib-ng::zlib>" ${ARG_SHARED})
    list(APPEND flags "${file}" -Xlinker -rpath -Xlinker "$<PATH:GET_PARENT_PATH,${file}>")
  endforeach()
  if(TARGET gpipe_mpi)
    list(APPEND flags -Xlinker -rpath -Xlinker "$<TARGET_FILE_DIR:gpipe_mpi>")
    add_dependencies(gpipe_runtimes gpipe_mpi)
  endif()
  set(${variable} ${flags} -pthread -ldl PARENT_SCOPE)
endfunction()
add_custom_target(gpipe_runtimes)

set(runtime_headers "${PROJECT_SOURCE_DIR}/runtime/include")
# Host code only makes calls, so optimising it would gain nothing. The runtime's errors cross it.
set(compile_host "${CMAKE_C_COMPILER}" -std=c11 -O0 -fexceptions -fPIC "-I${runtime_headers}")
libraries(cpu_libraries STATIC gpipe_runtime_cpu SHARED "$<TARGET_FILE:DNNL::dnnl>")
list(APPEND cpu_libraries -fopenmp)
set(link_library -shared ${GPIPE_LIBRARY_LINK_OPTIONS} "$<TARGET_FILE:gpipe_runtime_library>")
add_dependencies(gpipe_runtimes gpipe_runtime_library)

if(GPIPE_HAS_CUDA)
  set(compile_cuda ${GPIPE_NVCC_COMMAND} ${GPIPE_NVCC_GENERATED_FLAGS} "-I${runtime_headers}")
  libraries(cuda_libraries STATIC gpipe_runtime_cuda gpipe_runtime_cuda_kernels SHARED ${GPIPE_CUDA_LIBRARIES})

  list(TRANSFORM GPIPE_CUDA_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE cuda_headers)
  list(REMOVE_DUPLICATES cuda_headers)
  set(compile_emulated "${CMAKE_CXX_COMPILER}" -std=c++20 -O1 -fPIC "-I${runtime_headers}" ${cuda_headers}
    ${GPIPE_EMULATED_KERNEL_OPTIONS} -x c++)
  libraries(emulated_libraries STATIC gpipe_runtime_cuda gpipe_emulator)
endif()

include("${CMAKE_CURRENT_LIST_DIR}/Project.cmake")

file(READ "${CMAKE_CURRENT_LIST_DIR}/ToolchainCommands.h.in" header)
string(CONFIGURE "${header}" header @ONLY)
file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/generated/gpipe/ToolchainCommands.h" CONTENT "${header}")
