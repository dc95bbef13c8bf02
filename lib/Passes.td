// The compiler's passes, in order. `--gpipe-pipeline` runs those that suit its target, but not the
// last, which is the CPU's own.

#ifndef GPIPE_PASSES
#define GPIPE_PASSES

include "mlir/Pass/PassBase.td"

def RebatchPass : Pass<"nn-rebatch", "mlir::ModuleOp"> {
  let summary = "Gives imported models another number of samples";
  let description = [{
    A model of one sample is mapped over the batch. In a larger one, the batch is followed from the
    inputs by each op's dimension rule, and its axes are resized; that fails where samples mix. The
    importer does this for a file with a fixed batch, so `--gpipe-pipeline` does not.
  }];
  let options = [
    Option<"size", "size", "int64_t", "1", "The samples of a micro-batch">,
    Option<"weights", "weights", "std::string", "",
           "The ONNX file, whose tensors may prove to be the same for each sample">
  ];
}

def PrintDimensionRulesPass : Pass<"nn-print-dimension-rules", "mlir::ModuleOp"> {
  let summary = "Prints how the axes of each op's operands and results relate";
  let description = [{
    A line on standard error reads like einsum: `nn.matmul [a b] [b c] -> [a c] a=2 b=3:contracted c=4`.
    Each letter is a factor, which is independent unless it says otherwise.
  }];
}

def LowerModesPass : Pass<"nn-lower-modes", "mlir::ModuleOp"> {
  let summary = "Expands `nn.dropout` and `nn.batch_norm` into what each model computes";
  let description = [{
    In `@train`, masks are hashed from the samples' keys, statistics are the micro-batch's, and each
    buffer is assigned once a step. Beside `@train`, the other models drop nothing and use the
    running statistics. Without it, batch normalisation is as ONNX defines it. Under
    `nn.callers_loss`, each micro-batch gives its new value for a buffer as an output instead.
  }];
}

def AddAdaptersPass : Pass<"nn-add-adapters", "mlir::ModuleOp"> {
  let summary = "Gives weights low-rank adapters (LoRA), and freezes all else";
  let description = [{
    Every use of a weight `W` sees `W + scale * B A`, where `B` and `A` are new trained weights and
    the scale is a frozen one. A GEMM or a lookup goes through the two factors in turn, so
    nothing of the weight's size is computed. Any other use, such as a convolution, reads the sum.
    Running statistics still change. `--gpipe-pipeline` does not run this pass.
  }];
  let options = [
    ListOption<"weights", "weights", "std::string", "The names of the weights to adapt">,
    ListOption<"keep", "keep", "std::string", "The names of weights that go on training in full">,
    Option<"rank", "rank", "int64_t", "8", "The size of the axis between the factors">,
    Option<"dropout", "dropout", "double", "0", "The share of a GEMM's input that `@train` hides from its adapter">
  ];
}

def RecognizePass : Pass<"nn-recognize", "nn::ModelOp"> {
  let summary = "Finds composite ops that exporters spell out";
  let description = [{
    Turns `where(isnan(softmax(x)), 0, softmax(x))`, PyTorch's attention over rows that may be
    wholly masked, into a safe softmax. That keeps one tensor for the backward pass instead of two,
    and gives such rows a gradient of zero instead of NaN.
  }];
}

def SinkTransposesPass : Pass<"nn-sink-transposes", "nn::ModelOp"> {
  let summary = "Keeps images channels-last from one convolution or pool to the next";
  let description = [{
    Moves the transpose that follows a convolution or pool past elementwise ops, pads and
    concatenations, until it cancels the one before the next. A filter that is only ever read
    transposed is stored that way.
  }];
}

def AttachLossPass : Pass<"nn-attach-loss", "mlir::ModuleOp"> {
  let summary = "Derives the models `@eval` and `@train` from `@infer`";
  let description = [{
    Both output the sum of the loss and the count that it averages over, so that the step divides
    once, however its samples are split. Samples that pad a short batch add to neither.
  }];
  let options = [
    Option<"loss", "loss", "std::string", [{"cross-entropy"}],
           "cross-entropy, causal-lm, mse, bce or output:NAME">,
    ListOption<"keep", "keep", "std::string", "Globs for the outputs that `@train` keeps">];
}

def BoundIndicesPass : Pass<"nn-bound-indices", "nn::ModelOp"> {
  let summary = "Notes on each input of indices, such as tokens, the size of its table";
  let description = [{
    The runtime then finds one that is out of range before the first step, and names its sample. An
    input counts only if all its elements reach a lookup unchanged, so no valid data is refused.
  }];
}

def FoldScalesPass : Pass<"nn-fold-scales", "nn::ModelOp"> {
  let summary = "Moves a scale for each channel into the weights of the GEMM before it";
  let description = [{
    These are batch normalisations with running statistics, and layer scales. The scale's gradient
    then comes from that of the scaled weights, so the backward pass does not keep the GEMM's
    result. That applies to `@train`, where the weights train too. They must be at most half of the result.
  }];
  let options = [Option<"forEpilogues", "for-epilogues", "bool", "false",
                        "Also move any that stands between a convolution and a ReLU">];
}

def MultiplyPatchesPass : Pass<"nn-multiply-patches", "nn::ModelOp"> {
  let summary = "Turns convolutions whose windows tile the image into GEMMs";
  let description = [{
    These are pointwise convolutions, patch embeddings, and transposed convolutions with a stride of
    their size. A GEMM reads its filter in place, and adds to its gradient in place.
  }];
  let options = [Option<"fewChannelsOnly", "few-channels-only", "bool", "false",
                        "Only those on images with too few channels for cuDNN's fast kernels">];
}

def FoldTapsPass : Pass<"nn-fold-taps", "nn::ModelOp"> {
  let summary = "Moves a row of the window of a convolution with few channels into its channels";
  let description = [{
    These are the first layers of networks on images or sound. A window of 7 by 7 over 3 channels
    becomes one of 7 by 1 over 21, padded to 32, which tensor cores can sum.
  }];
}

def RecognizeAttentionPass : Pass<"nn-recognize-attention", "nn::ModelOp"> {
  let summary = "Turns a softmax between two GEMMs into `nn.attention`";
  let description = [{
    Scales, a soft cap and dropout become attributes, and repeated key heads shared ones. Masks are
    taken apart by their structure: into a band of distances, segments, and what depends on the key
    alone. A bias that depends on the distance alone keeps one row. Only what is none of those
    becomes a bias for each query and key.
  }];
}

def SkipPaddingPass : Pass<"nn-skip-padding", "nn::ModelOp"> {
  let summary = "Zeroes the outputs of `@infer` at the positions that the mask hides";
}

def PackPass : Pass<"nn-pack", "nn::ModelOp"> {
  let summary = "Computes only the tokens that a result needs, one after another";
  let description = [{
    A tensor is packed if all its readers provably ignore some of its tokens, by a condition on the
    data. `nn.packings` gets those conditions as formulas, from which the runtime fills the inputs
    that say where each token lies. A GEMM that makes logits gets a packing of the labelled rows.
  }];
  let options = [
    Option<"tensor", "tensor", "int64_t", "1",
           "The ranks of the tensor axis, which may divide the rows">,
    Option<"context", "context", "int64_t", "1", "Those of the context axis">
  ];
}

def DeriveGenerationPass : Pass<"nn-derive-generation", "nn::ModelOp"> {
  let summary = "Turns `@generate`, a causal model of one sample, into a step over many requests";
  let description = [{
    Each row of the step is one position of one request, so prompts and new tokens share a step. Tables
    over the positions are computed or looked up for those rows alone. Attention goes through a cache,
    and only the rows that end a request's tokens go on from the last attention to the logits, which
    are sampled. What does not depend on the tokens stays whole, as an encoder does. Any other op that
    mixes positions is an error.
  }];
  let options = [
    Option<"slots", "slots", "int64_t", "1", "The requests in flight">,
    Option<"rows", "rows", "int64_t", "256", "The rows of a step, unless the slots need more">,
    Option<"cacheTokens", "cache-tokens", "int64_t", "0",
           "The positions that the cache holds, or with 0 those of one request">
  ];
}

def AddCachesPass : Pass<"nn-add-caches", "nn::ModelOp"> {
  let summary = "Gives each `nn.cached_attention` a cache, in the type that its keys are stored in";
}

def SplitVocabularyPass : Pass<"nn-split-vocabulary", "mlir::ModuleOp"> {
  let summary = "Cuts the embedding and the head into a part for each stage";
  let description = [{
    Each part is a weight of its own. A lookup becomes the sum of the parts' lookups, and a
    cross-entropy combines a few numbers a row from each part, so no stage sees all logits.
  }];
  let options = [Option<"stages", "stages", "int64_t", "2", "The number of parts">];
}

def SplitOpsPass : Pass<"nn-split-ops", "mlir::ModuleOp"> {
  let summary = "Turns each model into what one rank of the tensor or the context axis computes";
  let description = [{
    Each value becomes whole on every rank, split among them, or a partial sum. An op's dimension
    rule says how it can be split, a search picks the ways with the least work and traffic, and
    `nn.collective` ops join them. On the tensor axis weights are split too, in one way for all
    models. The context axis comes first.
  }];
  let options = [
    Option<"axis", "axis", "std::string", [{"tensor"}], "tensor or context">,
    Option<"ranks", "ranks", "int64_t", "2", "The ranks of that axis">
  ];
}

def ChunkLossPass : Pass<"nn-chunk-loss", "nn::ModelOp"> {
  let summary = "Makes logits, their loss and their gradient in a loop over chunks of rows";
  let description = "It takes the GEMMs that `--nn-pack` has marked. The loop is in the forward pass.";
}

def JoinThinGemmsPass : Pass<"nn-join-thin-gemms", "nn::ModelOp"> {
  let summary = "Makes one GEMM of thin ones that train and share their input";
  let description = [{
    Such are the first factors of adapters, whose time is that of reading the input. Each micro-batch
    copies their matrices side by side, so it applies to `@train` where that saves bytes.
  }];
  let options = [Option<"intensity", "intensity", "int64_t", "256",
                        "A thin GEMM has fewer products for each element of its input and result">,
                 Option<"leastParts", "least-parts", "int64_t", "8",
                        "The model has at least this many times a joined GEMM's weights and GEMMs">];
}

def AutodiffPass : Pass<"nn-autodiff", "nn::ModelOp"> {
  let summary = "Adds the backward pass to `@train`";
  let description = [{
    Tags each op with its phase and origin, and fixes the order of every sum. Each use of a weight
    gets an accumulator of its own, so that no later choice of stages can change a result. Each
    trained weight that the loss depends on ends in an `nn.descend`, and the others are frozen. The
    gradient of a final cross-entropy is part of the forward pass, where it shares a kernel with the
    loss. No `nn.detach` or `nn.custom_gradient` is left.

    Under `nn.callers_loss`, the gradients of the outputs are inputs. Those of the weights, and of
    inputs with `nn.needs_gradient`, are outputs.
  }];
  let options = [Option<"scaleLoss", "scale-loss", "bool", "false",
                        "Multiply gradients by `loss_scale` until the update">];
}

def EncodeWeightsPass : Pass<"nn-encode-weights", "mlir::ModuleOp"> {
  let summary = "Replaces each weight that has an `nn.encoding` by its codes, scales and zero points";
  let description = [{
    A GEMM becomes an `nn.quantized_matmul`, and a lookup takes the rows of each. For any other
    reader a kernel computes the floats.
  }];
}

def StoreBytesPass : Pass<"nn-store-bytes", "nn::ModelOp"> {
  let summary = "Stores the operands of integer GEMMs as bytes";
  let description = "Stored bytes stay so for kernels and lookups, and are widened for other readers.";
}

def FormEpiloguesPass : Pass<"nn-form-epilogues", "nn::ModelOp"> {
  let summary = "Moves a bias and an activation into the GEMM or the convolution before them";
  let description = [{
    A value that the backward pass reads stays a value, so it ends the epilogue. A ReLU stays
    apart from a GEMM, since cuBLASLt's turns NaN into 0.
  }];
}

def JoinWeightsPass : Pass<"nn-join-weights", "mlir::ModuleOp"> {
  let summary = "Makes one GEMM of those that share their input, where nothing trains";
  let description = [{
    Such are queries, keys and values, and a gate with its neighbour. Their matrices become one weight
    with `nn.parts`, which are loaded side by side, so nothing is copied. Biases, and the codes and
    scales of low-bit matrices, are joined in the same way.
  }];
  let options = [Option<"leastParts", "least-parts", "int64_t", "8",
                        "The model has at least this many times a joined GEMM's weights and GEMMs">];
}

def RecomputeElementwisePass : Pass<"nn-recompute-elementwise", "nn::ModelOp"> {
  let summary = "Keeps one tensor for the backward pass of an activation, not each step of it";
  let description = [{
    Where the backward pass reads a value that is an elementwise function of a single large tensor,
    it computes the value again. The extra arithmetic fuses into the kernel that needs it.
  }];
}

def SpreadExpertsPass : Pass<"nn-spread-experts", "nn::ModelOp"> {
  let summary = "Leaves each rank of the expert group its share of the experts, and sends rows there";
  let description = [{
    The routed GEMMs of a layer, and the ops between them, become a loop over the rounds of an
    exchange, and those of its backward pass another. A rank then needs room for one round, however the
    tokens are routed. The second loop computes again what it needs of the first.
  }];
  let options = [Option<"ranks", "ranks", "int64_t", "2", "The size of the expert axis">];
}

def ShardWeightsPass : Pass<"nn-shard-weights", "mlir::ModuleOp"> {
  let summary = "Leaves each rank of the data group one shard of each matrix or filter";
  let description = [{
    Its readers get an all-gather, and each micro-batch's gradient is reduce-scattered before it is
    accumulated. So the accumulator and the update are of one shard too.
  }];
  let options = [Option<"ranks", "ranks", "int64_t", "2", "The ranks of the data group">];
}

def ApplyOptimizerPass : Pass<"nn-apply-optimizer", "nn::ModelOp"> {
  let summary = "Expands each `nn.descend` into an optimizer's formula";
  let options = [
    Option<"optimizer", "optimizer", "std::string", [{"adamw"}],
           "sgd, adam, adamw, lamb, lion, rmsprop or adagrad">];
}

def DecomposePass : Pass<"nn-decompose", "nn::ModelOp"> {
  let summary = "Expands softmax, normalize, cross-entropy and concat into primitives";
}

def SplitColumnSumsPass : Pass<"nn-split-column-sums", "nn::ModelOp"> {
  let summary = "Starts each large sum of columns with partial sums, which any kernel can make";
  let description = [{
    Such are a bias's gradient, and a batch norm's statistics. Partial sums read their input in its
    own order, so they join the kernel that writes or reads it anyway.
  }];
  let options = [Option<"fewestElements", "fewest-elements", "int64_t", "1 << 20",
                        "Smaller tensors are not worth a second launch">];
}

def LegalizeViewsPass : Pass<"nn-legalize-views", "nn::ModelOp"> {
  let summary = "Makes every operand something that its reader can address with strides";
  let description = [{
    Moves reduced axes last, turns a transposed GEMM into the GEMM of transposes, and
    inserts a copy wherever a view is beyond a kernel or a library call.
  }];
}

def PrecisionPass : Pass<"nn-precision", "nn::ModelOp"> {
  let summary = "Chooses which tensors are stored in 16 bits";
  let description = [{
    Contractions read and write 16 bits, and an elementwise op keeps them if all of its large inputs
    have them. Weights, accumulators, exponentials, outputs and anything that they join stay float32. A
    contraction reads a rounded copy of a weight, which the update writes too. `fp8` stores what
    `bf16` does.
  }];
  let options = [
    Option<"precision", "precision", "std::string", [{"f32"}], "f32, tf32, bf16, f16 or fp8">,
    Option<"reducesInBf16", "reduce-in-bf16", "bool", "false",
           "Round the gradients of sharded weights before they travel">
  ];
}

def FormFp8Pass : Pass<"nn-form-fp8", "nn::ModelOp"> {
  let summary = "Turns the GEMMs in `bf16` that gain from 8 bits into `nn.fp8_linear`";
  let description = [{
    Each matrix's largest magnitude is found once, by ordinary reductions. The first of those fuses
    into the kernel that writes the matrix. The earliest sixteenth of the forward pass keeps 16 bits,
    since later layers would magnify its rounding.
  }];
}

def FusePass : Pass<"nn-fuse", "mlir::ModuleOp"> {
  let summary = "Turns each model into a program of launches";
  let description = [{
    Elementwise ops, pads and row reductions of one phase join the kernel of their first reader.
    A kernel without rows moves up into the last that it waits for, if it can. Equal kernels and
    library calls are shared, and so is the `pipe.global` of each weight.
  }];
  let options = [Option<"perNode", "per-node", "bool", "false",
                        "Give each ONNX node kernels of its own, as an eager framework does">];
  let dependentDialects = ["pipe::PipeDialect", "mlir::arith::ArithDialect",
                           "mlir::math::MathDialect"];
}

def BoundRowsPass : Pass<"pipe-bound-rows", "mlir::ModuleOp"> {
  let summary = "Stops each routine on packed tensors at the end of their live rows";
  let description = [{
    It follows the rows from a packing's inputs through each launch's strides. If one adds up rows in
    a loop that it cannot stop, the program's packings keep all positions, and a note says so.
  }];
}

def PrintCostsPass : Pass<"pipe-print-costs", "mlir::ModuleOp"> {
  let summary = "Prints each launch's predicted time on each device";
  let description = [{
    The table goes to standard error, with tabs between its columns: the program, the phase, the
    routine, the operations of contractions, the bytes moved, and the microseconds on each device.
  }];
  let options = [Option<"devices", "devices", "std::string", "\"H100\"", "As for `--devices`">];
}

def PlanPass : Pass<"pipe-plan", "mlir::ModuleOp"> {
  let summary = "Costs each launch, and searches cuts, schedule and recomputation";
  let description = [{
    Each backward launch goes with the forward launch that it stems from. The partitioner places
    these units so that the slowest stage is as fast as it can be, and the simulator picks the
    fastest candidate that fits. The answer is recorded on the program and its launches. `@infer`
    and `@eval` are cut where `@train` is, so that all three share its weights.

    Its options are the flags of `gpipe-compile` without their dashes, as in `stages=2 batch=8
    schedule=zb-v`, and `cuda` is short for `target=cuda`. Without `stages` there is one, and without
    `batch` one micro-batch. If they start with `print-estimates`, it remarks on what it expects the
    later passes to build.
  }];
}

def RecomputePass : Pass<"pipe-recompute", "pipe::ProgramOp"> {
  let summary = "Copies into the backward pass the launches whose results the plan does not keep";
  let description = [{
    A copy stands before its first reader, so only what that needs is live. If the program's
    `recompute` is "always" or "except-last", the copies form a fragment of their own instead, which
    can run while the rank waits for its gradient. Random numbers follow from counters, so dropout
    repeats exactly, and a launch that accumulates is never copied.
  }];
}

def PartitionPass : Pass<"pipe-partition", "pipe::ProgramOp"> {
  let summary = "Groups launches into fragments, joined by transfers";
  let description = [{
    A value goes straight from its producer to each rank that reads it. Inputs, weights and what
    is computed from constants are repeated instead. Each rank that holds a shared weight receives
    all of its accumulators and applies the same update.
  }];
}

def ShardOptimizerPass : Pass<"pipe-shard-optimizer", "mlir::ModuleOp"> {
  let summary = "Has each replica update only its own shard of each large weight";
  let description = [{
    It acts on programs with replicas and `shards_optimizer`. A weight's update kernels shrink to
    one shard, and so do its optimizer state and the transfers of its gradients. A norm over the
    weight, as in LAMB, gets an all-reduce of its partial sums. A weight stays whole if it is small,
    or if its update is not of that form.
  }];
}

def OverlapCollectivesPass : Pass<"pipe-overlap-collectives", "mlir::ModuleOp"> {
  let summary = "Puts other launches between each collective and its first reader";
  let description = [{
    Gathers of weights start a few ahead of their use. A launch that only adds to an accumulator,
    such as a weight's gradient, waits until a collective is under way.
  }];
}

def FuseHorizontallyPass : Pass<"pipe-fuse-horizontally", "mlir::ModuleOp"> {
  let summary = "Makes one launch of neighbouring kernels that are independent, for CUDA";
  let description = [{
    Kernels on weights alone move to the start of their fragment, and those that only add to
    accumulators move on to the next kernel. A fragment's whole optimizer step is thus one launch.
  }];
}

def ReplicatePass : Pass<"pipe-replicate", "pipe::ProgramOp"> {
  let summary = "Adds the collectives that keep a program's replicas equal";
  let description = [{
    Each fragment's accumulators are packed into buckets, in the order in which they become
    complete. A bucket is all-reduced, or reduce-scattered if they are sharded, on the rank that
    adds them up, so a tied weight's holders all see the same bits. An update ends by gathering the
    sharded weights that other fragments read.
  }];
  let options = [Option<"bucketBytes", "bucket-bytes", "int64_t", "0",
                        "The size at which a bucket is full; if 0, it follows from the fragment's">];
}

def SchedulePass : Pass<"pipe-schedule", "pipe::ProgramOp"> {
  let summary = "Orders each rank's runs";
  let description = [{
    It follows the program's `schedule`. Given a name, or without one, it builds that for the
    program's placement and costs. A fragment that does not exist gets no run.
  }];
  let options = [
    Option<"schedule", "schedule", "std::string", "",
           "gpipe, 1f1b, interleaved, zero-bubble, zb-v, v-half, v-min or dualpipe-v">,
    Option<"batch", "batch", "int64_t", "0",
           "Samples a step; if 0, the program's, or else one micro-batch">
  ];
}

def OrderTransfersPass : Pass<"pipe-order-transfers", "pipe::ProgramOp"> {
  let summary = "Places each rank's sends, receives and waits";
  let description = [{
    All ranks post transfers in one global order, that of their predicted times. The
    earliest unfinished transfer can therefore always proceed, even unbuffered: no deadlock is
    possible, however wrong the prediction.

    With replicas, that order ends in each rank's collectives, and then the transfers of their accumulators.
    A collective that follows all of its rank's other transfers starts within its fragment's last run.
  }];
}

def AllocatePass : Pass<"pipe-allocate", "mlir::ModuleOp"> {
  let summary = "Gives every buffer an address: in its rank's store, or in its arena";
  let description = [{
    The store has the globals of the main program, once for all programs. Another program gets a
    copy in its arena of a global that the rank lacks, or holds only a shard of.

    Buffers that the same actions touch share a frame, and each micro-batch's copy of a frame
    lives from the first of those actions to the last. A buffer that stays within a fragment is
    scratch, and lives until its last reader. It lies where values that the chunk keeps are yet to
    be written or no longer needed, or else in a frame of the fragment's own.
  }];
}

def VerifyPass : Pass<"pipe-verify", "mlir::ModuleOp"> {
  let summary = "Proves that an allocated program cannot hang or overwrite live data";
  let description = [{
    It changes nothing. Every rank's list must finish with unbuffered sends and one communication
    stream a rank, each run must happen once and have its inputs, messages must pair up in order,
    type and size, and no byte of an arena may be reused while it is live. With replicas, each accumulator must be reduced once, after its last term and before it is read. Only the main program
    may write a global, once on each rank and after its last read, and all programs must agree on
    where it is. No rank may exceed its `memory_bytes`, whichever program runs.
  }];
}

def RelaxArithmeticPass : Pass<"pipe-relax-arithmetic", "pipe::KernelOp"> {
  let summary = "Saves instructions in a kernel whose results are rounded to 16 bits";
  let description = [{
    Products and sums become fused multiply-adds, a division by a constant a product, and a
    reciprocal an approximate one. That depends on the kernel alone, so all plans still agree.
  }];
  let dependentDialects = ["mlir::math::MathDialect"];
}

def VectorizeKernelsPass : Pass<"pipe-vectorize-kernels", "mlir::ModuleOp"> {
  let summary = "Replaces a module's contents by its kernels, as vector loops for the CPU";
  let description = [{
    Each kernel becomes a function of its buffers and of a range of independent items, which the
    runtime shares among a stage's threads. Vectors run along the row, or, if most loads are
    contiguous across rows, along the last axis outside it.
  }];
  let dependentDialects = ["mlir::arith::ArithDialect", "mlir::func::FuncDialect",
                           "mlir::LLVM::LLVMDialect", "mlir::scf::SCFDialect",
                           "mlir::vector::VectorDialect"];
}

#endif // GPIPE_PASSES
