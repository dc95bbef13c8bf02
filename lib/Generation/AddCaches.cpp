#include "Passes.h"
#include "nn/Builder.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {
#define GEN_PASS_DEF_ADDCACHESPASS
#include "gpipe/Passes.h.inc"

namespace {

struct AddCaches : impl::AddCachesPassBase<AddCaches> {
  void runOnOperation() override {
    GenerationAttr generation = kGeneration.of(getOperation());
    if (!generation)
      return markAllAnalysesPreserved();
    for (auto [number, attention] :
         llvm::enumerate(llvm::to_vector(getOperation().getOps<CachedAttentionOp>()))) {
      ArrayRef<int64_t> query = shapeOf(attention.getQuery()),
                        value = shapeOf(attention.getValue());
      PageLayout layout =
          pageLayoutOf(query[2], value[2], query[3], value[3],
                       bytesOf(storageOf(attention.getKey())), attention.getMask() != nullptr);
      int64_t pages =
          attention.getCross() ? generation.getSlots() * pagesFor(value[1]) : generation.getPages();
      nn::Builder b(attention);
      attention.getCacheMutable().assign(b.create<WeightOp>(
          RankedTensorType::get({pages, layout.page}, b.builder.getIntegerType(8, false)),
          WeightRole::Cache, ("cache/" + Twine(number)).str(), DenseI64ArrayAttr()));
    }
  }
};

} // namespace
} // namespace gpipe
