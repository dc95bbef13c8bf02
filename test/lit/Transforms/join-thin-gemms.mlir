// RUN: gpipe-opt "%s" --nn-join-thin-gemms=least-parts=1 | FileCheck "%s"

!x = tensor<4096x1024xf32>
!low = tensor<4096x8xf32>
!thin = tensor<1024x8xf32>
!wide = tensor<1024x1024xf32>

// The two thin ones join, across a wide one. Copying the wide one would cost more than it saves.
// CHECK: %[[BOTH:.*]] = nn.concat {{.*}} axis 1 : {{.*}} -> tensor<1024x16xf32>
// CHECK: %[[PRODUCT:.*]] = nn.matmul %{{.*}}, %[[BOTH]]
// CHECK: nn.slice %[[PRODUCT]] starts [0, 0]
// CHECK: nn.matmul {{.*}} -> tensor<4096x1024xf32>
// CHECK: nn.slice %[[PRODUCT]] starts [0, 8]
// No gradient reaches "c".
// CHECK: nn.weight trained "c"
// CHECK-NEXT: nn.matmul {{.*}} -> tensor<4096x8xf32>
module attributes {nn.callers_loss} {
  nn.model @train micro_batch_size 1 {
    %x = nn.input data "x" : !x
    %a = nn.weight trained "a" : !thin
    %0 = nn.matmul %x, %a : !x, !thin -> !low
    %v = nn.weight trained "v" : !wide
    %1 = nn.matmul %x, %v : !x, !wide -> !x
    %b = nn.weight trained "b" : !thin
    %2 = nn.matmul %x, %b : !x, !thin -> !low
    %c = nn.weight trained "c" : !thin
    %3 = nn.matmul %x, %c : !x, !thin -> !low
    %4 = nn.binary mul %0, %2 : !low
    %5 = nn.unary tanh %1 : !x
    %6 = nn.unary floor %3 : !low
    nn.output "ab" %4 : !low
    nn.output "v" %5 : !x
    nn.output "c" %6 : !low
  }
}
