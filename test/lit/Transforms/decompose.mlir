// RUN: gpipe-opt "%s" --nn-decompose | FileCheck "%s" --implicit-check-not=nn.softmax \
// RUN:   --implicit-check-not=nn.normalize --implicit-check-not=nn.cross_entropy --implicit-check-not=nn.concat

// CHECK-LABEL: @softmax
// CHECK: nn.reduce max {{.*}} {nn.origin = 7 : i64}
// CHECK: nn.unary exp
// CHECK: nn.reduce sum
nn.model @softmax micro_batch_size 1 {
  %x = nn.input data "x" : tensor<2x4xf32>
  %y = nn.softmax %x {nn.origin = 7} : tensor<2x4xf32>
  nn.output "y" %y : tensor<2x4xf32>
}

// CHECK-LABEL: @normalize
// CHECK: nn.reduce sum
// CHECK: %[[CENTRED:.*]] = nn.binary sub
// CHECK: nn.binary mul %[[CENTRED]], %[[CENTRED]]
// CHECK: nn.unary sqrt
nn.model @normalize micro_batch_size 1 {
  %x = nn.input data "x" : tensor<2x4xf32>
  %y, %scale = nn.normalize %x epsilon 0.1 : tensor<2x4xf32>, tensor<2x1xf32>
  nn.output "y" %y : tensor<2x4xf32>
}

// CHECK-LABEL: @cross_entropy
// CHECK: nn.unary log
// CHECK: nn.iota : tensor<4xi32>
// CHECK: nn.compare eq
nn.model @cross_entropy micro_batch_size 1 {
  %x = nn.input data "x" : tensor<2x4xf32>
  %labels = nn.input data "labels" : tensor<2x1xi64>
  %loss, %lse = nn.cross_entropy %x, %labels : tensor<2x4xf32>, tensor<2x1xi64> -> tensor<2x1xf32>
  nn.output "y" %loss : tensor<2x1xf32>
}

// CHECK-LABEL: @concat
// CHECK: %[[FIRST:.*]] = nn.pad %{{.*}} before [0]
// CHECK: %[[SECOND:.*]] = nn.pad %{{.*}} before [4]
// CHECK: nn.select %{{.*}}, %[[FIRST]], %[[SECOND]]
nn.model @concat micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4xf32>
  %y = nn.concat %x, %x axis 0 : tensor<4xf32>, tensor<4xf32> -> tensor<8xf32>
  nn.output "y" %y : tensor<8xf32>
}
