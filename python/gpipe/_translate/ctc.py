"""The loss of connectionist temporal classification."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from gpipe._graph import op
from gpipe._translate.table import lowered, with_gradient_of

_IMPOSSIBLE = -1e29
"""The compiler's log-probabilities are below this where they stand for minus infinity."""


def padded_targets(joined: Tensor, lengths: Tensor, frames: int) -> Tensor:
    """A row for each sample, from their targets one after another. No more fit into the frames."""
    places = (lengths.cumsum(0) - lengths).unsqueeze(1) + torch.arange(min(frames, len(joined)))
    return joined[places.clamp_max(len(joined) - 1)]


def ctc_losses(
    log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int, zeroes: bool
) -> Tensor:
    """Of each sample. Its states are its targets, with a blank before and after each."""
    scores, room = log_probs.transpose(0, 1), targets.shape[1]
    targets = targets.long().masked_fill(torch.arange(room) >= lengths.unsqueeze(1), blank)
    pairs = torch.stack([torch.full_like(targets, blank), targets], 2).flatten(1)
    states = functional.pad(pairs, (0, 1), value=blank)
    may_skip = states != functional.pad(states, (2, 0), value=blank)[:, :-2]
    chosen = scores.gather(2, states.unsqueeze(1).expand(-1, scores.shape[1], -1))
    sums = lowered(
        chosen.new_empty(states.shape),
        lambda *values: op("gpipe.SumAlignments", *values),
        chosen,
        may_skip,
        frames,
    )
    after = 2 * lengths.unsqueeze(1) - torch.arange(states.shape[1])
    losses = -sums.masked_fill((after < 0) | (after > 1), 2 * _IMPOSSIBLE).logsumexp(1)
    # PyTorch's gradient has the probabilities too, which the softmax before it cancels.
    is_real = torch.arange(scores.shape[1]) < frames.unsqueeze(1)
    losses = with_gradient_of(losses, losses + scores.exp().sum(2).masked_fill(~is_real, 0).sum(1))
    is_impossible = (losses > -_IMPOSSIBLE) | (lengths > room)
    return losses.masked_fill(is_impossible, 0 if zeroes else math.inf)
