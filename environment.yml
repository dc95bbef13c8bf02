# The toolchain: what it takes to build gpipe, and to run its unit and lit tests.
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
  - zlib-ng
  - zstd
  - libxml2-devel
  - nlohmann_json
  - cli11
  - gtest
  - openmpi
  - python=3.12
