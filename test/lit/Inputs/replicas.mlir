// A partitioned program of two replicas. Both ranks use "tied", and rank 0 also has a small "bias".

pipe.library @f "matmul" {m = 3} flops 0 bytes 0

!w = tensor<3x100xf32>
!b = tensor<8xf32>
!x = tensor<64xf32>
!n = tensor<f32>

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

pipe.program @train micro_batch_size 1 attributes {batch = 4, ranks = 2 : i32, replicas = 2 : i32} {
  %a = pipe.fragment forward on 0() : () -> !x {
    %w = nn.weight trained "tied" : !w
    %b = nn.weight trained "bias" : !b
    %0 = pipe.launch forward @f(%w, %b) {cost_us = 100.0} : (!w, !b) -> !x
    pipe.yield %0 : !x
  }
  %sent = pipe.transfer 0 to 1(%a) : !x
  %y:2 = pipe.fragment forward on 1(%sent) : (!x) -> (!x, !n) {
  ^bb0(%x: !x):
    %w = nn.weight trained "tied" : !w
    %0 = pipe.launch forward @f(%x, %w) {cost_us = 100.0} : (!x, !w) -> !x
    %1 = pipe.launch forward @f(%x) accumulates : (!x) -> !n
    pipe.yield %0, %1 : !x, !n
  }
  %count = pipe.transfer 1 to 0(%y#1) : !n
  %g:2 = pipe.fragment backward on 1(%y#0) : (!x) -> (!x, !w) {
  ^bb0(%x: !x):
    %0 = pipe.launch weight_gradient @f(%x) accumulates {nn.gradient_of = ["tied", 0]} : (!x) -> !w
    %1 = pipe.launch input_gradient @f(%x) {cost_us = 200.0} : (!x) -> !x
    pipe.yield %1, %0 : !x, !w
  }
  %returned = pipe.transfer 2 to 0(%g#0) : !x
  %last = pipe.transfer 3 to 0(%g#1) : !w
  %h:2 = pipe.fragment backward on 0(%returned) : (!x) -> (!w, !b) {
  ^bb0(%x: !x):
    %0 = pipe.launch weight_gradient @f(%x) accumulates {nn.gradient_of = ["tied", 1]} : (!x) -> !w
    %1 = pipe.launch input_gradient @f(%x) {cost_us = 200.0} : (!x) -> !x
    %2 = pipe.launch weight_gradient @f(%1) accumulates {nn.gradient_of = ["bias", 0]} : (!x) -> !b
    pipe.yield %0, %2 : !w, !b
  }
  %first = pipe.transfer 4 to 1(%h#0) : !w
  pipe.fragment update on 0(%last, %h#0, %count, %h#1) : (!w, !w, !n, !b) -> () {
  ^bb0(%one: !w, %other: !w, %n: !n, %small: !b):
    %v = nn.weight optimizer_state "velocity/tied" : !w
    %w = nn.weight trained "tied" : !w
    pipe.launch update @descend(%one, %other, %n, %v, %w) : (!w, !w, !n, !w, !w) -> ()
    %b = nn.weight trained "bias" : !b
    pipe.launch update @f(%small, %b) : (!b, !b) -> ()
    pipe.yield
  }
  pipe.fragment update on 1(%g#1, %first, %y#1) : (!w, !w, !n) -> () {
  ^bb0(%one: !w, %other: !w, %n: !n):
    %v = nn.weight optimizer_state "velocity/tied" : !w
    %w = nn.weight trained "tied" : !w
    pipe.launch update @descend(%one, %other, %n, %v, %w) : (!w, !w, !n, !w, !w) -> ()
    pipe.yield
  }
}
