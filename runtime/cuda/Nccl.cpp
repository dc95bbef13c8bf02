#include "cuda/Nccl.h"

#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 22, 0), "aborts in a group need NCCL 2.22");

namespace gpipe::runtime::cuda {
namespace {

using namespace std::chrono_literals;

/// Aborts that are still under way. The process should not take CUDA down beneath them.
struct Stragglers {
  ~Stragglers() {
    auto deadline = std::chrono::steady_clock::now() + 3s;
    for (const std::future<void> &abort : aborts)
      abort.wait_until(deadline);
  }

  std::mutex mutex;
  std::vector<std::future<void>> aborts;
};

int loadedVersion() {
  int version = 0;
  check(ncclGetVersion(&version));
  return version;
}

void abortNow(const std::vector<ncclComm_t> &handles) {
  ncclGroupStart();
  for (ncclComm_t handle : handles)
    ncclCommAbort(handle);
  ncclGroupEnd();
}

} // namespace

void check(ncclResult_t status, Where where) {
  if (status == ncclSuccess || status == ncclInProgress)
    return;
  // A full GPU, a small /dev/shm and a wrong interface all have the same few statuses.
  std::string_view cause = ncclGetLastError(nullptr);
  std::string text = concat(ncclGetErrorString(status), cause.empty() ? "" : "; ", cause);
  failIn("NCCL", text.c_str(), where);
}

// Before 2.24, a non-blocking group leaves a context on GPU 0 in every process. In 2.22, one that
// connects also reports success before its kernel is launched.
void checkNcclVersion() {
  if (int version = loadedVersion(); version < NCCL_VERSION(2, 24, 0))
    throw Error("several GPUs need NCCL 2.24 or later, and this program has loaded ",
                version / 10000, ".", version / 100 % 100, ".", version % 100,
                "; install a newer one, and build the program with it");
}

// NCCL refuses two ranks on one GPU only if it takes them to be on one host.
void letNcclShareGpus(int rank) {
  const char *allowed = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  if (allowed && std::string_view(allowed) == "1" && loadedVersion() >= NCCL_VERSION(2, 30, 0))
    return;
  ::setenv("NCCL_HOSTID", concat("gpipe-rank-", rank).c_str(), /*overwrite=*/1);
  ::setenv("NCCL_NET", "Socket", /*overwrite=*/1);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  ::setenv("NCCL_MNNVL_ENABLE", "0", /*overwrite=*/1);
}

void abortCommunicators(std::vector<ncclComm_t> handles) noexcept {
  std::erase(handles, nullptr);
  if (handles.empty())
    return;
  try {
    int gpu = 0;
    cudaGetDevice(&gpu);
    std::packaged_task<void()> task([gpu, handles] {
      cudaSetDevice(gpu);
      abortNow(handles);
    });
    std::future<void> abort = task.get_future();
    std::thread(std::move(task)).detach();
    if (abort.wait_for(1s) == std::future_status::ready)
      return;
    static Stragglers stragglers;
    std::scoped_lock lock(stragglers.mutex);
    stragglers.aborts.push_back(std::move(abort));
  } catch (const std::system_error &) { // No thread could be started.
    abortNow(handles);
  }
}

} // namespace gpipe::runtime::cuda
