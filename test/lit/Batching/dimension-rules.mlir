// RUN: gpipe-opt "%s" --nn-print-dimension-rules -o /dev/null 2>&1 | FileCheck "%s"

nn.model @rules micro_batch_size 2 {
  %x = nn.input data "x" : tensor<2x6xf32>
  %w = nn.weight trained "w" : tensor<6x4xf32>
  %at = nn.input data "at" : tensor<5xi64>
  // CHECK: nn.matmul [a b] [b c] -> [a c] a=2 b=6:contracted c=4
  %0 = nn.matmul %x, %w : tensor<2x6xf32>, tensor<6x4xf32> -> tensor<2x4xf32>
  // CHECK-NEXT: nn.binary [a b] [a b] -> [a b] a=2 b=6
  %1 = nn.binary add %x, %x : tensor<2x6xf32>
  // CHECK-NEXT: nn.transpose [a b] -> [b a] a=2 b=6
  %2 = nn.transpose %x [1, 0] : tensor<2x6xf32> -> tensor<6x2xf32>
  // CHECK-NEXT: nn.reshape [a bc] -> [ab c] a=2 b=2 c=3
  %3 = nn.reshape %x : tensor<2x6xf32> -> tensor<4x3xf32>
  // CHECK-NEXT: nn.softmax [a b] -> [a c] a=2 b=6:indivisible c=6:indivisible
  %4 = nn.softmax %x : tensor<2x6xf32>
  // CHECK-NEXT: nn.reduce [a b] -> [a c] a=2 b=6:contracted c=1
  %5 = nn.reduce sum %x : tensor<2x6xf32> -> tensor<2x1xf32>
  // CHECK-NEXT: nn.gather [a b] [c] -> [c b] a=6:indivisible b=4 c=5
  %6 = nn.gather %w[%at] axis 0 : tensor<6x4xf32>, tensor<5xi64> -> tensor<5x4xf32>
}
