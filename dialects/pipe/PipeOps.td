// The `pipe` dialect's ops.

#ifndef GPIPE_PIPE_OPS
#define GPIPE_PIPE_OPS

include "nn/NNBase.td"
include "pipe/PipeBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

class Pipe_Op<string mnemonic, list<Trait> traits = []>
    : Op<Pipe_Dialect, mnemonic, traits # [NN_OnlyDeclaredAttributes]>;

def Pipe_Count : ConfinedAttr<I32Attr, [IntNonNegative]> {
  let returnType = "int";
}

//===------------------------------------------------------------------------------------------===//
// Routines, shared by all of a module's programs
//===------------------------------------------------------------------------------------------===//

def Pipe_Scalar : AnyTypeOf<[F32, I64, I32, I1]>;
def Pipe_Buffer : MemRefRankOf<[F32, BF16, F16, I64, I32, SI8, UI8, I1], [1]>;

def Pipe_KernelOp : Pipe_Op<"kernel", [IsolatedFromAbove, NoTerminator, SingleBlock, Symbol,
                                       DeclareOpInterfaceMethods<Pipe_Routine>]> {
  let summary = "A fused kernel: a scalar body that holds at every point of a space";
  let description = [{
    The body's arguments are buffers, and its arithmetic is in the `arith` and `math` dialects.
    The last `row_rank` axes of the space form a row, which `pipe.reduce` combines. Floats are
    32 bits wide: a load widens those of a buffer, and a store rounds to them. So are bytes.

    ```mlir
    pipe.kernel @subtract_max space [8, 64] row_rank 1 {
    ^bb0(%in: memref<512xf32>, %out: memref<512xf32>):
      %x = pipe.load %in <0 + [64, 1]> : memref<512xf32>
      %max = pipe.reduce max %x : f32
      %y = arith.subf %x, %max : f32
      pipe.store %y, %out <0 + [64, 1]> : memref<512xf32>
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, DenseI64ArrayAttr:$space, Pipe_Count:$row_rank);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $sym_name `space` $space `row_rank` $row_rank attr-dict-with-keyword $bodyRegion
  }];
  let extraClassDeclaration = [{
    /// The axes that the columns of its partial sums run along, and the rows of those sums. They
    /// are empty and 0 if it has none.
    ::llvm::ArrayRef<int64_t> getColumnSpace();
    int64_t getSumRows();
    ::llvm::ArrayRef<int64_t> getRowSpace() { return getSpace().take_back(getRowRank()); }
    ::llvm::ArrayRef<int64_t> getParallelSpace() { return getSpace().drop_back(getRowRank()); }
  }];
  let hasVerifier = 1;
}

class Pipe_KernelBodyOp<string mnemonic, list<Trait> traits = []>
    : Pipe_Op<mnemonic, traits # [HasParent<"KernelOp">]> {
  let hasVerifier = 1;
}

class Pipe_IsElementOfBuffer<string value>
    : TypesMatchWith<value # " is an element of the buffer", "buffer", value,
                     "::gpipe::pipe::scalarTypeOf($_self)">;

def Pipe_LoadOp : Pipe_KernelBodyOp<"load", [Pipe_IsElementOfBuffer<"result">]> {
  let summary = "Reads an element; where `guard` is false, reads nothing and gives zero";
  let arguments = (ins Arg<Pipe_Buffer, "", [MemRead]>:$buffer, Pipe_AccessAttr:$access,
                       Optional<I1>:$guard);
  let results = (outs Pipe_Scalar:$result);
  let assemblyFormat = "$buffer $access (`if` $guard^)? attr-dict `:` type($buffer)";
}

def Pipe_StoreOp : Pipe_KernelBodyOp<"store", [Pipe_IsElementOfBuffer<"value">]> {
  let summary = "Writes an element: once a row, if the access does not move along the row";
  let description = [{
    One that `sums` is an `nn.partial_sums`, for CUDA. Its access gives the column, and runs along
    the last axes of the space, which are the row if there is one.
  }];
  let arguments = (ins Pipe_Scalar:$value, Arg<Pipe_Buffer, "", [MemWrite]>:$buffer,
                       Pipe_AccessAttr:$access, UnitAttr:$sums);
  let assemblyFormat = "(`sums` $sums^)? $value `,` $buffer $access attr-dict `:` type($buffer)";
}

def Pipe_IndexOp : Pipe_KernelBodyOp<"index", [Pure]> {
  let summary = "The value of an index map";
  let arguments = (ins Pipe_AccessAttr:$access);
  let results = (outs AnyTypeOf<[I32, I64]>:$result);
  let assemblyFormat = "$access attr-dict `:` type($result)";
}

def Pipe_ReduceOp : Pipe_KernelBodyOp<"reduce", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Combines a value over the row";
  let arguments = (ins NN_Reduction:$kind, AnyTypeOf<[F32, I64, I32]>:$input);
  let results = (outs AnyTypeOf<[F32, I64, I32]>:$result);
  let assemblyFormat = "$kind $input attr-dict `:` type($result)";
}

def Pipe_LibraryOp : Pipe_Op<"library", [Symbol, DeclareOpInterfaceMethods<Pipe_Routine>]> {
  let summary = "A call into the target's libraries";
  let description = [{
    `flops` and `bytes` are what one call computes and moves.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Pipe_LibraryCall:$parameters, I64Attr:$flops,
                       I64Attr:$bytes);
  let assemblyFormat = "$sym_name `flops` $flops `bytes` $bytes `=` $parameters attr-dict";
  let hasVerifier = 1;
}

def Pipe_LoopOp : Pipe_Op<"loop", [IsolatedFromAbove, SingleBlock, Symbol,
                                   DeclareOpInterfaceMethods<Pipe_Routine>]> {
  let summary = "A routine that repeats launches, for each step of a loop";
  let description = [{
    The body has an argument for each input. The first `stepped` are one step's rows of theirs, the
    next `carried` start as theirs, and the rest are theirs. It yields a value for each result: the
    next value of each that is carried, one step's rows of `stacked` results, and then totals, which
    its launches accumulate. Those start at zero, but for the last if the loop `accumulates`.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, NN_LoopAttr:$steps, Pipe_Count:$stepped,
                       Pipe_Count:$carried, Pipe_Count:$stacked, UnitAttr:$accumulates);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $sym_name qualified($steps) `stepped` $stepped `carried` $carried `stacked` $stacked
    attr-dict-with-keyword $bodyRegion
  }];
  let extraClassDeclaration = [{
    /// With experts, for a rank that gets as many rows as it has.
    double getStepCount() {
      return static_cast<double>(getSteps().getLength()) / static_cast<double>(getSteps().getChunk());
    }
    ::mlir::OperandRange getYielded() { return getBody()->back().getOperands(); }
  }];
  let hasRegionVerifier = 1;
}

//===------------------------------------------------------------------------------------------===//
// State, shared by all of a module's programs
//===------------------------------------------------------------------------------------------===//

def Pipe_GlobalOp : Pipe_Op<"global", [Symbol]> {
  let summary = "A weight, a buffer or optimizer state, which lasts from step to step";
  let description = [{
    `role`, `tensor_name` and `permutation` are as for `nn.weight`. A rank holds it once, however many
    programs use it there. One program alone may write it: in a rank's update, once, after its last
    read. A cache is the exception: its one launch both writes and reads it. With `nn.parts`, it is
    several stored tensors, one after another.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, NN_WeightRole:$role, StrAttr:$tensor_name,
                       OptionalAttr<DenseI64ArrayAttr>:$permutation,
                       TypeAttrOf<NN_StoredTensor>:$type);
  let assemblyFormat = [{
    $sym_name $role $tensor_name (`transposed` $permutation^)? `of` $type attr-dict
  }];
  let hasVerifier = 1;
}

def Pipe_UseOp : Pipe_Op<"use", [Pure, NN_Source, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "The buffer of a global, with the value that it had when the step began";
  let arguments = (ins FlatSymbolRefAttr:$global);
  let results = (outs NN_StoredTensor:$result);
  let assemblyFormat = "$global attr-dict `:` type($result)";
  let extraClassDeclaration = [{
    GlobalOp lookUp(const ::mlir::SymbolTable &symbols) {
      return symbols.lookup<GlobalOp>(getGlobalAttr().getAttr());
    }
  }];
}

//===------------------------------------------------------------------------------------------===//
// Dataflow
//===------------------------------------------------------------------------------------------===//

def Pipe_ProgramOp : Pipe_Op<"program", [IsolatedFromAbove, NoRegionArguments, NoTerminator,
                                         SingleBlock, Symbol]> {
  let summary = "An `nn.model` after fusion";
  let description = [{
    It holds launches until `--pipe-partition`, then fragments and transfers, and from
    `--pipe-schedule` on also one `pipe.rank` for each rank. `--pipe-plan` sets the attributes.
    `batch` is the samples of a step, over all replicas, and `devices` are by rank.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, I64Attr:$micro_batch_size,
                       OptionalAttr<I64Attr>:$batch, OptionalAttr<Pipe_MeshAttr>:$mesh,
                       OptionalAttr<Pipe_PlanAttr>:$plan, OptionalAttr<Pipe_ScheduleAttr>:$schedule,
                       OptionalAttr<TypedArrayAttrBase<Pipe_DeviceAttr, "devices">>:$devices,
                       OptionalAttr<TypedArrayAttrBase<Pipe_LinkAttr, "links">>:$links,
                       OptionalAttr<Pipe_PredictionAttr>:$prediction,
                       OptionalAttr<Pipe_SearchAttr>:$search, UnitAttr:$transfers_ordered);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let builders = [OpBuilder<(ins "::llvm::StringRef":$name, "int64_t":$microBatchSize), [{
    $_state.getOrAddProperties<Properties>().sym_name = $_builder.getStringAttr(name);
    $_state.getOrAddProperties<Properties>().micro_batch_size =
        $_builder.getI64IntegerAttr(microBatchSize);
    $_state.addRegion()->emplaceBlock();
  }]>];
  let assemblyFormat = [{
    $sym_name `micro_batch_size` $micro_batch_size attr-dict-with-keyword $bodyRegion
  }];
  let extraClassDeclaration = [{
    /// 0 until it is planned.
    int getStageCount() { return getMesh() ? getMesh()->sizeOf(Axis::Stage) : 0; }
    int getReplicaCount() { return getMesh() ? replicaCount(getMesh()->forRuntime()) : 1; }
    int getRanksIn(::gpipe::nn::Group group) { return getMesh() ? getMesh()->sizeOf(group) : 1; }
    /// `plan`, or one for the CPU that asks for nothing.
    PlanAttr getPlanOrDefault();
    const TargetInfo &getTarget() { return infoOf(getPlanOrDefault().getTarget()); }
    /// Each replica's micro-batches in a step. The last may be partly or wholly padding.
    int getMicroBatches() {
      return ::llvm::divideCeil(getBatch().value_or(1), getMicroBatchSize() * getReplicaCount());
    }
    /// The plan's `placement`, or what stands for it.
    std::vector<int> getRanksOfChunks();
  }];
  let hasRegionVerifier = 1;
}

def Pipe_LaunchOp : Pipe_Op<"launch", [DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a routine, whose buffers are the inputs and then the results";
  let description = [{
    With `accumulates`, the last result is an accumulator: it starts at zero, and each
    micro-batch's launch adds to it. If that is a gradient, `gradient_of` says whose. `writes` lists
    the inputs that it changes in place, which are globals.
    `origins` are the forward ops that it stems from. A launch that `joins` the one before it is
    independent of it, and both are one launch on the device: a fused launch. A collective is under
    way from its launch until the first op that reads its result, or the end of its fragment.

    `--pipe-plan` sets the rest. A launch without a `rank` is repeated wherever it is needed. Its
    `chunk` is by default the rank's number, and its `fragment` that of its phase. `recomputes` lists
    the results that are computed again instead of kept for the backward pass. A launch that is
    repeated on devices that differ has `costs_by_rank`. Of an exchange's cost, `hideable_us` can pass
    while a paired run computes.
  }];
  let arguments = (ins NN_Phase:$phase, FlatSymbolRefAttr:$routine, Variadic<NN_StoredTensor>:$inputs,
                       UnitAttr:$accumulates, OptionalAttr<DenseI64ArrayAttr>:$origins,
                       OptionalAttr<Pipe_Count>:$rank, OptionalAttr<F64Attr>:$cost_us,
                       UnitAttr:$joins, OptionalAttr<Pipe_Count>:$chunk,
                       OptionalAttr<Pipe_FragmentKind>:$fragment, OptionalAttr<DenseI32ArrayAttr>:$recomputes,
                       OptionalAttr<DenseI32ArrayAttr>:$writes,
                       OptionalAttr<NN_GradientOfAttr>:$gradient_of,
                       OptionalAttr<DenseF64ArrayAttr>:$costs_by_rank,
                       OptionalAttr<F64Attr>:$hideable_us);
  let results = (outs Variadic<NN_StoredTensor>:$results);
  let builders = [OpBuilder<(ins "::mlir::TypeRange":$results, "::gpipe::nn::Phase":$phase,
                                 "::llvm::StringRef":$routine, "::mlir::ValueRange":$inputs,
                                 "bool":$accumulates, "::mlir::DenseI64ArrayAttr":$origins), [{
    build($_builder, $_state, results, phase, routine, inputs, accumulates, origins, {}, {}, false,
          {}, {}, {}, {}, {}, {}, {});
  }]>];
  let extraClassDeclaration = [{
    /// The kind of fragment that it belongs in.
    FragmentKind getFragmentKind();
  }];
  let assemblyFormat = [{
    $phase $routine `(` $inputs `)` (`accumulates` $accumulates^)? (`writes` $writes^)? attr-dict
    `:` functional-type($inputs, $results)
  }];
  let hasVerifier = 1;
}

def Pipe_RestoreOp : Pipe_Op<"restore", [AllTypesMatch<["again", "original", "result"]>]> {
  let summary = "A recomputed value, or the original in a micro-batch that is not recomputed";
  let description = [{
    It ends a `recompute` fragment that the schedule may leave out. Nothing is copied: in such a
    micro-batch, `--pipe-allocate` gives both buffers one address. Nothing else may read `original`
    after its own fragment.
  }];
  let arguments = (ins NN_StoredTensor:$again, NN_StoredTensor:$original);
  let results = (outs NN_StoredTensor:$result);
  let assemblyFormat = "$again `or` $original attr-dict `:` type($result)";
}

def Pipe_OutputOp : Pipe_Op<"output"> {
  let summary = "Hands a buffer to the runtime, as a tensor of the given shape";
  let arguments = (ins NN_Phase:$phase, StrAttr:$name, NN_StoredTensor:$value, DenseI64ArrayAttr:$shape,
                       OptionalAttr<I64Attr>:$batch_axis, OptionalAttr<StrAttr>:$declared);
  let assemblyFormat = "$phase $name $value `as` $shape attr-dict `:` type($value)";
  let hasVerifier = 1;
}

def Pipe_FragmentOp : Pipe_Op<"fragment", [IsolatedFromAbove, SingleBlock, HasParent<"ProgramOp">]> {
  let summary = "One phase of a chunk of the model, or a rank's update";
  let description = [{
    It captures nothing, and each input must already be on its rank, so a forgotten transfer is a
    verifier error instead of a hang. An update runs once a step, and the others once a micro-batch,
    in the order forward, recompute, backward, weight gradient. `chunk` is by default the rank's
    number.
  }];
  let arguments = (ins Pipe_FragmentKind:$kind, Pipe_Count:$rank, Variadic<NN_StoredTensor>:$inputs,
                       OptionalAttr<Pipe_Count>:$chunk);
  let results = (outs Variadic<NN_StoredTensor>:$results);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $kind `on` $rank (`chunk` $chunk^)? `(` $inputs `)` attr-dict
    `:` functional-type($inputs, $results) $bodyRegion
  }];
  let extraClassDeclaration = [{
    /// The predicted time of one run, in microseconds.
    double getCostUs();
    int getChunkNumber() { return getChunk().value_or(getRank()); }
  }];
  let hasRegionVerifier = 1;
}

def Pipe_YieldOp : Pipe_Op<"yield", [Pure, Terminator, ParentOneOf<["FragmentOp", "LoopOp"]>]> {
  let summary = "Names the results of a fragment or of a loop";
  let arguments = (ins Variadic<NN_StoredTensor>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Pipe_TransferOp : Pipe_Op<"transfer", [HasParent<"ProgramOp">,
    RangedTypesMatchWith<"results have the inputs' types", "inputs", "results",
                         "::llvm::make_range($_self.begin(), $_self.end())">]> {
  let summary = "Copies results of one fragment to another rank, as one group of messages";
  let description = "It runs once a step if it carries accumulators, else once a micro-batch.";
  let arguments = (ins Pipe_Count:$id, Pipe_Count:$target, Variadic<NN_StoredTensor>:$inputs,
                       OptionalAttr<F64Attr>:$cost_us);
  let results = (outs Variadic<NN_StoredTensor>:$results);
  let assemblyFormat = "$id `to` $target `(` $inputs `)` attr-dict `:` type($inputs)";
  let extraClassDeclaration = [{
    FragmentOp getProducer() { return getInputs().front().getDefiningOp<FragmentOp>(); }
    int getSource() { return getProducer().getRank(); }
    bool isPerStep();
    int64_t getBytes();
  }];
  let hasVerifier = 1;
}

//===------------------------------------------------------------------------------------------===//
// Work across the ranks of a stage, once a step
//===------------------------------------------------------------------------------------------===//

def Pipe_ShardOp : Pipe_Op<"shard", [HasParent<"FragmentOp">]> {
  let summary = "This rank's share of a global or of an accumulator, in place";
  let description = [{
    The whole is flattened, padded with zeros, and cut into one shard for each rank of `group`. With
    `alone`, the rank holds none of the other shards.
  }];
  let arguments = (ins NN_StoredTensor:$whole, NN_Group:$group, UnitAttr:$alone);
  let results = (outs NN_StoredTensor:$result);
  let assemblyFormat = [{
    $whole `over` $group (`alone` $alone^)? attr-dict `:` type($whole) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Pipe_CollectiveOp : Pipe_Op<"collective", [HasParent<"FragmentOp">]> {
  let summary = "Combines buffers with those of the other ranks of `group`, in place, once a step";
  let description = [{
    It stands at the earliest place where it can start, in the fragment's last run. The rank's
    actions say when it does. An `all_gather` waits for the start of the next step. An `all_reduce`
    sums its buffers. The other kinds take shards: `reduce_scatter` sums each rank's own shard, and
    `all_gather` fills in the others.

    Accumulators form a bucket, which is one range of memory. With a result, the bucket is
    rounded into that to travel, and widened again afterwards.
  }];
  let arguments = (ins Pipe_Count:$id, NN_CollectiveKind:$kind, NN_Group:$group,
                       Variadic<NN_StoredTensor>:$buffers);
  let results = (outs Optional<StaticShapeTensorOf<[BF16]>>:$packed);
  let assemblyFormat = [{
    $id $kind `over` $group `(` $buffers `)` attr-dict `:` type($buffers) (`in` type($packed)^)?
  }];
  let extraClassDeclaration = [{
    bool isBucket();
    /// Of all replicas' shards, as they travel.
    int64_t getBytes();
  }];
  let hasVerifier = 1;
}

//===------------------------------------------------------------------------------------------===//
// Order
//===------------------------------------------------------------------------------------------===//

def Pipe_RankOp : Pipe_Op<"rank", [NoRegionArguments, NoTerminator, SingleBlock,
                                   HasParent<"ProgramOp">]> {
  let summary = "What one rank does in a step, in order";
  let description = [{
    `--pipe-allocate` sets the attributes. The first frames are the rank's store, which lasts from
    step to step, and `store_bytes` has their sizes. `frames` has a row a micro-batch, with the
    offset of each further frame in the arena. The runtime's `gpipe_frame` says what they hold.
    Beside the arena, a device holds the libraries' workspace and copies of the step's inputs. A
    module's programs take turns in that memory.
  }];
  let arguments = (ins Pipe_Count:$rank, OptionalAttr<DenseI64ArrayAttr>:$store_bytes,
                       OptionalAttr<I64Attr>:$arena_bytes, OptionalAttr<I64Attr>:$accumulator_bytes,
                       OptionalAttr<I64ElementsAttr>:$frames,
                       OptionalAttr<I64Attr>:$workspace_bytes, OptionalAttr<I64Attr>:$staged_bytes);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let builders = [OpBuilder<(ins "int":$rank), [{
    build($_builder, $_state, rank, {}, {}, {}, {}, {}, {});
  }]>];
  let extraClassDeclaration = [{
    int64_t getBytesOf(gpipe_frame frame) { return getStoreBytes() ? (*getStoreBytes())[frame] : 0; }
    /// What the rank takes on its device only while this program runs.
    int64_t getTransientBytes() {
      return static_cast<int64_t>(getArenaBytes().value_or(0) + getWorkspaceBytes().value_or(0) +
                                  getStagedBytes().value_or(0));
    }
    /// All that it takes there.
    int64_t getPeakBytes() {
      return getBytesOf(GPIPE_WEIGHT_FRAME) + getBytesOf(GPIPE_STATE_FRAME) + getTransientBytes();
    }
  }];
  let assemblyFormat = "$rank attr-dict-with-keyword $bodyRegion";
  let hasVerifier = 1;
}

// An action that happens once a step has the number of the last micro-batch.
class Pipe_ActionOp<string mnemonic, Attr subjectType, string subject>
    : Pipe_Op<mnemonic, [HasParent<"RankOp">]> {
  let arguments = !con(!dag(ins, [subjectType], [subject]), (ins Pipe_Count:$micro_batch));
  let assemblyFormat = "$" # subject # " `micro_batch` $micro_batch attr-dict";
}

def Pipe_RunOp : Pipe_ActionOp<"run", Pipe_FragmentKind, "kind"> {
  let summary = "Runs one of the rank's fragments";
  let description = [{
    One that is `paired` takes turns with the run before it: each computes while the other's rows
    travel to their experts, or back. Both start together, and end together.
  }];
  let arguments = (ins Pipe_FragmentKind:$kind, Pipe_Count:$micro_batch,
                       OptionalAttr<Pipe_Count>:$chunk, UnitAttr:$paired);
  let builders = [OpBuilder<(ins "FragmentKind":$kind, "int":$microBatch), [{
    build($_builder, $_state, kind, microBatch, ::mlir::IntegerAttr(), false);
  }]>];
  let assemblyFormat = [{
    $kind (`chunk` $chunk^)? `micro_batch` $micro_batch (`paired` $paired^)? attr-dict
  }];
  let extraClassDeclaration = [{
    int getRank() { return (*this)->getParentOfType<RankOp>().getRank(); }
    int getChunkNumber() { return getChunk().value_or(getRank()); }
    /// These two are itself, unless it is in a pair.
    RunOp getFirstOfPair();
    RunOp getLastOfPair();
  }];
}

def Pipe_PauseOp : Pipe_Op<"pause", [HasParent<"RankOp">]> {
  let summary = "Ends the forward pass, for a caller that computes the loss";
  let description = "No transfer is under way, and the actions after it may never happen.";
  let assemblyFormat = "attr-dict";
}

def Pipe_PostOp : Pipe_ActionOp<"post", Pipe_Count, "transfer"> {
  let summary = "Starts this rank's end of a transfer: the send, or the receive";
  let description = "With `after`, it happens inside the next run, after so many launches.";
  let arguments = (ins Pipe_Count:$transfer, Pipe_Count:$micro_batch,
                       OptionalAttr<Pipe_Count>:$after);
  let builders = [OpBuilder<(ins "int":$transfer, "int":$microBatch), [{
    build($_builder, $_state, transfer, microBatch, ::mlir::IntegerAttr());
  }]>];
  let assemblyFormat = "$transfer `micro_batch` $micro_batch (`after` $after^)? attr-dict";
}

def Pipe_WaitOp : Pipe_ActionOp<"wait", Pipe_Count, "transfer"> {
  let summary = "Holds back later work until a posted transfer is complete";
}

// With `within`, it happens inside the run before it, where that fragment has the collective. With
// `after`, it happens inside the next run, after so many launches.
class Pipe_CollectiveActionOp<string mnemonic> : Pipe_Op<mnemonic, [HasParent<"RankOp">]> {
  let arguments = (ins Pipe_Count:$collective, UnitAttr:$within, OptionalAttr<Pipe_Count>:$after);
  let builders = [OpBuilder<(ins "int":$collective, "bool":$within), [{
    build($_builder, $_state, collective, within, ::mlir::IntegerAttr());
  }]>];
  let assemblyFormat = "$collective (`within` $within^)? (`after` $after^)? attr-dict";
}

def Pipe_StartOp : Pipe_CollectiveActionOp<"start"> {
  let summary = "Starts a collective, on the stream that the rank's transfers use";
}

def Pipe_FinishOp : Pipe_CollectiveActionOp<"finish"> {
  let summary = "Holds back later work until a collective is complete";
}

#endif // GPIPE_PIPE_OPS
