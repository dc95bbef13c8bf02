#include "Memory/FragmentScratch.h"

using namespace mlir;

namespace gpipe {

void FragmentScratch::add(OpResult buffer) {
  int64_t written = moments.written(buffer);
  buffers.push_back(buffer);
  lifetimes.push_back({nn::bytesOf(buffer), written, std::max(written, moments.lastRead(buffer))});
}

int64_t FragmentScratch::lastReadOfOperand(Value outer) const {
  int64_t last = -1;
  for (OpOperand &use : outer.getUses())
    if (auto user = cast<pipe::FragmentOp>(use.getOwner()); user == fragment)
      last = std::max(last, moments.lastRead(user.getBody()->getArgument(use.getOperandNumber())));
  return last;
}

void FragmentScratch::share(int64_t frame, ArrayRef<KeptValue> values, FragmentScratch &writer,
                            FragmentScratch &reader) {
  // Each lives from a moment of the writer to one of the reader.
  std::vector<Lifetime> lives;
  for (auto [buffer, outer] : values)
    lives.push_back(
        {pipe::heldBytes(buffer), writer.moments.written(buffer), reader.lastReadOfOperand(outer)});

  std::vector<Lifetime> inWriter, inReader;
  int64_t offset = 0;
  for (size_t number : innermostFirst(lives)) {
    auto [bytes, written, lastRead] = lives[number];
    pipe::setAddress(values[number].buffer, {frame, offset});
    offset += alignBuffer(bytes);
    inWriter.push_back({bytes, written, std::numeric_limits<int64_t>::max()});
    inReader.push_back({bytes, -1, lastRead});
  }
  writer.fill(frame, inWriter);
  reader.fill(frame, inReader);
}

void FragmentScratch::fill(int64_t frame, const std::vector<Lifetime> &owners) {
  size_t left = 0;
  for (auto [number, offset] : llvm::enumerate(fitWhereIdle(lifetimes, owners)))
    if (offset) {
      pipe::setAddress(buffers[number], {frame, *offset});
    } else {
      buffers[left] = buffers[number];
      lifetimes[left++] = lifetimes[number];
    }
  buffers.resize(left);
  lifetimes.resize(left);
}

int64_t FragmentScratch::placeRest(int64_t frame) const {
  Offsets placed = assignOffsets(lifetimes);
  for (auto [buffer, offset] : llvm::zip(buffers, placed.offsets))
    pipe::setAddress(buffer, {frame, offset});
  return placed.bytes;
}

} // namespace gpipe
