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
  let hasOperationAttrVerify = 1;
}

class Pipe_Enum<string name, string summary, list<list<string>> cases>
    : I32EnumAttr<name, summary, !foreach(i, !range(cases),
                                          I32EnumAttrCase<cases[i][0], i, cases[i][1]>)> {
  let cppNamespace = "::gpipe::pipe";
}

def Pipe_FragmentKind : Pipe_Enum<"FragmentKind", "part of a rank's work", [
  ["Forward", "forward"], ["Backward", "backward"], ["Update", "update"],
  ["WeightGradient", "weight_gradient"], ["Recompute", "recompute"]]>;

def Pipe_Axis : Pipe_Enum<"Axis", "axis of the mesh of ranks", [
  ["Stage", "stage"], ["Data", "data"], ["Tensor", "tensor"], ["Context", "context"],
  ["Expert", "expert"]]>;

def Pipe_Target : Pipe_Enum<"Target", "runtime that a program is for", [
  ["Cpu", "cpu"], ["Cuda", "cuda"], ["CudaEmulated", "cuda_emulated"]]>;

def Pipe_Recompute : Pipe_Enum<"Recompute", "kind of activation checkpointing", [
  ["Auto", "auto"], ["Never", "never"], ["Always", "always"], ["ExceptLast", "except_last"]]>;

def Pipe_ConvolutionPass : Pipe_Enum<"ConvolutionPass", "tensor that a convolution computes", [
  ["Forward", "forward"], ["InputGradient", "input_gradient"], ["FilterGradient", "filter_gradient"]]>;

// An attribute that is written as `<name = value, ...>`. What has no default must be given.
class Pipe_Struct<string name, string spelling> : AttrDef<Pipe_Dialect, name> {
  let mnemonic = spelling;
  let assemblyFormat = "`<` struct(params) `>`";
}
class Pipe_Int<string default> : DefaultValuedParameter<"int64_t", default>;
def Pipe_Flag : DefaultValuedParameter<"bool", "false">;

//===------------------------------------------------------------------------------------------===//
// Library calls. The runtime's `program.h` says what their parameters mean.
//===------------------------------------------------------------------------------------------===//

def Pipe_MatricesAttr : Pipe_Struct<"Matrices", "matrices"> {
  let summary = "Where an operand of a GEMM lies in its buffer, in elements";
  let parameters = (ins "int64_t":$leading, Pipe_Flag:$transposed, Pipe_Int<"0">:$offset,
                        Pipe_Int<"0">:$outer_stride, Pipe_Int<"0">:$inner_stride);
}

def Pipe_GemmAttr : Pipe_Struct<"Gemm", "gemm"> {
  let summary = "A batch of matrix multiplications, with an epilogue or an accumulator";
  let parameters = (ins "int64_t":$m, "int64_t":$n, "int64_t":$k, Pipe_MatricesAttr:$a,
                        Pipe_MatricesAttr:$b, Pipe_Int<"1">:$outer_batch, Pipe_Int<"1">:$inner_batch,
                        Pipe_Flag:$accumulate, Pipe_Flag:$bias, Pipe_Flag:$gelu, Pipe_Flag:$tf32,
                        Pipe_Int<"0">:$b_bits, Pipe_Int<"0">:$b_group, Pipe_Flag:$b_zero_points,
                        Pipe_Int<"0">:$experts, Pipe_Flag:$fp8, Pipe_Flag:$a_is_gradient,
                        Pipe_Flag:$b_is_gradient);
  let genVerifyDecl = 1;
}

def Pipe_HeadsAttr : Pipe_Struct<"Heads", "heads"> {
  let summary = "Where the rows of an operand of attention lie in its buffer, in elements";
  let parameters = (ins "int64_t":$offset, "int64_t":$sample_stride, "int64_t":$position_stride,
                        "int64_t":$head_stride);
}

def Pipe_AttentionAttr : Pipe_Struct<"Attention", "attention"> {
  let summary = "Fused attention, or with `gradient` its backward pass";
  let parameters = (ins "::gpipe::nn::ScoresAttr":$scores, "int64_t":$heads, "int64_t":$key_heads,
                        "int64_t":$depth, "int64_t":$value_depth, Pipe_HeadsAttr:$q,
                        Pipe_HeadsAttr:$k, Pipe_HeadsAttr:$v, OptionalParameter<"HeadsAttr">:$bias,
                        OptionalParameter<"HeadsAttr">:$mask, Pipe_Flag:$segmented,
                        Pipe_Int<"0">:$query_rows, Pipe_Int<"0">:$key_rows, Pipe_Flag:$trains,
                        Pipe_Flag:$trains_bias, Pipe_Flag:$gradient);
  let genVerifyDecl = 1;
}

def Pipe_CachedAttentionAttr : Pipe_Struct<"CachedAttention", "cached_attention"> {
  let summary = "Attention through a cache: of a request's own earlier keys, or with `cross` its encoder's";
  let parameters = (ins Pipe_AttentionAttr:$attention, Pipe_Flag:$cross);
}

def Pipe_SamplerAttr : Pipe_Struct<"Sampler", "sampler"> {
  let summary = "Picks a token from each of `rows` of logits";
  let parameters = (ins "int64_t":$rows, "int64_t":$words);
}

def Pipe_RowPassKind : Pipe_Enum<"RowPassKind", "pass along rows", [
  ["Sort", "sort"], ["Scan", "scan"], ["Suppress", "suppress"]]>;

def Pipe_RowPassAttr : Pipe_Struct<"RowPass", "row_pass"> {
  let summary = "Sorts, adds up or thins out each of `rows`";
  let parameters = (ins EnumParameter<Pipe_RowPassKind>:$kind, "int64_t":$rows, "int64_t":$length,
                        "int64_t":$count, Pipe_Flag:$descending,
                        OptionalParameter<"::mlir::FloatAttr">:$threshold);
}

def Pipe_ImagesAttr : Pipe_Struct<"Images", "images"> {
  let summary = "The shapes of a forward op's input and output, as [samples, space..., channels]";
  let parameters = (ins "::mlir::DenseI64ArrayAttr":$input, "::mlir::DenseI64ArrayAttr":$output,
                        "::gpipe::nn::WindowAttr":$window);
  let genVerifyDecl = 1;
}

def Pipe_ConvolutionAttr : Pipe_Struct<"Convolution", "convolution"> {
  let summary = "A convolution, perhaps with an epilogue, or one of its two gradients";
  let parameters = (ins EnumParameter<Pipe_ConvolutionPass>:$pass, Pipe_ImagesAttr:$images,
                        "int64_t":$groups, Pipe_Flag:$tf32, Pipe_Flag:$bias_relu);
  let genVerifyDecl = 1;
}

def Pipe_PoolAttr : Pipe_Struct<"Pool", "pool"> {
  let summary = "The sum or `maximum` of each window, or with `gradient` its backward pass";
  let parameters = (ins Pipe_ImagesAttr:$images, Pipe_Flag:$maximum, Pipe_Flag:$gradient);
}

def Pipe_LookupAttr : Pipe_Struct<"Lookup", "lookup"> {
  let summary = "A gather from a table, or with `scatters` a sum into one";
  let parameters = (ins "int64_t":$outer, "int64_t":$entries, "int64_t":$inner, "int64_t":$indices,
                        "int64_t":$element_bytes, "::mlir::StringAttr":$node, Pipe_Flag:$scatters,
                        Pipe_Flag:$accumulate, Pipe_Int<"0">:$table_extent);
  let genVerifyDecl = 1;
}

def Pipe_CollectiveCallAttr : Pipe_Struct<"CollectiveCall", "collective_call"> {
  let summary = "A collective on `outer` pieces, whose parts have so many `elements`";
  let parameters = (ins "::gpipe::nn::CollectiveAttr":$call, "int64_t":$outer, "int64_t":$elements);
}

def Pipe_Cut : Pipe_Enum<"Cut", "loop of a routine", [
  ["Uncut", "uncut"], ["Items", "items"], ["Row", "row"], ["M", "m"], ["K", "k"], ["Batch", "batch"],
  ["Length", "length"]]>;

def Pipe_BoundAttr : Pipe_Struct<"Bound", "bound"> {
  let summary = "Stops one loop of a routine at the end of the live rows, as `gpipe_bound` describes it";
  let parameters = (ins EnumParameter<Pipe_Cut>:$cut, "int":$extent, "int64_t":$capacity,
                        "::mlir::DenseI64ArrayAttr":$prefixes);
}

def Pipe_LibraryCall : Attr<CPred<"::gpipe::pipe::isLibraryCallAttr($_self)">, "a library call"> {
  let storageType = "::mlir::Attribute";
  let returnType = "::mlir::Attribute";
  let convertFromStorage = "$_self";
}

//===------------------------------------------------------------------------------------------===//
// Plans. Times are predictions, in microseconds.
//===------------------------------------------------------------------------------------------===//

def Pipe_MeshAttr : AttrDef<Pipe_Dialect, "Mesh"> {
  let mnemonic = "mesh";
  let summary = "The ranks of a program, as a grid with named axes";
  let description = [{
    As in `<data = 2, stage = 4>`. Ranks are numbered with the last axis running fastest, so its
    members are neighbours. An axis that is left out has size 1. A program lists the work of each
    position on `stage`, and all ranks at that position do it.
  }];
  let parameters = (ins ArrayRefParameter<"Axis">:$axes, ArrayRefParameter<"int">:$sizes);
  let extraClassDeclaration = [{
    static MeshAttr get(::mlir::MLIRContext *context, const gpipe_mesh &mesh);
    int sizeOf(Axis axis) const;
    int sizeOf(::gpipe::nn::Group group) const;
    gpipe_mesh forRuntime() const;
  }];
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def Pipe_PlanAttr : Pipe_Struct<"Plan", "plan"> {
  let summary = "What the planner decided for a whole program";
  let description = [{
    `placement` is the rank of each chunk, in forward order. Without it, each rank has one.
  }];
  let parameters = (ins EnumParameter<Pipe_Target>:$target,
                        OptionalParameter<"::mlir::DenseI32ArrayAttr">:$placement,
                        EnumParameter<Pipe_Recompute>:$recompute, Pipe_Flag:$shards_optimizer,
                        Pipe_Flag:$reduces_in_bf16, Pipe_Flag:$offloads_optimizer,
                        Pipe_Flag:$shards_weights, Pipe_Flag:$splits_vocabulary);
}

def Pipe_ScheduleAttr : AttrDef<Pipe_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "The order in which each rank runs its fragments";
  let description = [{
    As in `<"1f1b" [forward 0 0, backward 0 0, update 0 0] [forward 1 0, ...]>`: a list for each
    rank, of kinds with their chunk and micro-batch, and `paired` as on a `pipe.run`.
  }];
  let parameters = (ins StringRefParameter<>:$name, ArrayRefParameter<"ScheduledRun">:$runs);
  let hasCustomAssemblyFormat = 1;
}

def Pipe_DeviceAttr : Pipe_Struct<"Device", "device"> {
  let summary = "A rank's device, and the most that the rank may take of its memory";
  let parameters = (ins "::mlir::StringAttr":$name, "int64_t":$memory_bytes);
}

def Pipe_LinkAttr : Pipe_Struct<"Link", "link"> {
  let summary = "What joins two ranks that exchange tensors";
  let parameters = (ins "int":$source, "int":$target, "::mlir::FloatAttr":$latency_us,
                        "::mlir::FloatAttr":$bytes_per_us);
}

def Pipe_PredictionAttr : Pipe_Struct<"Prediction", "prediction"> {
  let summary = "How long a step should take";
  let description = [{
    `bottleneck_us` is the slowest rank's time for a micro-batch, which no cuts can bring below
    `lower_bound_us`. `collective_us` is, by rank, what the backward pass does not hide of those.
  }];
  let parameters = (ins "::mlir::FloatAttr":$step_us, "::mlir::FloatAttr":$bottleneck_us,
                        "::mlir::FloatAttr":$lower_bound_us,
                        "::mlir::DenseF64ArrayAttr":$collective_us);
}

def Pipe_CandidateAttr : Pipe_Struct<"Candidate", "candidate"> {
  let summary = "A plan that the search tried. It has a `step_us` if it fits";
  let parameters = (ins "::mlir::StringAttr":$schedule, EnumParameter<Pipe_Recompute>:$recompute,
                        "int64_t":$micro_batch_size, OptionalParameter<"::mlir::FloatAttr">:$step_us);
}

def Pipe_SearchAttr : Pipe_Struct<"Search", "search"> {
  let summary = "How the plan was found, for reports. No pass reads it";
  let description = [{
    `reasons` are sentences. `kernel_chunks` and `recomputed` are the planner's own numbers for its
    cuts and for the values that it recomputes, by which `--from-plan` brings a plan back exactly.
  }];
  let parameters = (ins "::mlir::ArrayAttr":$candidates, "::mlir::ArrayAttr":$reasons,
                        "::mlir::DenseI32ArrayAttr":$kernel_chunks,
                        "::mlir::DenseI64ArrayAttr":$recomputed);
  let genVerifyDecl = 1;
}

//===------------------------------------------------------------------------------------------===//
// Memory
//===------------------------------------------------------------------------------------------===//

def Pipe_AddressAttr : AttrDef<Pipe_Dialect, "Address"> {
  let mnemonic = "at";
  let summary = "Where a buffer lives: a frame of its rank, and bytes into it";
  let parameters = (ins "int64_t":$frame, "int64_t":$offset);
  let assemblyFormat = "`<` $frame `+` $offset `>`";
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
