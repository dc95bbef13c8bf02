# Sets project_files, which lists what --emit copies: each place in the project, then its source.

set(project_files
  cmake/Options.cmake "${PROJECT_SOURCE_DIR}/cmake/Options.cmake"
  cmake/Program.cmake "${PROJECT_SOURCE_DIR}/cmake/project/Program.cmake"
  runtime "${PROJECT_SOURCE_DIR}/runtime")

# header_library(NAME PACKAGE_GLOB INCLUDE_FOLDER HEADER_GLOB...) adds headers and their licence.
function(header_library name package folder)
  list(TRANSFORM ARGN PREPEND "${folder}/")
  file(GLOB headers RELATIVE "${folder}" ${ARGN})
  foreach(header IN LISTS headers)
    list(APPEND project_files "third_party/include/${header}" "${folder}/${header}")
  endforeach()

  # Debian and pip install a licence near the headers. Conda leaves it in its package cache.
  cmake_path(GET folder PARENT_PATH prefix)
  set(places "${prefix}/share/doc/*${package}*/copyright" "${prefix}/*${package}*.dist-info/licenses/*"
    "${prefix}/LICENSE*")
  file(GLOB records "${prefix}/conda-meta/*${package}-*.json")
  foreach(record IN LISTS records)
    file(READ "${record}" record)
    string(JSON extracted ERROR_VARIABLE ignored GET "${record}" extracted_package_dir)
    set(places "${extracted}/info/licenses/*")
  endforeach()
  file(GLOB licences LIST_DIRECTORIES false ${places})
  # A copy outlives the package cache.
  set(kept "${PROJECT_BINARY_DIR}/licences/${name}")
  file(COPY ${licences} DESTINATION "${kept}")
  file(GLOB licences "${kept}/*")
  if(licences)
    list(APPEND project_files "third_party/licences/${name}" "${kept}")
  else()
    message(WARNING "No licence file came with ${name}, so --emit copies only its headers' notices.")
  endif()
  set(project_files ${project_files} PARENT_SCOPE)
endfunction()

find_path(GPIPE_CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)
find_path(GPIPE_JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
header_library(CLI11 cli11 "${GPIPE_CLI11_INCLUDE_DIR}" CLI)
header_library(nlohmann-json nlohmann?json "${GPIPE_JSON_INCLUDE_DIR}" nlohmann)
find_path(GPIPE_ZLIB_INCLUDE_DIR zlib.h REQUIRED)
header_library(zlib libzlib "${GPIPE_ZLIB_INCLUDE_DIR}" zlib.h zconf.h)
# A host without a toolkit may emit a project for one that has it.
find_path(GPIPE_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h)
if(GPIPE_CUDNN_FRONTEND_INCLUDE_DIR)
  header_library(cudnn-frontend cudnn?frontend "${GPIPE_CUDNN_FRONTEND_INCLUDE_DIR}"
    cudnn_frontend* cudnn_backend_base.h)
endif()
