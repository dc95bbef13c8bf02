#include "Onnx/TextFormat.h"

#include "formats/Error.h"

#include <onnx/defs/parser.h>

std::string gpipe::parseOnnxText(const std::string &text) {
  onnx::ModelProto model;
  if (auto status = onnx::OnnxParser::Parse(model, text.c_str()); !status.IsOK())
    throw Error("it is not ONNX text: ", status.ErrorMessage());
  return model.SerializeAsString();
}
