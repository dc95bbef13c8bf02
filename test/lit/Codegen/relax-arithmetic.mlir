// RUN: gpipe-opt "%s" --pipe-relax-arithmetic | gpipe-translate --emit-cuda | FileCheck "%s"

// CHECK-LABEL: rounds(
// CHECK: fmaf(
// CHECK: * 0.25f;
// CHECK: __fdividef(1.0f,
pipe.kernel @rounds space [3] row_rank 0 {
^bb0(%in: memref<3xbf16>, %out: memref<3xbf16>):
  %one = arith.constant 1.0 : f32
  %four = arith.constant 4.0 : f32
  %x = pipe.load %in <0 + [1]> : memref<3xbf16>
  %square = arith.mulf %x, %x : f32
  %sum = arith.addf %square, %one : f32
  %quarter = arith.divf %sum, %four : f32
  %y = arith.divf %one, %quarter : f32
  pipe.store %y, %out <0 + [1]> : memref<3xbf16>
}

// A third of 21 must be 7, and not just below.

// CHECK-LABEL: decides(
// CHECK: / 3.0f;
pipe.kernel @decides space [3] row_rank 0 {
^bb0(%in: memref<3xbf16>, %out: memref<3xbf16>):
  %three = arith.constant 3.0 : f32
  %x = pipe.load %in <0 + [1]> : memref<3xbf16>
  %third = arith.divf %x, %three : f32
  %y = math.floor %third : f32
  pipe.store %y, %out <0 + [1]> : memref<3xbf16>
}

// CHECK-LABEL: keeps_all_bits(
// CHECK-NOT: fmaf
// CHECK: generatedKernel
pipe.kernel @keeps_all_bits space [3] row_rank 0 {
^bb0(%in: memref<3xbf16>, %out: memref<3xf32>):
  %x = pipe.load %in <0 + [1]> : memref<3xbf16>
  %square = arith.mulf %x, %x : f32
  %y = arith.addf %square, %x : f32
  pipe.store %y, %out <0 + [1]> : memref<3xf32>
}
