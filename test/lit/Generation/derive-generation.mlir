// RUN: gpipe-opt --nn-derive-generation='slots=2 cache-tokens=48' "%s" | FileCheck "%s"
// RUN: gpipe-opt --nn-derive-generation='slots=2 cache-tokens=48' --nn-add-caches "%s" \
// RUN:   | FileCheck "%s" --check-prefix=CACHE
// RUN: sed 's/behind = 31, ahead = 0>/behind = 31, ahead = 1>/' "%s" \
// RUN:   | not gpipe-opt --nn-derive-generation 2>&1 | FileCheck "%s" --check-prefix=AHEAD

!heads = tensor<1x32x1x2xf32>

// A step has rows for both contexts, and only each request's last one reaches the head.
// CHECK: #nn.generation<length = 32, slots = 2, pages = 3, prompt = "input_ids">
// CHECK: %[[TOKENS:.*]] = nn.input packing "row_tokens/0" {{.*}} : tensor<64xi64>
// CHECK: nn.cached_attention {{.*}} -> tensor<1x64x1x2xf32>
// CHECK: %[[LAST:.*]] = nn.gather {{.*}} -> tensor<2x2xf32>
// CHECK: %[[LOGITS:.*]] = nn.matmul %[[LAST]], {{.*}} -> tensor<2x3xf32>
// CHECK: %[[NEW:.*]] = nn.sample %[[LOGITS]]
// CHECK: nn.output "tokens" %[[NEW]]

// A page has the keys and the values of 16 tokens, each padded to 16 floats.
// CACHE: %[[CACHE:.*]] = nn.weight cache "cache/0" : tensor<3x2048xui8>
// CACHE: nn.cached_attention {{.*}} cache %[[CACHE]]

// AHEAD: error: --generate needs a causal model, and the attention {{.*}} see later ones
nn.model @generate micro_batch_size 1 {
  %ids = nn.input data "input_ids" {batch_axis = 0 : i64, entries = 3 : i64, lookup = "x"} : tensor<1x32xi64>
  %table = nn.weight trained "table" : tensor<3x2xf32>
  %head = nn.weight trained "head" : tensor<2x3xf32>
  %0 = nn.gather %table[%ids] axis 0 : tensor<3x2xf32>, tensor<1x32xi64> -> tensor<1x32x2xf32>
  %x = nn.reshape %0 : tensor<1x32x2xf32> -> !heads
  %y, %statistics = nn.attention %x, %x, %x
      <samples = 1, queries = 32, keys = 32, scale = 1.0 : f32, behind = 31, ahead = 0>
      : (!heads, !heads, !heads) -> (!heads, tensor<2x1x1x32xf32>)
  %1 = nn.reshape %y : !heads -> tensor<32x2xf32>
  %2 = nn.matmul %1, %head : tensor<32x2xf32>, tensor<2x3xf32> -> tensor<32x3xf32>
  %3 = nn.reshape %2 : tensor<32x3xf32> -> tensor<1x32x3xf32>
  nn.output "logits" %3 {batch_axis = 0 : i64} : tensor<1x32x3xf32>
}
