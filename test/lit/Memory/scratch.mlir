// RUN: gpipe-opt "%s" --pipe-schedule=batch=2 --pipe-order-transfers --pipe-allocate --pipe-verify \
// RUN:   -o "%t"
// RUN: FileCheck "%s" < "%t"

// A gradient that lay over the first value would destroy it before its last read.
// RUN: sed "/input_gradient/s/at<5 + 0>/at<5 + 1024>/" "%t" | not gpipe-opt --pipe-verify 2>&1 \
// RUN:   | FileCheck "%s" --check-prefix=EARLY
// EARLY: backward fragment of chunk 0 (1024 bytes at 1024 in frame 5) overwrites a result of the forward fragment

pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 3, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>

!value = tensor<256xf32>

pipe.global @w trained "w" of !value

pipe.program @train micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 1>} {
  // The value that the backward pass reads first lies lowest.
  // CHECK: pipe.fragment forward
  // CHECK: pipe.launch {{.*}} [#pipe.at<5 + 1024>]
  // CHECK-NEXT: pipe.launch {{.*}} [#pipe.at<5 + 0>]
  %kept:2 = pipe.fragment forward on 0() : () -> (!value, !value) {
    %w = pipe.use @w : !value
    %0 = pipe.launch forward @f(%w) : (!value) -> !value
    %1 = pipe.launch forward @f(%0) : (!value) -> !value
    pipe.yield %0, %1 : !value, !value
  }
  // The first gradient needs room of its own, and the second takes that value's.
  // CHECK: pipe.fragment backward
  // CHECK: pipe.launch {{.*}} [#pipe.at<7 + 0>]
  // CHECK-NEXT: pipe.launch {{.*}} [#pipe.at<5 + 0>]
  %sum = pipe.fragment backward on 0(%kept#0, %kept#1) : (!value, !value) -> !value {
  ^bb0(%first: !value, %second: !value):
    %0 = pipe.launch input_gradient @f(%second) : (!value) -> !value
    %1 = pipe.launch input_gradient @f(%0) : (!value) -> !value
    %2 = pipe.launch weight_gradient @f(%1, %first) accumulates : (!value, !value) -> !value
    pipe.yield %2 : !value
  }
  pipe.fragment update on 0(%sum) : (!value) -> () {
  ^bb0(%gradient: !value):
    %w = pipe.use @w : !value
    pipe.launch update @f(%w, %gradient) writes [0] : (!value, !value) -> ()
    pipe.yield
  }
}
