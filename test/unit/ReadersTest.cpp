// The fuzzer's checks of the file readers, on seeded mutations of files that the writers make.

#include "formats/Manifest.h"
#include "formats/Npy.h"
#include "formats/Safetensors.h"
#include "formats/Zip.h"

#include <gtest/gtest.h>
#include <random>
#include <unistd.h>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

namespace gpipe {
namespace {

std::string oddNpy() {
  ArrayType type{{'i', 2}, {2, 3, 4}};
  std::string header = npyHeader(type);
  header.replace(header.find("<i2"), 1, ">").replace(header.find("False"), 5, "True ");
  return header + std::string(type.byteCount(), '\1');
}

std::string manifestText() {
  return formatManifest({{7, "graph", 3, DataPosition{9, 1, 4}, "--lr 1", 8, 2, 5, {{"w", {4, 6}}}},
                         {"w.safetensors", 10, 11},
                         {"o.safetensors", 12, 13}});
}

std::vector<std::string> wholeFiles() {
  fs::path path = concat(testing::TempDir(), "readers-", getpid());
  std::vector<std::string> files{oddNpy(), manifestText()};
  ZipWriter archive(path);
  archive.write(archive.add("x.npy", files[0].size()), 0, std::as_bytes(std::span(files[0])));
  archive.commit();
  files.emplace_back(mapFile(path).text());
  OutputFile tensors(path);
  Array x = ArrayFile(path).get("x");
  writeSafetensors(tensors, {{"x", x.type, [&] { return x.bytes; }}});
  files.emplace_back(mapFile(tensors.path()).text());
  fs::remove(path);
  return files;
}

std::string mutate(std::string file, std::mt19937 &random) {
  constexpr std::array<std::string_view, 7> kWords{
      "0", "-1", "9223372036854775807", "\xff\xff\xff\xff", "1e99", ",", "[]"};
  for (unsigned edits = 1 + random() % 3; edits > 0 && !file.empty(); --edits) {
    size_t at = random() % file.size();
    std::string_view word = kWords[random() % kWords.size()];
    if (unsigned kind = random() % 8; kind == 0)
      file.resize(at);
    else if (kind < 4)
      file.replace(at, kind == 1 ? 1 : word.size(), word);
    else
      file[at] = static_cast<char>(file[at] ^ 1U << random() % 8);
  }
  return file;
}

TEST(Readers, GiveWholeArraysOrAnError) {
  std::mt19937 random(1);
  for (const std::string &whole : wholeFiles())
    for (int attempt = 0; attempt < 3000; ++attempt) {
      std::string file = mutate(whole, random);
      ASSERT_NO_THROW(
          LLVMFuzzerTestOneInput(reinterpret_cast<uint8_t *>(file.data()), file.size()));
    }
}

TEST(Readers, NoFlippedBitChangesWhatAManifestSays) {
  std::string whole = manifestText();
  size_t refused = 0;
  for (size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string text = whole;
    text[bit / 8] = static_cast<char>(text[bit / 8] ^ 1U << bit % 8);
    try {
      ASSERT_EQ(formatManifest(parseManifest(text, kManifestName)), whole);
    } catch (const Error &) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 7 * whole.size());
}

TEST(Checksum, MatchesDivisionBitByBitAtEveryLength) {
  std::mt19937 random(0);
  std::vector<std::byte> bytes;
  uint32_t remainder = ~0U;
  while (bytes.size() < 700) {
    bytes.push_back(static_cast<std::byte>(random()));
    remainder ^= std::to_integer<uint32_t>(bytes.back());
    for (int bit = 0; bit < 8; ++bit)
      remainder = (remainder >> 1) ^ (remainder & 1 ? 0xedb88320 : 0);
    size_t split = random() % bytes.size();
    uint32_t first = extendChecksum(0, std::span(bytes).first(split));
    ASSERT_EQ(extendChecksum(first, std::span(bytes).subspan(split)), ~remainder) << bytes.size();
  }
}

} // namespace
} // namespace gpipe
