// RUN: gpipe-translate --emit-cuda "%s" | FileCheck "%s" --check-prefix=CUDA
// RUN: gpipe-opt --pipe-vectorize-kernels --canonicalize "%s" | FileCheck "%s" --check-prefix=CPU
// RUN: not gpipe-translate --emit-cpu-object "%s" 2>&1 | FileCheck "%s" --check-prefix=EARLY
// RUN: sed "s/math.exp /math.cbrt /" "%s" | not gpipe-translate --emit-cuda 2>&1 | FileCheck "%s" --check-prefix=UNKNOWN

// EARLY: is not a vectorised kernel
// UNKNOWN: 'math.cbrt' op has no CUDA form

// Half a warp, or a vector, runs along each row. The GPU reads it once.
// CUDA-LABEL: __global__ void __launch_bounds__(256, 1) rows(
// CUDA-NEXT: const float *__restrict__ b0,
// CUDA-NEXT: float *__restrict__ b1) {
// CUDA: const int lane = threadIdx.x % 16;
// CUDA: if (item >= 6)
// CUDA: float v1 = -INFINITY;
// CUDA: p0[step] = load<4>(b0 + i0 * 40 + i1);
// CUDA: v1 = maximum(v1, v0);
// CUDA: v1 = reduceRow<16, float, maximum>(v1);
// CUDA-NOT: load<
// CUDA: store(b1 + i0 * 40 + i1, p4);

// CPU-LABEL: func.func @rows
// CPU-SAME: pipe.items = 6
// CPU: scf.for {{.*}} iter_args
// CPU: llvm.load {{.*}} -> vector<16xf32>
// CPU: llvm.intr.masked.load
// CPU: vector.shuffle
// CPU: math.exp %{{.*}} : vector<16xf32>
// CPU: llvm.intr.masked.store
pipe.kernel @rows space [6, 40] row_rank 1 {
^bb0(%in: memref<240xf32>, %out: memref<240xf32>):
  %x = pipe.load %in <0 + [40, 1]> : memref<240xf32>
  %max = pipe.reduce max %x : f32
  %shifted = arith.subf %x, %max : f32
  %y = math.exp %shifted : f32
  pipe.store %y, %out <0 + [40, 1]> : memref<240xf32>
}

// Threads, or lanes, take neighbouring columns.
// CUDA-LABEL: columns(
// CUDA: for (int r = lane; r < 100; r += 16) {
// CUDA: reduceColumns<16, float, sum>(v1);
// CUDA-NOT: GridReduction
// CUDA: if (lane == 0)
// CUDA-NEXT: store(b1 + i0, p2);

// CPU-LABEL: func.func @columns
// CPU-SAME: pipe.items = 1
// CPU-NOT: {{gather|shuffle}}
// CPU: return
pipe.kernel @columns space [64, 100] row_rank 1 {
^bb0(%in: memref<6400xf32>, %out: memref<64xf32>):
  %x = pipe.load %in <0 + [1, 64]> : memref<6400xf32>
  %sum = pipe.reduce sum %x : f32
  pipe.store %sum, %out <0 + [1, 0]> : memref<64xf32>
}

// Blocks share long columns, and 16 bytes are eight of these elements.
// CUDA-LABEL: long_columns(
// CUDA: load<8>(b0 + i0 + i1 * 64);
// CUDA: float(p0[e])
// CUDA: const GridReduction<8, 8, 64, 1> meeting(scratch, tile);
// CUDA: __half(v1[e])

// CPU-LABEL: func.func @long_columns
// CPU: llvm.load {{.*}} -> vector<64xi16>
// CPU: arith.truncf {{.*}} to vector<64xf16>
pipe.kernel @long_columns space [64, 8192] row_rank 1 {
^bb0(%in: memref<524288xbf16>, %out: memref<64xf16>):
  %x = pipe.load %in <0 + [1, 64]> : memref<524288xbf16>
  %sum = pipe.reduce sum %x : f32
  pipe.store %sum, %out <0 + [1, 0]> : memref<64xf16>
}

// CUDA-LABEL: huge(
// CUDA: const int64_t item = int64_t(block) * 256 + int(threadIdx.x);
// CUDA: {GPIPE_ENTRY(rows), 2, 1, 256, false, 0, 0},
// CUDA: {GPIPE_ENTRY(long_columns), 2, 64, 256, false, 1, 4096},
// CUDA: {GPIPE_ENTRY(huge), 1, 2097152, 256, false, 0, 0},
pipe.kernel @huge space [4294967296] row_rank 0 {
^bb0(%out: memref<4294967296xi1>):
  %true = arith.constant true
  pipe.store %true, %out <0 + [1]> : memref<4294967296xi1>
}
