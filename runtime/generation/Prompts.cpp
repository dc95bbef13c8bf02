#include "generation/Prompts.h"

#include "formats/Checksum.h"

#include <cmath>

namespace gpipe::runtime {

void checkSamplingOptions(const SamplingOptions &options) {
  if (options.mostNewTokens < 1)
    throw UsageError("--max-new-tokens must be at least 1");
  if (!(options.temperature >= 0) || std::isinf(options.temperature))
    throw UsageError("--temperature must be 0 or a positive number");
  if (options.topK < 0)
    throw UsageError("--top-k must be 0, which keeps all tokens, or more");
  if (!(options.topP > 0 && options.topP <= 1))
    throw UsageError("--top-p must be above 0, and at most 1");
  if (std::ranges::any_of(options.stopTokens, [](int64_t token) { return token < 0; }))
    throw UsageError("--stop-token must not be negative");
}

static std::vector<int64_t> readIntegers(const ArrayFile &file, const std::string &name) {
  Array array = file.get(name, {'i', sizeof(int64_t)});
  std::vector<int64_t> integers(array.type.elementCount());
  std::ranges::copy(array.bytes.span, std::as_writable_bytes(std::span(integers)).begin());
  return integers;
}

Prompts::Prompts(const ArrayFile &file, const gpipe_pipeline &pipeline) : pipeline(pipeline) {
  bool hasEncoderInputs = std::ranges::any_of(
      items(pipeline.inputs), [](const gpipe_port &port) { return port.source == GPIPE_DATA; });
  std::string name = pipeline.generation.prompt;
  if (!file.contains(name) && !hasEncoderInputs && file.contains(kTokensArray))
    name = kTokensArray;
  if (!file.contains(name) && hasEncoderInputs)
    throw Error(quote(file.path().string()), " has no array ", quote(name),
                "; it holds the tokens that the decoder starts from, such as its start token");
  readTokens(file, name);
  std::string array = concat("array ", quote(name), " of ", quote(file.path().string()));
  checkTokens(array);
  if (!hasEncoderInputs)
    return;
  encoderData.emplace(file, pipeline);
  if (encoderData->samples() != samples())
    throw Error(array, " has ", samples(), " samples, and the encoder's inputs have ",
                encoderData->samples());
  encoderData->checkValues();
  encoderData->checkIndices();
}

void Prompts::readTokens(const ArrayFile &file, const std::string &name) {
  std::string prefix(name.starts_with(names::kDecoder) ? names::kDecoder : "");
  std::string mask = concat(prefix, names::kMask), offsets = concat(prefix, names::kOffsets);
  std::string array = concat("array ", quote(name), " of ", quote(file.path().string()));
  std::vector<int64_t> shape = file.typeOf(name).shape, all = readIntegers(file, name), bounds;
  if (shape.size() == 1 && file.contains(offsets)) {
    bounds = readIntegers(file, offsets);
    if (bounds.empty() || bounds.front() != 0 || bounds.back() != shape[0] ||
        !std::ranges::is_sorted(bounds))
      throw Error("array ", quote(offsets), " must rise from 0 to the length of ", array,
                  ", which is ", shape[0]);
  } else if (shape.size() == 2 && shape[1] > 0) {
    for (int64_t sample = 0; sample <= shape[0]; ++sample)
      bounds.push_back(sample * shape[1]);
  } else {
    throw Error(array, " has shape ", formatShape(shape),
                ", and prompts are [samples, tokens], with at least one token");
  }

  std::vector<double> shown(all.size(), 1);
  if (file.contains(mask)) {
    if (file.typeOf(mask).shape != shape)
      throw Error(array, " has shape ", formatShape(shape), ", and array ", quote(mask), " has ",
                  formatShape(file.typeOf(mask).shape));
    if (file.typeOf(mask).element.isFloat())
      std::ranges::copy(file.get(mask, {'f', sizeof(double)}).bytes.span,
                        std::as_writable_bytes(std::span(shown)).begin());
    else
      std::ranges::copy(readIntegers(file, mask), shown.begin());
  }
  for (size_t sample = 0; sample + 1 < bounds.size(); ++sample) {
    for (int64_t index = bounds[sample]; index < bounds[sample + 1]; ++index) {
      if (shown[index] == 0)
        continue;
      // Models differ in whether a hidden token counts as a position.
      if (shown[index] != 1 || (std::ssize(tokens) > starts.back() && shown[index - 1] == 0))
        throw Error("sample ", sample, " of array ", quote(mask),
                    " must be one run of ones, with zeros only before or after it");
      tokens.push_back(all[index]);
    }
    starts.push_back(std::ssize(tokens));
  }
}

void Prompts::checkTokens(const std::string &array) const {
  const gpipe_port &port = *std::ranges::find_if(items(pipeline.inputs), [](const gpipe_port &x) {
    return x.source == GPIPE_PACKING &&
           std::string_view(x.tensor.name).starts_with(names::kRowTokens);
  });
  if (samples() == 0)
    throw Error(array, " holds no samples");
  for (int64_t sample = 0; sample < samples(); ++sample) {
    int64_t length = starts[sample + 1] - starts[sample];
    if (length == 0)
      throw Error("prompt ", sample, " of ", array, " has no tokens");
    if (length > pipeline.generation.context)
      throw Error("prompt ", sample, " of ", array, " has ", length,
                  " tokens, and the context holds ", pipeline.generation.context,
                  "; shorten it, or compile for a longer sequence");
    for (int64_t token : std::span(tokens).subspan(starts[sample], length))
      if (token < 0 || (port.entries > 0 && token >= port.entries))
        throw Error("prompt ", sample, " of ", array, " has token ", token,
                    ", which is out of range",
                    port.entries > 0 ? concat(" for node ", quote(port.lookup), " and its ",
                                              port.entries, " entries")
                                     : "");
  }
}

GenerationRequest Prompts::requestFor(int64_t sample, SamplingOptions options, int64_t place) {
  options.seed += static_cast<uint64_t>(place) << 32U;
  auto inputs = std::make_shared<EncoderInputs>();
  for (int input = 0; input < pipeline.inputs.count; ++input)
    if (const gpipe_port &port = pipeline.inputs.items[input]; port.source == GPIPE_DATA) {
      std::vector<std::byte> &tensor = (*inputs)[input];
      tensor.resize(typeOf(port.tensor).byteCount());
      encoderData->read(input, {sample / pipeline.batch, static_cast<int>(sample % pipeline.batch)},
                        tensor.data());
    }
  if (encoderData)
    encoderData->checkUnchanged();
  return {{tokens.begin() + starts[sample], tokens.begin() + starts[sample + 1]},
          inputs,
          std::move(options)};
}

uint32_t Prompts::checksum() {
  uint32_t all = encoderData ? encoderData->checksum() : 0;
  for (const std::vector<int64_t> *part : {&tokens, &starts})
    all = extendChecksum(all, std::as_bytes(std::span(*part)));
  return all;
}

} // namespace gpipe::runtime
