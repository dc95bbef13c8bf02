#include "cuda/attention/Call.h"

#include "cuda/Check.h"

namespace gpipe::runtime::cuda {

AttentionLaunch::AttentionLaunch(const void *entry, gpipe_int blocks, unsigned threads,
                                 size_t sharedBytes)
    : entry(entry), blocks(static_cast<unsigned>(blocks)), threads(threads),
      sharedBytes(sharedBytes) {
  if (blocks > gpipe_int{1} << 30U)
    throw Error("an attention is too large for one launch");
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, entry));
  if (sharedBytes > 0)
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(sharedBytes)));
}

void AttentionLaunch::enqueue(void *argument, cudaStream_t stream) const {
  check(cudaLaunchKernel(entry, blocks, threads, &argument, sharedBytes, stream));
}

} // namespace gpipe::runtime::cuda
