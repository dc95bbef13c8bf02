#include "cuda/attention/ScalarTiles.cuh"
#include "cuda/attention/TiledKernels.cuh"

namespace gpipe::runtime::cuda {

AttentionLaunches planScalarTiles(const gpipe_attention &attention, bool isBackward) {
  return tiles::planProducts<tiles::ScalarTiles>(attention, isBackward);
}

} // namespace gpipe::runtime::cuda
