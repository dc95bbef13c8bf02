// RUN: gpipe-opt "%s" --nn-split-column-sums="fewest-elements=0" | FileCheck "%s" --check-prefix=SPLIT
// RUN: gpipe-opt "%s" --nn-split-column-sums="fewest-elements=0" --nn-legalize-views --nn-fuse > "%t"
// RUN: FileCheck "%s" < "%t"
// RUN: not gpipe-opt "%t" --pipe-vectorize-kernels 2>&1 | FileCheck "%s" --check-prefix=CPU

// CPU: has partial sums, which are for CUDA

// Two sums over one tensor share the kernel that writes it, though one reads it transposed.

// SPLIT-COUNT-2: nn.partial_sums {{.*}} : tensor<512x16xf32> -> tensor<64x16xf32>
// CHECK: pipe.kernel @fused_tanh_partial_sums_{{.*}} space [512, 16] row_rank 0
// CHECK-COUNT-2: pipe.store sums {{.*}} <0 + [0, 1]> : memref<1024xf32>
nn.model @infer micro_batch_size 1 {
  %x = nn.input data "x" : tensor<512x16xf32>
  %y = nn.unary tanh %x : tensor<512x16xf32>
  %sums = nn.reduce sum %y : tensor<512x16xf32> -> tensor<1x16xf32>
  %square = nn.binary mul %y, %y : tensor<512x16xf32>
  %turned = nn.transpose %square [1, 0] : tensor<512x16xf32> -> tensor<16x512xf32>
  %squares = nn.reduce sum %turned : tensor<16x512xf32> -> tensor<16x1xf32>
  nn.output "y" %y : tensor<512x16xf32>
  nn.output "sums" %sums : tensor<1x16xf32>
  nn.output "squares" %squares : tensor<16x1xf32>
}

// Rows, and maxima, stay as they are.

// SPLIT-LABEL: nn.model @eval
// SPLIT-NOT: nn.partial_sums
nn.model @eval micro_batch_size 1 {
  %x = nn.input data "x" : tensor<128x128xf32>
  %rows = nn.reduce sum %x : tensor<128x128xf32> -> tensor<128x1xf32>
  %maxima = nn.reduce max %x : tensor<128x128xf32> -> tensor<1x128xf32>
  nn.output "rows" %rows : tensor<128x1xf32>
  nn.output "maxima" %maxima : tensor<1x128xf32>
}
