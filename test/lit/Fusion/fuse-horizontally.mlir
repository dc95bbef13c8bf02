// RUN: gpipe-opt --pipe-fuse-horizontally "%s" | FileCheck "%s"
// RUN: gpipe-opt --pipe-fuse-horizontally "%s" | gpipe-translate --emit-cuda | FileCheck "%s" --check-prefix=CUDA
// RUN: sed "s/@twice(%%y)/& {joins}/" "%s" | not gpipe-opt 2>&1 | FileCheck "%s" --check-prefix=DEPENDENT

// DEPENDENT: joins a launch whose result it reads

!v = tensor<2048xf32>

pipe.global @w frozen "w" of !v

pipe.kernel @twice space [2048] row_rank 0 {
^bb0(%in: memref<2048xf32>, %out: memref<2048xf32>):
  %x = pipe.load %in <0 + [1]> : memref<2048xf32>
  %y = arith.addf %x, %x : f32
  pipe.store %y, %out <0 + [1]> : memref<2048xf32>
}

// Work on the weight moves up to join the first kernel, which the next one has to wait for.
// CHECK: %[[W:.*]] = pipe.use
// CHECK-NEXT: %[[X:.*]] = nn.input
// CHECK-NEXT: @twice(%[[W]]) :
// CHECK-NEXT: %[[Y:.*]] = pipe.launch forward @twice(%[[X]]) {joins}
// CHECK-NEXT: @twice(%[[Y]]) :

// CUDA: __device__ __forceinline__ void twice(
// CUDA: __global__ void __launch_bounds__(256, 1) twice_alone(
// CUDA: __global__ void __launch_bounds__(256, 1) horizontal_0(
// CUDA: if (blockIdx.x < 4) {
// CUDA: return twice(block % 2, buffers[0 + member], buffers[2 + member]);
pipe.program @infer micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 1>} {
  %0:2 = pipe.fragment forward on 0() : () -> (!v, !v) {
    %x = nn.input data "x" : !v
    %y = pipe.launch forward @twice(%x) : (!v) -> !v
    %z = pipe.launch forward @twice(%y) : (!v) -> !v
    %w = pipe.use @w : !v
    %u = pipe.launch forward @twice(%w) : (!v) -> !v
    pipe.yield %z, %u : !v, !v
  }
}
