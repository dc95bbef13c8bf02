// ONNX's element types, and the four that stand in for them in the IR.

#pragma once

#include "Onnx/Weights/QuantizedMatrix.h"
#include "formats/Array.h"
#include "nn/Builder.h"

namespace gpipe {

/// Float32 for every float, and for an integer the narrower of int32 and int64 that holds it.
ElementType computedAs(ElementType declared);

/// The type that `tensor` is computed in.
ElementType elementTypeOf(mlir::Value tensor);

/// The number of `type` in ONNX's `TensorProto.DataType`.
int toOnnx(ElementType type);

/// Keeps the bits that a narrow integer has room for. Other types pass as they are.
mlir::Value wrapTo(nn::Builder &b, mlir::Value tensor, ElementType declared);

/// To the nearest bfloat16, or else float16. The gradient passes straight through.
mlir::Value roundToHalf(nn::Builder &b, mlir::Value x, bool isBrain);

/// For the `declared` of an input or an output. Null if the type is computed in as it is.
mlir::StringAttr declaredTypeName(mlir::MLIRContext *context, ElementType declared);

void setEncoding(nn::WeightOp weight, const Encoding &encoding);

mlir::RankedTensorType toTensorType(mlir::MLIRContext *context, const ArrayType &type);
mlir::DenseElementsAttr toConstant(mlir::MLIRContext *context, const Array &stored);

} // namespace gpipe
