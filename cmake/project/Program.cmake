# Builds the runtime of an emitted project, and defines gpipe_program. GPIPE_EMITTED_FOR is the
# --target that the sources were generated for.

include("${CMAKE_CURRENT_LIST_DIR}/Options.cmake")

if(GPIPE_EMITTED_FOR STREQUAL cpu)
  set(GPIPE_ENABLE_CUDA OFF)
  find_package(dnnl 3 REQUIRED CONFIG)
else()
  set(CMAKE_DISABLE_FIND_PACKAGE_dnnl ON)
  string(COMPARE EQUAL "${GPIPE_EMITTED_FOR}" cuda-emulated emulated)
  option(GPIPE_EMULATED "Build for the emulator, which needs no GPU" ${emulated})
  set(GPIPE_DEFAULT_ARCHITECTURES 80 90 100)
endif()

set(third_party "${PROJECT_SOURCE_DIR}/third_party/include")
foreach(library CLI11::CLI11 nlohmann_json::nlohmann_json)
  add_library(${library} INTERFACE IMPORTED)
  target_include_directories(${library} INTERFACE "${third_party}")
endforeach()
# Every Linux has the library, though not its headers.
find_library(GPIPE_ZLIB NAMES z libz.so.1 REQUIRED)
add_library(gpipe_zlib INTERFACE)
target_link_libraries(gpipe_zlib INTERFACE "${GPIPE_ZLIB}")
target_compile_definitions(gpipe_zlib INTERFACE GPIPE_PLAIN_ZLIB)
set(zlib gpipe_zlib)
if(EXISTS "${third_party}/cudnn_frontend.h")
  set(GPIPE_CUDNN_FRONTEND_INCLUDE_DIR "${third_party}" CACHE PATH "cudnn-frontend's headers")
endif()

add_subdirectory(runtime EXCLUDE_FROM_ALL)
if(NOT GPIPE_EMITTED_FOR STREQUAL cpu AND NOT GPIPE_HAS_CUDA)
  message(FATAL_ERROR "This project needs the CUDA toolkit, cuDNN and NCCL. Name the toolkit with "
    "-DCUDAToolkit_ROOT=DIR, and the others with -DCMAKE_PREFIX_PATH=\"DIR;DIR\".")
endif()

# gpipe_program(NAME FOLDER) builds the generated sources in FOLDER into the executable NAME.
# The target NAME_library builds them into NAME.so, for the C API. For a GPU, the target
# NAME_kernels builds only the kernels.
function(gpipe_program name folder)
  add_executable(${name} "${folder}/host.c")
  set(binaries ${name})
  if(EXISTS "${folder}/library.c")
    add_library(${name}_library MODULE EXCLUDE_FROM_ALL "${folder}/host.c" "${folder}/library.c")
    target_compile_definitions(${name}_library PRIVATE GPIPE_LIBRARY)
    target_link_libraries(${name}_library PRIVATE gpipe_runtime_library)
    target_link_options(${name}_library PRIVATE ${GPIPE_LIBRARY_LINK_OPTIONS})
    add_dependencies(${name}_library gpipe)
    list(APPEND binaries ${name}_library)
  endif()
  set_target_properties(${binaries} PROPERTIES LINKER_LANGUAGE CXX PREFIX "" OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  # Host code only makes calls, so optimising it would gain nothing. The runtime's errors cross it.
  set_source_files_properties("${folder}/host.c" PROPERTIES COMPILE_OPTIONS "-O0;-fexceptions;-w")

  if(GPIPE_EMITTED_FOR STREQUAL cpu)
    set(kernels "${folder}/kernels.o")
    set(libraries gpipe_runtime_cpu)
  elseif(GPIPE_EMULATED)
    set(kernels "${folder}/kernels.cu")
    set_source_files_properties("${folder}/kernels.cu" PROPERTIES
      LANGUAGE CXX COMPILE_OPTIONS "-O1;-w;${GPIPE_EMULATED_KERNEL_OPTIONS}")
    set(libraries gpipe_runtime_cuda gpipe_emulator)
  else()
    set(kernels "")
    add_library(${name}_kernels STATIC)
    gpipe_nvcc(${name}_kernels "${folder}/kernels.cu" ${GPIPE_NVCC_GENERATED_FLAGS})
    set(libraries ${name}_kernels gpipe_runtime_cuda gpipe_runtime_cuda_kernels)
  endif()
  list(JOIN libraries , libraries)
  foreach(binary IN LISTS binaries)
    target_sources(${binary} PRIVATE ${kernels})
    target_link_libraries(${binary} PRIVATE "$<LINK_GROUP:RESCAN,gpipe_runtime_core,${libraries}>")
    if(TARGET ${name}_kernels)
      target_link_libraries(${binary} PRIVATE ${GPIPE_CUDA_LIBRARIES} ${CMAKE_DL_LIBS})
    endif()
  endforeach()

  # A program looks for its weights beside itself.
  set(weights "${folder}/program.weights")
  if(EXISTS "${weights}" AND NOT PROJECT_BINARY_DIR STREQUAL folder)
    file(CREATE_LINK "${weights}" "${PROJECT_BINARY_DIR}/${name}.weights" SYMBOLIC)
    file(CREATE_LINK "${weights}" "${PROJECT_BINARY_DIR}/${name}.so.weights" SYMBOLIC)
  endif()
endfunction()
