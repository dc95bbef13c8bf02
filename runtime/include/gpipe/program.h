// What the compiler hands the runtime: constant tables, and one function for each stage.
// Generated host code is C, and includes nothing else.

#ifndef GPIPE_PROGRAM_H
#define GPIPE_PROGRAM_H

// NOLINTBEGIN(modernize-*, performance-enum-size, bugprone-macro-parentheses): this is C.

#ifdef __cplusplus
extern "C" {
#endif

typedef __INT64_TYPE__ gpipe_int;

#define GPIPE_LIST(type)                                                                           \
  struct {                                                                                         \
    const type *items;                                                                             \
    int count;                                                                                     \
  }

// Routines. Their buffers are their inputs, in order, and then their results.

/// c = a b, or c += a b, over a batch of two levels. Matrices are row-major unless `transposed`,
/// and `c` is contiguous. Offsets, leading dimensions and strides count elements.
typedef struct {
  gpipe_int m, n, k, batch[2], accumulate;
  gpipe_int a_offset, a_transposed, a_leading, a_batch_strides[2];
  gpipe_int b_offset, b_transposed, b_leading, b_batch_strides[2];
} gpipe_matmul;

/// A convolution or a pool over channels-last images, in the terms of the forward op. Spatial axes
/// that the op lacks come first and have size 1.
typedef struct {
  gpipe_int samples, input_channels, output_channels, groups, maximum, spatial_axes;
  gpipe_int input[3], output[3], size[3], strides[3], dilations[3], padding[3];
} gpipe_window;

/// Between a table [outer, entries, inner] and looked-up values [outer, indices, inner].
typedef struct {
  gpipe_int outer, entries, inner, indices, element_bytes, accumulate;
  const char *node;
} gpipe_lookup;

typedef enum {
  GPIPE_KERNEL,
  GPIPE_MATMUL,
  GPIPE_CONV,
  GPIPE_CONV_INPUT_GRAD,
  GPIPE_CONV_FILTER_GRAD,
  GPIPE_POOL,
  GPIPE_POOL_GRAD,
  GPIPE_GATHER,
  GPIPE_SCATTER_ADD
} gpipe_function;

typedef struct {
  gpipe_function function;
  union {
    /// An index into the target's table of generated kernels.
    int kernel;
    gpipe_matmul matmul;
    gpipe_window window;
    gpipe_lookup lookup;
  };
} gpipe_routine;

// Tensors.

typedef struct {
  const char *name;
  /// 'f' for floats, 'i' for integers and 'b' for booleans.
  char kind;
  int element_bytes;
  GPIPE_LIST(gpipe_int) shape;
} gpipe_tensor;

typedef enum { GPIPE_DATA, GPIPE_SAMPLE_WEIGHTS, GPIPE_HYPERPARAMETER } gpipe_source;

/// An input or an output, at the shape of one micro-batch.
typedef struct {
  gpipe_tensor tensor;
  /// -1 if all micro-batches share one tensor.
  int batch_axis;
  gpipe_source source;
  /// If not 0, each element must be a class below this, or -100.
  gpipe_int classes;
} gpipe_port;

typedef enum { GPIPE_FROZEN, GPIPE_TRAINED, GPIPE_OPTIMIZER_STATE, GPIPE_CONSTANT } gpipe_role;

/// A tensor that stays in the arena from step to step.
typedef struct {
  gpipe_tensor tensor;
  gpipe_role role;
  gpipe_int offset;
  /// If not empty, axis `i` here is axis `permutation[i]` in files.
  GPIPE_LIST(gpipe_int) permutation;
  /// The elements of a constant.
  const char *contents;
} gpipe_resident;

// Ranks.

typedef struct gpipe_context gpipe_context;
typedef void (*gpipe_stage)(gpipe_context *context, char *const *frame);

typedef struct {
  int frame;
  gpipe_int offset, bytes;
} gpipe_buffer;

/// One rank's end of a transfer. A rank lists these in an order that all ranks share.
typedef struct {
  int sends, peer;
  GPIPE_LIST(gpipe_buffer) buffers;
} gpipe_transfer;

typedef enum { GPIPE_RUN, GPIPE_POST, GPIPE_WAIT } gpipe_verb;

typedef struct {
  gpipe_verb verb;
  /// An index into the rank's stages or its transfers.
  int subject;
  int micro_batch;
} gpipe_action;

typedef struct {
  gpipe_int arena_bytes;
  /// The sums over a step's micro-batches, which start at zero.
  gpipe_int sums_offset, sums_bytes;
  /// For each micro-batch in turn, the offset of each frame.
  GPIPE_LIST(gpipe_int) frames;
  GPIPE_LIST(gpipe_resident) residents;
  GPIPE_LIST(gpipe_int) routines;
  GPIPE_LIST(gpipe_stage) stages;
  GPIPE_LIST(gpipe_transfer) transfers;
  GPIPE_LIST(gpipe_action) actions;
} gpipe_rank;

typedef struct {
  /// "infer", "eval" or "train".
  const char *name;
  gpipe_int batch, micro_batch_size;
  int micro_batches;
  GPIPE_LIST(gpipe_port) inputs, outputs;
  GPIPE_LIST(gpipe_rank) ranks;
} gpipe_pipeline;

typedef struct {
  GPIPE_LIST(gpipe_routine) routines;
  GPIPE_LIST(gpipe_pipeline) pipelines;
  /// Where the model's samples affect each other, or "" if they do not.
  const char *sample_mixer;
  /// The plan, for `info`.
  const char *description;
} gpipe_program;

// What generated code calls.

void gpipe_launch(gpipe_context *context, int routine, void *const *buffers);
void gpipe_read_input(gpipe_context *context, int input, void *buffer);
void gpipe_write_output(gpipe_context *context, int output, const void *buffer);
int gpipe_main(const gpipe_program *program, int argc, char **argv);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*, performance-enum-size, bugprone-macro-parentheses)

#endif
