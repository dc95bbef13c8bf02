// RUN: gpipe-opt "%s" --nn-spread-experts=ranks=2 | FileCheck "%s"
// RUN: gpipe-opt "%s" --nn-attach-loss=loss=mse --nn-autodiff | FileCheck "%s" --check-prefix=BACK
// RUN: not gpipe-opt "%s" --nn-spread-experts=ranks=4 2>&1 | FileCheck "%s" --check-prefix=ODD

// Both GEMMs and the activation are in one loop, so the wide rows stay with the experts' rank.
// CHECK: nn.weight trained "up" {{.*}}group = expert{{.*}} tensor<3x16x32xf32>
// CHECK: nn.weight trained "down" {{.*}}group = expert{{.*}} tensor<3x32x16xf32>
// CHECK: nn.sort
// CHECK: nn.step {{.*}}experts = 3
// CHECK: nn.routed_matmul
// CHECK-NEXT: nn.unary tanh
// CHECK-NEXT: nn.routed_matmul
// CHECK-NEXT: nn.stack {{.*}} tensor<64x16xf32>

// BACK-LABEL: nn.model @train
// BACK: nn.routed_outer {{.*}} -> tensor<6x32x16xf32>
// BACK: nn.routed_outer {{.*}} -> tensor<6x16x32xf32>

// ODD: --expert-parallel 4 does not divide a layer's 6 experts

nn.model @infer micro_batch_size 64 {
  %x = nn.input data "x" {batch_axis = 0} : tensor<64x16xf32>
  %experts = nn.input data "experts" {batch_axis = 0} : tensor<64xi64>
  %up = nn.weight trained "up" : tensor<6x16x32xf32>
  %down = nn.weight trained "down" : tensor<6x32x16xf32>
  %0 = nn.routed_matmul %x, %up by %experts : tensor<64x16xf32>, tensor<6x16x32xf32>, tensor<64xi64> -> tensor<64x32xf32>
  %1 = nn.unary tanh %0 : tensor<64x32xf32>
  %2 = nn.routed_matmul %1, %down by %experts : tensor<64x32xf32>, tensor<6x32x16xf32>, tensor<64xi64> -> tensor<64x16xf32>
  nn.output "y" %2 {batch_axis = 0} : tensor<64x16xf32>
}
