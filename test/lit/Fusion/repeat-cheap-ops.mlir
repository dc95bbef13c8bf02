// RUN: gpipe-opt "%s" --nn-legalize-views --nn-fuse | FileCheck "%s"

// The second kernel loads one tensor either way, so the first stores nothing for it.

// CHECK-LABEL: pipe.program @infer
// CHECK: pipe.launch {{.*}} : (tensor<8x4xf32>) -> tensor<1x1xf32>
// CHECK: pipe.launch {{.*}} : (tensor<8x4xf32>, tensor<1x1xf32>) -> tensor<8x4xf32>
nn.model @infer micro_batch_size 1 {
  %x = nn.input data "x" : tensor<8x4xf32>
  %y = nn.unary relu %x : tensor<8x4xf32>
  %total = nn.reduce sum %y : tensor<8x4xf32> -> tensor<1x1xf32>
  %square = nn.matmul %total, %total : tensor<1x1xf32>, tensor<1x1xf32> -> tensor<1x1xf32>
  %all = nn.broadcast %square : tensor<1x1xf32> -> tensor<8x4xf32>
  %z = nn.binary mul %y, %all : tensor<8x4xf32>
  nn.output "z" %z : tensor<8x4xf32>
}

// Here it would have to load two.

// CHECK-LABEL: pipe.program @eval
// CHECK: pipe.launch {{.*}} : (tensor<8x4xf32>, tensor<8x4xf32>) -> (tensor<8x4xf32>, tensor<1x1xf32>)
nn.model @eval micro_batch_size 1 {
  %x = nn.input data "x" : tensor<8x4xf32>
  %other = nn.input data "other" : tensor<8x4xf32>
  %y = nn.binary add %x, %other : tensor<8x4xf32>
  %total = nn.reduce sum %y : tensor<8x4xf32> -> tensor<1x1xf32>
  %square = nn.matmul %total, %total : tensor<1x1xf32>, tensor<1x1xf32> -> tensor<1x1xf32>
  %all = nn.broadcast %square : tensor<1x1xf32> -> tensor<8x4xf32>
  %z = nn.binary mul %y, %all : tensor<8x4xf32>
  nn.output "z" %z : tensor<8x4xf32>
}
