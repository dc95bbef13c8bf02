// RUN: gpipe-opt "%s" --nn-legalize-views | FileCheck "%s"

// CHECK-LABEL: @columns_become_rows
// CHECK: %[[T:.*]] = nn.transpose %{{.*}} [1, 0]
// CHECK: %[[E:.*]] = nn.unary exp %[[T]]
// CHECK: nn.reduce sum %[[E]] : tensor<3x8xf32> -> tensor<3x1xf32>
nn.model @columns_become_rows micro_batch_size 1 {
  %x = nn.input data "x" : tensor<8x3xf32>
  %e = nn.unary exp %x : tensor<8x3xf32>
  %y = nn.reduce sum %e : tensor<8x3xf32> -> tensor<1x3xf32>
  nn.output "y" %y : tensor<1x3xf32>
}

// CHECK-LABEL: @transposed_product
// CHECK-NOT: copy
// CHECK: %[[Y:.*]] = nn.matmul {{.*}} : tensor<4x3xf32>, tensor<3x2xf32> -> tensor<4x2xf32>
// CHECK-NEXT: nn.output "y" %[[Y]]
nn.model @transposed_product micro_batch_size 1 {
  %a = nn.input data "a" : tensor<2x3xf32>
  %b = nn.input data "b" : tensor<3x4xf32>
  %c = nn.matmul %a, %b : tensor<2x3xf32>, tensor<3x4xf32> -> tensor<2x4xf32>
  %y = nn.transpose %c [1, 0] : tensor<2x4xf32> -> tensor<4x2xf32>
  nn.output "y" %y : tensor<4x2xf32>
}

// A matrix needs one axis of stride 1.
// CHECK-LABEL: @beyond_a_library
// CHECK: %[[COPY:.*]] = nn.unary copy
// CHECK: nn.matmul %[[COPY]]
nn.model @beyond_a_library micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4x4xf32>
  %a = nn.slice %x starts [0, 0] steps [2, 2] : tensor<4x4xf32> -> tensor<2x2xf32>
  %b = nn.slice %x starts [1, 1] steps [1, 1] : tensor<4x4xf32> -> tensor<2x2xf32>
  %y = nn.matmul %a, %b : tensor<2x2xf32>, tensor<2x2xf32> -> tensor<2x2xf32>
  nn.output "y" %y : tensor<2x2xf32>
}

// Rows of 3 fall unevenly in runs of 2.
// CHECK-LABEL: @beyond_strides
// CHECK: nn.reshape
// CHECK-NEXT: nn.unary copy
// CHECK-NEXT: nn.transpose
nn.model @beyond_strides micro_batch_size 1 {
  %x = nn.input data "x" : tensor<2x3xf32>
  %0 = nn.transpose %x [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  %1 = nn.reshape %0 : tensor<3x2xf32> -> tensor<2x3xf32>
  %2 = nn.transpose %1 [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  %y = nn.unary exp %2 : tensor<3x2xf32>
  nn.output "y" %y : tensor<3x2xf32>
}
