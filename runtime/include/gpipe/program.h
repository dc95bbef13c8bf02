// What the compiler hands the runtime: constant tables, and one function for each fragment.
// Generated host code is C, and includes nothing else.

#ifndef GPIPE_PROGRAM_H
#define GPIPE_PROGRAM_H

// NOLINTBEGIN(modernize-*, performance-enum-size, bugprone-macro-parentheses): this is C.

#ifdef __cplusplus
extern "C" {
#endif

typedef __INT64_TYPE__ gpipe_int;
typedef const char *gpipe_text;

#define GPIPE_LIST(type)                                                                           \
  struct {                                                                                         \
    const type *items;                                                                             \
    int count;                                                                                     \
  }

// The mesh.

/// Ranks that differ only on the data and the expert axis are replicas. All ranks of a stage do the
/// same work, each on its own samples, or on its own part of the weights or of the positions.
typedef enum {
  GPIPE_STAGE_AXIS,
  GPIPE_DATA_AXIS,
  GPIPE_TENSOR_AXIS,
  GPIPE_CONTEXT_AXIS,
  GPIPE_EXPERT_AXIS,
  GPIPE_AXES
} gpipe_axis;

/// A rank's number is the sum of its coordinates times their strides.
typedef struct {
  int size[GPIPE_AXES], stride[GPIPE_AXES];
} gpipe_mesh;

/// A rank and some others of its stage: none, those on one axis, or all. The data group takes in
/// the context and the expert axis, whose ranks have the same weights too, but for the experts'.
/// The last two are the data group and the stage without the expert axis.
typedef enum {
  GPIPE_SELF_GROUP,
  GPIPE_DATA_GROUP,
  GPIPE_TENSOR_GROUP,
  GPIPE_CONTEXT_GROUP,
  GPIPE_STAGE_GROUP,
  GPIPE_EXPERT_GROUP,
  GPIPE_EXPERT_DATA_GROUP,
  GPIPE_EXPERT_STAGE_GROUP,
  GPIPE_GROUPS
} gpipe_group;

/// `TO_NEXT` and `TO_PREVIOUS` give zeros to the rank at the end. The last two involve no other
/// rank: one takes the rank's own part, and the other puts it back among zeros.
typedef enum {
  GPIPE_ALL_REDUCE,
  GPIPE_REDUCE_SCATTER,
  GPIPE_ALL_GATHER,
  GPIPE_ALL_TO_ALL,
  GPIPE_TO_NEXT,
  GPIPE_TO_PREVIOUS,
  GPIPE_TAKE_PART,
  GPIPE_PAD_PART
} gpipe_collective_kind;

// Routines. Their buffers are their inputs, in order, and then their results.

/// How a buffer stores its elements. Floats are computed in 32 bits, however they are stored, and
/// so are bytes.
typedef enum {
  GPIPE_F32,
  GPIPE_BF16,
  GPIPE_F16,
  GPIPE_I64,
  GPIPE_I32,
  GPIPE_I1,
  GPIPE_UI8,
  GPIPE_SI8
} gpipe_type;

typedef enum { GPIPE_READS = 1, GPIPE_WRITES = 2, GPIPE_UPDATES = 3 } gpipe_use;

/// What a routine takes as one of its buffers. A buffer starts at a multiple of 256 bytes.
typedef struct {
  gpipe_type type;
  gpipe_int bytes;
  gpipe_use use;
} gpipe_operand;

/// `GPIPE_GELU` is the approximation by tanh.
typedef enum { GPIPE_NO_ACTIVATION, GPIPE_GELU } gpipe_activation;

/// c = activation(a b + bias), or c += a b, over a batch of two levels. Matrices are row-major
/// unless `transposed`, and `c` is contiguous. Offsets, leading dimensions and strides count
/// elements. `a` and `b` have one type, and `c` has that type or is float32. With `bias`, a third
/// input of `c`'s type has an element for each column. With `tf32`, float32 inputs may be rounded.
///
/// With `fp8`, there is no batch, and the bfloat16 operands are each scaled and rounded to 8 bits:
/// a gradient to E5M2, and any other to E4M3. The last two inputs are their largest magnitudes.
///
/// Or `a` is unsigned bytes, `b` signed ones and `c` int32, without an epilogue or a sum into `c`.
///
/// Or, with `b_bits`, `b` is codes of so many bits. Its scales, and then any zero points, are
/// further inputs of any float type, with an element for each `b_group` codes. All matrices are
/// then contiguous, and without a batch.
///
/// With `experts`, the last input has an int64 for each row of `a`: the expert that the row is
/// routed to, or any other number for none. Either `b` has a matrix for each expert, at its last
/// batch stride, and a row of `c` is that of `a` times its expert's matrix, or zero. Or `a` is
/// transposed, and `c` has a matrix of float32 for each expert, which sums over that one's rows.
/// Tensors of rows are contiguous.
typedef struct {
  gpipe_int m, n, k, batch[2], accumulate, bias, activation, tf32;
  gpipe_int a_offset, a_transposed, a_leading, a_batch_strides[2];
  gpipe_int b_offset, b_transposed, b_leading, b_batch_strides[2];
  gpipe_int b_bits, b_group, b_zero_points, experts;
  gpipe_int fp8, a_is_gradient, b_is_gradient;
} gpipe_matmul;

/// Where the rows of a tensor [samples, positions, heads, depth] lie, in elements. Each row is
/// contiguous.
typedef struct {
  gpipe_int offset, sample_stride, position_stride, head_stride;
} gpipe_heads;

/// Where an entry of attention's mask that hides its key replaces the score, which then passes no
/// gradient: inside the structure, or outside it. The third says the same of the bias's gradient.
/// Where there is no mask, the first is about the entries of the bias. With the last, keys ahead of
/// the band get minus infinity, whatever the mask has.
typedef enum {
  GPIPE_FILLS_INSIDE = 1,
  GPIPE_FILLS_OUTSIDE = 2,
  GPIPE_FILLS_BIAS = 4,
  GPIPE_FILLS_AHEAD = 8
} gpipe_fills;

/// One sample's positions from `first` on, in the `count` rows from `row` on of a packed tensor.
typedef struct {
  int row, first, count;
} gpipe_span;

/// A weight is kept, times `scale`, if its random word is at least `threshold`. Each pair of keys
/// serves `matrices` matrices of scores, which count on through the heads and samples.
typedef struct {
  gpipe_int matrices, stream, threshold;
  float scale;
} gpipe_dropout;

/// softmax(scale q k' + bias + mask) v, for each sample and head. Query head `h` reads key and
/// value head `h / (heads / key_heads)`. With a `cap`, the first term is cap tanh(scale q k'). With
/// `safe`, a row of minus infinity gives zeros, and no gradient, instead of NaN.
///
/// Key `k` is inside query `q`'s structure if it lies from `q - behind` to `q + ahead`, and has its
/// segment. The mask has two rows over the keys, for those inside and for those outside. Without
/// one, they are 0 and minus infinity. What is outside is hidden, and so has no weight unless the
/// query is blind: unless all its keys are hidden. That matters only if the mask `leaks`.
///
/// `GPIPE_ATTENTION` reads q, k, v and then those of these that it has: the bias, the mask, the
/// segments of each sample's queries and keys, the keys of dropout, the spans of the queries, and
/// those of the keys. It writes the output and statistics: two float32 for each row of scores, in
/// any form that suits the target. `GPIPE_ATTENTION_GRAD` reads those same buffers, all of them,
/// and the output's gradient. It writes the gradients of q, k, v and, if it `trains_bias`, the
/// bias. The output and all gradients are contiguous, as [samples, positions, heads, depth]. The
/// bias and the mask are float32, and segments int64.
///
/// Packed queries or keys have one sample of `query_rows` or `key_rows` positions. There is a span
/// for each sample, and a last one at the end of the live rows. Rows between spans get zeros.
///
/// In generation, each of the `query_rows` is one position of one request, and no query is blind.
/// `GPIPE_CACHED_ATTENTION` reads q, k, v, then any bias, mask and segments, and then each row's
/// slot and position, and the page table. It writes its rows of k, v and the mask into the cache,
/// which comes next, and then the output. Its mask has an entry for each row of keys and each head.
/// All requests share the bias and the segments. `GPIPE_CROSS_ATTENTION` has all keys of one
/// request instead, and in place of the page table that request's slot, or none.
typedef struct {
  gpipe_int samples, heads, key_heads, queries, keys, depth, value_depth;
  gpipe_int behind, ahead, safe, biased, masked, segmented, leaks, fills;
  /// Whether a `GPIPE_ATTENTION_GRAD` with these same parameters reads the statistics.
  gpipe_int trains, trains_bias;
  gpipe_int query_rows, key_rows;
  float scale, cap;
  gpipe_heads q, k, v;
  /// Their rows run over the keys, and a stride of 0 repeats them. A bias whose position stride is
  /// -1 is relative: it has an entry for each distance, and so has its gradient.
  gpipe_heads bias, mask;
  /// None if it has no `matrices`.
  gpipe_dropout dropout;
} gpipe_attention;

/// A convolution or a pool over channels-last images, in the terms of the forward op. Spatial axes
/// that the op lacks come first and have size 1. All of a routine's buffers have one type. With
/// `bias_relu`, a third input is added to each channel, and what is negative becomes 0.
typedef struct {
  gpipe_int samples, input_channels, output_channels, groups, maximum, spatial_axes, tf32;
  gpipe_int input[3], output[3], size[3], strides[3], dilations[3], padding[3];
  gpipe_int bias_relu;
} gpipe_window;

/// Between a table [outer, entries, inner] and looked-up values [outer, indices, inner]. Both
/// have one type, except that `GPIPE_SCATTER_ADD` adds any floats into a table of float32.
typedef struct {
  gpipe_int outer, entries, inner, indices, element_bytes, accumulate;
  const char *node;
} gpipe_lookup;

/// Picks an int64 token from each row of float32 logits, as that row's `Draw` in its second input
/// asks. A row whose largest logit is not finite, or that has a NaN, gets -1.
typedef struct {
  gpipe_int rows, words;
} gpipe_sampler;

/// Works along each of `rows` of `length`, in float32, int32 or int64.
///
/// `GPIPE_SORT` writes the int64 positions of each row's first `count` elements in ascending or
/// `descending` order. NaN is the largest, and of equals the earlier comes first. `GPIPE_SCAN`
/// writes the running sums. `GPIPE_SUPPRESS` reads boxes, as two lower and two upper coordinates,
/// and a boolean for each. It keeps, in their order, those candidates whose intersection over union
/// with every one that it has kept is at most `threshold`, until it has `count`.
typedef struct {
  gpipe_int rows, length, count, descending;
  float threshold;
} gpipe_row_pass;

typedef enum { GPIPE_BY_SUM, GPIPE_BY_MAX, GPIPE_BY_MIN } gpipe_combiner;

/// The buffer of a collective whose parts are the live rows of a packing, in equal shares.
typedef enum { GPIPE_JOINS_NONE, GPIPE_JOINS_INPUT, GPIPE_JOINS_RESULT } gpipe_joins;

/// From an input to a result, each of `outer` pieces. A piece has one part of `elements`, or one
/// for each rank of the group. Where a part is cut to its live rows, the next starts at its end in
/// the buffer that it `joins`, and otherwise where it always does.
typedef struct {
  gpipe_collective_kind kind;
  gpipe_group group;
  gpipe_combiner reduction;
  gpipe_joins joins;
  gpipe_int outer, elements;
} gpipe_collective_call;

/// A buffer of a call in a loop: one of the loop's own, or if that is -1, part of its scratch.
typedef struct {
  int buffer;
  gpipe_int offset;
} gpipe_place;

typedef struct {
  int routine;
  GPIPE_LIST(gpipe_place) buffers;
} gpipe_call;

/// A loop's buffer, and the `bytes` in its scratch that hold one step's part of it.
typedef struct {
  int buffer;
  gpipe_int offset, bytes;
} gpipe_slice;

/// Starts as the buffer `first`, takes the value at `next` after each step, and ends in `slice`.
typedef struct {
  gpipe_slice slice;
  int first;
  gpipe_int next;
} gpipe_carry;

/// Makes its calls for each `chunk` of `length` rows, or with `reverse` from the last to the first.
/// Rows of `stepped` are copied in before a step, and those of `stacked` out after it. `totals`
/// start at zero. The scratch is the start of the workspace.
///
/// With `experts`, each rank of the expert group has so many, and a step is a round of an exchange.
/// The first stepped buffer has each row's expert, in ascending order and counting from 1, or 0 for
/// none, which goes to the first rank. A chunk has at least four rows for each rank. A round sends
/// rows to their experts' ranks, makes the calls there on up to a chunk of them, and brings the
/// stacked rows back. Rows of zeros fill that chunk's extent.
typedef struct {
  gpipe_int length, chunk, reverse, experts, scratch_bytes;
  GPIPE_LIST(gpipe_call) calls;
  GPIPE_LIST(gpipe_slice) stepped, stacked;
  GPIPE_LIST(gpipe_carry) carries;
  GPIPE_LIST(gpipe_int) totals;
} gpipe_loop;

/// The loop of a routine that stops at the end of the live rows. A kernel's is the first over its
/// items or along its row. A lookup's are its `outer` one and its indices, a convolution's is its
/// length, and a collective's its elements. Attention cuts none: at full size, its spans are known
/// to be whole. Without a live row, no routine runs.
typedef enum {
  GPIPE_UNCUT,
  GPIPE_CUT_ITEMS,
  GPIPE_CUT_ROW,
  GPIPE_CUT_M,
  GPIPE_CUT_K,
  GPIPE_CUT_BATCH,
  GPIPE_CUT_LENGTH
} gpipe_cut;

/// That loop spans `capacity` rows, of which `extent` says how many are live. contract/Extents.h
/// numbers the extents. In the `prefixes`, a set of buffers, the live rows come first. The runtime
/// sets `rows` in a copy of the routine that it has cut to size.
typedef struct {
  gpipe_cut cut;
  int extent;
  gpipe_int capacity;
  GPIPE_LIST(gpipe_int) prefixes;
  gpipe_int rows;
} gpipe_bound;

typedef enum {
  GPIPE_KERNEL,
  GPIPE_MATMUL,
  GPIPE_CONV,
  GPIPE_CONV_INPUT_GRAD,
  GPIPE_CONV_FILTER_GRAD,
  GPIPE_POOL,
  GPIPE_POOL_GRAD,
  GPIPE_GATHER,
  GPIPE_SCATTER_ADD,
  GPIPE_ATTENTION,
  GPIPE_ATTENTION_GRAD,
  GPIPE_COLLECTIVE,
  GPIPE_LOOP,
  GPIPE_CACHED_ATTENTION,
  GPIPE_CROSS_ATTENTION,
  GPIPE_SAMPLE,
  GPIPE_SORT,
  GPIPE_SCAN,
  GPIPE_SUPPRESS
} gpipe_function;

typedef struct {
  gpipe_function function;
  union {
    /// An index into the target's table of generated kernels.
    int kernel;
    gpipe_matmul matmul;
    gpipe_window window;
    gpipe_lookup lookup;
    gpipe_attention attention;
    gpipe_collective_call collective;
    gpipe_loop loop;
    gpipe_sampler sampler;
    gpipe_row_pass row_pass;
  };
  const char *name;
  GPIPE_LIST(gpipe_operand) operands;
  /// The most workspace that it may take.
  gpipe_int workspace_bytes;
  /// What profiles call it, the same from one compile to the next. A fused launch has its members'
  /// keys.
  GPIPE_LIST(gpipe_text) keys;
  gpipe_bound bound;
} gpipe_routine;

// Tensors.

typedef struct {
  const char *name;
  /// 'f' for IEEE floats, 'B' for bfloat16, 'i' for integers and 'b' for booleans.
  char kind;
  int element_bytes;
  GPIPE_LIST(gpipe_int) shape;
} gpipe_tensor;

/// `GPIPE_WHOLE_BATCH` stacks another input for all micro-batches of a step, over all replicas.
/// `GPIPE_PACKING` says where a packing has put the samples.
typedef enum {
  GPIPE_DATA,
  GPIPE_SAMPLE_WEIGHTS,
  GPIPE_HYPERPARAMETER,
  GPIPE_WHOLE_BATCH,
  GPIPE_PACKING
} gpipe_source;

/// What stands in for an input of [samples, tokens] that the data lacks. Positions count from the
/// first token that `attention_mask` does not hide. Tokens are `input_ids`, with -100 where it
/// does.
typedef enum { GPIPE_REQUIRED, GPIPE_ONES, GPIPE_POSITIONS, GPIPE_TOKENS } gpipe_fallback;

/// An input or an output, at the shape of one micro-batch.
typedef struct {
  gpipe_tensor tensor;
  /// -1 if all micro-batches share one tensor.
  int batch_axis;
  gpipe_source source;
  /// If not 0, each element must be a class below this, or -100.
  gpipe_int classes;
  /// If not null, the kind and the bytes of an element in files, as in "u1".
  const char *declared;
  gpipe_fallback fallback;
  /// A hyperparameter's value if the user gives none.
  double preset;
  /// The number of the input that `GPIPE_WHOLE_BATCH` stacks.
  int piece;
  /// If not 0, the node `lookup` takes each element as an index into this many entries.
  gpipe_int entries;
  const char *lookup;
} gpipe_port;

/// `GPIPE_ROUNDED` is the copy in 16 bits of the weight with its name. It is made on loading, kept
/// current by the program, and never saved. `GPIPE_CACHE` has pages of attention's keys and values,
/// which last as long as their pipeline's turn.
typedef enum {
  GPIPE_FROZEN,
  GPIPE_TRAINED,
  GPIPE_OPTIMIZER_STATE,
  GPIPE_CONSTANT,
  GPIPE_ROUNDED,
  GPIPE_CACHE
} gpipe_role;

/// The frames that every rank has. A frame is a range of memory, whose start a fragment is given.
typedef enum {
  /// The first three are the rank's store, which lasts from step to step. This one has the weights
  /// that all pipelines share, at the same offsets.
  GPIPE_WEIGHT_FRAME,
  /// What only training keeps on the device: optimizer state, and master copies of weights.
  GPIPE_STATE_FRAME,
  /// Offloaded optimizer state, in host memory that the device reads and writes in place.
  GPIPE_HOST_FRAME,
  /// The rest are in the arena, where pipelines take turns. This one starts it, with caches,
  /// constants and copies of the weights that the store lacks. It is filled at the start of each
  /// turn.
  GPIPE_COPY_FRAME,
  /// The sums over a step's micro-batches, which start at zero.
  GPIPE_ACCUMULATOR_FRAME,
  GPIPE_FIXED_FRAMES,
  GPIPE_STORE_FRAMES = GPIPE_COPY_FRAME
} gpipe_frame;

/// Part of a tensor, which is taken as [any, size, unit]: `count` positions of the middle axis,
/// from `first` plus `count` for each earlier rank of the `group`. Those beyond `size` are zeros.
typedef struct {
  gpipe_int unit, size, count, first;
  gpipe_group group;
} gpipe_share;

/// A global or a constant, on one rank.
typedef struct {
  gpipe_tensor tensor;
  gpipe_role role;
  gpipe_frame frame;
  gpipe_int offset;
  /// If not empty, axis `i` here is axis `permutation[i]` in files.
  GPIPE_LIST(gpipe_int) permutation;
  /// The elements of a constant.
  const char *contents;

  /// The rank has only a share of the tensor. Each further one is taken of the one before.
  GPIPE_LIST(gpipe_share) shares;
  /// If not 0, that is flattened, padded with zeros, and cut into a shard of this size for each
  /// rank of `shard_group`. With `holds_shard`, a rank has only its own.
  gpipe_int shard_elements;
  gpipe_group shard_group;
  int holds_shard;
} gpipe_resident;

// Packings.

typedef enum {
  GPIPE_TERM_TABLE,
  GPIPE_TERM_POSITION,
  GPIPE_TERM_READ,
  GPIPE_TERM_ADD,
  GPIPE_TERM_SUB,
  GPIPE_TERM_MUL,
  GPIPE_TERM_MAX,
  GPIPE_TERM_MIN,
  GPIPE_TERM_EQ,
  GPIPE_TERM_NE,
  GPIPE_TERM_LT,
  GPIPE_TERM_LE,
  GPIPE_TERM_SELECT,
  GPIPE_TERM_FLOAT,
  GPIPE_TERM_SUM_ALL,
  GPIPE_TERM_MAX_ALL,
  GPIPE_TERM_MIN_ALL
} gpipe_term_kind;

/// A number for each of `length` positions of one sample, where a length of 1 stands for any.
/// `POSITION` is `offset + stride * position`, and `READ` that element of the sample's `input`, or
/// 0 beyond it. `FLOAT` rounds to float32. Operands are the numbers of earlier terms.
typedef struct {
  gpipe_term_kind kind;
  gpipe_int length;
  int operands[3];
  int input;
  gpipe_int offset, stride;
  GPIPE_LIST(double) table;
} gpipe_term;

/// Its last term is its value.
typedef struct {
  gpipe_int length;
  GPIPE_LIST(gpipe_term) terms;
} gpipe_formula;

/// Attention whose keys are packed. `mask` is the row of its mask for keys inside the structure.
/// `attends_itself` says that the queries have the same packing, and `is_local` that the structure
/// is more than `causal`. Then, if it `leaks`, a query is known not to be blind only by the entry
/// at its own position.
typedef struct {
  gpipe_formula mask;
  int attends_itself, causal, is_local, leaks;
} gpipe_keys;

/// Puts the positions of a micro-batch's samples that matter one after another, in `capacity` rows.
/// Those are the ones where any of `needs` is not 0. Unless it is `exact`, a sample has a span: it
/// holds those, the `keys` that they see, and `before` and `after` more, but stays within `margin`
/// of the sample's `length` positions. A span `from_start` starts at position 0 or before. Without
/// needs and keys, all spans are whole. Its extent counts the rows in sets of `ranks`, so that so
/// many can divide the live ones evenly.
typedef struct {
  gpipe_int length, capacity, before, after, margin, ranks;
  int exact, from_start, has_steps;
  GPIPE_LIST(gpipe_formula) needs;
  GPIPE_LIST(gpipe_keys) keys;
} gpipe_packing;

// Ranks.

typedef struct gpipe_context gpipe_context;

typedef enum {
  GPIPE_FORWARD,
  GPIPE_BACKWARD,
  GPIPE_UPDATE,
  GPIPE_WEIGHT_GRADIENT,
  GPIPE_RECOMPUTE
} gpipe_fragment_kind;

/// One phase of a chunk of the model, or a rank's update.
typedef struct {
  void (*function)(gpipe_context *context, char *const *frame);
  gpipe_fragment_kind kind;
  int chunk;
  /// The predicted time of one run.
  double microseconds;
} gpipe_fragment;

typedef struct {
  int frame;
  gpipe_int offset, bytes;
  /// `offset` is for the first rank of this group, and each further one's is `bytes` later.
  gpipe_group shard_group;
  /// If not 0, it has so many rows, and only those that `extent` counts need to travel.
  gpipe_int capacity;
  int extent;
} gpipe_buffer;

/// One rank's end of a transfer to or from its counterpart in stage `peer`. A rank lists these in
/// an order that all ranks share.
typedef struct {
  int sends, peer;
  GPIPE_LIST(gpipe_buffer) buffers;
} gpipe_transfer;

/// A trained weight's gradient is the sum of these float32 buffers, as the update finds them.
typedef struct {
  const char *weight;
  GPIPE_LIST(gpipe_buffer) accumulators;
  /// The ranks that have the same part of it.
  gpipe_group holders;
} gpipe_gradient;

/// Whole for an all-reduce, and otherwise a shard.
typedef struct {
  gpipe_buffer buffer;
  gpipe_type type;
} gpipe_part;

/// What a rank does once a step with the other ranks of `group`, in place.
typedef struct {
  gpipe_collective_kind kind;
  gpipe_group group;
  GPIPE_LIST(gpipe_part) parts;
  /// If they have bytes, the parts lie in `packed`. The float32 `accumulators` are rounded into
  /// that as bfloat16 at the start, and widened again at the finish.
  gpipe_buffer accumulators, packed;
} gpipe_collective;

/// A transfer is posted and waited for. A collective is started and finished. At a pause, the
/// caller takes the outputs, and may go on with their gradients.
typedef enum {
  GPIPE_RUN,
  GPIPE_POST,
  GPIPE_WAIT,
  GPIPE_START,
  GPIPE_FINISH,
  GPIPE_PAUSE
} gpipe_verb;

typedef struct {
  gpipe_verb verb;
  /// An index into the rank's fragments, transfers or collectives.
  int subject;
  int micro_batch;
  /// A run that other actions interrupt comes in pieces. Each makes the fragment's launches from
  /// the first up to, and without, the end. An end of 0 is that of the fragment.
  int first_launch, end_launch;
  /// The two runs of a pair have the lanes 1 and 2, each with a workspace. There a piece ends with
  /// an exchange, and leaves its rows on their way. The lane's next piece has no launch: it
  /// computes them and sends them back. The one after that starts by waiting for them.
  int lane;
} gpipe_action;

typedef struct {
  /// As far as this pipeline needs each frame.
  gpipe_int store_bytes[GPIPE_STORE_FRAMES];
  gpipe_int arena_bytes, accumulator_bytes;
  /// All that the rank may take on its device beside the store: the arena, inputs and workspace.
  gpipe_int transient_bytes;
  /// For each micro-batch in turn, the offset of each frame in the arena.
  GPIPE_LIST(gpipe_int) frames;
  GPIPE_LIST(gpipe_resident) residents;
  GPIPE_LIST(gpipe_int) routines;
  GPIPE_LIST(gpipe_fragment) fragments;
  GPIPE_LIST(gpipe_transfer) transfers;
  GPIPE_LIST(gpipe_action) actions;

  /// Of the ranks that share a weight, only the first lists it.
  GPIPE_LIST(gpipe_gradient) gradients;
  GPIPE_LIST(gpipe_collective) collectives;
} gpipe_rank;

/// What each replica of a pipeline that generates can take. A step has one micro-batch: up to
/// `rows` positions of the requests in its `slots`, and a new token for some of those.
typedef struct {
  /// The most positions of a request, or 0 if the pipeline does not generate.
  gpipe_int context;
  gpipe_int slots, pages, rows;
  /// Whether its routines stop at their extents. If not, all rows must be taken for live.
  int skips_rows;
  /// The model's input for the tokens so far.
  const char *prompt;
} gpipe_generation;

typedef struct {
  /// "infer", "eval", "train" or "generate".
  const char *name;
  /// `batch` is over all replicas, and `micro_batches` are those of each.
  gpipe_int batch, micro_batch_size;
  int micro_batches;
  GPIPE_LIST(gpipe_port) inputs, outputs;
  /// One for each position on the stage axis.
  GPIPE_LIST(gpipe_rank) ranks;
  /// Whether gradients are multiplied by the hyperparameter `loss_scale`, which the update
  /// fragments divide out again. If any rank's accumulators are not finite, no rank may launch its
  /// update.
  int scales_loss;
  /// The predicted microseconds of a step.
  double step_us;
  /// All of a program's pipelines have the same.
  gpipe_mesh mesh;
  /// Where its samples affect each other, or null if they do not.
  const char *sample_mixer;
  GPIPE_LIST(gpipe_packing) packings;
  /// Whether any of a batch's samples may go into any of its micro-batches.
  int deals_samples;
  gpipe_generation generation;
} gpipe_pipeline;

/// A weight that stored files may lack. It then starts as a copy of the file's `original`, or
/// without one as it was compiled. A mask that the program computes is one too, since files may
/// have it.
typedef struct {
  const char *name, *original;
} gpipe_optional_weight;

typedef struct {
  GPIPE_LIST(gpipe_routine) routines;
  GPIPE_LIST(gpipe_pipeline) pipelines;
  /// The plan, for `info`.
  const char *description;
  /// Tells this model's profiles from those of others.
  const char *model;
  /// Tells this model's checkpoints from those of others, whatever the plan; "" if unknown. Keys
  /// can be compared only if they have the same text before any colon.
  const char *graph;
  /// Whether it trains only adapters, so that checkpoints leave the frozen weights out.
  int trains_adapters;
  GPIPE_LIST(gpipe_optional_weight) optional_weights;
  /// What the file of weights that was written with it says of itself; "" if unknown.
  const char *weights_key;
} gpipe_program;

// What generated code calls.

/// A collective only starts.
void gpipe_launch(gpipe_context *context, int routine, void *const *buffers);
/// Holds back later work until all collectives but the `latest` are complete.
void gpipe_finish(gpipe_context *context, int latest);
void gpipe_read_input(gpipe_context *context, int input, void *buffer);
void gpipe_write_output(gpipe_context *context, int output, const void *buffer);
/// The rank's position in a group.
gpipe_int gpipe_shard(gpipe_context *context, gpipe_group group);
/// Where the caller has the weight that would lie at `offset` in the weight frame.
void *gpipe_lent_weight(gpipe_context *context, gpipe_int offset);
int gpipe_main(const gpipe_program *program, int argc, char **argv);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*, performance-enum-size, bugprone-macro-parentheses)

#endif
