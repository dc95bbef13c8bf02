// RUN: gpipe-opt "%s" --nn-recompute-elementwise | FileCheck "%s"

// CHECK: %[[A:.*]] = nn.matmul
// CHECK: %[[B:.*]] = nn.matmul
// CHECK: %[[BOTH:.*]] = nn.binary add %[[A]], %[[B]]
// CHECK: %[[SQUARE:.*]] = nn.binary mul %[[A]], %[[A]] {nn.phase = "input_gradient"}
// CHECK: %[[TANH:.*]] = nn.unary tanh %[[SQUARE]] {nn.phase = "input_gradient"}
// The sum has two large inputs, so it is cheaper to keep.
// CHECK: nn.binary mul %[[TANH]], %[[BOTH]]
nn.model @train micro_batch_size 2 {
  %x = nn.input data "x" : tensor<4x4xf32>
  %a = nn.matmul %x, %x : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %b = nn.matmul %a, %x : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %square = nn.binary mul %a, %a : tensor<4x4xf32>
  %tanh = nn.unary tanh %square : tensor<4x4xf32>
  %both = nn.binary add %a, %b : tensor<4x4xf32>
  %gradient = nn.binary mul %tanh, %both {nn.phase = "input_gradient"} : tensor<4x4xf32>
  nn.output "g" %gradient {nn.phase = "input_gradient"} : tensor<4x4xf32>
}
