"""The losses whose decompositions in PyTorch have another gradient, or mix the samples."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from gpipe._translate.table import decomposition, with_gradient_of

NONE, MEAN, SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@decomposition("nll_loss_forward", "nll_loss2d_forward")
def negative_log_likelihood(
    x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    axis, is_ignored = min(x.ndim - 1, 1), labels == ignore_index
    # A negative label is out of range, and does not count from the end.
    classes = labels.long().masked_fill(labels < 0, x.shape[axis]).masked_fill(is_ignored, 0)
    picked = x.gather(axis, classes.view(1) if axis == 0 else classes.unsqueeze(1))
    losses, weights = -picked.squeeze(axis), torch.ones_like(labels, dtype=x.dtype)
    if weight is not None:
        weights = weight.detach()[classes]
        losses = losses * weights
    losses, total = losses.masked_fill(is_ignored, 0), weights.masked_fill(is_ignored, 0).sum()
    return losses.sum() / total if reduction == MEAN else _reduced(losses, reduction), total


@decomposition("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, labels: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    yes, no = x.log().clamp_min(-100).detach(), (-x).log1p().clamp_min(-100).detach()
    slope = ((x - labels) / ((1 - x) * x).clamp_min(1e-12)).detach()
    losses = (labels - 1) * no - labels * yes
    losses = with_gradient_of(losses, losses + x * slope)
    return _reduced(losses if weight is None else losses * weight.detach(), reduction)


@decomposition("soft_margin_loss")
def soft_margin(x: Tensor, labels: Tensor, reduction: int = MEAN) -> Tensor:
    return _reduced(-functional.logsigmoid(x * labels), reduction)


@decomposition("multi_margin_loss")
def multi_margin(
    x: Tensor,
    labels: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    rows, classes = torch.atleast_2d(x), labels.view(-1, 1)
    hinges = (margin - rows.gather(1, classes) + rows).relu() ** p
    hinges = hinges.masked_fill(torch.arange(rows.shape[1]) == classes, 0)
    losses = (hinges if weight is None else hinges * weight[classes]).mean(1)
    return _reduced(losses.view(labels.shape), reduction)
