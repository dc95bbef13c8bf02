// RUN: gpipe-opt "%s" --split-input-file --verify-diagnostics

pipe.kernel @k space [2, 4] row_rank 0 {
^bb0(%in: memref<8xf32>):
  // expected-error @+1 {{reaches elements 1 to 8 of a buffer of 8}}
  %x = pipe.load %in <1 + [4, 1]> : memref<8xf32>
}

// -----
pipe.kernel @k space [8] row_rank 0 {
^bb0(%in: memref<8xf32>):
  %x = pipe.load %in <0 + [1]> : memref<8xf32>
  // expected-error @+1 {{needs a kernel with a row}}
  %sum = pipe.reduce sum %x : f32
}

// -----
// expected-error @+1 {{must be named by a C identifier}}
pipe.kernel @"k();" space [8] row_rank 0 {
^bb0(%in: memref<8xf32>):
}

// -----
pipe.kernel @k space [8] row_rank 0 {
^bb0(%in: memref<8xf32>):
}
pipe.program @infer micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4xf32>
  // expected-error @+1 {{does not match the buffers of @k}}
  pipe.launch forward @k(%x) : (tensor<4xf32>) -> ()
}

// -----
pipe.program @forgotten_transfer micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 2>} {
  %a = pipe.fragment forward on 0() : () -> tensor<4xf32> {
    %x = nn.input data "x" : tensor<4xf32>
    pipe.yield %x : tensor<4xf32>
  }
  // expected-error @+1 {{on rank 1 has input 0 from rank 0 without a transfer}}
  pipe.fragment forward on 1(%a) : (tensor<4xf32>) -> () {
  ^bb0(%x: tensor<4xf32>):
    pipe.yield
  }
}

// -----
pipe.program @transfer_to_itself micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 1>} {
  %a = pipe.fragment forward on 0() : () -> tensor<4xf32> {
    %x = nn.input data "x" : tensor<4xf32>
    pipe.yield %x : tensor<4xf32>
  }
  // expected-error @+1 {{must change ranks}}
  %b = pipe.transfer 0 to 0(%a) : tensor<4xf32>
}

// -----
pipe.program @unknown_action micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 1>} {
  pipe.rank 0 {
    // expected-error @+1 {{names no fragment or transfer of rank 0}}
    pipe.run backward micro_batch 0
  }
}

// -----
pipe.global @w trained "w" of tensor<300xf32>
pipe.program @train micro_batch_size 1 attributes {mesh = #pipe.mesh<data = 2, stage = 1>} {
  pipe.fragment update on 0() : () -> () {
    %w = pipe.use @w : tensor<300xf32>
    // expected-error @+1 {{does not cover its tensor with 2 shards}}
    %0 = pipe.shard %w over data : tensor<300xf32> -> tensor<128xf32>
    pipe.yield
  }
}

// -----
pipe.global @w trained "w" of tensor<256xf32>
pipe.program @train micro_batch_size 1 attributes {mesh = #pipe.mesh<data = 2, stage = 1>} {
  pipe.fragment update on 0() : () -> () {
    %w = pipe.use @w : tensor<256xf32>
    %0 = pipe.shard %w over data alone : tensor<256xf32> -> tensor<128xf32>
    // expected-error @+1 {{must take shards of buffers that the rank holds whole}}
    pipe.collective 0 all_gather over data(%0) : tensor<128xf32>
    pipe.yield
  }
}

// -----
pipe.program @train micro_batch_size 1 attributes {mesh = #pipe.mesh<data = 2, stage = 1>} {
  pipe.rank 0 {
    // expected-error @+1 {{names no collective of rank 0}}
    pipe.start 0
  }
}

// -----
// expected-error @+1 {{struct is missing required parameter: k}}
pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, a = <leading = 1>, b = <leading = 1>>

// -----
// expected-error @+1 {{duplicate or unknown struct parameter name: acumulate}}
pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, k = 1, acumulate = true>

// -----
// expected-error @+1 {{a library call needs positive sizes}}
pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 0, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>

// -----
// expected-error @+1 {{a library call}}
pipe.library @f flops 0 bytes 0 = "matmul"

// -----
// expected-error @+1 {{has no attribute "stages"}}
pipe.program @train micro_batch_size 1 attributes {stages = 2} {
}

// -----
// expected-error @+1 {{a mesh needs axis 'stage' once}}
pipe.program @train micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 2, stage = 2>} {
}

// -----
pipe.global @w trained "w" of tensor<4xf32>
pipe.program @train micro_batch_size 1 {
  // expected-error @+1 {{which is no global of its type}}
  %w = pipe.use @w : tensor<8xf32>
}
