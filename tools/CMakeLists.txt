find_package(CLI11 2.4 REQUIRED)

add_library(gpipe_model_flags STATIC ModelFlags.cpp)
target_compile_definitions(gpipe_model_flags PRIVATE GPIPE_VERSION="${PROJECT_VERSION}")
target_link_libraries(gpipe_model_flags PRIVATE gpipe_Driver CLI11::CLI11)

add_custom_target(gpipe_tools)
add_dependencies(gpipe_tools gpipe_runtimes gpipe)

function(gpipe_tool name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE -Wl,--gc-sections -Wl,--as-needed)
  add_dependencies(gpipe_tools ${name})
endfunction()

gpipe_tool(gpipe-compile gpipe_model_flags)
gpipe_tool(gpipe-plan gpipe_model_flags gpipe_CostGraph)
gpipe_tool(gpipe-calibrate gpipe_Calibrate gpipe_formats CLI11::CLI11)
gpipe_tool(gpipe-export gpipe_Export CLI11::CLI11)
gpipe_tool(gpipe-opt gpipe_Pipeline MLIROptLib)
gpipe_tool(gpipe-translate gpipe_Driver CLI11::CLI11)

# The least that compiles and runs a model.
add_custom_target(gpipe_cpu_only)
add_dependencies(gpipe_cpu_only gpipe-compile gpipe_runtime_cpu gpipe_runtime_core)
