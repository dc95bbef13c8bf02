// RUN: gpipe-opt "%s" --nn-fuse --pipe-print-costs=devices=H100,L4 -o /dev/null 2>&1 | FileCheck "%s"
// RUN: gpipe-opt "%s" --nn-fuse=per-node --pipe-print-costs -o /dev/null 2>&1 \
// RUN:   | FileCheck "%s" --check-prefix=NODES
// RUN: not gpipe-opt "%s" --pipe-print-costs=devices=L5 2>&1 | FileCheck "%s" --check-prefix=UNKNOWN

// The GEMM has 2 * 8 * 16 * 4 operations, and moves 4 * (32 + 64 + 128) bytes.
// CHECK: program phase routine flops bytes H100-SXM L4
// CHECK-NEXT: layer forward matmul_0 1024 896 {{[0-9.]+ [0-9.]+$}}
// CHECK-NEXT: layer forward fused_{{[a-z_0-9]+}} 0 1024
// CHECK-NOT: layer

// The two ops of one node still share a kernel.
// NODES: matmul_0
// NODES-NEXT: fused_exp_1 0 1024
// NODES-NEXT: fused_tanh_2 0 1024
// NODES-NOT: layer

// UNKNOWN: unknown device 'L5'; the nearest names are L4
nn.model @layer micro_batch_size 1 {
  %x = nn.input data "x" : tensor<8x4xf32>
  %w = nn.input data "w" : tensor<4x16xf32>
  %p = nn.matmul %x, %w : tensor<8x4xf32>, tensor<4x16xf32> -> tensor<8x16xf32> loc("product")
  %e = nn.unary exp %p : tensor<8x16xf32> loc("first")
  %s = nn.binary mul %e, %e : tensor<8x16xf32> loc("first")
  %y = nn.unary tanh %s : tensor<8x16xf32> loc("second")
  nn.output "y" %y : tensor<8x16xf32>
}
