# A CUDA toolkit with cuDNN and NCCL, for hosts that have none: ./dev setup-cuda.
channels: [conda-forge]
dependencies:
  - cuda-version=13.2
  - cuda-nvcc-impl
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - cudnn=9
  - nccl
