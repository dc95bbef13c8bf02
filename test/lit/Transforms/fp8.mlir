// RUN: gpipe-opt --nn-precision=precision=fp8 --nn-form-fp8 "%s" | FileCheck "%s"

!m = tensor<32x32xf32>

// CHECK: nn.fp8_linear none {{.*}} largest %[[X:[0-9]+]], %[[W:[0-9]+]] {nn.storage = bf16}
// A thin GEMM, the last one, and the first of the backward pass keep 16 bits.
// CHECK-COUNT-3: nn.matmul {{%[0-9]+, %[0-9]+ (:|{nn.storage|{nn.phase)}}
// The backward pass finds no magnitude again.
// CHECK: nn.fp8_linear {{.*}} largest %{{[0-9]+}}, %[[W]] {lhs_is_gradient
// CHECK: nn.fp8_linear {{.*}} largest %[[X]], {{.*}}rhs_is_gradient
nn.model @train micro_batch_size 1 {
  %x = nn.input data "x" : !m
  %w = nn.weight trained "w" : !m
  %thin = nn.weight trained "thin" : tensor<32x16xf32>
  %hidden = nn.matmul %x, %w : !m, !m -> !m
  %low = nn.matmul %hidden, %thin : !m, tensor<32x16xf32> -> tensor<32x16xf32>
  %active = nn.unary relu %low : tensor<32x16xf32>
  nn.output "low" %active : tensor<32x16xf32>
  %y = nn.matmul %hidden, %w : !m, !m -> !m
  nn.output "y" %y : !m
  %first = nn.matmul %y, %w {nn.phase = "input_gradient"} : !m, !m -> !m
  %second = nn.matmul %first, %w {nn.phase = "input_gradient"} : !m, !m -> !m
  %gradient = nn.matmul %x, %second {nn.phase = "weight_gradient"} : !m, !m -> !m
  %sum = nn.accumulate %gradient {nn.phase = "weight_gradient"} : !m
  nn.output "sum" %sum {nn.phase = "update"} : !m
}
