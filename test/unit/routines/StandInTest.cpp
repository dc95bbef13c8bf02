// Compares the stand-in with the real cuBLASLt, where that answers without a driver.

#include "Cases.h"

#include <cublasLt.h>
#include <dlfcn.h>

namespace gpipe::runtime::test {
namespace {

using Answers = std::vector<int>;

/// The function of this name in `library` or, if that is null, its stand-in.
#define FROM(library, name)                                                                        \
  ((library) ? reinterpret_cast<decltype(&(name))>(dlsym(library, #name)) : (name))

void expectSameAnswers(const char *path, Answers (*ask)(void *library)) {
  void *real = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  ASSERT_NE(real, nullptr) << dlerror();
  EXPECT_EQ(ask(nullptr), ask(real));
}

TEST(StandIns, CublasLtTakesTheSameAttributeSizes) {
  expectSameAnswers(GPIPE_CUBLASLT_LIBRARY, [](void *library) {
    Answers answers;
    auto trySizes = [&](auto set, auto handle, auto... attributes) {
      std::array<uint64_t, 2> value{1};
      for (auto attribute : {attributes...})
        for (size_t bytes : {0, 1, 2, 4, 8, 16})
          answers.push_back(set(handle, attribute, value.data(), bytes));
    };
    cublasLtMatmulDesc_t operation = nullptr;
    answers.push_back(
        FROM(library, cublasLtMatmulDescCreate)(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    trySizes(FROM(library, cublasLtMatmulDescSetAttribute), operation, CUBLASLT_MATMUL_DESC_TRANSA,
             CUBLASLT_MATMUL_DESC_TRANSB, CUBLASLT_MATMUL_DESC_EPILOGUE,
             CUBLASLT_MATMUL_DESC_BIAS_POINTER);
    answers.push_back(FROM(library, cublasLtMatmulDescDestroy)(operation));

    // A leading dimension that is too short is only refused later.
    cublasLtMatrixLayout_t layout = nullptr;
    answers.push_back(FROM(library, cublasLtMatrixLayoutCreate)(&layout, CUDA_R_16BF, 5, 3, 4));
    trySizes(FROM(library, cublasLtMatrixLayoutSetAttribute), layout, CUBLASLT_MATRIX_LAYOUT_ORDER,
             CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    answers.push_back(FROM(library, cublasLtMatrixLayoutDestroy)(layout));

    cublasLtMatmulPreference_t preferences = nullptr;
    answers.push_back(FROM(library, cublasLtMatmulPreferenceCreate)(&preferences));
    trySizes(FROM(library, cublasLtMatmulPreferenceSetAttribute), preferences,
             CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
    answers.push_back(FROM(library, cublasLtMatmulPreferenceDestroy)(preferences));
    return answers;
  });
}

} // namespace
} // namespace gpipe::runtime::test
