#include "cuda/attention/TensorTiles.cuh"
#include "cuda/attention/TiledKernels.cuh"

namespace gpipe::runtime::cuda {

AttentionLaunches planTensorTiles(const gpipe_attention &attention, bool isBackward) {
  return tiles::planProducts<tiles::TensorTiles>(attention, isBackward);
}

bool hasTensorTiles() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes,
                               tiles::entryFor<tiles::TensorTiles, tiles::Result::Output>()) ==
             cudaSuccess &&
         attributes.ptxVersion >= 80;
}

} // namespace gpipe::runtime::cuda
