// Imports a model, and learns how the batch runs through it.

#include "gpipe/Import/Import.h"

#include "BatchTracking.h"
#include "GraphImporter.h"
#include "formats/Error.h"

using namespace mlir;

namespace gpipe {
namespace {

/// Marks on each output the axis along which samples follow each other. `probe` is the same model
/// at another batch size, or `model` itself if its batch is fixed. Returns an output with no such
/// axis, or null.
nn::OutputOp markBatchAxes(nn::ModelOp model, nn::ModelOp probe) {
  auto batch = static_cast<int64_t>(model.getMicroBatchSize());
  auto probeBatch = static_cast<int64_t>(probe.getMicroBatchSize());
  nn::OutputOp unexplained;
  for (auto [output, other] :
       llvm::zip_equal(model.getOps<nn::OutputOp>(), probe.getOps<nn::OutputOp>())) {
    ArrayRef<int64_t> shape = nn::shapeOf(output.getValue());
    ArrayRef<int64_t> otherShape = nn::shapeOf(other.getValue());
    if (model == probe) {
      if (!shape.empty() && shape[0] == batch)
        output.setBatchAxis(0);
      else
        unexplained = output;
      continue;
    }
    if (shape == otherShape)
      continue; // It does not depend on the samples, or an op that mixes them is found later.
    size_t axis = llvm::mismatch(shape, otherShape).first - shape.begin();
    if (shape.size() == otherShape.size() && shape[axis] % batch == 0 &&
        shape[axis] * probeBatch == otherShape[axis] * batch &&
        shape.drop_front(axis + 1) == otherShape.drop_front(axis + 1)) {
      output.setBatchAxis(axis);
      other.setBatchAxis(axis);
    } else {
      unexplained = output;
    }
  }
  return unexplained;
}

std::string describe(Operation *op) {
  if (auto output = dyn_cast<nn::OutputOp>(op))
    return "output " + quote(output.getName());
  SmallVector<StringRef> names = nn::nodeNames(op->getLoc());
  return names.empty() ? "an unnamed node" : "node " + quote(names.front());
}

} // namespace

OwningOpRef<ModuleOp> importOnnx(MLIRContext &context, const OnnxFile &file,
                                 const Signature &signature, int64_t microBatchSize,
                                 const TrainingSelection &selection) {
  context.loadDialect<nn::NNDialect>();
  StoredTensors stored(file, selection);
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  nn::ModelOp model = importGraph(*module, file, stored, signature, microBatchSize);

  // Static shapes do not show which sizes came from the batch; a second import does. Its size is
  // prime, so that no reshape can spread the batch over two axes.
  OwningOpRef<ModuleOp> probeModule = ModuleOp::create(module->getLoc());
  nn::ModelOp probe = model;
  std::string mixer;
  if (!signature.fixedBatch) {
    try {
      probe = importGraph(*probeModule, file, stored, signature, microBatchSize == 3 ? 5 : 3);
    } catch (const Error &error) {
      mixer = concat("a graph that takes no other batch size (", error.what(), ")");
    }
  }

  Operation *unexplained = markBatchAxes(model, probe);
  if (Operation *op = findSampleMixer(probe))
    mixer = describe(op);
  else if (unexplained)
    mixer = describe(unexplained);
  if (!mixer.empty())
    (*module)->setAttr(nn::kSampleMixer, StringAttr::get(&context, mixer));
  return module;
}

} // namespace gpipe
