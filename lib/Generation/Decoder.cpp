#include "Generation/Decoder.h"

#include "formats/Error.h"

using namespace mlir;
using namespace gpipe::nn;

namespace gpipe {

/// By Hugging Face's names, or else as the one input of integers.
static InputOp findTokens(ModelOp model) {
  auto integers = llvm::filter_to_vector(model.getOps<InputOp>(), [](InputOp input) {
    return !isFloat(input) && !elementOf(input).isInteger(1);
  });
  for (const std::string &name : {concat(names::kDecoder, names::kTokens), concat(names::kTokens)})
    for (InputOp input : integers)
      if (input.getName() == name)
        return input;
  if (integers.size() != 1)
    throw Error("--generate needs an input of tokens: 'input_ids', 'decoder_input_ids', or the "
                "model's only input of integers");
  return integers.front();
}

Decoder::Decoder(ModelOp model) : tokens(findTokens(model)), length(sizeOf(tokens)) {
  if (length < 2 || !llvm::is_contained(shapeOf(tokens), length))
    throw Error("--generate takes the length of ", quote(tokens.getName()),
                " for the longest context, and one sample of it has the shape ",
                formatShape(shapeOf(tokens).vec()), "; compile for a longer sequence");
  findLogits(model);
  for (OutputOp output : llvm::to_vector(model.getOps<OutputOp>()))
    if (output != logits)
      output.erase();
  std::string name = tokens.getName().str();
  eraseDeadOps(*model.getBody());

  for (Operation &op : *model.getBody()) {
    auto input = dyn_cast<InputOp>(op);
    bool isFromTokens = input && input.getName() == name;
    InputOp other = isFromTokens ? nullptr : input;
    for (Value operand : op.getOperands()) {
      isFromTokens |= followsTokens(operand);
      other = other ? other : otherInputOf(operand);
    }
    for (Value result : op.getResults()) {
      if (isFromTokens)
        fromTokens.insert(result);
      fromOthers[result] = other;
    }
  }
  if (!followsTokens(logits.getValue()))
    throw Error("--generate needs logits that follow from ", quote(name), ", and output ",
                quote(logits.getName()), " does not");
}

void Decoder::findLogits(ModelOp model) {
  constexpr StringRef kName = "logits";
  auto hasRows = [&](OutputOp output) {
    Value value = output.getValue();
    return isFloat(value) && rankOf(value) > 1 && sizeOf(value) > 0 &&
           sizeOf(value) == length * shapeOf(value).back();
  };
  // Hidden states have rows too, so an output of another name must be as wide as the embedding.
  for (OutputOp output : llvm::make_filter_range(model.getOps<OutputOp>(), hasRows))
    if (output.getName() == kName ||
        (!logits && tokens.getEntriesAttr() &&
         tokens.getEntriesAttr().getInt() == shapeOf(output.getValue()).back()))
      logits = output;
  if (!logits)
    throw Error("--generate needs logits for each of the ", length, " positions of ",
                quote(tokens.getName()),
                ", and no output has those; export the model with its "
                "head, and name that output 'logits'");
}

} // namespace gpipe
