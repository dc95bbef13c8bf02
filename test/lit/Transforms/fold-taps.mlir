// RUN: gpipe-opt "%s" --nn-fold-taps | FileCheck "%s"

// CHECK-LABEL: @stem
// CHECK: nn.conv {{.*}} <size[7, 1] strides[2, 1] dilations[1, 1] padding[3, 0]>
// CHECK-SAME: tensor<2x16x8x32xf32>, tensor<5x7x1x32xf32> -> tensor<2x8x8x5xf32>
nn.model @stem micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x16x16x3xf32>
  %w = nn.weight trained "w" : tensor<5x7x7x3xf32>
  %0 = nn.conv %x, %w <size [7, 7] strides [2, 2] dilations [1, 1] padding [3, 3]>
      groups 1 : tensor<2x16x16x3xf32>, tensor<5x7x7x3xf32> -> tensor<2x8x8x5xf32>
  nn.output "y" %0 : tensor<2x8x8x5xf32>
}

// Windows that start and end on blocks of 80 samples need no copy.
// CHECK-LABEL: @spectrum
// CHECK-NOT: nn.pad
// CHECK: nn.conv {{.*}} <size[5] strides[2] {{.*}} tensor<2x9x80xf32>, tensor<4x5x80xf32>
nn.model @spectrum micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x720x1xf32>
  %w = nn.weight trained "w" : tensor<4x400x1xf32>
  %0 = nn.conv %x, %w <size [400] strides [160] dilations [1] padding [0]>
      groups 1 : tensor<2x720x1xf32>, tensor<4x400x1xf32> -> tensor<2x3x4xf32>
  nn.output "y" %0 : tensor<2x3x4xf32>
}

// Enough channels already, and too many taps.
// CHECK-LABEL: @left_alone
// CHECK-NOT: nn.pad
// CHECK: nn.conv {{.*}} strides[2]
// CHECK: nn.conv {{.*}} <size[17]
nn.model @left_alone micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x40x8xf32>
  %w = nn.weight trained "w" : tensor<1x2x8xf32>
  %v = nn.weight trained "v" : tensor<4x17x1xf32>
  %0 = nn.conv %x, %w <size [2] strides [2] dilations [1] padding [0]>
      groups 1 : tensor<2x40x8xf32>, tensor<1x2x8xf32> -> tensor<2x20x1xf32>
  %1 = nn.conv %0, %v <size [17] strides [1] dilations [1] padding [0]>
      groups 1 : tensor<2x20x1xf32>, tensor<4x17x1xf32> -> tensor<2x4x4xf32>
  nn.output "y" %1 : tensor<2x4x4xf32>
}
