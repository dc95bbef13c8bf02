find_package(GTest REQUIRED)
include(GoogleTest)

# Stands for tests that this build lacks, so that ctest lists them as skipped.
function(add_skipped_test name reason)
  add_test(NAME ${name} COMMAND "${CMAKE_COMMAND}" -E echo "Skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped: ")
endfunction()

add_executable(compiler_tests
  unit/ClusterTest.cpp unit/CpuCostTest.cpp unit/GpuModelTest.cpp unit/OffsetsTest.cpp
  unit/OverlapTest.cpp unit/PairwiseTest.cpp
  unit/PartitionTest.cpp unit/PassOptionsTest.cpp unit/PlannerTest.cpp unit/ReportTest.cpp
  unit/SavedPlanTest.cpp unit/ScheduleCsvTest.cpp unit/ScheduleTest.cpp unit/SearchTest.cpp
  unit/TransfersTest.cpp unit/VerifierTest.cpp unit/VocabularyScheduleTest.cpp)
target_compile_definitions(compiler_tests PRIVATE
  GPIPE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/unit/data")
target_link_libraries(compiler_tests PRIVATE
  gpipe_Pipeline gpipe_Report MLIRParser GTest::gmock GTest::gtest_main)
target_precompile_headers(compiler_tests PRIVATE <gmock/gmock.h> <filesystem> <random>)
set(unit_tests compiler_tests)

add_executable(data_tests fuzz/ReadersFuzzer.cpp unit/ReadersTest.cpp unit/SamplerTest.cpp)
target_link_libraries(data_tests PRIVATE gpipe_runtime_core GTest::gtest_main)
list(APPEND unit_tests data_tests)

if(GPIPE_HAS_CUDA)
  add_executable(emulator_tests unit/EmulatorCaptureTest.cpp unit/EmulatorKernelTest.cpp
    unit/EmulatorNcclTest.cpp unit/EmulatorStreamTest.cpp)
  set_source_files_properties(unit/EmulatorKernelTest.cpp PROPERTIES
    COMPILE_OPTIONS "-O1;${GPIPE_EMULATED_KERNEL_OPTIONS}")
  target_link_libraries(emulator_tests PRIVATE gpipe_runtime_cuda gpipe_emulator GTest::gtest_main)
  list(APPEND unit_tests emulator_tests)

  add_executable(attention_tests unit/AttentionCases.cpp unit/AttentionTest.cpp unit/CudnnGraphTest.cpp)
  target_link_libraries(attention_tests PRIVATE gpipe_runtime_cuda gpipe_emulator GTest::gtest_main)
  list(APPEND unit_tests attention_tests)

  # The same tests, and larger ones, on a GPU.
  add_executable(attention_gpu_tests EXCLUDE_FROM_ALL
    unit/AttentionCases.cpp unit/AttentionTest.cpp unit/CudnnGraphTest.cpp)
  target_compile_definitions(attention_gpu_tests PRIVATE GPIPE_ON_GPU)
  set_target_properties(attention_gpu_tests PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(attention_gpu_tests PRIVATE
    gpipe_runtime_cuda gpipe_runtime_cuda_kernels ${GPIPE_CUDA_LIBRARIES} GTest::gtest_main)
else()
  add_skipped_test(Emulator.NeedsCuda "gpipe was built without CUDA")
  add_skipped_test(Attention.NeedsCuda "gpipe was built without CUDA")
endif()

foreach(test IN LISTS unit_tests)
  gpipe_unify(${test})
  set_target_properties(${test} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  gtest_discover_tests(${test} DISCOVERY_MODE PRE_TEST)
endforeach()

include(Communicators.cmake)
add_subdirectory(unit/routines)

add_library(import_fuzzer_object OBJECT EXCLUDE_FROM_ALL fuzz/ImportFuzzer.cpp)
target_link_libraries(import_fuzzer_object PUBLIC gpipe_Frontend)
if(GPIPE_FUZZ)
  add_executable(import_fuzzer)
  target_link_libraries(import_fuzzer PRIVATE import_fuzzer_object -fsanitize=fuzzer)
  add_executable(readers_fuzzer fuzz/ReadersFuzzer.cpp)
  target_link_libraries(readers_fuzzer PRIVATE gpipe_formats -fsanitize=fuzzer)
endif()

configure_file(lit/lit.site.cfg.in lit/lit.site.cfg @ONLY)
