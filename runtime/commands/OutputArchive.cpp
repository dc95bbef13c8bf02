#include "commands/OutputArchive.h"

#include "formats/Npy.h"

#include <cstring>

namespace gpipe::runtime {
namespace {

Bytes asDeclared(const gpipe_port &port, std::span<const std::byte> piece) {
  ElementType from = typeOf(port.tensor).element, to = declaredTypeOf(port);
  Array array{{from, {std::ssize(piece) / from.bytes}}, {nullptr, piece}};
  if (from.bytes == to.bytes)
    return array.bytes;
  return (to.isFloat() ? roundFloats(array, to) : convert(array, to)).bytes;
}

/// Copies the corner of shape `cut` from an array of shape `whole`.
void appendCorner(const std::byte *from, std::span<const int64_t> whole,
                  std::span<const int64_t> cut, size_t bytes, std::vector<std::byte> &to) {
  size_t entry = whole.empty() ? bytes : bytes / whole[0];
  if (whole.size() <= 1)
    to.insert(to.end(), from, from + (cut.empty() ? 1 : cut[0]) * entry);
  else
    for (int64_t index = 0; index < cut[0]; ++index)
      appendCorner(from + index * entry, whole.subspan(1), cut.subspan(1), entry, to);
}

} // namespace

OutputArchive::OutputArchive(const fs::path &path, const Run &run) : archive(path), run(run) {
  for (const gpipe_port &port : items(run.pipeline.outputs)) {
    PortStrides layout(port, run.pipeline);
    outputs.push_back({layout, layout.typeFor(run.data.samples())});
    outputs.back().type.element = declaredTypeOf(port);
  }
  for (Output &output : outputs)
    if (Output *sizes = find(concat(output.layout.port.tensor.name, names::kShapeSuffix)))
      output.waits = sizes->waits = true;
  for (Output &output : outputs)
    if (output.waits)
      output.held.resize(output.type.byteCount());
    else
      reserve(output);
}

OutputArchive::Output *OutputArchive::find(std::string_view name) {
  auto found =
      std::ranges::find(outputs, name, [](const Output &x) { return x.layout.port.tensor.name; });
  return found == outputs.end() ? nullptr : &*found;
}

void OutputArchive::reserve(Output &output) {
  std::string header = npyHeader(output.type);
  output.member = archive.add(concat(output.layout.port.tensor.name, ".npy"),
                              header.size() + output.type.byteCount());
  archive.write(output.member, 0, std::as_bytes(std::span(header)));
  output.headerBytes = header.size();
}

void OutputArchive::write(int number, MicroBatch microBatch, const std::byte *tensor) {
  Output &output = outputs[number];
  const gpipe_port &port = output.layout.port;
  auto put = [&](size_t from, size_t to, size_t bytes) {
    size_t offset = to / port.tensor.element_bytes * output.type.element.bytes;
    Bytes piece = asDeclared(port, {tensor + from, bytes});
    std::scoped_lock lock(mutex);
    if (output.waits)
      std::ranges::copy(piece.span, output.held.data() + offset);
    else
      archive.write(output.member, output.headerBytes + offset, piece.span);
  };
  run.data.forEachOutputPiece(output.layout, microBatch, put);
}

/// To the largest of its samples' sizes, which the file has too if they differ.
void OutputArchive::addCut(Output &output, Output &sizes) {
  std::vector<int64_t> all(sizes.type.elementCount()), whole = output.type.shape,
                                                       &cut = output.type.shape;
  std::memcpy(all.data(), sizes.held.data(), sizes.held.size());
  size_t rank = sizes.type.shape.back();
  bool differ = false;
  for (size_t own = 0, axis = cut.size() - rank; own < rank; ++own, ++axis) {
    bool hasSamples = std::cmp_equal(axis, output.layout.port.batch_axis);
    cut[axis] = hasSamples ? cut[axis] : 0;
    for (size_t index = own; index < all.size(); index += rank) {
      cut[axis] = std::clamp(all[index], cut[axis], whole[axis]);
      differ |= hasSamples ? all[index] == 0 : all[index] != all[own];
    }
  }
  std::vector<std::byte> corner;
  if (output.type.elementCount() > 0)
    appendCorner(output.held.data(), whole, cut, output.held.size(), corner);
  reserve(output);
  archive.write(output.member, output.headerBytes, corner);
  if (differ) {
    reserve(sizes);
    archive.write(sizes.member, sizes.headerBytes, sizes.held);
  }
}

void OutputArchive::commit() {
  for (Output &output : outputs)
    if (Output *sizes = find(concat(output.layout.port.tensor.name, names::kShapeSuffix)))
      addCut(output, *sizes);
  archive.commit();
}

} // namespace gpipe::runtime
