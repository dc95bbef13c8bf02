// RUN: gpipe-opt --nn-recognize-attention "%s" | FileCheck "%s"
// RUN: sed "s/compare le/compare ge/" "%s" | gpipe-opt --nn-recognize-attention | FileCheck "%s" --check-prefix=AHEAD

// A mask of 2^30 elements is proved causal without being computed.
// CHECK-NOT: nn.softmax
// CHECK: nn.attention %{{[0-9]*}}, %{{[0-9]*}}, %{{[0-9]*}} <samples = 1, queries = 32768, keys = 32768, scale = 2.500000e-01 : f32, behind = 32767, ahead = 0>
// CHECK: nn.attention %{{[0-9]*}}, %{{[0-9]*}}, %{{[0-9]*}} <{{.*}} scale = 1.000000e+00 : f32, behind = 32767, ahead = 0>
// AHEAD: nn.attention %{{[0-9]*}}, %{{[0-9]*}}, %{{[0-9]*}} <{{.*}} behind = 0, ahead = 32767>

!heads = tensor<1x1x32768x8xf32>
!scores = tensor<1x1x32768x32768xf32>
!positions = tensor<1x1x32768x32768xi64>

nn.model @infer micro_batch_size 1 {
  %x = nn.input data "x" : !heads
  %keys = nn.transpose %x [0, 1, 3, 2] : !heads -> tensor<1x1x8x32768xf32>
  %products = nn.matmul %x, %keys : !heads, tensor<1x1x8x32768xf32> -> !scores
  %four = nn.constant dense<4.0> : !scores
  %scaled = nn.binary div %products, %four : !scores

  %iota = nn.iota : tensor<32768xi64>
  %row = nn.reshape %iota : tensor<32768xi64> -> tensor<1x1x1x32768xi64>
  %key = nn.broadcast %row : tensor<1x1x1x32768xi64> -> !positions
  %query = nn.transpose %key [0, 1, 3, 2] : !positions -> !positions
  %visible = nn.compare le %key, %query : !positions
  %never = nn.constant dense<0xFF800000> : !scores
  %masked = nn.select %visible, %scaled, %never : !scores

  %weights = nn.softmax %masked : !scores
  %y = nn.matmul %weights, %x : !scores, !heads -> !heads

  %next = nn.matmul %y, %keys : !heads, tensor<1x1x8x32768xf32> -> !scores
  %hidden = nn.select %visible, %next, %never : !scores
  %shares = nn.softmax %hidden : !scores
  %z = nn.matmul %shares, %y : !scores, !heads -> !heads
  nn.output "z" %z : !heads
}
