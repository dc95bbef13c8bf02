// RUN: gpipe-opt "%s" --canonicalize | FileCheck "%s"

// CHECK-LABEL: @shape_arithmetic
// CHECK-NEXT: %[[C:.*]] = nn.constant dense<[24, 8, 3]>
// CHECK-NEXT: nn.output "y" %[[C]]
nn.model @shape_arithmetic micro_batch_size 1 {
  %shape = nn.constant dense<[8, 24]> : tensor<2xi64>
  %order = nn.constant dense<[-1, 0]> : tensor<2xi64>
  %swapped = nn.gather %shape[%order] axis 0 : tensor<2xi64>, tensor<2xi64> -> tensor<2xi64>
  %a = nn.slice %shape starts [1] steps [1] : tensor<2xi64> -> tensor<1xi64>
  %b = nn.slice %shape starts [0] steps [1] : tensor<2xi64> -> tensor<1xi64>
  %ratio = nn.binary div %a, %b : tensor<1xi64>
  %y = nn.concat %swapped, %ratio axis 0 : tensor<2xi64>, tensor<1xi64> -> tensor<3xi64>
  nn.output "y" %y : tensor<3xi64>
}

// CHECK-LABEL: @ops_that_change_nothing
// CHECK-NEXT: %[[X:.*]] = nn.input
// CHECK-NEXT: nn.output "y" %[[X]]
nn.model @ops_that_change_nothing micro_batch_size 1 {
  %x = nn.input data "x" : tensor<2x3xf32>
  %ones = nn.constant dense<1.0> : tensor<3x2xf32>
  %0 = nn.transpose %x [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  %1 = nn.binary mul %ones, %0 : tensor<3x2xf32>
  %2 = nn.transpose %1 [1, 0] : tensor<3x2xf32> -> tensor<2x3xf32>
  nn.output "y" %2 : tensor<2x3xf32>
}

// CHECK-LABEL: @large_results_stay_ops
// CHECK: nn.broadcast
nn.model @large_results_stay_ops micro_batch_size 1 {
  %row = nn.constant dense<[[1.0, 2.0]]> : tensor<1x2xf32>
  %y = nn.broadcast %row : tensor<1x2xf32> -> tensor<9999x2xf32>
  nn.output "y" %y : tensor<9999x2xf32>
}

// CHECK-LABEL: @division_never_traps
// CHECK-NEXT: dense<[0, -9223372036854775808]>
nn.model @division_never_traps micro_batch_size 1 {
  %x = nn.constant dense<[7, -9223372036854775808]> : tensor<2xi64>
  %d = nn.constant dense<[0, -1]> : tensor<2xi64>
  %y = nn.binary div %x, %d : tensor<2xi64>
  nn.output "y" %y : tensor<2xi64>
}
