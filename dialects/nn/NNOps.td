// The `nn` dialect's ops.

#ifndef GPIPE_NN_OPS
#define GPIPE_NN_OPS

include "nn/NNBase.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

// An op without a rule in DimensionRules.cpp does not link.
class NN_Op<string mnemonic, list<Trait> traits = []>
    : Op<NN_Dialect, mnemonic,
         traits # [NN_OnlyDeclaredAttributes, DeclareOpInterfaceMethods<NN_HasDimensionRule>]>;

// For an op with attributes that name axes.
defvar NN_NamesAxes = DeclareOpInterfaceMethods<NN_RemapsAxes, ["remapAxes"]>;

// A pure function with a gradient rule and a verifier.
class NN_MathOp<string mnemonic, list<Trait> traits = []>
    : NN_Op<mnemonic, traits # [Pure, DeclareOpInterfaceMethods<NN_Differentiable>]> {
  let hasVerifier = 1;
}

//===------------------------------------------------------------------------------------------===//
// The model, and what enters and leaves it
//===------------------------------------------------------------------------------------------===//

def NN_ModelOp : Op<NN_Dialect, "model", [IsolatedFromAbove, NoRegionArguments, NoTerminator,
                                          SingleBlock, Symbol, NN_OnlyDeclaredAttributes]> {
  let summary = "What a program computes for one of its commands: infer, eval, train or generate";
  let description = "`micro_batches` are those of a step over all replicas, which buffers average over.";
  let arguments = (ins SymbolNameAttr:$sym_name,
                       ConfinedAttr<I64Attr, [IntPositive]>:$micro_batch_size,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$micro_batches);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "int64_t":$microBatchSize), [{
    build($_builder, $_state, name, microBatchSize, ::mlir::IntegerAttr());
  }]>];
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $sym_name `micro_batch_size` $micro_batch_size attr-dict-with-keyword $bodyRegion
  }];
}

def NN_ConstantOp : NN_Op<"constant", [NN_Source,
    ConstantLike, Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "A small or uniform tensor, held in the IR";
  let arguments = (ins ElementsAttr:$value);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "attr-dict $value";
  let hasFolder = 1;
}

def NN_IotaOp : NN_Op<"iota", [NN_Source, Pure]> {
  let summary = "The vector 0, 1, 2, ...";
  let results = (outs 1DTensorOf<[I32, I64]>:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def NN_WeightOp : NN_Op<"weight", [NN_Source, Pure]> {
  let summary = "A stored tensor, by name; its contents stay outside the IR";
  let description = [{
    It has the value that it had when the step began. With a `permutation`, the runtime transposes
    the tensor by it on loading, and back on saving. A `rounded` weight is the copy in 16 bits of
    the weight with its name. A 16-bit `--nn-precision` keeps only that copy of a `roundable` one.
    A `cache` is in no file, and belongs to one `cached_attention`. `--nn-fuse` makes a `pipe.global` of it.
  }];
  let arguments = (ins NN_WeightRole:$role, StrAttr:$name,
                       OptionalAttr<DenseI64ArrayAttr>:$permutation, UnitAttr:$roundable);
  let results = (outs NN_StoredTensor:$result);
  let assemblyFormat = "$role $name (`transposed` $permutation^)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def NN_InputOp : NN_Op<"input", [NN_Source, Pure]> {
  let summary = "A tensor that the runtime supplies";
  let description = [{
    * `data` is an array of the user's data. With a `batch_axis`, it is this micro-batch's
      samples; without one, the whole array. With `classes`, the runtime checks that each element
      is a class index below it, or -100.
    * `sample_weights` is 1 for each real sample and 0 for those that pad a short batch.
    * `hyperparameter` is a scalar that holds for one step, such as `learning_rate`.
    * `whole_batch` stacks the data of that name, or without a name the sample weights, of all
      micro-batches of the step and all replicas. `piece_axis` is the `batch_axis` of each.
    * `packing` says where one of the model's packings has put the samples. `Names.h` lists the names.

    | Attribute | Meaning |
    |---|---|
    | `declared` | The element type in files, as in "u1", where it is not the one that is computed in |
    | `fallback` | What stands in for an input that the data may lack |
    | `entries`, `lookup` | Every element is an index into this many entries, which that node looks up |
    | `preset` | A hyperparameter's value if the user gives none |
  }];
  let arguments = (ins NN_InputSource:$source, StrAttr:$name, OptionalAttr<I64Attr>:$batch_axis,
                       OptionalAttr<I64Attr>:$classes,
                       OptionalAttr<I64Attr>:$piece_axis, OptionalAttr<StrAttr>:$declared,
                       OptionalAttr<NN_FallbackAttr>:$fallback, OptionalAttr<I64Attr>:$entries,
                       OptionalAttr<StrAttr>:$lookup, OptionalAttr<F64Attr>:$preset);
  let builders = [OpBuilder<(ins "::mlir::Type":$type, "InputSource":$source,
      "::llvm::StringRef":$name, "::mlir::IntegerAttr":$batchAxis, "::mlir::IntegerAttr":$classes), [{
    build($_builder, $_state, type, source, name, batchAxis, classes, {}, {}, {}, {}, {}, {});
  }]>];
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$source $name attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def NN_OutputOp : NN_Op<"output"> {
  let summary = "A tensor that the runtime collects";
  let description = "`declared` is as for an input.";
  let arguments = (ins StrAttr:$name, NN_Tensor:$value, OptionalAttr<I64Attr>:$batch_axis,
                       OptionalAttr<StrAttr>:$declared);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "::mlir::Value":$value,
                                 "::mlir::IntegerAttr":$batchAxis), [{
    build($_builder, $_state, name, value, batchAxis, ::mlir::StringAttr());
  }]>];
  let assemblyFormat = "$name $value attr-dict `:` type($value)";
  let hasVerifier = 1;
}

//===------------------------------------------------------------------------------------------===//
// Training
//===------------------------------------------------------------------------------------------===//

def NN_AccumulateOp : NN_Op<"accumulate", [NN_Fusable,
    Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "The sum of a value over a step's micro-batches, in their order";
  let description = "Only ops of the update phase may use the result.";
  let arguments = (ins NN_FloatTensor:$input, OptionalAttr<NN_GradientOfAttr>:$gradient_of);
  let builders = [OpBuilder<(ins "::mlir::Value":$input), [{
    build($_builder, $_state, input.getType(), input, GradientOfAttr());
  }]>];
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def NN_DropoutOp : NN_Op<"dropout", [NN_DependsOnMode, AllTypesMatch<["input", "result"]>,
    TypesMatchWith<"mask is a boolean for each element", "input", "mask",
                   "::gpipe::nn::withBooleanElements($_self)">]> {
  let summary = "In training, zeroes a random `ratio` of the elements and scales up the rest";
  let description = [{
    A sample's mask follows from its place in the whole batch, so the op must know where the samples
    are: element `i` belongs to sample `i / sample_stride % micro_batch_size`. A `seeded` dropout's
    author expects one particular mask. Two dropouts of one value differ, so the op is not pure.
  }];
  let arguments = (ins NN_FloatTensor:$input, F64Attr:$ratio, UnitAttr:$seeded,
                       OptionalAttr<I64Attr>:$sample_stride);
  let results = (outs Res<NN_FloatTensor, "", [MemAlloc]>:$result, NN_BoolTensor:$mask);
  let assemblyFormat = "$input `ratio` $ratio attr-dict `:` type($input)";
  let hasVerifier = 1;
}

def NN_NoiseOp : NN_Op<"noise", [NN_DependsOnMode, AllTypesMatch<["input", "result"]>]> {
  let summary = "Uniform random numbers from 0 up to 1, in every mode";
  let description = [{
    `input` only shows where the samples are, and `sample_stride` is as for `dropout`. Noise without
    samples is the same for a whole step.
  }];
  let arguments = (ins NN_FloatTensor:$input, OptionalAttr<I64Attr>:$sample_stride);
  let results = (outs Res<NN_FloatTensor, "", [MemAlloc]>:$result);
  let assemblyFormat = "`like` $input attr-dict `:` type($input)";
}

def NN_BatchNormOp : NN_Op<"batch_norm", [NN_DependsOnMode, Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Normalises each channel of axis 1: in training, by the micro-batch's statistics";
  let description = [{
    `running` is empty, or the running mean and variance, whose `next` values are the further
    results. A third operand there is a scalar that takes the place of `momentum`. `sample_stride`
    is as for `dropout`, and tells padding from real samples.
  }];
  let arguments = (ins NN_FloatTensor:$input, Variadic<NN_FloatTensor>:$running, F32Attr:$epsilon,
                       F32Attr:$momentum, OptionalAttr<I64Attr>:$sample_stride);
  let results = (outs NN_FloatTensor:$result, Variadic<NN_FloatTensor>:$next);
  let assemblyFormat = [{
    $input (`running` $running^)? attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def NN_DetachOp : NN_Op<"detach", [Pure, SameOperandsAndResultType,
                                   DeclareOpInterfaceMethods<NN_Differentiable>]> {
  let summary = "A value that gets no gradient";
  let description = "With a `proxy`, the gradient goes to that, as in a straight-through estimator.";
  let arguments = (ins NN_FloatTensor:$value, Optional<NN_FloatTensor>:$proxy);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "$value (`through` $proxy^)? attr-dict `:` type($result)";
  let hasFolder = 1;
}

def NN_IncomingGradientOp : NN_Op<"incoming_gradient", [Pure, SameOperandsAndResultType]> {
  let summary = "Stands for the gradient of a value of `custom_gradient`, in that op's formulas";
  let arguments = (ins NN_FloatTensor:$value);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "$value attr-dict `:` type($result)";
}

def NN_CustomGradientOp : NN_Op<"custom_gradient", [Pure, AttrSizedOperandSegments]> {
  let summary = "Values with a backward pass of their own";
  let description = [{
    The results are the `values`. Each of `inputs` gets the gradient at its place in `gradients`.
    Those are computed from `seeds`, an `incoming_gradient` for each value, by ordinary ops, which
    `--nn-autodiff` moves to the backward pass.
  }];
  let arguments = (ins Variadic<NN_FloatTensor>:$values, Variadic<NN_FloatTensor>:$seeds,
                       Variadic<NN_FloatTensor>:$inputs, Variadic<NN_FloatTensor>:$gradients);
  let results = (outs Variadic<NN_FloatTensor>:$results);
  let assemblyFormat = [{
    `(` $values `)` `seeds` `(` $seeds `)` `gives` `(` $inputs `)` `=` `(` $gradients `)` attr-dict
    `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    /// The ops that lead from the seeds to the gradients, in order, without the seeds' own.
    ::llvm::SmallVector<::mlir::Operation *> getFormulas();
    /// Whether the gradients are linear in the seeds, so that their scale does not matter.
    bool isLinear();
  }];
  let hasVerifier = 1;
}

def NN_DescendOp : NN_Op<"descend", [AllTypesMatch<["weight", "gradient"]>]> {
  let summary = "An optimizer step whose formula is not chosen yet";
  let arguments = (ins NN_FloatTensor:$weight, NN_FloatTensor:$gradient);
  let assemblyFormat = "$weight `along` $gradient attr-dict `:` type($weight)";
  let hasVerifier = 1;
}

def NN_AssignOp : NN_Op<"assign", [NN_Fusable,
    SameVariadicOperandSize, SameTypeOperands]> {
  let summary = "Gives stored tensors their values for the next step, all at once";
  let arguments = (ins Variadic<NN_Tensor>:$weights, Variadic<NN_Tensor>:$values);
  let assemblyFormat = "`(` $weights `)` `=` `(` $values `)` attr-dict `:` type(operands)";
  let hasVerifier = 1;
}

//===------------------------------------------------------------------------------------------===//
// Elementwise
//===------------------------------------------------------------------------------------------===//

let hasFolder = 1 in {

def NN_UnaryOp : NN_MathOp<"unary", [NN_Elementwise, NN_Fusable, NN_RemapsAxes,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "Applies a function to each element";
  let description = "`round` goes to the even neighbour. `copy` makes a view contiguous.";
  let arguments = (ins NN_UnaryKind:$kind, NN_Tensor:$input);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$kind $input attr-dict `:` type($result)";
}

def NN_BinaryOp : NN_MathOp<"binary", [NN_Elementwise, NN_Fusable, NN_RemapsAxes,
    AllTypesMatch<["lhs", "rhs", "result"]>]> {
  let summary = "Applies a function to each pair of elements";
  let description = [{
    Integers wrap; their division truncates, and gives 0 for a divisor of 0. `max` and `min`
    propagate NaN, and share the gradient equally in a tie, as PyTorch does. `rem` is C's `fmod`.
  }];
  let arguments = (ins NN_BinaryKind:$kind, NN_Tensor:$lhs, NN_Tensor:$rhs);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$kind $lhs `,` $rhs attr-dict `:` type($result)";
}

def NN_CompareOp : NN_Op<"compare", [NN_Elementwise, NN_Fusable, NN_RemapsAxes,
    Pure, SameTypeOperands,
    TypesMatchWith<"result is a boolean for each element", "lhs", "result",
                   "::gpipe::nn::withBooleanElements($_self)">]> {
  let summary = "Compares each pair of elements; with a NaN, only `ne` holds";
  let arguments = (ins NN_Predicate:$predicate, NN_Tensor:$lhs, NN_Tensor:$rhs);
  let results = (outs NN_BoolTensor:$result);
  let assemblyFormat = "$predicate $lhs `,` $rhs attr-dict `:` type($lhs)";
}

def NN_SelectOp : NN_MathOp<"select", [NN_Elementwise, NN_Fusable, NN_RemapsAxes,
    AllTypesMatch<["on_true", "on_false", "result"]>,
    TypesMatchWith<"condition is a boolean for each element", "result", "condition",
                   "::gpipe::nn::withBooleanElements($_self)">]> {
  let summary = "Takes each element from one of two tensors";
  let arguments = (ins NN_BoolTensor:$condition, NN_Tensor:$on_true, NN_Tensor:$on_false);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$condition `,` $on_true `,` $on_false attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def NN_RandomOp : NN_Op<"random", [NN_Elementwise, NN_Fusable, NN_RemapsAxes,
    Pure, SameOperandsAndResultType]> {
  let summary = "A random word for each counter: a hash of it, two keys and the `stream`";
  let arguments = (ins StaticShapeTensorOf<[I32]>:$counter, StaticShapeTensorOf<[I32]>:$first_key,
                       StaticShapeTensorOf<[I32]>:$second_key, I64Attr:$stream);
  let results = (outs StaticShapeTensorOf<[I32]>:$result);
  let assemblyFormat = "$counter `,` $first_key `,` $second_key `stream` $stream attr-dict `:` type($result)";
  let hasFolder = 0;
}

def NN_CastOp : NN_Op<"cast", [NN_Elementwise, NN_Fusable, NN_RemapsAxes,
    Pure, SameOperandsAndResultShape]> {
  let summary = "Changes the element type; floats truncate, and all but zero is true";
  let arguments = (ins NN_Tensor:$input);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
}

//===------------------------------------------------------------------------------------------===//
// Moving elements. The first four are views: they become strides, and copy nothing.
//===------------------------------------------------------------------------------------------===//

class NN_RearrangeOp<string mnemonic, list<Trait> traits, dag attributes = (ins), string format = "">
    : NN_MathOp<mnemonic, traits # [SameOperandsAndResultElementType]> {
  let arguments = !con((ins NN_Tensor:$input), attributes);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$input " # format # " attr-dict `:` type($input) `->` type($result)";
}

def NN_ReshapeOp : NN_RearrangeOp<"reshape", [NN_View]> {
  let summary = "The same elements, in row-major order, under another shape";
}

def NN_TransposeOp : NN_RearrangeOp<"transpose", [NN_View, NN_NamesAxes],
    (ins DenseI64ArrayAttr:$permutation),
                                    "$permutation"> {
  let summary = "Result axis `i` is input axis `permutation[i]`";
}

def NN_BroadcastOp : NN_RearrangeOp<"broadcast", [NN_View, NN_RemapsAxes]> {
  let summary = "Repeats axes of size 1; the rank stays the same";
}

def NN_SliceOp : NN_RearrangeOp<"slice", [NN_View, NN_NamesAxes],
    (ins DenseI64ArrayAttr:$starts, DenseI64ArrayAttr:$steps),
                                "`starts` $starts `steps` $steps"> {
  let summary = "Result position `i` is input position `start + i * step`, on each axis";
}

def NN_PadOp : NN_RearrangeOp<"pad", [NN_Fusable, NN_NamesAxes],
    (ins DenseI64ArrayAttr:$before), "`before` $before"> {
  let summary = "Surrounds a tensor with zeros";
}

def NN_ConcatOp : NN_MathOp<"concat", [NN_NamesAxes,
    SameOperandsAndResultElementType]> {
  let summary = "Joins tensors along an axis";
  let arguments = (ins Variadic<NN_Tensor>:$inputs, I64Attr:$axis);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$inputs `axis` $axis attr-dict `:` type($inputs) `->` type($result)";
}

def NN_GatherOp : NN_MathOp<"gather", [NN_LibraryCall,
    AllElementTypesMatch<["table", "result"]>]> {
  let summary = "Replaces an axis of `table` by the entries that `indices` names";
  let description = "Negative indices count from the end. One out of range is an error at run time.";
  let arguments = (ins NN_Tensor:$table, NN_IndexTensor:$indices, I64Attr:$axis);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = [{
    $table `[` $indices `]` `axis` $axis attr-dict `:` type(operands) `->` type($result)
  }];
}

def NN_ReduceOp : NN_MathOp<"reduce", [NN_Fusable, NN_RemapsAxes,
    SameOperandsAndResultElementType]> {
  let summary = "Combines elements along each axis that has size 1 in the result";
  let description = "Tied extremes share the gradient equally, as in PyTorch's `amax`.";
  let arguments = (ins NN_Reduction:$kind, NN_Tensor:$input);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$kind $input attr-dict `:` type($input) `->` type($result)";
}

} // hasFolder

def NN_PartialSumsOp : NN_Op<"partial_sums", [NN_Fusable, Pure]> {
  let summary = "Deals the rows of a matrix to the rows of the result in turn, and adds them up there";
  let description = "It is formed after autodiff, as the first step of a sum of columns.";
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input);
  let results = (outs StaticShapeTensorOf<[F32]>:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let hasVerifier = 1;
}

def NN_FlatIndexOp : NN_Op<"flat_index", [Pure, SameOperandsAndResultType]> {
  let summary = "The row-major index of a point, from a coordinate for each axis of `shape`";
  let description = [{
    Negative coordinates count from the end, and a point outside gets an index outside. The importer
    expands it, once it has proved which lookups keep the samples apart.
  }];
  let arguments = (ins Variadic<NN_IndexTensor>:$coordinates, DenseI64ArrayAttr:$shape);
  let results = (outs NN_IndexTensor:$result);
  let assemblyFormat = "$coordinates `in` $shape attr-dict `:` type($result)";
}

def NN_ScatterAddOp : NN_MathOp<"scatter_add", [NN_LibraryCall]> {
  let summary = "The adjoint of `gather`: adds entries into zeros, in the order of `indices`";
  let arguments = (ins NN_FloatTensor:$updates, NN_IndexTensor:$indices, I64Attr:$axis);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = [{
    $updates `at` $indices `axis` $axis attr-dict `:` type(operands) `->` type($result)
  }];
}

//===------------------------------------------------------------------------------------------===//
// Library calls. Images are [batch, space..., channels]; filters [outputs, space..., inputs].
//===------------------------------------------------------------------------------------------===//

def NN_MatmulOp : NN_MathOp<"matmul", [NN_LibraryCall, NN_Contraction,
    SameOperandsAndResultElementType]> {
  let summary = "Multiplies the matrices in the last two axes; the other axes must be equal";
  let description = "Integers must be bytes: unsigned ones on the left, and signed ones on the right.";
  let arguments = (ins StaticShapeTensorOf<[F32, I32]>:$lhs, StaticShapeTensorOf<[F32, I32]>:$rhs);
  let results = (outs StaticShapeTensorOf<[F32, I32]>:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type(operands) `->` type($result)";
}

def NN_LinearOp : NN_Op<"linear", [NN_LibraryCall,
    NN_Contraction, Pure]> {
  let summary = "A `matmul`, plus a bias for each column, through an activation";
  let description = "It is formed after autodiff. `gelu` is the approximation by tanh.";
  let arguments = (ins NN_FloatTensor:$lhs, NN_FloatTensor:$rhs, Optional<NN_FloatTensor>:$bias,
                       NN_Activation:$activation);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = [{
    $activation $lhs `,` $rhs (`bias` $bias^)? attr-dict `:` type(operands) `->` type($result)
  }];
  let hasVerifier = 1;
}

def NN_Fp8LinearOp : NN_Op<"fp8_linear", [NN_LibraryCall, NN_Contraction, Pure]> {
  let summary = "A `linear` that scales each matrix by its largest magnitude, and rounds it to 8 bits";
  let description = [{
    Those magnitudes are operands, so that GEMMs share them, and the kernel that writes a matrix can
    find its own. A gradient is rounded to E5M2, and any other matrix to E4M3.
  }];
  let arguments = (ins NN_FloatTensor:$lhs, NN_FloatTensor:$rhs, Optional<NN_FloatTensor>:$bias,
                       0DTensorOf<[F32]>:$lhs_largest, 0DTensorOf<[F32]>:$rhs_largest,
                       NN_Activation:$activation, UnitAttr:$lhs_is_gradient, UnitAttr:$rhs_is_gradient);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = [{
    $activation $lhs `,` $rhs (`bias` $bias^)? `largest` $lhs_largest `,` $rhs_largest attr-dict
    `:` type(operands) `->` type($result)
  }];
  let hasVerifier = 1;
}

def NN_RoutedMatmulOp : NN_MathOp<"routed_matmul", [NN_LibraryCall, NN_Contraction]> {
  let summary = "Multiplies each row by the one of a stack of matrices that its expert names";
  let description = [{
    A row whose expert is out of range gives zeros, and costs nothing. The call groups the rows itself,
    so to all passes they are independent, as those of a `matmul` are.
  }];
  let arguments = (ins NN_FloatTensor:$lhs, NN_FloatTensor:$rhs, NN_IndexTensor:$experts);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "$lhs `,` $rhs `by` $experts attr-dict `:` type(operands) `->` type($result)";
}

def NN_RoutedOuterOp : NN_MathOp<"routed_outer", [NN_LibraryCall, NN_Contraction]> {
  let summary = "The adjoint of `routed_matmul` in its matrices: each expert's sum of outer products of rows";
  let arguments = (ins NN_FloatTensor:$lhs, NN_FloatTensor:$rhs, NN_IndexTensor:$experts);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "$lhs `,` $rhs `by` $experts attr-dict `:` type(operands) `->` type($result)";
}

def NN_QuantizedMatmulOp : NN_Op<"quantized_matmul", [NN_LibraryCall, NN_Contraction, Pure,
    AttrSizedOperandSegments]> {
  let summary = "Multiplies by a matrix of 4 or 8 bits, or if `transposed` by its transpose";
  let description = [{
    It is formed after autodiff. `codes` are bytes, in each of which the lower bits come first.
    `scales` and `zero_points` have an element for each group along the rows, as in `#nn.encoding`.
    With `experts`, it is a `routed_matmul`, and the matrices lie one below another.
  }];
  let arguments = (ins NN_FloatTensor:$lhs, StaticShapeTensorOf<[I32]>:$codes, NN_FloatTensor:$scales,
                       Optional<NN_FloatTensor>:$zero_points, Optional<NN_IndexTensor>:$experts,
                       I64Attr:$bits, UnitAttr:$transposed);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = [{
    $lhs `,` (`transposed` $transposed^)? $codes `bits` $bits `scales` $scales
    (`zero_points` $zero_points^)? (`by` $experts^)? attr-dict `:` type(operands) `->` type($result)
  }];
  let extraClassDeclaration = [{
    /// The elements in a row of the matrix.
    int64_t getRowLength() {
      return getCodes().getType().getShape().back() * 8 / getBitsAttr().getInt();
    }
    /// The rows of one matrix, as it is held.
    int64_t getMatrixRows() {
      return (getTransposed() ? getType() : getLhs().getType()).getShape().back();
    }
  }];
  let hasVerifier = 1;
}

defvar NN_AttentionInputs = (ins NN_FloatTensor:$query, NN_FloatTensor:$key, NN_FloatTensor:$value,
    Optional<NN_FloatTensor>:$bias, Optional<NN_FloatTensor>:$mask, Optional<NN_IndexTensor>:$segments,
    Optional<StaticShapeTensorOf<[I32]>>:$dropout_keys,
    Optional<StaticShapeTensorOf<[I32]>>:$query_spans, Optional<StaticShapeTensorOf<[I32]>>:$key_spans);
defvar NN_AttentionFormat = [{
  $query `,` $key `,` $value (`bias` $bias^)? (`mask` $mask^)? (`segments` $segments^)?
  (`dropout` $dropout_keys^)? (`query_spans` $query_spans^)? (`key_spans` $key_spans^)?
}];

def NN_AttentionOp : NN_MathOp<"attention", [NN_LibraryCall, NN_Contraction, AttrSizedOperandSegments]> {
  let summary = "softmax(scale * query key' + bias + mask) value, without keeping the scores";
  let description = [{
    Tensors are [samples, positions, heads, depth], the bias is [samples, queries, heads, keys], the
    mask [samples, 2, heads, keys], and the segments [samples, queries + keys]. Neighbouring query
    heads may share one head of keys and values. With spans, queries or keys are packed into one
    sample. The mask has no gradient. `statistics` is for the gradient rule alone.
  }];
  let arguments = !con(NN_AttentionInputs, (ins NN_ScoresAttr:$scores));
  let results = (outs NN_FloatTensor:$result, NN_FloatTensor:$statistics);
  let assemblyFormat = NN_AttentionFormat # "$scores attr-dict `:` functional-type(operands, results)";
}

def NN_AttentionGradOp : NN_Op<"attention_grad", [NN_LibraryCall, NN_Contraction,
    Pure, AttrSizedOperandSegments, AllTypesMatch<["query", "query_gradient"]>,
    AllTypesMatch<["key", "key_gradient"]>, AllTypesMatch<["value", "value_gradient"]>,
    AllTypesMatch<["output", "gradient"]>]> {
  let summary = "The gradients of `attention`'s query, key and value, and perhaps of its bias";
  let arguments = !con(NN_AttentionInputs,
                       (ins NN_FloatTensor:$output, NN_FloatTensor:$statistics,
                            NN_FloatTensor:$gradient, NN_ScoresAttr:$scores));
  let results = (outs NN_FloatTensor:$query_gradient, NN_FloatTensor:$key_gradient,
                      NN_FloatTensor:$value_gradient, Optional<NN_FloatTensor>:$bias_gradient);
  let assemblyFormat = NN_AttentionFormat # [{
    `gave` $output `,` $statistics `with` $gradient $scores attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def NN_CachedAttentionOp : NN_Op<"cached_attention", [NN_LibraryCall, NN_Contraction, Pure,
    AttrSizedOperandSegments]> {
  let summary = "Attention of rows from many requests, each to the keys that its request has had";
  let description = [{
    Queries, keys and values are [1, rows, heads, depth], and the mask is [1, rows of keys, heads, 1].
    `slots` and `positions` say whose each row is. The rows of keys, values and the mask join the
    cache first, in the `pages` of their slot. With `cross`, they are all the keys of the one slot that
    `pages` names. The bias and the segments are those of `attention` for one sample.

    The cache follows from the shapes and the storage that a rank ends up with, so `--nn-add-caches`
    adds it last.
  }];
  let arguments = (ins NN_FloatTensor:$query, NN_FloatTensor:$key, NN_FloatTensor:$value,
                       Optional<NN_FloatTensor>:$bias, Optional<NN_FloatTensor>:$mask,
                       Optional<NN_IndexTensor>:$segments, NN_IndexTensor:$slots,
                       NN_IndexTensor:$positions, StaticShapeTensorOf<[I32]>:$pages,
                       Optional<StaticShapeTensorOf<[UI8]>>:$cache, NN_ScoresAttr:$scores,
                       UnitAttr:$cross);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = [{
    (`cross` $cross^)? $query `,` $key `,` $value (`bias` $bias^)? (`mask` $mask^)?
    (`segments` $segments^)? `at` $slots `,` $positions `pages` $pages (`cache` $cache^)? $scores
    attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def NN_SampleOp : NN_Op<"sample", [NN_LibraryCall, Pure]> {
  let summary = "A token from each row of logits, as the words of that row's `Draw` ask";
  let arguments = (ins NN_FloatTensor:$logits, StaticShapeTensorOf<[I32]>:$draws);
  let results = (outs NN_IndexTensor:$result);
  let assemblyFormat = "$logits `,` $draws attr-dict `:` type(operands) `->` type($result)";
  let hasVerifier = 1;
}

def NN_SortOp : NN_Op<"sort", [NN_LibraryCall, NN_RemapsAxes, Pure]> {
  let summary = "The positions of the smallest elements of each row, or the largest, in order";
  let description = "The result's shape says how many. NaN is the largest, and of equals the earlier comes first.";
  let arguments = (ins StaticShapeTensorOf<[F32, I32, I64]>:$input, UnitAttr:$descending);
  let results = (outs NN_IndexTensor:$result);
  let assemblyFormat = "(`descending` $descending^)? $input attr-dict `:` type($input) `->` type($result)";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def NN_ScanOp : NN_MathOp<"scan", [NN_LibraryCall, NN_RemapsAxes, AllTypesMatch<["input", "result"]>]> {
  let summary = "The running sums of each row";
  let arguments = (ins StaticShapeTensorOf<[F32, I32, I64]>:$input);
  let results = (outs StaticShapeTensorOf<[F32, I32, I64]>:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def NN_SuppressOp : NN_Op<"suppress", [NN_LibraryCall, Pure, AllTypesMatch<["candidates", "result"]>]> {
  let summary = "Greedy non-maximum suppression within each row, as `gpipe_row_pass` describes it";
  let arguments = (ins NN_FloatTensor:$boxes, NN_BoolTensor:$candidates, F32Attr:$threshold, I64Attr:$most);
  let results = (outs NN_BoolTensor:$result);
  let assemblyFormat = "$boxes `,` $candidates attr-dict `:` type($boxes) `,` type($candidates)";
  let hasVerifier = 1;
}

// The three convolution ops each compute one of input, filter and output from the other two.
class NN_ConvolutionOp<string mnemonic, dag operands>
    : NN_MathOp<mnemonic, [NN_LibraryCall, NN_Contraction]> {
  let arguments = !con(operands, (ins NN_WindowAttr:$window, I64Attr:$groups));
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = [{
    operands $window `groups` $groups attr-dict `:` type(operands) `->` type($result)
  }];
}

def NN_ConvOp : NN_ConvolutionOp<"conv", (ins NN_FloatTensor:$input, NN_FloatTensor:$filter)> {
  let summary = "Cross-correlation, padded equally at both ends";
}

def NN_ConvReluOp : NN_Op<"conv_relu", [NN_LibraryCall, NN_Contraction, Pure]> {
  let summary = "A `conv` of one group, plus a bias for each channel, through a ReLU";
  let description = "It is formed after autodiff.";
  let arguments = (ins NN_FloatTensor:$input, NN_FloatTensor:$filter, NN_FloatTensor:$bias,
                       NN_WindowAttr:$window);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "operands $window attr-dict `:` type(operands) `->` type($result)";
  let extraClassDeclaration = "static int64_t getGroups() { return 1; }";
  let hasVerifier = 1;
}

def NN_ConvInputGradOp
    : NN_ConvolutionOp<"conv_input_grad", (ins NN_FloatTensor:$output, NN_FloatTensor:$filter)> {
  let summary = "The adjoint of `conv` in its input: a transposed convolution";
}

def NN_ConvFilterGradOp
    : NN_ConvolutionOp<"conv_filter_grad", (ins NN_FloatTensor:$input, NN_FloatTensor:$output)> {
  let summary = "The adjoint of `conv` in its filter";
}

def NN_PoolOp : NN_MathOp<"pool", [NN_LibraryCall]> {
  let summary = "The sum or maximum of each window; the result's shape says how many there are";
  let description = "The first of tied maxima gets the gradient, as in PyTorch.";
  let arguments = (ins NN_Reduction:$kind, NN_FloatTensor:$input, NN_WindowAttr:$window);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "$kind $input $window attr-dict `:` type($input) `->` type($result)";
}

def NN_PoolGradOp : NN_Op<"pool_grad", [NN_LibraryCall,
    Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "The gradient of `pool`'s input";
  let arguments = (ins NN_Reduction:$kind, NN_FloatTensor:$input, NN_FloatTensor:$gradient,
                       NN_WindowAttr:$window);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = [{
    $kind $input `,` $gradient $window attr-dict `:` type($input) `,` type($gradient)
  }];
  let hasVerifier = 1;
}

def NN_CollectiveOp : NN_MathOp<"collective", [NN_LibraryCall, SameOperandsAndResultElementType]> {
  let summary = "Combines a tensor with those of the other ranks of a group";
  let description = [{
    A kind that gathers, scatters or takes a part has tensors of [outer, ranks, part] and
    [outer, 1, part]. The others keep any shape.

    The loss is the sum of the ranks' losses, so each kind's gradient is its adjoint, and the
    gradient of a value that all ranks have is the sum of theirs. A maximum or minimum has none.
  }];
  let arguments = (ins NN_Tensor:$input, NN_CollectiveAttr:$call);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$input $call attr-dict `:` type($input) `->` type($result)";
}

//===------------------------------------------------------------------------------------------===//
// Composites over the last axis. Their own gradient rules are more stable, and keep less, than
// those of their parts; `--nn-decompose` expands them after autodiff.
//===------------------------------------------------------------------------------------------===//

def NN_SoftmaxOp : NN_MathOp<"softmax", [NN_RemapsAxes,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "Softmax; with `safe`, a row of minus infinity gives zeros instead of NaN";
  let arguments = (ins NN_FloatTensor:$input, UnitAttr:$safe);
  let results = (outs NN_FloatTensor:$result);
  let assemblyFormat = "(`safe` $safe^)? $input attr-dict `:` type($result)";
}

def NN_NormalizeOp : NN_MathOp<"normalize", [NN_RemapsAxes,
    AllTypesMatch<["input", "result"]>]> {
  let summary = "Gives each row mean 0 and variance 1";
  let description = "`scale`, the reciprocal of the deviation, is for the gradient rule alone.";
  let arguments = (ins NN_FloatTensor:$input, F32Attr:$epsilon);
  let results = (outs NN_FloatTensor:$result, NN_FloatTensor:$scale);
  let assemblyFormat = "$input `epsilon` $epsilon attr-dict `:` type($result) `,` type($scale)";
}

def NN_CrossEntropyOp : NN_MathOp<"cross_entropy", [NN_RemapsAxes,
    AllTypesMatch<["loss", "log_sum_exp"]>]> {
  let summary = "Minus the log-probability of each row's label; 0 where the label is negative";
  let description = "`log_sum_exp` is for the gradient rule alone.";
  let arguments = (ins NN_FloatTensor:$logits, NN_IndexTensor:$labels);
  let results = (outs NN_FloatTensor:$loss, NN_FloatTensor:$log_sum_exp);
  let assemblyFormat = "$logits `,` $labels attr-dict `:` type(operands) `->` type($loss)";
}

//===------------------------------------------------------------------------------------------===//
// The edges of loops. `#nn.loop` says how they make one.
//===------------------------------------------------------------------------------------------===//

class NN_LoopOp<string mnemonic, list<Trait> traits> : NN_Op<mnemonic, traits # [NN_LoopEdge]> {
  let arguments = (ins NN_Tensor:$input, NN_LoopAttr:$loop);
  let results = (outs NN_Tensor:$result);
  let assemblyFormat = "$input $loop attr-dict `:` type($input) `->` type($result)";
}

def NN_StepOp : NN_LoopOp<"step", [Pure, SameOperandsAndResultElementType]> {
  let summary = "The present step's rows of the first axis";
  let hasVerifier = 1;
}

def NN_StackOp : NN_LoopOp<"stack", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Joins the values of all steps along the first axis";
  let hasVerifier = 1;
}

def NN_TotalOp : NN_LoopOp<"total", [NN_Fusable, Pure, SameOperandsAndResultType]> {
  let summary = "The sum of a value over the steps, in their order";
}

def NN_CarryOp : NN_LoopOp<"carry", [NN_RemapsAxes, SameOperandsAndResultType]> {
  let summary = "`input` in the first step, and then what its `advance` gave it";
  let description = [{
    A `witness` is never read. It has samples wherever a later step's value has, so that the passes on
    batches see those without going round the loop. `--nn-lower-modes` drops it.
  }];
  let arguments = (ins NN_Tensor:$input, Optional<NN_Tensor>:$witness, NN_LoopAttr:$loop);
  // Two that start alike differ.
  let results = (outs Res<NN_Tensor, "", [MemAlloc]>:$result);
  let assemblyFormat = "$input (`like` $witness^)? $loop attr-dict `:` type($result)";
}

def NN_AdvanceOp : NN_LoopOp<"advance", [NN_RemapsAxes, SameOperandsAndResultType]> {
  let summary = "Gives a `carry` its value for the next step. The result is that of the last";
  let arguments = (ins NN_Tensor:$carry, NN_Tensor:$next, NN_LoopAttr:$loop);
  let assemblyFormat = "$carry `to` $next $loop attr-dict `:` type($result)";
  let hasVerifier = 1;
}

#endif // GPIPE_NN_OPS
