# How nvcc builds kernels. Sets GPIPE_NVCC_ARCHITECTURES, which this nvcc knows, and
# GPIPE_NVCC_GENCODES, the flags for those that CMAKE_CUDA_ARCHITECTURES chooses.

list(GET GPIPE_NVCC_COMMAND 0 nvcc)
execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
set(GPIPE_NVCC_ARCHITECTURES ${known} CACHE INTERNAL "")

set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(NOT architectures AND GPIPE_DEFAULT_ARCHITECTURES)
  foreach(architecture IN LISTS GPIPE_DEFAULT_ARCHITECTURES)
    if(architecture IN_LIST known)
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
elseif(NOT architectures)
  # The driver compiles the PTX for every GPU other than these two generations.
  set(architectures 75-virtual 80-real 90-real)
endif()

set(gencodes "")
list(GET architectures -1 last)
foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^([0-9]+[af]?)(-real|-virtual)?$")
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES holds '${architecture}'; give numbers, as in 80;90.")
  endif()
  set(number ${CMAKE_MATCH_1})
  set(kind "${CMAKE_MATCH_2}")
  if(NOT kind STREQUAL -virtual)
    list(APPEND gencodes -gencode=arch=compute_${number},code=sm_${number})
  endif()
  if(kind STREQUAL -virtual OR (kind STREQUAL "" AND architecture STREQUAL last))
    list(APPEND gencodes -gencode=arch=compute_${number},code=compute_${number})
  endif()
endforeach()
set(GPIPE_NVCC_GENCODES ${gencodes} CACHE INTERNAL "")

# Which multiplications nvcc contracts with an addition depends on the code around them, and so on
# the fused launch that a plan puts a generated kernel in. All plans must give the same bits.
set(GPIPE_NVCC_GENERATED_FLAGS -fmad=false CACHE INTERNAL "")

# gpipe_nvcc(TARGET FILE.cu [FLAGS...]) builds the file with nvcc, into TARGET.
function(gpipe_nvcc target source)
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH runtime)
  cmake_path(ABSOLUTE_PATH source)
  file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}" "${source}")
  string(MAKE_C_IDENTIFIER "${name}" object)
  separate_arguments(flags NATIVE_COMMAND "${CMAKE_CUDA_FLAGS}")
  list(APPEND flags ${ARGN})
  if(CMAKE_COMPILE_WARNING_AS_ERROR)
    list(APPEND flags -Werror all-warnings)
  endif()
  add_custom_command(OUTPUT ${object}.o
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${GPIPE_NVCC_COMMAND} ${GPIPE_NVCC_GENCODES} ${flags}
            "-I${runtime}" "-I${runtime}/include"
            -MD -MF ${object}.d -c "${source}" -o ${object}.o
    DEPENDS "${source}"
    DEPFILE ${object}.d
    COMMENT "Building CUDA object ${name}"
    VERBATIM)
  target_sources(${target} PRIVATE ${object}.o)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()
