find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(solver_tests unit/ChainTest.cpp unit/PackingTest.cpp unit/ScheduleTest.cpp)
target_link_libraries(solver_tests PRIVATE gpipe_solvers GTest::gtest_main)
set(unit_tests solver_tests)

if(GPIPE_HAS_CUDA)
  add_executable(emulator_tests unit/EmulatorTest.cpp)
  target_link_libraries(emulator_tests PRIVATE gpipe_runtime_cuda gpipe_emulator GTest::gtest_main)
  list(APPEND unit_tests emulator_tests)
endif()

foreach(test IN LISTS unit_tests)
  set_target_properties(${test} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  gtest_discover_tests(${test} DISCOVERY_MODE PRE_TEST)
endforeach()

configure_file(lit/lit.site.cfg.in lit/lit.site.cfg @ONLY)
