// RUN: gpipe-opt "%s" --nn-fold-strides | FileCheck "%s"

// CHECK-LABEL: @stem
// CHECK: nn.conv {{.*}} <size[4, 4] strides[1, 1] dilations[1, 1] padding[0, 0]>
// CHECK-SAME: tensor<2x11x11x16xf32>, tensor<5x4x4x16xf32> -> tensor<2x8x8x5xf32>
nn.model @stem micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x16x16x3xf32>
  %w = nn.weight trained "w" : tensor<5x7x7x3xf32>
  %0 = nn.conv %x, %w <size [7, 7] strides [2, 2] dilations [1, 1] padding [3, 3]>
      groups 1 : tensor<2x16x16x3xf32>, tensor<5x7x7x3xf32> -> tensor<2x8x8x5xf32>
  nn.output "y" %0 : tensor<2x8x8x5xf32>
}

// CHECK-LABEL: @patches
// CHECK-NOT: nn.pad
// CHECK: nn.conv {{.*}} <size[1, 1] {{.*}} tensor<2x2x2x48xf32>, tensor<5x1x1x48xf32>
nn.model @patches micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x8x8x3xf32>
  %w = nn.weight trained "w" : tensor<5x4x4x3xf32>
  %0 = nn.conv %x, %w <size [4, 4] strides [4, 4] dilations [1, 1] padding [0, 0]>
      groups 1 : tensor<2x8x8x3xf32>, tensor<5x4x4x3xf32> -> tensor<2x2x2x5xf32>
  nn.output "y" %0 : tensor<2x2x2x5xf32>
}

// Enough channels already, and a stride whose blocks would be mostly zeros.
// CHECK-LABEL: @left_alone
// CHECK-NOT: nn.transpose
// CHECK: nn.conv {{.*}} strides[2]
// CHECK: nn.conv {{.*}} strides[5]
nn.model @left_alone micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x40x8xf32>
  %w = nn.weight trained "w" : tensor<1x2x8xf32>
  %v = nn.weight trained "v" : tensor<4x10x1xf32>
  %0 = nn.conv %x, %w <size [2] strides [2] dilations [1] padding [0]>
      groups 1 : tensor<2x40x8xf32>, tensor<1x2x8xf32> -> tensor<2x20x1xf32>
  %1 = nn.conv %0, %v <size [10] strides [5] dilations [1] padding [0]>
      groups 1 : tensor<2x20x1xf32>, tensor<4x10x1xf32> -> tensor<2x3x4xf32>
  nn.output "y" %1 : tensor<2x3x4xf32>
}
