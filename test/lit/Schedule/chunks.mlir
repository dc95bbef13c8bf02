// RUN: gpipe-opt "%s" --pipe-schedule --pipe-order-transfers --pipe-allocate --pipe-verify -o "%t"
// RUN: grep -E "step_us|pipe.(run|rank)" "%t" | FileCheck "%s"
// RUN: sed "/^  schedule = /,/>,$/d" "%s" | gpipe-opt --pipe-schedule=schedule=v-min --pipe-order-transfers \
// RUN:   --pipe-allocate --pipe-verify | FileCheck "%s" --check-prefix=NAMED
// RUN: sed "/^  schedule = /,/>,$/d" "%s" | not gpipe-opt --pipe-schedule 2>&1 | FileCheck "%s" --check-prefix=FORM
// RUN: not gpipe-opt "%s" --pipe-schedule=batch=3 2>&1 | FileCheck "%s" --check-prefix=COUNT

// Without its recomputation, the first micro-batch would read an original that is gone.
// RUN: sed "/run recompute micro_batch 0/d" "%t" | not gpipe-opt --pipe-verify 2>&1 \
// RUN:   | FileCheck "%s" --check-prefix=LOST

// Of a V's fragments, only a few exist here. The planner's step time stays.
// CHECK: step_us = 7.0
// CHECK-NEXT: pipe.rank 0
// CHECK-NEXT: pipe.run forward micro_batch 0
// CHECK-NEXT: pipe.run forward micro_batch 1
// CHECK-NEXT: pipe.run forward chunk 3 micro_batch 0
// CHECK-NEXT: pipe.run forward chunk 3 micro_batch 1
// CHECK-NEXT: pipe.run recompute micro_batch 0
// CHECK-NEXT: pipe.run weight_gradient micro_batch 0
// CHECK-NEXT: pipe.run weight_gradient micro_batch 1
// CHECK-NEXT: pipe.rank 1
// CHECK-NEXT: pipe.run forward chunk 2 micro_batch 0
// CHECK-NEXT: pipe.run forward chunk 2 micro_batch 1

// NAMED: #pipe.schedule<"v-min"
// NAMED: pipe.run recompute micro_batch 0
// NAMED-NOT: pipe.run recompute
// FORM: the schedule '1f1b' has 1 chunk a stage, not 2
// COUNT: the schedule has 2 micro-batches, and the batch has 3
// LOST: overwrites frame {{.*}} of micro-batch 0 {{.*}} from the forward fragment of chunk 0), which is still live

pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 3, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>

!t = tensor<256xf32>

pipe.program @train micro_batch_size 1 attributes {
  schedule = #pipe.schedule<"file"
    [forward 0 0, forward 0 1, forward 3 0, forward 3 1, backward 3 0, backward 3 1,
     weight_gradient 3 0, weight_gradient 3 1, recompute 0 0, backward 0 0, weight_gradient 0 0,
     backward 0 1, weight_gradient 0 1]
    [forward 1 0, forward 1 1, forward 2 0, forward 2 1, backward 2 0, backward 1 0,
     backward 2 1, backward 1 1, weight_gradient 2 0, weight_gradient 2 1, weight_gradient 1 0,
     weight_gradient 1 1]>,
  mesh = #pipe.mesh<stage = 2>, batch = 2,
  plan = #pipe.plan<target = cpu, placement = [0, 1, 1, 0], recompute = except_last>,
  prediction = #pipe.prediction<step_us = 7.0, bottleneck_us = 1.0, lower_bound_us = 1.0, collective_us = [0.0, 0.0]>
} {
  %a:2 = pipe.fragment forward on 0() : () -> (!t, !t) {
    %0 = pipe.launch forward @f() {cost_us = 10.0} : () -> !t
    %1 = pipe.launch forward @f(%0) : (!t) -> !t
    pipe.yield %0, %1 : !t, !t
  }
  %down = pipe.transfer 0 to 1(%a#1) {cost_us = 1.0} : !t
  %b = pipe.fragment forward on 1 chunk 2(%down) : (!t) -> !t {
  ^bb0(%x: !t):
    %0 = pipe.launch forward @f(%x) {cost_us = 10.0} : (!t) -> !t
    pipe.yield %0 : !t
  }
  %up = pipe.transfer 1 to 0(%b) {cost_us = 1.0} : !t
  %c = pipe.fragment forward on 0 chunk 3(%up) : (!t) -> !t {
  ^bb0(%x: !t):
    %0 = pipe.launch forward @f(%x) {cost_us = 10.0} : (!t) -> !t
    pipe.yield %0 : !t
  }
  %restored = pipe.fragment recompute on 0(%a#0) : (!t) -> !t {
  ^bb0(%original: !t):
    %0 = pipe.launch forward @f() {cost_us = 10.0} : () -> !t
    %1 = pipe.restore %0 or %original : !t
    pipe.yield %1 : !t
  }
  %accumulator = pipe.fragment weight_gradient on 0(%restored, %c) : (!t, !t) -> !t {
  ^bb0(%x: !t, %y: !t):
    %0 = pipe.launch weight_gradient @f(%x, %y) accumulates {cost_us = 10.0} : (!t, !t) -> !t
    pipe.yield %0 : !t
  }
}
