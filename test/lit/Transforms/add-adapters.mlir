// RUN: gpipe-opt --nn-add-adapters="weights=table,linear,filter keep=head rank=2" "%s" -o "%t"
// RUN: FileCheck "%s" < "%t"
// RUN: gpipe-opt --nn-precision=precision=bf16 "%t" | FileCheck "%s" --check-prefix=BF16
// RUN: not gpipe-opt --nn-add-adapters=weights=bias "%s" 2>&1 | FileCheck "%s" --check-prefix=VECTOR

// VECTOR: 'bias' is no weight of a GEMM, a convolution or a lookup

// No matrix that was frozen has a float32 copy, and what is looked up is widened.
// BF16-NOT: nn.weight frozen "{{table|linear|filter}}"
// BF16: %[[TABLE:.*]] = nn.weight rounded "table" {nn.storage = bf16}
// BF16: %[[ROWS:.*]] = nn.gather %[[TABLE]]{{.*}} {nn.storage = bf16}
// BF16: nn.unary copy %[[ROWS]] :
// BF16-NOT: nn.weight frozen "{{table|linear|filter}}"

// CHECK: module attributes {nn.adapters}
nn.model @infer micro_batch_size 3 {
  %ids = nn.input data "ids" : tensor<3xi64>

  // CHECK: %[[B:.*]] = nn.weight trained "table.lora_B" : tensor<9x2xf32>
  // CHECK: %[[A:.*]] = nn.weight trained "table.lora_A" : tensor<2x4xf32>
  // CHECK: nn.weight frozen "gpipe.lora_scale" : tensor<f32>
  // CHECK: %[[TABLE:.*]] = nn.weight frozen "table"
  // CHECK: %[[ROWS:.*]] = nn.gather %[[B]]
  // CHECK: %[[SCALED:.*]] = nn.binary mul %[[ROWS]]
  // CHECK: %[[CHANGE:.*]] = nn.matmul %[[SCALED]], %[[A]]
  // CHECK: %[[PLAIN:.*]] = nn.gather %[[TABLE]]
  // CHECK: %[[X:.*]] = nn.binary add %[[PLAIN]], %[[CHANGE]]
  %table = nn.weight trained "table" : tensor<9x4xf32>
  %x = nn.gather %table[%ids] axis 0 : tensor<9x4xf32>, tensor<3xi64> -> tensor<3x4xf32>

  // A transposed weight swaps its factors.
  // CHECK: %[[B:.*]] = nn.weight trained "linear.lora_B" : tensor<5x2xf32>
  // CHECK: %[[A:.*]] = nn.weight trained "linear.lora_A" : tensor<2x4xf32>
  // CHECK: %[[AT:.*]] = nn.transpose %[[A]]
  // CHECK: %[[BT:.*]] = nn.transpose %[[B]]
  // CHECK: %[[NARROW:.*]] = nn.matmul %[[X]], %[[AT]] {{.*}} -> tensor<3x2xf32>
  // CHECK: %[[SCALED:.*]] = nn.binary mul %[[NARROW]]
  // CHECK: nn.matmul %[[SCALED]], %[[BT]] {{.*}} -> tensor<3x5xf32>
  %linear = nn.weight trained "linear" : tensor<5x4xf32>
  %turned = nn.transpose %linear [1, 0] : tensor<5x4xf32> -> tensor<4x5xf32>
  %y = nn.matmul %x, %turned : tensor<3x4xf32>, tensor<4x5xf32> -> tensor<3x5xf32>

  // A convolution reads the sum.
  // CHECK: %[[FILTER:.*]] = nn.weight frozen "filter"
  // CHECK: nn.matmul {{.*}} -> tensor<6x5xf32>
  // CHECK: %[[SUM:.*]] = nn.binary add %[[FILTER]]
  // CHECK: nn.conv %{{.*}}, %[[SUM]]
  %image = nn.reshape %y : tensor<3x5xf32> -> tensor<3x1x5xf32>
  %filter = nn.weight trained "filter" : tensor<6x1x5xf32>
  %z = nn.conv %image, %filter <size [1] strides [1] dilations [1] padding [0]> groups 1
      : tensor<3x1x5xf32>, tensor<6x1x5xf32> -> tensor<3x1x6xf32>
  nn.output "z" %z : tensor<3x1x6xf32>

  // CHECK: nn.weight frozen "bias" :
  // CHECK: nn.weight trained "head" :
  %bias = nn.weight trained "bias" : tensor<6xf32>
  %head = nn.weight trained "head" : tensor<6xf32>
  %sum = nn.binary add %bias, %head : tensor<6xf32>
  nn.output "sum" %sum : tensor<6xf32>
}
