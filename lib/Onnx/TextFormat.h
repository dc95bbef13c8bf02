// ONNX's text format, in which the importer's tests are written.

#pragma once

#include <string>

namespace gpipe {

/// The bytes of the ONNX file that `text` describes. Throws `Error`.
std::string parseOnnxText(const std::string &text);

} // namespace gpipe
