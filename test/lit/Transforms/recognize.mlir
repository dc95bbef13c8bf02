// RUN: gpipe-opt "%s" --nn-recognize | FileCheck "%s"

// CHECK: %[[X:.*]] = nn.input
// CHECK: %[[SAFE:.*]] = nn.softmax safe %[[X]]
// CHECK: %[[OTHER:.*]] = nn.select
// CHECK: nn.output "zeroed" %[[SAFE]]
// CHECK: nn.output "filled" %[[OTHER]]
nn.model @infer micro_batch_size 1 {
  %x = nn.input data "x" : tensor<2x4xf32>
  %zeros = nn.constant dense<0.0> : tensor<2x4xf32>
  %ones = nn.constant dense<1.0> : tensor<2x4xf32>
  %p = nn.softmax %x : tensor<2x4xf32>
  %nan = nn.compare ne %p, %p : tensor<2x4xf32>
  %zeroed = nn.select %nan, %zeros, %p : tensor<2x4xf32>
  %filled = nn.select %nan, %ones, %p : tensor<2x4xf32>
  nn.output "zeroed" %zeroed : tensor<2x4xf32>
  nn.output "filled" %filled : tensor<2x4xf32>
}
