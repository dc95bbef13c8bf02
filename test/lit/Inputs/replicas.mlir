// A partitioned program of two replicas. Both ranks use "tied", and rank 0 also has a small "bias".

pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 3, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>

!w = tensor<3x100xf32>
!b = tensor<8xf32>
!x = tensor<64xf32>
!n = tensor<f32>

pipe.global @tied trained "tied" of !w
pipe.global @bias trained "bias" of !b
pipe.global @velocity optimizer_state "velocity/tied" of !w

pipe.kernel @descend space [300] row_rank 0 {
^bb0(%a: memref<300xf32>, %b: memref<300xf32>, %count: memref<1xf32>, %velocity: memref<300xf32>,
     %weight: memref<300xf32>):
  %0 = pipe.load %a <0 + [1]> : memref<300xf32>
  %1 = pipe.load %b <0 + [1]> : memref<300xf32>
  %2 = pipe.load %count <0 + [0]> : memref<1xf32>
  %3 = arith.addf %0, %1 : f32
  %4 = arith.divf %3, %2 : f32
  pipe.store %4, %velocity <0 + [1]> : memref<300xf32>
  pipe.store %4, %weight <0 + [1]> : memref<300xf32>
}

pipe.program @train micro_batch_size 1 attributes {batch = 4, mesh = #pipe.mesh<data = 2, stage = 2>} {
  %a = pipe.fragment forward on 0() : () -> !x {
    %w = pipe.use @tied : !w
    %b = pipe.use @bias : !b
    %0 = pipe.launch forward @f(%w, %b) {cost_us = 100.0} : (!w, !b) -> !x
    pipe.yield %0 : !x
  }
  %sent = pipe.transfer 0 to 1(%a) : !x
  %y:2 = pipe.fragment forward on 1(%sent) : (!x) -> (!x, !n) {
  ^bb0(%x: !x):
    %w = pipe.use @tied : !w
    %0 = pipe.launch forward @f(%x, %w) {cost_us = 100.0} : (!x, !w) -> !x
    %1 = pipe.launch forward @f(%x) accumulates : (!x) -> !n
    pipe.yield %0, %1 : !x, !n
  }
  %count = pipe.transfer 1 to 0(%y#1) : !n
  %g:2 = pipe.fragment backward on 1(%y#0) : (!x) -> (!x, !w) {
  ^bb0(%x: !x):
    %0 = pipe.launch weight_gradient @f(%x) accumulates {gradient_of = #nn.gradient_of<"tied", 0>} : (!x) -> !w
    %1 = pipe.launch input_gradient @f(%x) {cost_us = 200.0} : (!x) -> !x
    pipe.yield %1, %0 : !x, !w
  }
  %returned = pipe.transfer 2 to 0(%g#0) : !x
  %last = pipe.transfer 3 to 0(%g#1) : !w
  %h:2 = pipe.fragment backward on 0(%returned) : (!x) -> (!w, !b) {
  ^bb0(%x: !x):
    %0 = pipe.launch weight_gradient @f(%x) accumulates {gradient_of = #nn.gradient_of<"tied", 1>} : (!x) -> !w
    %1 = pipe.launch input_gradient @f(%x) {cost_us = 200.0} : (!x) -> !x
    %2 = pipe.launch weight_gradient @f(%1) accumulates {gradient_of = #nn.gradient_of<"bias", 0>} : (!x) -> !b
    pipe.yield %0, %2 : !w, !b
  }
  %first = pipe.transfer 4 to 1(%h#0) : !w
  pipe.fragment update on 0(%last, %h#0, %count, %h#1) : (!w, !w, !n, !b) -> () {
  ^bb0(%one: !w, %other: !w, %n: !n, %small: !b):
    %v = pipe.use @velocity : !w
    %w = pipe.use @tied : !w
    pipe.launch update @descend(%one, %other, %n, %v, %w) writes [3, 4] : (!w, !w, !n, !w, !w) -> ()
    %b = pipe.use @bias : !b
    pipe.launch update @f(%small, %b) writes [1] : (!b, !b) -> ()
    pipe.yield
  }
  pipe.fragment update on 1(%g#1, %first, %y#1) : (!w, !w, !n) -> () {
  ^bb0(%one: !w, %other: !w, %n: !n):
    %v = pipe.use @velocity : !w
    %w = pipe.use @tied : !w
    pipe.launch update @descend(%one, %other, %n, %v, %w) writes [3, 4] : (!w, !w, !n, !w, !w) -> ()
    pipe.yield
  }
}
