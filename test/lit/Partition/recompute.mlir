// RUN: gpipe-opt "%s" --pipe-recompute | FileCheck "%s"
// RUN: gpipe-opt "%s" --pipe-recompute --pipe-partition --pipe-schedule="schedule=gpipe batch=3" \
// RUN:   --pipe-order-transfers --pipe-allocate | FileCheck "%s" --check-prefix=STAGES
// RUN: not gpipe-opt "%s" --pipe-partition 2>&1 | FileCheck "%s" --check-prefix=EARLY

pipe.library @first flops 0 bytes 0 = #pipe.gemm<m = 1, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>
pipe.library @second flops 0 bytes 0 = #pipe.gemm<m = 2, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>
pipe.library @gradient flops 0 bytes 0 = #pipe.gemm<m = 3, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>

!t = tensor<64xf32>

// A copy stands before its first reader, and reads what is kept or copied.
// CHECK-LABEL: @lazy
// CHECK: %[[KEPT:.*]] = pipe.launch forward @first
// CHECK-NEXT: pipe.launch forward @second
// CHECK-NEXT: %[[LAST:.*]] = pipe.launch forward @second
// CHECK-NEXT: %[[G:.*]] = pipe.launch input_gradient @gradient(%[[LAST]])
// CHECK-NEXT: %[[AGAIN:.*]] = pipe.launch forward @second(%[[KEPT]]) {fragment = 1 : i32, rank = 0 : i32}
// CHECK-NEXT: pipe.launch weight_gradient @gradient(%[[G]], %[[AGAIN]])
// EARLY: recomputes results; run --pipe-recompute first
pipe.program @lazy micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 1>, plan = #pipe.plan<target = cpu, recompute = auto>} {
  %x = nn.input data "x" : !t
  %0 = pipe.launch forward @first(%x) {rank = 0 : i32} : (!t) -> !t
  %1 = pipe.launch forward @second(%0) {rank = 0 : i32, recomputes = array<i32: 0>} : (!t) -> !t
  %2 = pipe.launch forward @second(%1) {rank = 0 : i32} : (!t) -> !t
  %3 = pipe.launch input_gradient @gradient(%2) {rank = 0 : i32} : (!t) -> !t
  %4 = pipe.launch weight_gradient @gradient(%3, %1) accumulates {rank = 0 : i32} : (!t, !t) -> !t
}

// CHECK-LABEL: @except_last
// CHECK: %[[ORIGINAL:.*]] = pipe.launch forward @first
// CHECK-NEXT: %[[AGAIN:.*]] = pipe.launch forward @first
// CHECK-NEXT: %[[EITHER:.*]] = pipe.restore %[[AGAIN]] or %[[ORIGINAL]]
// CHECK-NEXT: pipe.launch weight_gradient @gradient(%[[EITHER]])

// Frame 6 has the restored value, and frame 7 its original. They meet in the last micro-batch.
// STAGES-LABEL: @except_last
// STAGES: pipe.launch forward @first{{.*}}#pipe.at<7 + 0>
// STAGES: pipe.fragment recompute
// STAGES: pipe.launch forward @first{{.*}}#pipe.at<6 + 0>
// STAGES: frames = dense<{{.*}}, [0, 0, 0, 0, 0, {{[0-9]+}}, [[SAME:[0-9]+]], [[SAME]], {{[0-9]+}}, {{[0-9]+}}]]>
// STAGES: pipe.run recompute micro_batch 1
// STAGES-NOT: pipe.run recompute
pipe.program @except_last micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 1>, plan = #pipe.plan<target = cpu, recompute = except_last>} {
  %x = nn.input data "x" : !t
  %0 = pipe.launch forward @first(%x) {rank = 0 : i32, recomputes = array<i32: 0>} : (!t) -> !t
  %1 = pipe.launch weight_gradient @gradient(%0) accumulates {rank = 0 : i32} : (!t) -> !t
}
