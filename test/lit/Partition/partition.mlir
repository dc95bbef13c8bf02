// RUN: gpipe-opt "%s" --split-input-file --pipe-partition --verify-diagnostics | FileCheck "%s"

pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>
pipe.library @mask flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>
!t = tensor<4xf32>

pipe.global @w trained "w" of !t

// The skip goes straight to rank 2, and the constant mask is computed where it is read.
// CHECK-LABEL: @skip
// CHECK: %[[A:.*]] = pipe.fragment forward on 0()
// CHECK: @mask
// CHECK: %[[A1:.*]] = pipe.transfer 0 to 1(%[[A]])
// CHECK: %[[A2:.*]] = pipe.transfer 1 to 2(%[[A]])
// CHECK: %[[B:.*]] = pipe.fragment forward on 1(%[[A1]])
// CHECK-NOT: @mask
// CHECK: %[[B2:.*]] = pipe.transfer 2 to 2(%[[B]])
// CHECK: pipe.fragment forward on 2(%[[B2]], %[[A2]])
// CHECK: @mask
// CHECK: pipe.output
pipe.program @skip micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 3>} {
  %x = nn.input data "x" : !t
  %m = pipe.launch forward @mask() : () -> !t
  %a = pipe.launch forward @f(%x, %m) {rank = 0 : i32} : (!t, !t) -> !t
  %b = pipe.launch forward @f(%a) {rank = 1 : i32} : (!t) -> !t
  %c = pipe.launch forward @f(%b, %a, %m) {rank = 2 : i32} : (!t, !t, !t) -> !t
  pipe.output forward "y" %c as [4] : !t
}

// Both holders of a weight get both of its accumulators, in the same order.
// CHECK-LABEL: @tied
// CHECK: %[[G1:.*]] = pipe.fragment backward on 1
// CHECK: %[[G1_THERE:.*]] = pipe.transfer 1 to 0(%[[G1]])
// CHECK: %[[G0:.*]] = pipe.fragment backward on 0
// CHECK: %[[G0_THERE:.*]] = pipe.transfer 2 to 1(%[[G0]])
// CHECK: pipe.fragment update on 0(%[[G1_THERE]], %[[G0]])
// CHECK: pipe.fragment update on 1(%[[G1]], %[[G0_THERE]])
pipe.program @tied micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 2>} {
  %w = pipe.use @w : !t
  %a = pipe.launch forward @f(%w) {rank = 0 : i32} : (!t) -> !t
  %b = pipe.launch forward @f(%a, %w) {rank = 1 : i32} : (!t, !t) -> !t
  %g1 = pipe.launch weight_gradient @f(%b) accumulates {rank = 1 : i32} : (!t) -> !t
  %g0 = pipe.launch weight_gradient @f(%a) accumulates {rank = 0 : i32} : (!t) -> !t
  pipe.launch update @f(%w, %g1, %g0) writes [0] : (!t, !t, !t) -> ()
}

// -----
pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>
pipe.program @backwards micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 2>} {
  %a = pipe.launch forward @f() {rank = 1 : i32} : () -> tensor<4xf32>
  // expected-error @+1 {{on rank 0 reads from rank 1, which runs later}}
  %b = pipe.launch forward @f(%a) {rank = 0 : i32} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// expected-error @+1 {{has no ranks; run --pipe-plan first}}
pipe.program @unplanned micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4xf32>
}

// -----
pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>
pipe.program @unplaced micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 2>} {
  %a = pipe.launch forward @f() {rank = 0 : i32} : () -> tensor<4xf32>
  // expected-error @+1 {{needs a rank, since it reads a launch that has one}}
  %b = pipe.launch forward @f(%a) : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>
pipe.program @too_far micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 2>} {
  // expected-error @+1 {{is on a rank that the program does not have}}
  %a = pipe.launch forward @f() {rank = 2 : i32} : () -> tensor<4xf32>
}

// -----
// expected-error @+1 {{is partitioned already}}
pipe.program @twice micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 1>} {
  pipe.fragment forward on 0() : () -> () {
    pipe.yield
  }
}
