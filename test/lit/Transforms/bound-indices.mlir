// RUN: gpipe-opt --nn-bound-indices "%s" | FileCheck "%s"

// The smaller table counts. An input of which only some elements are looked up has no bound.
// CHECK: nn.input data "tokens" {entries = 5 : i64, lookup = "small"}
// CHECK: nn.input data "sliced" :
// CHECK: nn.input data "shifted" :
nn.model @infer micro_batch_size 1 {
  %tokens = nn.input data "tokens" : tensor<2x2xi64>
  %sliced = nn.input data "sliced" : tensor<4xi64>
  %shifted = nn.input data "shifted" : tensor<4xi64>
  %small = nn.weight frozen "small" : tensor<5xf32>
  %large = nn.weight frozen "large" : tensor<9xf32>
  %flat = nn.reshape %tokens : tensor<2x2xi64> -> tensor<4xi64>
  %0 = nn.gather %small[%flat] axis 0 : tensor<5xf32>, tensor<4xi64> -> tensor<4xf32> loc("small")
  %1 = nn.gather %large[%tokens] axis 0 : tensor<9xf32>, tensor<2x2xi64> -> tensor<2x2xf32>
  %some = nn.slice %sliced starts [1] steps [1] : tensor<4xi64> -> tensor<3xi64>
  %2 = nn.gather %large[%some] axis 0 : tensor<9xf32>, tensor<3xi64> -> tensor<3xf32>
  %less = nn.binary sub %shifted, %flat : tensor<4xi64>
  %3 = nn.gather %large[%less] axis 0 : tensor<9xf32>, tensor<4xi64> -> tensor<4xf32>
}
