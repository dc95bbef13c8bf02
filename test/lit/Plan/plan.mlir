// RUN: gpipe-opt "%s" --pipe-plan=stages=2 | FileCheck "%s"
// RUN: gpipe-opt "%s" --pipe-plan="stages=1 chunks=3 schedule=interleaved recompute=always" \
// RUN:   | FileCheck "%s" --check-prefix=CHUNKS
// RUN: not gpipe-opt "%s" --pipe-plan=memory=100 2>&1 | FileCheck "%s" --check-prefix=FULL
// RUN: not gpipe-opt "%s" --pipe-plan=stages=9 2>&1 | FileCheck "%s" --check-prefix=MANY
// RUN: not gpipe-opt "%s" --pipe-plan=devices=abacus 2>&1 | FileCheck "%s" --check-prefix=DEVICE
// RUN: not gpipe-opt "%s" --pipe-plan=stages=-1 2>&1 | FileCheck "%s" --check-prefix=NONE
// RUN: not gpipe-opt "%s" --pipe-schedule 2>&1 | FileCheck "%s" --check-prefix=EARLY

pipe.library @light flops 33554432 bytes 786432 = #pipe.gemm<m = 256, n = 256, k = 256, a = <leading = 256>, b = <leading = 256>>
pipe.library @heavy flops 100663296 bytes 1835008 = #pipe.gemm<m = 256, n = 256, k = 768, a = <leading = 768>, b = <leading = 256>>

!t = tensor<4xf32>

pipe.global @table frozen "table" of !t

// The heavy backward launch belongs to the first unit, so that one has a stage to itself.
// CHECK: #pipe.mesh<stage = 2>{{.*}} kernel_chunks = [0, 1, 1]
// CHECK: pipe.launch forward @light({{.*}}) {cost_us = {{[^,]*}} : f64} :
// CHECK: pipe.launch forward @light{{.*}} rank = 0
// CHECK: pipe.launch forward @light{{.*}} rank = 1
// CHECK: pipe.launch forward @light{{.*}} rank = 1
// CHECK: pipe.launch input_gradient @heavy{{.*}} rank = 0
// CHUNKS: placement = [0, 0, 0]{{.*}} #pipe.schedule<"interleaved" [forward 0 0, forward 1 0, forward 2 0,
// CHUNKS: pipe.launch forward @light{{.*}} {chunk = 2 : i32
// FULL: no plan fits: stage 0 needs
// MANY: the model cannot fill 9 stages: it compiles to 3 kernels
// NONE: the option 'stages' cannot be '-1'
// EARLY: has no fragments; run --pipe-partition first
// DEVICE: unknown device 'abacus'
pipe.program @train micro_batch_size 1 {
  %x = nn.input data "x" : !t
  %table = pipe.use @table : !t
  %constant = pipe.launch forward @light(%table) : (!t) -> !t
  %0 = pipe.launch forward @light(%x, %constant) {origins = array<i64: 0>} : (!t, !t) -> !t
  %1 = pipe.launch forward @light(%0) {origins = array<i64: 1>} : (!t) -> !t
  %2 = pipe.launch forward @light(%1) {origins = array<i64: 2>} : (!t) -> !t
  %3 = pipe.launch input_gradient @heavy(%2) {origins = array<i64: 0>} : (!t) -> !t
}
