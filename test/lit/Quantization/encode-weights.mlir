// RUN: gpipe-opt --nn-encode-weights "%s" | FileCheck "%s"

#int4 = #nn.encoding<bits = 4, group = 32, scales = bf16>
!w = tensor<96x64xf32>

// Two codes share a byte, and GEMMs read them from either side.
// CHECK-LABEL: @gemms
// CHECK: %[[CODES:.*]] = nn.weight frozen "w.int4.codes" {nn.storage = ui8} : tensor<96x32xi32>
// CHECK: %[[SCALES:.*]] = nn.weight frozen "w.int4.scales" {nn.storage = bf16} : tensor<96x2xf32>
// CHECK: nn.quantized_matmul %{{.*}}, transposed %[[CODES]] bits 4 scales %[[SCALES]]
// CHECK: nn.quantized_matmul %{{.*}}, %[[CODES]] bits 4 scales %[[SCALES]]
nn.model @gemms micro_batch_size 1 {
  %x = nn.input data "x" : tensor<2x64xf32>
  %w = nn.weight frozen "w" {nn.encoding = #int4} : !w
  %t = nn.transpose %w [1, 0] : !w -> tensor<64x96xf32>
  %0 = nn.matmul %x, %t : tensor<2x64xf32>, tensor<64x96xf32> -> tensor<2x96xf32>
  %1 = nn.matmul %0, %w : tensor<2x96xf32>, !w -> tensor<2x64xf32>
  nn.output "y" %1 : tensor<2x64xf32>
}

// Only the rows that are looked up become floats.
// CHECK-LABEL: @lookup
// CHECK-NOT: tensor<96x64xf32>
// CHECK: nn.gather {{.*}} {nn.storage = ui8} {{.*}} -> tensor<2x32xi32>
// CHECK: nn.gather {{.*}} {nn.storage = bf16} {{.*}} -> tensor<2x2xf32>
// CHECK-NOT: tensor<96x64xf32>
nn.model @lookup micro_batch_size 1 {
  %ids = nn.input data "ids" : tensor<2xi64>
  %w = nn.weight frozen "w" {nn.encoding = #int4} : !w
  %0 = nn.gather %w[%ids] axis 0 : !w, tensor<2xi64> -> tensor<2x64xf32>
  nn.output "y" %0 : tensor<2x64xf32>
}
