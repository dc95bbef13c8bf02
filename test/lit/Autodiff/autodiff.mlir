// RUN: gpipe-opt "%s" --split-input-file --nn-autodiff --verify-diagnostics | FileCheck "%s"

// Each use of the shared weight has an accumulator, and the data gets no gradient.
// CHECK: %[[W:.*]] = nn.weight trained "w"
// CHECK: nn.matmul {{.*}} {nn.origin = 2 : i64}
// CHECK: nn.matmul {{.*}} {nn.origin = 3 : i64}
// CHECK: nn.matmul {{.*}} {nn.origin = 3 : i64, nn.phase = "weight_gradient"}
// CHECK-NEXT: %[[LATER:.*]] = nn.accumulate
// CHECK: nn.matmul {{.*}} {nn.origin = 3 : i64, nn.phase = "input_gradient"}
// CHECK: nn.matmul {{.*}} {nn.origin = 2 : i64, nn.phase = "weight_gradient"}
// CHECK-NEXT: %[[EARLIER:.*]] = nn.accumulate
// CHECK-NOT: nn.matmul
// CHECK: nn.binary add %[[LATER]], %[[EARLIER]] {nn.phase = "update"}
// CHECK: nn.descend %[[W]] along
nn.model @train micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x3xf32>
  %w = nn.weight trained "w" : tensor<3x3xf32>
  %0 = nn.matmul %x, %w : tensor<2x3xf32>, tensor<3x3xf32> -> tensor<2x3xf32>
  %1 = nn.matmul %0, %w : tensor<2x3xf32>, tensor<3x3xf32> -> tensor<2x3xf32>
  %2 = nn.reduce sum %1 : tensor<2x3xf32> -> tensor<1x1xf32>
  %3 = nn.reshape %2 : tensor<1x1xf32> -> tensor<f32>
  %two = nn.constant dense<2.0> : tensor<f32>
  %sum = nn.accumulate %3 : tensor<f32>
  %count = nn.accumulate %two : tensor<f32>
  nn.output "loss_sum" %sum {nn.phase = "update"} : tensor<f32>
  nn.output "loss_count" %count {nn.phase = "update"} : tensor<f32>
}

// -----
// expected-error @+1 {{there is nothing to train}}
nn.model @train micro_batch_size 2 {
  %w = nn.weight frozen "w" : tensor<f32>
  %sum = nn.accumulate %w : tensor<f32>
  nn.output "loss_sum" %sum {nn.phase = "update"} : tensor<f32>
  nn.output "loss_count" %sum {nn.phase = "update"} : tensor<f32>
}

// -----
nn.model @train micro_batch_size 2 {
  %w = nn.weight trained "w" : tensor<1x4xf32>
  // expected-error @+1 {{has no gradient rule, and the loss depends on it}}
  %y, %scale = nn.normalize %w epsilon 0.1 : tensor<1x4xf32>, tensor<1x1xf32>
  %sum = nn.accumulate %scale : tensor<1x1xf32>
  nn.output "loss_sum" %sum {nn.phase = "update"} : tensor<1x1xf32>
  nn.output "loss_count" %sum {nn.phase = "update"} : tensor<1x1xf32>
}

// -----
// expected-error @+1 {{has no loss; run --nn-attach-loss first}}
nn.model @train micro_batch_size 2 {
  %w = nn.weight trained "w" : tensor<f32>
}
