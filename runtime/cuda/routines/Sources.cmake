target_sources(gpipe_runtime_cuda PRIVATE
  cuda/routines/Autotune.cpp cuda/routines/Convolution.cpp cuda/routines/DnnGraph.cpp
  cuda/routines/Launch.cpp
  cuda/routines/Matmul.cpp cuda/routines/Padding.cpp cuda/routines/Prepare.cpp
  cuda/routines/Fp8Matmul.cpp cuda/routines/Gemm.cpp cuda/routines/QuantizedMatmul.cpp)
gpipe_cuda_kernels(
  cuda/routines/Depthwise.cu cuda/routines/DirectConvolution.cu cuda/routines/Elementwise.cu
  cuda/routines/Fp8Rounding.cu
  cuda/routines/Lookups.cu cuda/routines/Pools.cu cuda/routines/QuantizedKernels.cu cuda/routines/QuantizedTiles.cu
  cuda/routines/RoutedMatmul.cu cuda/routines/RowPasses.cu cuda/routines/Sampler.cu)
