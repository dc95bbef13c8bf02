# One set of cases for every target's routines.

add_library(routine_cases OBJECT Cases.cpp SweepTest.cpp)
target_link_libraries(routine_cases PUBLIC gpipe_formats GTest::gtest_main)
gpipe_unify(routine_cases)

function(add_routine_tests name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE routine_cases)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test")
endfunction()

add_routine_tests(routines_cpu_tests ../AttentionCases.cpp CpuAttentionTest.cpp CpuTest.cpp)
target_link_libraries(routines_cpu_tests PRIVATE gpipe_runtime_cpu)
add_test(NAME Routines.Cpu COMMAND routines_cpu_tests)
set_tests_properties(Routines.Cpu PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
# With AVX2 alone, oneDNN has no kernels for 16-bit floats.
add_test(NAME Routines.CpuTeamWithAvx2 COMMAND routines_cpu_tests)
set_tests_properties(Routines.CpuTeamWithAvx2 PROPERTIES
  ENVIRONMENT "OMP_NUM_THREADS=2;OMP_WAIT_POLICY=passive;ONEDNN_MAX_CPU_ISA=AVX2")

if(NOT GPIPE_HAS_CUDA)
  add_skipped_test(Routines.NeedsCuda "gpipe was built without CUDA")
  return()
endif()

add_library(routine_cuda_cases OBJECT Cuda.cpp CudaTest.cpp)
target_link_libraries(routine_cuda_cases PUBLIC gpipe_runtime_cuda GTest::gtest_main)
gpipe_unify(routine_cuda_cases)

add_routine_tests(routines_tests EmulatedTest.cpp StandInTest.cpp)
target_link_libraries(routines_tests PRIVATE
  routine_cuda_cases gpipe_runtime_cuda gpipe_emulator ${CMAKE_DL_LIBS})
set_source_files_properties(StandInTest.cpp PROPERTIES COMPILE_DEFINITIONS
  "GPIPE_CUBLASLT_LIBRARY=\"${GPIPE_CUBLAS_LIBRARY}\"")
gtest_discover_tests(routines_tests DISCOVERY_MODE PRE_TEST)

add_routine_tests(routines_gpu_tests EXCLUDE_FROM_ALL GpuTest.cpp)
target_link_libraries(routines_gpu_tests PRIVATE
  routine_cuda_cases gpipe_runtime_cuda gpipe_runtime_cuda_kernels ${GPIPE_CUDA_LIBRARIES})
