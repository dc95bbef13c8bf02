# The toolchain that ./dev installs: everything needed to build, test and lint gpipe.
channels: [conda-forge]
dependencies:
  - mlir=21.1.8
  - llvmdev=21.1.8
  - llvm-tools=21.1.8
  - lit
  - libonnx=1.22
  - libprotobuf
  - onednn=3.13=omp_*
  - gxx_linux-64=14
  - cmake
  - ninja
  - ccache
  - lld=21
  - zlib
  - zstd
  - libxml2-devel
  - nlohmann_json
  - cli11
  - gtest
  - python=3.12
  - clang-tools=21
  - clang-21 # For the built-in headers that clang-tidy needs.
  - ruff
  - shellcheck
