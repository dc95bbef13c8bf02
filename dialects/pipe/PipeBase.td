// The `pipe` dialect's attributes and interfaces.

#ifndef GPIPE_PIPE_BASE
#define GPIPE_PIPE_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Pipe_Dialect : Dialect {
  let name = "pipe";
  let cppNamespace = "::gpipe::pipe";
  let summary = "Kernels, the fragments that launch them, and the order in which ranks run fragments";
  let description = [{
    Every tensor here is a whole, contiguous buffer. Views have become strides inside kernels.
  }];
  let dependentDialects = ["::gpipe::nn::NNDialect"];
  let useDefaultAttributePrinterParser = 1;
}

def Pipe_FragmentKind : I32EnumAttr<"FragmentKind", "part of a rank's work", [
    I32EnumAttrCase<"Forward", 0, "forward">, I32EnumAttrCase<"Backward", 1, "backward">,
    I32EnumAttrCase<"Update", 2, "update">, I32EnumAttrCase<"WeightGradient", 3, "weight_gradient">,
    I32EnumAttrCase<"Recompute", 4, "recompute">]> {
  let cppNamespace = "::gpipe::pipe";
}

def Pipe_CollectiveKind : I32EnumAttr<"CollectiveKind", "way for replicas to combine buffers", [
    I32EnumAttrCase<"AllReduce", 0, "all_reduce">,
    I32EnumAttrCase<"ReduceScatter", 1, "reduce_scatter">,
    I32EnumAttrCase<"AllGather", 2, "all_gather">]> {
  let cppNamespace = "::gpipe::pipe";
}

def Pipe_AccessAttr : AttrDef<Pipe_Dialect, "Access"> {
  let mnemonic = "access";
  let summary = "An index map: `offset` plus each coordinate of the kernel's space times its stride";
  let parameters = (ins "int64_t":$offset, ArrayRefParameter<"int64_t">:$strides);
  let assemblyFormat = "`<` $offset `+` `[` $strides `]` `>`";
}

def Pipe_Routine : OpInterface<"Routine"> {
  let cppNamespace = "::gpipe::pipe";
  let description = "Something that `pipe.launch` can run: a generated kernel or a library call.";
  let methods = [
    InterfaceMethod<"What one launch asks of a device.", "::gpipe::pipe::Work", "getWork">
  ];
}

#endif // GPIPE_PIPE_BASE
