// RUN: gpipe-opt "%s" --nn-join-thin-gemms | FileCheck "%s"

!x = tensor<4096x1024xf32>
!low = tensor<4096x8xf32>
!thin = tensor<1024x8xf32>
!wide = tensor<1024x1024xf32>

// The two thin ones join, across a wide one. Copying the wide ones would cost more than it saves.
// CHECK: %[[BOTH:.*]] = nn.concat {{.*}} axis 1 : {{.*}} -> tensor<1024x16xf32>
// CHECK: %[[PRODUCT:.*]] = nn.matmul %{{.*}}, %[[BOTH]]
// CHECK: nn.slice %[[PRODUCT]] starts [0, 0]
// CHECK: nn.matmul {{.*}} -> tensor<4096x1024xf32>
// CHECK: nn.slice %[[PRODUCT]] starts [0, 8]
// CHECK: nn.matmul {{.*}} -> tensor<4096x1024xf32>
nn.model @train micro_batch_size 1 {
  %x = nn.input data "x" : !x
  %a = nn.weight trained "a" : !thin
  %0 = nn.matmul %x, %a : !x, !thin -> !low
  %v = nn.weight trained "v" : !wide
  %1 = nn.matmul %x, %v : !x, !wide -> !x
  %b = nn.weight trained "b" : !thin
  %2 = nn.matmul %x, %b : !x, !thin -> !low
  %w = nn.weight trained "w" : !wide
  %3 = nn.matmul %x, %w : !x, !wide -> !x
  nn.output "a" %0 : !low
  nn.output "v" %1 : !x
  nn.output "b" %2 : !low
  nn.output "w" %3 : !x
}
