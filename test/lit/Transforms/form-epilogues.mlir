// RUN: gpipe-opt --nn-form-epilogues "%s" | FileCheck "%s"

!m = tensor<4x4xf32>

// CHECK-LABEL: @infer
// The library's ReLU would hide a NaN.
// CHECK: %[[FIRST:.*]] = nn.linear none %{{.*}} bias
// CHECK: %[[RELU:.*]] = nn.unary relu %[[FIRST]]
// CHECK: %[[SUM:.*]] = nn.linear none %[[RELU]], %{{.*}} bias
// CHECK: nn.unary relu %[[SUM]]
// CHECK-NOT: nn.matmul
nn.model @infer micro_batch_size 1 {
  %x = nn.input data "x" : !m
  %vector = nn.weight trained "bias" : tensor<1x4xf32>
  %bias = nn.broadcast %vector : tensor<1x4xf32> -> !m
  %0 = nn.matmul %x, %x : !m, !m -> !m
  %1 = nn.binary add %0, %bias : !m
  %2 = nn.unary relu %1 : !m
  %3 = nn.matmul %2, %x : !m, !m -> !m
  %4 = nn.binary add %bias, %3 : !m
  %5 = nn.unary relu %4 : !m
  %6 = nn.binary mul %4, %5 : !m
  nn.output "y" %6 : !m
}
