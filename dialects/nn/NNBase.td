// The `nn` dialect's types, attributes and interfaces.

#ifndef GPIPE_NN_BASE
#define GPIPE_NN_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def NN_Dialect : Dialect {
  let name = "nn";
  let cppNamespace = "::gpipe::nn";
  let summary = "Tensor primitives with static shapes";
  let description = [{
    A model, its backward pass and its optimizer step, at the shapes of one micro-batch.
    Broadcasts and casts are always explicit, and axes are never negative.

    Every op but the model has a dimension rule, which `--nn-print-dimension-rules` shows.
    `Annotations.h` declares the attributes that start with `nn.`, and any other is an error.
  }];
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
}

def NN_Tensor : StaticShapeTensorOf<[F32, I64, I32, I1]>;
// What memory can hold. Arithmetic is always in 32 bits: see `nn::storageOf`.
def NN_StoredTensor : StaticShapeTensorOf<[F32, BF16, F16, I64, I32, SI8, UI8, I1]>;
def NN_FloatTensor : StaticShapeTensorOf<[F32]>;
def NN_IndexTensor : StaticShapeTensorOf<[I64]>;
def NN_BoolTensor : StaticShapeTensorOf<[I1]>;

// Cases are pairs of a C++ name and its spelling in the IR.
class NN_Enum<string name, string summary, list<list<string>> cases>
    : I32EnumAttr<name, summary, !foreach(i, !range(cases),
                                          I32EnumAttrCase<cases[i][0], i, cases[i][1]>)> {
  let cppNamespace = "::gpipe::nn";
}

def NN_UnaryKind : NN_Enum<"UnaryKind", "function of one element", [
  ["Copy", "copy"], ["Neg", "neg"], ["Abs", "abs"], ["Relu", "relu"], ["Exp", "exp"],
  ["Log", "log"], ["Sqrt", "sqrt"], ["Tanh", "tanh"], ["Erf", "erf"], ["Sigmoid", "sigmoid"],
  ["Sin", "sin"], ["Cos", "cos"], ["Floor", "floor"], ["Ceil", "ceil"], ["Round", "round"]]>;

def NN_BinaryKind : NN_Enum<"BinaryKind", "function of two elements", [
  ["Add", "add"], ["Sub", "sub"], ["Mul", "mul"], ["Div", "div"], ["Pow", "pow"],
  ["Rem", "rem"], ["Max", "max"], ["Min", "min"], ["And", "and"], ["Or", "or"], ["Xor", "xor"]]>;

def NN_Predicate : NN_Enum<"Predicate", "comparison", [
  ["Eq", "eq"], ["Ne", "ne"], ["Lt", "lt"], ["Le", "le"], ["Gt", "gt"], ["Ge", "ge"]]>;

def NN_Reduction : NN_Enum<"Reduction", "way to combine elements", [
  ["Sum", "sum"], ["Max", "max"], ["Min", "min"]]>;

def NN_Activation : NN_Enum<"Activation", "function that a GEMM can end in", [
  ["None", "none"], ["Gelu", "gelu"]]>;

def NN_WeightRole : NN_Enum<"WeightRole", "role of a stored tensor", [
  ["Frozen", "frozen"], ["Trained", "trained"], ["OptimizerState", "optimizer_state"],
  ["Rounded", "rounded"], ["Cache", "cache"]]>;

def NN_InputSource : NN_Enum<"InputSource", "where the runtime finds an input", [
  ["Data", "data"], ["SampleWeights", "sample_weights"], ["Hyperparameter", "hyperparameter"],
  ["WholeBatch", "whole_batch"], ["Packing", "packing"]]>;

def NN_Fallback : NN_Enum<"Fallback", "what stands in for an input that the data lacks", [
  ["Ones", "ones"], ["Positions", "positions"], ["Tokens", "tokens"]]> {
  let genSpecializedAttr = 0;
}
def NN_FallbackAttr : EnumAttr<NN_Dialect, NN_Fallback, "fallback"> {
  let assemblyFormat = "`<` $value `>`";
}

def NN_Phase : NN_Enum<"Phase", "part of a training step", [
  ["Forward", "forward"], ["InputGradient", "input_gradient"],
  ["WeightGradient", "weight_gradient"], ["Update", "update"]]>;

// These three are as in the runtime's `program.h`.
def NN_Group : NN_Enum<"Group", "set of a stage's ranks", [
  ["Self", "self"], ["Data", "data"], ["Tensor", "tensor"], ["Context", "context"],
  ["Stage", "stage"], ["Expert", "expert"], ["ExpertData", "expert_data"],
  ["ExpertStage", "expert_stage"]]>;

def NN_CollectiveKind : NN_Enum<"CollectiveKind", "way for ranks to combine tensors", [
  ["AllReduce", "all_reduce"], ["ReduceScatter", "reduce_scatter"], ["AllGather", "all_gather"],
  ["AllToAll", "all_to_all"], ["ToNext", "to_next"], ["ToPrevious", "to_previous"],
  ["TakePart", "take_part"], ["PadPart", "pad_part"]]>;

def NN_Joins : NN_Enum<"Joins", "tensor whose parts are consecutive live rows", [
  ["None", "none"], ["Input", "input"], ["Result", "result"]]>;

def NN_WindowAttr : AttrDef<NN_Dialect, "Window"> {
  let mnemonic = "window";
  let summary = "A window that slides over the spatial axes";
  let description = [{
    Output position `o` reads input position `o * stride + k * dilation - padding` for each `k`
    below `size`. Positions outside the input are skipped.
  }];
  let parameters = (ins ArrayRefParameter<"int64_t">:$size, ArrayRefParameter<"int64_t">:$strides,
                        ArrayRefParameter<"int64_t">:$dilations,
                        ArrayRefParameter<"int64_t">:$padding);
  let assemblyFormat = [{
    `<` `size` `[` $size `]` `strides` `[` $strides `]` `dilations` `[` $dilations `]`
    `padding` `[` $padding `]` `>`
  }];
}

def NN_GradientOfAttr : AttrDef<NN_Dialect, "GradientOf"> {
  let mnemonic = "gradient_of";
  let summary = "Marks the gradient accumulator of one use of a trained weight";
  let parameters = (ins "::mlir::StringAttr":$weight, "int64_t":$use);
  let assemblyFormat = "`<` $weight `,` $use `>`";
}

// An attribute that is written as `<name = value, ...>`. What has no default must be given.
class NN_Struct<string name, string spelling> : AttrDef<NN_Dialect, name> {
  let mnemonic = spelling;
  let assemblyFormat = "`<` struct(params) `>`";
}
class NN_Int<string default> : DefaultValuedParameter<"int64_t", default>;
def NN_Flag : DefaultValuedParameter<"bool", "false">;

def NN_DropoutAttr : NN_Struct<"Dropout", "dropout"> {
  let summary = "Dropout on the weights of attention, as `gpipe_dropout` describes it";
  let parameters = (ins "int64_t":$matrices, "int64_t":$stream, "int64_t":$threshold,
                        "::mlir::FloatAttr":$scale);
}

def NN_ScoresAttr : NN_Struct<"Scores", "scores"> {
  let summary = "What attention does to its scores, as `gpipe_attention` describes it";
  let description = [{
    There are `queries` by `keys` for each head of `samples`, whether or not those are packed.
    A `relative` bias has one row, with an entry for each distance from the last query to the first key on.
  }];
  let parameters = (ins "int64_t":$samples, "int64_t":$queries, "int64_t":$keys,
                        "::mlir::FloatAttr":$scale, "int64_t":$behind, "int64_t":$ahead,
                        OptionalParameter<"::mlir::FloatAttr">:$cap, NN_Flag:$safe, NN_Flag:$leaks,
                        NN_Int<"0">:$fills, NN_Flag:$relative,
                        OptionalParameter<"DropoutAttr">:$dropout);
}

def NN_LoopAttr : NN_Struct<"Loop", "loop"> {
  let summary = "A loop that takes `chunk` of `length` rows at each step";
  let description = [{
    Its body is the ops between those that enter it, `step` and `carry`, and those that leave it:
    `stack`, `advance` and `total`. So a pass that treats each op alone needs to know nothing of loops.
    With an `extent`, it stops at the end of the live rows. With `experts`, a step takes rows from all
    ranks of the expert group, as `gpipe_loop` describes it.
  }];
  let parameters = (ins "int64_t":$number, "int64_t":$length, NN_Int<"1">:$chunk, NN_Flag:$reverse,
                        NN_Int<"0">:$extent, NN_Int<"0">:$experts);
}

def NN_TermKind : NN_Enum<"TermKind", "operation of a formula", [
  ["Table", "table"], ["Position", "position"], ["Read", "read"], ["Add", "add"], ["Sub", "sub"],
  ["Mul", "mul"], ["Max", "max"], ["Min", "min"], ["Eq", "eq"], ["Ne", "ne"], ["Lt", "lt"],
  ["Le", "le"], ["Select", "select"], ["Float", "float"], ["SumAll", "sum_all"],
  ["MaxAll", "max_all"], ["MinAll", "min_all"]]>;

def NN_FormulaAttr : NN_Struct<"Formula", "formula"> {
  let summary = "A function of one sample's data and of a position, as `gpipe_term` describes it";
  let description = "`operands` are formulas. ";
  let parameters = (ins EnumParameter<NN_TermKind>:$kind, NN_Int<"1">:$length,
                        OptionalParameter<"::mlir::ArrayAttr">:$operands,
                        OptionalParameter<"::mlir::StringAttr">:$input, NN_Int<"0">:$offset,
                        NN_Int<"0">:$stride, OptionalParameter<"::mlir::DenseF64ArrayAttr">:$table);
}

def NN_PositionsAttr : NN_Struct<"Positions", "positions"> {
  let summary = "A formula, over a sample's first `length` positions";
  let parameters = (ins "int64_t":$length, NN_FormulaAttr:$formula);
}

def NN_KeysAttr : NN_Struct<"Keys", "keys"> {
  let summary = "Attention whose keys are packed, as `gpipe_keys` describes it";
  let parameters = (ins NN_PositionsAttr:$mask, NN_Flag:$attends_itself, NN_Flag:$causal,
                        NN_Flag:$is_local, NN_Flag:$leaks);
}

def NN_PackingAttr : NN_Struct<"Packing", "packing"> {
  let summary = "Which positions a micro-batch computes, as `gpipe_packing` describes it";
  let description = "`needs` are `#nn.positions`, and `keys` are `#nn.keys`.";
  let parameters = (ins "int64_t":$length, "int64_t":$capacity, NN_Int<"0">:$before,
                        NN_Int<"0">:$after, NN_Int<"0">:$margin, NN_Flag:$exact, NN_Flag:$from_start,
                        NN_Flag:$has_steps, NN_Int<"1">:$ranks, "::mlir::ArrayAttr":$needs,
                        "::mlir::ArrayAttr":$keys);
}

def NN_GenerationAttr : NN_Struct<"Generation", "generation"> {
  let summary = "The requests that a step of generation serves, as `gpipe_generation` describes them";
  let parameters = (ins "int64_t":$length, "int64_t":$slots, "int64_t":$pages,
                        "::mlir::StringAttr":$prompt);
}

def NN_ShareAttr : NN_Struct<"Share", "share"> {
  let summary = "A rank's part of a stored tensor, as `gpipe_share` describes it";
  let parameters = (ins "int64_t":$unit, "int64_t":$size, "int64_t":$count, NN_Int<"0">:$first,
                        EnumParameter<NN_Group>:$group, NN_Int<"1">:$ranks);
}

def NN_HoldingAttr : NN_Struct<"Holding", "holding"> {
  let summary = "The shape of a stored tensor, and the `#nn.share`s that lead to a rank's part";
  let parameters = (ins "::mlir::DenseI64ArrayAttr":$whole, "::mlir::ArrayAttr":$shares);
}

def NN_PartAttr : NN_Struct<"Part", "part"> {
  let summary = "One of the stored tensors that a weight consists of, with the shape that a rank holds";
  let description = "`permutation` and `holding` are those that it would have as a weight of its own.";
  let parameters = (ins "::mlir::StringAttr":$name, "::mlir::DenseI64ArrayAttr":$shape,
                        OptionalParameter<"::mlir::DenseI64ArrayAttr">:$permutation,
                        OptionalParameter<"HoldingAttr">:$holding);
  let extraClassDeclaration = [{
    ::llvm::ArrayRef<int64_t> getWholeShape() const {
      return getHolding() ? getHolding().getWhole() : getShape();
    }
  }];
}

def NN_EncodingAttr : NN_Struct<"Encoding", "encoding"> {
  let summary = "How a frozen matrix is held in 4 or 8 bits";
  let description = [{
    Each `group` of elements along a row, or if it is `transposed` down a column, shares a scale and
    a zero point, which are stored in the given types. Without zero points, each is half the range.
  }];
  let parameters = (ins "int64_t":$bits, "int64_t":$group, "::mlir::Type":$scales,
                        OptionalParameter<"::mlir::Type">:$zero_points, NN_Flag:$transposed);
}

def NN_CollectiveAttr : NN_Struct<"Collective", "collective"> {
  let summary = "What the `ranks` of a group do together, as `gpipe_collective_call` describes it";
  let parameters = (ins EnumParameter<NN_CollectiveKind>:$kind, EnumParameter<NN_Group>:$group,
                        "int64_t":$ranks,
                        DefaultValuedParameter<"Reduction", "Reduction::Sum">:$reduction,
                        DefaultValuedParameter<"Joins", "Joins::None">:$joins);
}

// Traits.h says what each means.
class NN_Trait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::gpipe::nn::traits";
}
foreach name = ["OnlyDeclaredAttributes", "Source", "View", "Elementwise", "Fusable", "LibraryCall",
                "Contraction", "DependsOnMode"] in
  def NN_ # name : NN_Trait<name>;

def NN_HasDimensionRule : OpInterface<"HasDimensionRule"> {
  let cppNamespace = "::gpipe::nn";
  let description = "An op that says how the axes of its operands and results relate.";
  let methods = [
    InterfaceMethod<"See DimensionRule.h.", "::gpipe::nn::DimensionRule", "getDimensionRule">
  ];
}

def NN_RemapsAxes : OpInterface<"RemapsAxes"> {
  let cppNamespace = "::gpipe::nn";
  let description = [{
    An op whose tensors all have one rank, and may have any. So its axes can be reordered, and
    others added, as long as an op over rows keeps its last.
  }];
  let methods = [
    InterfaceMethod<[{
      Rewrites the attributes that name axes, for tensors whose axis `i` was axis `sources[i]`, or
      is new if that is `kNewAxis`.
    }], "void", "remapAxes", (ins "::llvm::ArrayRef<int64_t>":$sources), "", "return;">
  ];
}

def NN_LoopEdge : OpInterface<"LoopEdge"> {
  let cppNamespace = "::gpipe::nn";
  let description = "An op at which values enter or leave a loop.";
  let methods = [
    InterfaceMethod<"", "::gpipe::nn::LoopAttr", "getLoop">,
    InterfaceMethod<"", "void", "setLoopAttr", (ins "::gpipe::nn::LoopAttr":$loop)>
  ];
}

def NN_Differentiable : OpInterface<"Differentiable"> {
  let cppNamespace = "::gpipe::nn";
  let description = "An op that gradients flow through, from its first result.";
  let methods = [
    InterfaceMethod<[{
      Builds the gradient of float operand number `operand` from `gradient`, the first result's.
      Returns null where it is zero everywhere.
    }], "::mlir::Value", "buildGradient",
    (ins "::gpipe::nn::Builder &":$b, "unsigned":$operand, "::mlir::Value":$gradient)>
  ];
}

#endif // GPIPE_NN_BASE
