// The safetensors format, which holds a program's weights and its checkpoints.

#pragma once

#include "formats/Array.h"

namespace gpipe {

/// Throws if a later gpipe wrote the file in a version that this one does not know. Sets
/// `weightsKey` if the file has one.
ArrayFile::Loaders listSafetensors(const Bytes &file, std::string &weightsKey);

/// A tensor whose contents are fetched only while they are written.
struct LazyArray {
  std::string name;
  ArrayType type;
  std::function<Bytes()> fetch;
};

/// Puts `arrays` in the order in which a file has them, and returns all that comes before them.
std::string safetensorsHeader(std::vector<LazyArray> &arrays, const std::string &weightsKey = "");

/// Leaves it to the caller to commit `file`.
void writeSafetensors(OutputFile &file, std::vector<LazyArray> arrays,
                      const std::string &weightsKey = "");

} // namespace gpipe
