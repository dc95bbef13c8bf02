// The kinds of library call. Their costs, their workspace and their C each visit this one variant,
// so a kind that is added here does not compile until it has all three.

#pragma once

#include "pipe/Pipe.h"

#include <variant>

namespace gpipe::pipe {

using LibraryCall = std::variant<GemmAttr, AttentionAttr, ConvolutionAttr, PoolAttr, LookupAttr,
                                 CollectiveCallAttr, CachedAttentionAttr, SamplerAttr, RowPassAttr>;

LibraryCall callOf(LibraryOp op);

gpipe_function functionOf(const LibraryCall &call);
/// As in "conv_input_grad", for `GPIPE_CONV_INPUT_GRAD`.
llvm::StringRef nameOf(gpipe_function function);

// The parameters as the runtime gets them.
gpipe_matmul forRuntime(GemmAttr call);
gpipe_attention forRuntime(AttentionAttr call);
gpipe_attention forRuntime(CachedAttentionAttr call);
gpipe_sampler forRuntime(SamplerAttr call);
gpipe_row_pass forRuntime(RowPassAttr call);
gpipe_window forRuntime(ConvolutionAttr call);
gpipe_window forRuntime(PoolAttr call);
gpipe_lookup forRuntime(LookupAttr call);
gpipe_collective_call forRuntime(CollectiveCallAttr call);

} // namespace gpipe::pipe
