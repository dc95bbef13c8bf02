// How checkpoints know their model.

#pragma once

#include "Onnx/GpipeDomain.h"
#include "Onnx/OnnxFile.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

#include <onnx/onnx_pb.h>

namespace gpipe {

/// It ignores names, sizes and weights, so a model that gpipe-export wrote has its source's.
/// A captured module brings its own.
inline std::string graphKey(const OnnxFile &file) {
  const onnx::ModelProto &model = file.model();
  if (std::string own = metadataOf(model, kGraphKeyKey); !own.empty())
    return own;
  std::string kinds;
  for (const onnx::NodeProto &node : model.graph().node())
    kinds += node.op_type() == "Identity" && node.input_size() == 1 && file.isStandIn(node.input(0))
                 ? "DequantizeLinear " // As the file has it.
                 : node.op_type() + " ";
  return llvm::utohexstr(llvm::xxh3_64bits(kinds), /*LowerCase=*/true);
}

} // namespace gpipe
