// RUN: gpipe-opt "%s" --split-input-file --nn-autodiff | FileCheck "%s"

// A detached weight gets no gradient, and a proxy gets that of the value.
// CHECK-LABEL: nn.model @train
// CHECK: nn.weight {{.*}} "stopped"
// CHECK: %[[PROXY:.*]] = nn.weight trained "proxy"
// CHECK-NOT: nn.descend
// CHECK: nn.descend %[[PROXY]] along
// CHECK-NOT: nn.descend
nn.model @train micro_batch_size 1 {
  %x = nn.input data "x" : tensor<f32>
  %stopped = nn.weight trained "stopped" : tensor<f32>
  %proxy = nn.weight trained "proxy" : tensor<f32>
  %0 = nn.detach %stopped through %proxy : tensor<f32>
  %1 = nn.binary mul %0, %x : tensor<f32>
  %sum = nn.accumulate %1 : tensor<f32>
  %count = nn.accumulate %x : tensor<f32>
  nn.output "loss_sum" %sum {nn.phase = "update"} : tensor<f32>
  nn.output "loss_count" %count {nn.phase = "update"} : tensor<f32>
}

// -----
// A custom gradient's formula, here a reversal, moves to the backward pass.
// CHECK-LABEL: nn.model @train
// CHECK: %[[W:.*]] = nn.weight trained "w"
// CHECK-NOT: nn.custom_gradient
// CHECK: nn.unary neg {{.*}}nn.phase = "{{input|weight}}_gradient"
// CHECK: nn.descend %[[W]] along
nn.model @train micro_batch_size 1 {
  %x = nn.input data "x" : tensor<f32>
  %w = nn.weight trained "w" : tensor<f32>
  %value = nn.detach %w : tensor<f32>
  %seed = nn.incoming_gradient %value : tensor<f32>
  %reversed = nn.unary neg %seed : tensor<f32>
  %0 = nn.custom_gradient(%value) seeds(%seed) gives(%w) = (%reversed)
      : (tensor<f32>, tensor<f32>, tensor<f32>, tensor<f32>) -> tensor<f32>
  %1 = nn.binary mul %0, %x : tensor<f32>
  %sum = nn.accumulate %1 : tensor<f32>
  %count = nn.accumulate %x : tensor<f32>
  nn.output "loss_sum" %sum {nn.phase = "update"} : tensor<f32>
  nn.output "loss_count" %count {nn.phase = "update"} : tensor<f32>
}
