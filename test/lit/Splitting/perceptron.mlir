// RUN: gpipe-opt "%s" --nn-split-ops="ranks=2" | FileCheck "%s" --check-prefix=TENSOR --implicit-check-not=all_gather
// RUN: gpipe-opt "%s" --nn-split-ops="axis=context ranks=2" | FileCheck "%s" --check-prefix=CONTEXT --implicit-check-not=nn.holding
// RUN: gpipe-opt "%s" --nn-attach-loss=loss=mse --nn-autodiff --nn-shard-weights=ranks=4 | FileCheck "%s" --check-prefix=SHARDS
// RUN: not gpipe-opt "%s" --nn-split-ops="axis=stage" 2>&1 | FileCheck "%s" --check-prefix=AXIS

// Columns, and then rows. The padding of the 63 is exp(0), which must not reach the sum.
// TENSOR: "up" {{.*}}unit = 1, size = 63, count = 32, group = tensor{{.*}} tensor<16x32xf32>
// TENSOR: [[ACTIVE:%[0-9]+]] = nn.unary exp
// TENSOR: [[DOWN:%[0-9]+]] = nn.weight trained "down" {{.*}}unit = 16, size = 63, count = 32{{.*}} tensor<32x16xf32>
// TENSOR: [[MASKED:%[0-9]+]] = nn.select {{%[0-9]+}}, [[ACTIVE]],
// TENSOR-NEXT: [[TERM:%[0-9]+]] = nn.matmul [[MASKED]], [[DOWN]]
// TENSOR-NEXT: nn.collective [[TERM]] <kind = all_reduce, group = tensor, ranks = 2>

// CONTEXT: kind = take_part, group = context
// CONTEXT: nn.matmul {{.*}} -> tensor<32x63xf32>
// CONTEXT: nn.matmul {{.*}} -> tensor<32x16xf32>
// CONTEXT: kind = all_gather, group = context

// SHARDS-LABEL: nn.model @train
// SHARDS: [[UP:%[0-9]+]] = nn.weight trained "up" {{.*}} tensor<252xf32>
// SHARDS: kind = all_gather, group = data, ranks = 4
// SHARDS: kind = reduce_scatter, group = data, ranks = 4
// SHARDS: nn.accumulate {{.*}}"down"{{.*}} tensor<252xf32>
// SHARDS: nn.descend [[UP]] along {{.*}} tensor<252xf32>

// AXIS: ops are split on the axis 'tensor' or 'context', not 'stage'

nn.model @infer micro_batch_size 64 {
  %x = nn.input data "x" {batch_axis = 0} : tensor<64x16xf32>
  %up = nn.weight trained "up" : tensor<16x63xf32>
  %down = nn.weight trained "down" : tensor<63x16xf32>
  %0 = nn.matmul %x, %up : tensor<64x16xf32>, tensor<16x63xf32> -> tensor<64x63xf32>
  %1 = nn.unary exp %0 : tensor<64x63xf32>
  %2 = nn.matmul %1, %down : tensor<64x63xf32>, tensor<63x16xf32> -> tensor<64x16xf32>
  nn.output "y" %2 {batch_axis = 0} : tensor<64x16xf32>
}
