# What gpipe_fit calls. The end-to-end tests of the fit load it.
add_library(gpipe_fit_model MODULE gpipe_fit/Model.cpp)
target_link_libraries(gpipe_fit_model PRIVATE gpipe_Cost)
set_target_properties(gpipe_fit_model PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
add_dependencies(gpipe_tools gpipe_fit_model)
