// Offsets and field order follow PKWARE's APPNOTE, sections 4.3 and 4.5.3.

#include "formats/Zip.h"

#include "formats/Checksum.h"
#include "formats/Error.h"
#include "formats/Pages.h"
#include "formats/Scratch.h"
#include "formats/Zlib.h"

#include <algorithm>

namespace gpipe {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4", kDirectoryEntry = "PK\1\2", kEnd = "PK\5\6",
                           kEnd64 = "PK\6\6", kEnd64Locator = "PK\6\7";
constexpr uint64_t kLocalHeaderBytes = 30, kDirectoryEntryBytes = 46, kLocatorBytes = 20;
constexpr uint64_t kStored = 0, kDeflated = 8;
/// A 32-bit field with this value has its real one in the ZIP64 extra field.
constexpr uint64_t kSeeZip64 = 0xffffffff;
constexpr uint64_t kZip64Field = 1, kZip64Version = 45;

void expectSignature(const Bytes &archive, uint64_t offset, std::string_view signature) {
  if (archive.slice(offset, signature.size()).text() != signature)
    throw Error("the archive is damaged at offset ", offset);
}

/// The first `size` bytes that `compressed` stands for.
Bytes decompress(const Bytes &compressed, uint64_t size) {
  constexpr uint64_t kBestDeflateRatio = 1032, kChunk = 1U << 20U;
  if (size / kBestDeflateRatio > compressed.size())
    throw Error("it claims a size that its compressed data cannot have");
  Scratch result(size);
  std::vector<std::byte> chunk(std::min(size, kChunk));
  z_stream stream{};
  int status = GPIPE_ZLIB(inflateInit2(&stream, -MAX_WBITS));
  std::unique_ptr<z_stream, int (*)(z_stream *)> ending(&stream, GPIPE_ZLIB(inflateEnd));
  while (status == Z_OK && stream.total_out < size) {
    uint64_t read = stream.total_in, written = stream.total_out;
    stream.next_in = reinterpret_cast<const uint8_t *>(compressed.data() + read);
    stream.avail_in = std::min(compressed.size() - read, kChunk);
    stream.next_out = reinterpret_cast<uint8_t *>(chunk.data());
    stream.avail_out = std::min(size - written, kChunk);
    status = GPIPE_ZLIB(inflate)(&stream, Z_NO_FLUSH);
    result.writeAt(written, std::span(chunk).first(stream.total_out - written));
    releasePages(compressed.slice(read, stream.total_in - read));
  }
  if (stream.total_out != size)
    throw Error("its compressed data is damaged");
  return result.contents();
}

void readZip64Fields(const Bytes &extras, ZipMember &member) {
  for (uint64_t at = 0; at + 4 <= extras.size(); at += 4 + extras.integer(at + 2, 2)) {
    if (extras.integer(at, 2) != kZip64Field)
      continue;
    uint64_t next = at + 4;
    for (uint64_t *field : {&member.size, &member.storedSize, &member.headerOffset})
      if (*field == kSeeZip64) {
        *field = extras.integer(next, 8);
        next += 8;
      }
  }
}

/// Little-endian fields, each a value and its width in bytes.
std::string pack(std::initializer_list<std::pair<uint64_t, size_t>> fields) {
  std::string record;
  for (auto [value, width] : fields)
    record.append(reinterpret_cast<const char *>(&value), width);
  return record;
}

constexpr uint64_t kLocalExtraBytes = 20, kDirectoryExtraBytes = 28;

/// The fields that a member's local header and its directory entry have in common.
std::string sharedFields(uint64_t checksum, uint64_t nameBytes, uint64_t extraBytes) {
  constexpr uint64_t kUtf8Names = 1U << 11, kFirstDayOf1980 = 0x21;
  return pack({{kZip64Version, 2}, {kUtf8Names, 2}, {kStored, 2}, {0, 2}, {kFirstDayOf1980, 2}}) +
         pack({{checksum, 4}, {kSeeZip64, 4}, {kSeeZip64, 4}, {nameBytes, 2}, {extraBytes, 2}});
}

} // namespace

Bytes ZipMember::peek(const Bytes &archive, uint64_t length) const {
  expectSignature(archive, headerOffset, kLocalHeader);
  uint64_t skipped = archive.integer(headerOffset + 26, 2) + archive.integer(headerOffset + 28, 2);
  Bytes stored = archive.slice(headerOffset + kLocalHeaderBytes + skipped, storedSize);
  if (method != kStored && method != kDeflated)
    throw Error("it is compressed by a method that NumPy does not write");
  length = std::min(length, size);
  return method == kStored ? stored.slice(0, length) : decompress(stored, length);
}

Bytes ZipMember::extract(const Bytes &archive) const {
  Bytes contents = peek(archive, size);
  if (checksumOf(contents) != checksum)
    throw Error("it is damaged: its checksum is wrong");
  return contents;
}

std::vector<ZipMember> listZip(const Bytes &archive) {
  constexpr size_t kLongestEnd = 22 + 0xffff;
  size_t tail = archive.size() - std::min(archive.size(), kLongestEnd);
  size_t end = archive.text().substr(tail).rfind(kEnd);
  if (end == std::string_view::npos)
    throw Error("it is cut short: the archive's directory is missing");
  end += tail;
  uint64_t count = archive.integer(end + 10, 2), at = archive.integer(end + 16, 4);
  if (end >= kLocatorBytes && archive.slice(end - kLocatorBytes, 4).text() == kEnd64Locator) {
    uint64_t end64 = archive.integer(end - kLocatorBytes + 8, 8);
    expectSignature(archive, end64, kEnd64);
    count = archive.integer(end64 + 32, 8);
    at = archive.integer(end64 + 48, 8);
  }

  std::vector<ZipMember> members;
  for (uint64_t i = 0; i < count; ++i) {
    expectSignature(archive, at, kDirectoryEntry);
    Bytes name = archive.slice(at + kDirectoryEntryBytes, archive.integer(at + 28, 2));
    Bytes extras =
        archive.slice(at + kDirectoryEntryBytes + name.size(), archive.integer(at + 30, 2));
    members.push_back({.name = std::string(name.text()),
                       .headerOffset = archive.integer(at + 42, 4),
                       .storedSize = archive.integer(at + 20, 4),
                       .size = archive.integer(at + 24, 4),
                       .method = archive.integer(at + 10, 2),
                       .checksum = archive.integer(at + 16, 4)});
    readZip64Fields(extras, members.back());
    at += kDirectoryEntryBytes + name.size() + extras.size() + archive.integer(at + 32, 2);
  }
  return members;
}

size_t ZipWriter::add(std::string name, uint64_t size) {
  if (name.size() > 0xffff)
    throw Error("a name of ", name.size(), " bytes is too long for an .npz file");
  uint64_t dataOffset = end + kLocalHeaderBytes + name.size() + kLocalExtraBytes;
  entries.push_back({std::move(name), end, dataOffset, size});
  end = dataOffset + size;
  return entries.size() - 1;
}

void ZipWriter::write(size_t member, uint64_t offset, std::span<const std::byte> bytes) {
  file.writeAt(entries[member].dataOffset + offset, bytes);
  entries[member].pieces.add(offset, bytes);
}

void ZipWriter::commit() {
  Bytes written = mapFile(file.path());
  std::string directory;
  for (const auto &[name, headerOffset, dataOffset, size, pieces] : entries) {
    std::optional<uint32_t> known = pieces.of(size);
    uint64_t checksum = known ? *known : checksumOf(written.slice(dataOffset, size));
    std::string header =
        concat(kLocalHeader, sharedFields(checksum, name.size(), kLocalExtraBytes), name,
               pack({{kZip64Field, 2}, {kLocalExtraBytes - 4, 2}, {size, 8}, {size, 8}}));
    file.writeAt(headerOffset, std::as_bytes(std::span(header)));
    directory += concat(kDirectoryEntry, pack({{kZip64Version, 2}}),
                        sharedFields(checksum, name.size(), kDirectoryExtraBytes),
                        pack({{0, 2}, {0, 2}, {0, 2}, {0, 4}, {kSeeZip64, 4}}), name,
                        pack({{kZip64Field, 2},
                              {kDirectoryExtraBytes - 4, 2},
                              {size, 8},
                              {size, 8},
                              {headerOffset, 8}}));
  }
  uint64_t count = entries.size();
  file.append(
      concat(directory, kEnd64, pack({{44, 8}, {kZip64Version, 2}, {kZip64Version, 2}, {0, 8}}),
             pack({{count, 8}, {count, 8}, {directory.size(), 8}, {end, 8}}), kEnd64Locator,
             pack({{0, 4}, {end + directory.size(), 8}, {1, 4}}), kEnd,
             pack({{0, 4}, {0xffff, 2}, {0xffff, 2}, {kSeeZip64, 4}, {kSeeZip64, 4}, {0, 2}})));
  file.commit();
}

} // namespace gpipe
