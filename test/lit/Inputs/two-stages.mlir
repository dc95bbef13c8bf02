// A partitioned program. Rank 0 keeps 4 KiB for its backward pass, and each transfer is 1 KiB.

pipe.library @f flops 0 bytes 0 = #pipe.gemm<m = 3, n = 1, k = 1, a = <leading = 1>, b = <leading = 1>>

!sent = tensor<256xf32>
!kept = tensor<1024xf32>

pipe.global @w trained "w\22*/" of !sent

pipe.program @train micro_batch_size 1 attributes {mesh = #pipe.mesh<stage = 2>} {
  %a:2 = pipe.fragment forward on 0() : () -> (!sent, !kept) {
    %x = nn.input data "x" {batch_axis = 0} : tensor<1x256xf32>
    %w = pipe.use @w : !sent
    %0 = pipe.launch forward @f(%x, %w) : (tensor<1x256xf32>, !sent) -> !sent loc("first\0Anode\\")
    %1 = pipe.launch forward @f(%0) : (!sent) -> !sent
    %2:2 = pipe.launch forward @f(%1) {cost_us = 100.0} : (!sent) -> (!sent, !kept)
    pipe.yield %2#0, %2#1 : !sent, !kept
  }
  %sent = pipe.transfer 0 to 1(%a#0) : !sent
  %b = pipe.fragment forward on 1(%sent) : (!sent) -> !sent {
  ^bb0(%x: !sent):
    %0 = pipe.launch forward @f(%x) {cost_us = 100.0} : (!sent) -> !sent
    pipe.yield %0 : !sent
  }
  %g = pipe.fragment backward on 1(%b) : (!sent) -> !sent {
  ^bb0(%x: !sent):
    %0 = pipe.launch input_gradient @f(%x) {cost_us = 200.0} : (!sent) -> !sent
    pipe.yield %0 : !sent
  }
  %returned = pipe.transfer 1 to 0(%g) : !sent
  %sum = pipe.fragment backward on 0(%returned, %a#1) : (!sent, !kept) -> !sent {
  ^bb0(%x: !sent, %kept: !kept):
    %0 = pipe.launch weight_gradient @f(%x, %kept) accumulates {cost_us = 200.0} : (!sent, !kept) -> !sent
    pipe.yield %0 : !sent
  }
  pipe.fragment update on 0(%sum) : (!sent) -> () {
  ^bb0(%x: !sent):
    %w = pipe.use @w : !sent
    pipe.launch update @f(%w, %x) writes [0] : (!sent, !sent) -> ()
    pipe.yield
  }
}
