// RUN: gpipe-opt "%s" --split-input-file --nn-join-weights=least-parts=1 | FileCheck "%s"

// By default none joins, since each is most of its model.
// RUN: gpipe-opt "%s" --split-input-file --nn-join-weights | not grep nn.parts

!x = tensor<4x16xf32>
!y = tensor<4x8xf32>

// One matrix is stored as PyTorch has it, and the other is transposed on loading.
// CHECK-LABEL: @joins
// CHECK: nn.weight frozen "a + b"
// CHECK-SAME: <name = "a", shape = [16, 16]>, #nn.part<name = "b", shape = [8, 16], permutation = [1, 0]>
// CHECK-SAME: tensor<24x16xf32>
// CHECK: %[[BOTH:.*]] = nn.matmul {{.*}} -> tensor<4x24xf32>
// CHECK: nn.slice %[[BOTH]] starts [0, 0] {{.*}} -> tensor<4x16xf32>
// CHECK: nn.slice %[[BOTH]] starts [0, 16] {{.*}} -> tensor<4x8xf32>
nn.model @joins micro_batch_size 4 {
  %x = nn.input data "x" : !x
  %stored = nn.weight frozen "a" : tensor<16x16xf32>
  %a = nn.transpose %stored [1, 0] : tensor<16x16xf32> -> tensor<16x16xf32>
  %0 = nn.matmul %x, %a : !x, tensor<16x16xf32> -> !x
  %b = nn.weight frozen "b" : tensor<16x8xf32>
  %1 = nn.matmul %x, %b : !x, tensor<16x8xf32> -> !y
  %2 = nn.unary tanh %0 : !x
  %3 = nn.unary tanh %1 : !y
  nn.output "a" %2 : !x
  nn.output "b" %3 : !y
}

// -----

!x = tensor<4x16xf32>
!w = tensor<16x16xf32>

// The second model would need a copy of "a" of its own.
// CHECK-LABEL: @both
// CHECK-NOT: nn.parts
nn.model @both micro_batch_size 4 {
  %x = nn.input data "x" : !x
  %a = nn.weight frozen "a" : !w
  %b = nn.weight frozen "b" : !w
  %0 = nn.matmul %x, %a : !x, !w -> !x
  %1 = nn.matmul %x, %b : !x, !w -> !x
  %2 = nn.binary mul %0, %1 : !x
  nn.output "ab" %2 : !x
}
nn.model @one micro_batch_size 4 {
  %x = nn.input data "x" : !x
  %a = nn.weight frozen "a" : !w
  %0 = nn.matmul %x, %a : !x, !w -> !x
  nn.output "a" %0 : !x
}
