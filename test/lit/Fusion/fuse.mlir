// RUN: gpipe-opt "%s" --split-input-file --nn-fuse --verify-diagnostics | FileCheck "%s"

// A reduction and its neighbours are one kernel, and views are its strides.
// CHECK: pipe.kernel @[[K:.*]] space [8, 4] row_rank 1
// CHECK: %[[X:.*]] = pipe.load %{{.*}} <0 + [1, 8]>
// CHECK: %[[E:.*]] = math.exp %[[X]]
// CHECK: %[[SUM:.*]] = pipe.reduce sum %[[E]]
// CHECK: %[[Y:.*]] = arith.divf %[[E]], %[[SUM]]
// CHECK: pipe.store %[[Y]], %{{.*}} <0 + [4, 1]>
// CHECK: pipe.program @rows
// CHECK-NEXT: nn.input
// CHECK-NEXT: pipe.launch forward @[[K]]
// CHECK-NEXT: pipe.output
nn.model @rows micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4x8xf32>
  %t = nn.transpose %x [1, 0] : tensor<4x8xf32> -> tensor<8x4xf32>
  %e = nn.unary exp %t : tensor<8x4xf32>
  %sum = nn.reduce sum %e : tensor<8x4xf32> -> tensor<8x1xf32>
  %wide = nn.broadcast %sum : tensor<8x1xf32> -> tensor<8x4xf32>
  %y = nn.binary div %e, %wide : tensor<8x4xf32>
  nn.output "y" %y : tensor<8x4xf32>
}

// -----
// Phases stay apart, equal kernels are shared, and a GEMM accumulates in place.
// CHECK: pipe.kernel @[[EXP:.*]] space [16]
// CHECK-NOT: pipe.kernel
// CHECK: pipe.library @[[GEMM:.*]] flops {{.*}} #pipe.gemm<{{.*}} a = <leading = 4, transposed = true{{.*}} accumulate = true
// CHECK: pipe.launch forward @[[EXP]]
// CHECK: pipe.launch input_gradient @[[EXP]]
// CHECK: pipe.launch weight_gradient @[[GEMM]]({{.*}}) accumulates
nn.model @phases micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4x4xf32>
  %0 = nn.unary exp %x : tensor<4x4xf32>
  %1 = nn.unary exp %0 {nn.phase = "input_gradient"} : tensor<4x4xf32>
  %2 = nn.transpose %0 [1, 0] : tensor<4x4xf32> -> tensor<4x4xf32>
  %3 = nn.matmul %2, %1 {nn.phase = "weight_gradient"} : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %4 = nn.accumulate %3 {nn.phase = "weight_gradient"} : tensor<4x4xf32>
  nn.output "y" %4 {nn.phase = "update"} : tensor<4x4xf32>
}

// -----
// CHECK: %[[AT:.*]] = pipe.index <-2 + [1]> : i32
// CHECK: %[[INSIDE:.*]] = arith.cmpi ult, %[[AT]], %c4_i32
// CHECK: pipe.load %{{.*}} <-2 + [1]> if %[[INSIDE]]
nn.model @pad micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4xf32>
  %y = nn.pad %x before [2] : tensor<4xf32> -> tensor<7xf32>
  nn.output "y" %y : tensor<7xf32>
}

// -----
nn.model @composite micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4xf32>
  // expected-error @+1 {{cannot be fused; run --nn-decompose first}}
  %y = nn.softmax %x : tensor<4xf32>
}

// -----
nn.model @columns micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4x4xf32>
  // expected-error @+1 {{cannot read its operands; run --nn-legalize-views first}}
  %y = nn.reduce sum %x : tensor<4x4xf32> -> tensor<1x4xf32>
}

// -----
nn.model @descend micro_batch_size 1 {
  %w = nn.weight trained "w" : tensor<4xf32>
  // expected-error @+1 {{cannot be fused; run --nn-apply-optimizer first}}
  nn.descend %w along %w : tensor<4xf32>
}
