// RUN: gpipe-opt "%s" --pipe-schedule --pipe-order-transfers --pipe-allocate --pipe-verify -o "%t"
// RUN: grep -E "step_us|pipe.(run|rank)" "%t" | FileCheck "%s"
// RUN: sed "s/actions = .*,$//" "%s" | gpipe-opt --pipe-schedule=schedule=v-min --pipe-order-transfers \
// RUN:   --pipe-allocate --pipe-verify | FileCheck "%s" --check-prefix=NAMED
// RUN: sed "s/actions = .*,$//" "%s" | not gpipe-opt --pipe-schedule 2>&1 | FileCheck "%s" --check-prefix=FORM
// RUN: not gpipe-opt "%s" --pipe-schedule=batch=3 2>&1 | FileCheck "%s" --check-prefix=COUNT

// Without its recomputation, the first micro-batch would read an original that is gone.
// RUN: sed "/run recompute micro_batch 0/d" "%t" | not gpipe-opt --pipe-verify 2>&1 \
// RUN:   | FileCheck "%s" --check-prefix=LOST

// Of a V's stages, only a few exist here. The planner's step time stays.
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

// NAMED: schedule = "v-min"
// NAMED: pipe.run recompute micro_batch 0
// NAMED-NOT: pipe.run recompute
// FORM: the schedule '1f1b' has 1 chunk a stage, not 2
// COUNT: the schedule has 2 micro-batches, and the batch has 3
// LOST: overwrites frame {{.*}} of micro-batch 0 {{.*}} from the forward fragment of chunk 0), which is still live

pipe.library @f "matmul" {batch = array<i64: 1, 2>, m = 3} flops 0 bytes 0

!t = tensor<256xf32>

pipe.program @train micro_batch_size 1 attributes {
  actions = "0F0,0F1,3F0,3F1,3I0,3I1,3W0,3W1,0R0,0I0,0W0,0I1,0W1\0A1F0,1F1,2F0,2F1,2I0,1I0,2I1,1I1,2W0,2W1,1W0,1W1",
  ranks = 2 : i32, device = "cpu", placement = array<i32: 0, 1, 1, 0>, batch = 2,
  recompute = "except-last", step_us = 7.0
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
