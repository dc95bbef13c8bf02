# The conda package, for `./dev package`.
context:
  git_url: ${{ env.get("GPIPE_GIT_URL", default="") }}

package:
  name: gpipe
  version: 0.1.0

source:
  - if: git_url
    then:
      git: ${{ git_url }}
    else:
      path: ..

build:
  string: ${{ "cuda" if cuda else "cpu" }}_h${{ hash }}_0
  script:
    file: build.sh
    env:
      WITH_CUDA: ${{ "ON" if cuda else "OFF" }}
      CMAKE_CXX_COMPILER_LAUNCHER: ${{ env.get("CMAKE_CXX_COMPILER_LAUNCHER", default="") }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
      CCACHE_SLOPPINESS: ${{ env.get("CCACHE_SLOPPINESS", default="") }}
      CUDNN_FRONTEND: ${{ env.get("CUDNN_FRONTEND", default="") }}
  # The tools find their prefix themselves. Conda would pad the paths in them with NULs.
  prefix_detection:
    ignore_binary_files: true

requirements:
  build: [cmake, ninja]
  # gpipe-compile links each program with the compiler and the libraries that built the runtime, so
  # those are in `host` and in `run`.
  host:
    - gxx_impl_linux-64 14.*
    - onednn 3.13.* omp_*
    - zlib
    - zlib-ng
    - openmpi
    - mlir 21.1.8.*
    - llvmdev 21.1.8.*
    - libonnx 1.22.*
    - libprotobuf
    - zstd
    - libxml2-devel
    - nlohmann_json
    - cli11
    - python 3.12.*
    - if: cuda
      then: [cuda-version 13.2.*, cuda-nvcc-impl, cuda-cudart-dev, cuda-nvrtc-dev, cuda-nvtx-dev,
             libcublas-dev, cudnn 9.*, nccl]
  run:
    - gxx_impl_linux-64 14.*
    - onednn 3.13.* omp_*
    - libgcc
    - libstdcxx
    - libllvm21 21.1.8.*
    - zlib
    - zlib-ng
    - nlohmann_json
    - cli11
    - python
    - numpy >=1.23
    - if: cuda
      then: [cuda-version 13.2.*, cuda-nvcc-impl, cuda-cudart-dev, cuda-nvrtc-dev, cuda-nvtx-dev,
             libcublas-dev, cudnn 9.*, nccl]

tests:
  - script:
      - python examples/tiny-gpt/demo.py "$PREFIX/bin" demo 20
      - gpipe-compile examples/tiny-gpt/tiny-gpt.onnx --emit project
      - python -c 'import gpipe; print(gpipe.compile("examples/tiny-gpt/tiny-gpt.onnx").plan)'
    files:
      source: [examples/tiny-gpt/, README.md, docs/*.md]

about:
  summary: A pipeline-parallel compiler for ONNX models
