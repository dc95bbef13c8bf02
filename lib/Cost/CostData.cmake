# Builds the cost model's data files into CostData.h.

foreach(file IN ITEMS Devices/catalogue.json Gpu/coefficients.json)
  cmake_path(GET file STEM name)
  file(READ "${CMAKE_CURRENT_LIST_DIR}/${file}" ${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/${file}")
endforeach()
configure_file(Cost/CostData.h.in "${PROJECT_BINARY_DIR}/generated/gpipe/CostData.h" @ONLY)
