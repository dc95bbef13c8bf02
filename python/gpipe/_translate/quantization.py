"""Fake quantisation, whose gradient passes straight through within the range."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gpipe._translate.table import decomposition, with_gradient_of, with_slope

_LEAST_SCALE = 6.1e-5
"""PyTorch's observers keep a scale above it, so that float16 can hold it."""


@decomposition("fake_quantize_per_tensor_affine_cachemask")
def fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    steps = (x * (1 / scale)).round() + zero
    passes = (steps >= low) & (steps <= high)
    return with_slope(((steps.clamp(low, high) - zero) * scale).to(x.dtype), x, passes), passes


@decomposition("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_quantize_if(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    result, passes = fake_quantize(x, scale.view(()), zero.view(()), low, high)
    is_off = enabled.view(()) == 0
    return torch.where(is_off, x, result), passes | is_off


@decomposition("fake_quantize_per_channel_affine_cachemask")
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    along = [-1 if each == axis % x.ndim else 1 for each in range(x.ndim)]
    return fake_quantize(x, scale.view(along), zero.view(along), low, high)


@decomposition("_fake_quantize_learnable_per_tensor_affine")
def fake_quantize_learnably(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, rate: float = 1
) -> Tensor:
    """The scale and the zero point get gradients too, times `rate`, as in LSQ."""
    step, level = scale.detach(), zero.detach().round().clamp(low, high)
    result, passes = fake_quantize(x, step, level, low, high)
    by_scale = ((result - x * passes) / step).detach()
    return with_gradient_of(result, result + rate * (scale * by_scale - zero * step * ~passes))


def _scale_and_zero(
    least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Those that spread the levels from `low` to `high` over a range, widened to hold 0."""
    is_centred, half = (least < 0) & (most > 0) & is_symmetric, (high - low) // 2
    unit = torch.maximum(least / -(half + 1), most / half)
    least = torch.where(is_centred, unit * -(half + 1), least.clamp_max(0))
    most = torch.where(is_centred, unit * half, most.clamp_min(0))
    scale = (most - least) / (high - low)
    scale = scale.masked_fill(scale == 0, 0.1)
    zero = (low - least / scale).masked_fill(is_centred, (low + high) / 2)
    return scale.clamp_min(_LEAST_SCALE), zero.clamp(low, high).round()


@decomposition("_fused_moving_avg_obs_fq_helper")
def observe_and_quantize(
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    by_channel: bool = False,
    is_symmetric: bool = False,
) -> tuple[Tensor, Tensor]:
    rows = (
        x.detach().movedim(axis, 0).reshape(x.shape[axis], -1)
        if by_channel
        else x.detach().reshape(1, -1)
    )
    # PyTorch sizes these in the first call.
    for each in (least, most, scale, zero) if by_channel else ():
        each.resize_(len(rows))
    for running, seen in [(least, rows.amin(1)), (most, rows.amax(1))]:
        seen = seen.view(running.shape)
        average = torch.where(running.isinf(), seen, running + rate * (seen - running))
        running.copy_(torch.where(observes.view(()) != 0, average, running))
    is_on = quantizes.view(()) != 0
    chosen = _scale_and_zero(least, most, low, high, is_symmetric)
    for kept, new in zip((scale, zero), chosen, strict=True):
        kept.copy_(torch.where(is_on, new.to(kept.dtype), kept))
    result, passes = fake_quantize_channels(x, scale, zero, axis if by_channel else 0, low, high)
    return torch.where(is_on, result, x), passes | ~is_on
