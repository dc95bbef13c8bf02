// RUN: gpipe-opt --nn-store-bytes "%s" | FileCheck "%s"

!m = tensor<4x4xi32>

// The left operand becomes unsigned bytes. The right one is stored as signed ones already.
// CHECK-DAG: %[[W:.*]] = nn.weight frozen "w" {nn.storage = si8}
// CHECK-DAG: %[[BYTES:.*]] = nn.unary copy %{{.*}} {nn.storage = ui8}
// CHECK: nn.matmul %[[BYTES]], %[[W]]
nn.model @infer micro_batch_size 1 {
  %x = nn.input data "x" : !m
  %w = nn.weight frozen "w" {nn.storage = si8} : !m
  %0 = nn.matmul %x, %w : !m, !m -> !m
  nn.output "y" %0 : !m
}
