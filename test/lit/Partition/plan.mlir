// RUN: gpipe-opt "%s" --pipe-plan=stages=2 | FileCheck "%s"
// RUN: gpipe-opt "%s" --pipe-plan="stages=9 at-most" | FileCheck "%s" --check-prefix=FEWER
// RUN: not gpipe-opt "%s" --pipe-plan=stages=9 2>&1 | FileCheck "%s" --check-prefix=MANY
// RUN: not gpipe-opt "%s" --pipe-plan=device=abacus 2>&1 | FileCheck "%s" --check-prefix=DEVICE
// RUN: not gpipe-opt "%s" --pipe-plan=stages=0 2>&1 | FileCheck "%s" --check-prefix=NONE
// RUN: not gpipe-opt "%s" --pipe-schedule 2>&1 | FileCheck "%s" --check-prefix=EARLY

// With their launches, these take 100 and 300 microseconds on the nominal core.
pipe.library @light "matmul" {} flops 5940000 bytes 0
pipe.library @heavy "matmul" {} flops 17940000 bytes 0

!t = tensor<4xf32>

// The heavy backward launch belongs to the first unit, so that one has a stage to itself.
// CHECK: lower_bound_us = 3.000000e+02 : f64, ranks = 2
// CHECK: pipe.launch forward @light({{.*}}) {cost_us = 1.000000e+02 : f64} :
// CHECK: pipe.launch forward @light{{.*}} rank = 0
// CHECK: pipe.launch forward @light{{.*}} rank = 1
// CHECK: pipe.launch forward @light{{.*}} rank = 1
// CHECK: pipe.launch input_gradient @heavy{{.*}} rank = 0
// FEWER: ranks = 3
// MANY: the model cannot fill 9 stages: it compiles to 3 kernels
// NONE: a pipeline needs at least one stage
// EARLY: has no stages; run --pipe-partition first
// DEVICE: unknown device 'abacus'
pipe.program @train micro_batch_size 1 {
  %x = nn.input data "x" : !t
  %table = nn.weight frozen "table" : !t
  %constant = pipe.launch forward @light(%table) : (!t) -> !t
  %0 = pipe.launch forward @light(%x, %constant) {origins = array<i64: 0>} : (!t, !t) -> !t
  %1 = pipe.launch forward @light(%0) {origins = array<i64: 1>} : (!t) -> !t
  %2 = pipe.launch forward @light(%1) {origins = array<i64: 2>} : (!t) -> !t
  %3 = pipe.launch input_gradient @heavy(%2) {origins = array<i64: 0>} : (!t) -> !t
}
