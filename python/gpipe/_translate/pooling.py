"""Ops that pool an image over windows, or resample it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpipe._graph import Untranslatable, Value, arange, constant, op, ops, reshape
from gpipe._translate.table import DECOMPOSITIONS, LOWERINGS, lowered

Sizes = Sequence[int]


def _batched(x: Value, rank: int) -> Value:
    return x if x.ndim == rank + 2 else reshape(x, [1, *x.shape])


def _window(
    rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool
) -> dict[str, Any]:
    kernel, stride, padding = (
        list(x) * (rank // len(x)) for x in (kernel, stride or kernel, padding)
    )
    return {
        "kernel_shape": kernel,
        "strides": stride,
        "pads": 2 * padding,
        "ceil_mode": int(ceil_mode),
    }


def _max_pool(rank: int) -> Callable[..., tuple[Value, Value]]:
    def lower(
        out: Any,
        x: Value,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        dilation: Sizes = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Value, Value]:
        image, shape = _batched(x, rank), out[0].shape
        window = _window(rank, kernel, stride, padding, ceil_mode)
        window["dilations"] = list(dilation) * (rank // len(dilation))
        # Two nodes, since the indices are dear and seldom needed. ONNX counts them over all planes.
        indices = ops("MaxPool", image, outputs=2, **window)[1].like(torch.int64, ())
        planes = reshape(arange(math.prod(image.shape[:2])), [*image.shape[:2], *[1] * rank])
        indices = op("Sub", indices, op("Mul", planes, constant(math.prod(image.shape[2:]))))
        return reshape(op("MaxPool", image, **window), shape), reshape(indices, shape)

    return lower


def _average_pool(rank: int) -> Callable[..., Value]:
    def lower(
        out: Tensor,
        x: Value,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> Value:
        window = _window(rank, kernel, stride, padding, ceil_mode)
        counts_padding = int(count_include_pad and divisor is None)
        means = op("AveragePool", _batched(x, rank), count_include_pad=counts_padding, **window)
        if divisor is not None:
            pool = getattr(functional, f"avg_pool{rank}d")
            ones = torch.ones(1, *x.shape[-rank:], dtype=torch.float32)
            shares = pool(ones, kernel, stride, padding, ceil_mode, True, divisor)
            means = op("Mul", means, constant(shares.numpy(), x.dtype))
        return reshape(means, out.shape)

    return lower


def _adaptive_windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """Each window's positions, which repeat its last to fill the row, and which are its own."""
    starts: Any = np.arange(count) * size // count
    ends: Any = -(-np.arange(1, count + 1) * size // count)
    positions = starts[:, None] + np.arange((ends - starts).max())
    last = ends[:, None] - 1
    return torch.tensor(np.minimum(positions, last)), torch.tensor(positions <= last)


def adaptive_average_pool(x: Tensor, counts: Sizes) -> Tensor:
    first = x.ndim - len(counts)
    sizes = list(zip(x.shape[first:], counts, strict=True))
    if all(size % count == 0 for size, count in sizes):
        pool = getattr(functional, f"avg_pool{len(counts)}d")
        return pool(x, [size // count for size, count in sizes])
    for axis, (size, count) in enumerate(sizes, first):
        positions, is_own = _adaptive_windows(size, count)
        windows = x.movedim(axis, -1)[..., positions].masked_fill(~is_own, 0)
        x = (windows.sum(-1) / is_own.sum(-1)).movedim(-1, axis)
    return x


def adaptive_max_pool(x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    rank, places = len(counts), torch.zeros((), dtype=torch.int64)
    for axis, (size, count) in enumerate(zip(x.shape[-rank:], counts, strict=True)):
        positions, _ = _adaptive_windows(size, count)
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = positions.shape
        places = places * size + positions.view(shape)
    places = places.flatten(rank)
    windows = x.flatten(-rank)[..., places]
    values, chosen = windows.max(-1)
    return values, places.expand_as(windows).gather(-1, chosen.unsqueeze(-1)).squeeze(-1)


for _rank in (2, 3):
    LOWERINGS[f"max_pool{_rank}d_with_indices"] = _max_pool(_rank)
    LOWERINGS[f"avg_pool{_rank}d"] = _average_pool(_rank)
    DECOMPOSITIONS[f"_adaptive_avg_pool{_rank}d"] = adaptive_average_pool
    DECOMPOSITIONS[f"adaptive_max_pool{_rank}d"] = adaptive_max_pool


def _resample_axis(x: Tensor, axis: int, weights: Any) -> Tensor:
    """`weights` has a row for each new position, and few of each row's are not 0."""
    taps = np.argsort(weights == 0, axis=1, kind="stable")[:, : (weights != 0).sum(1).max()]
    factors = np.take_along_axis(weights, taps, 1)
    terms = [x.index_select(axis, torch.tensor(column)) for column in taps.T]
    if (factors == 1).all():
        return terms[0]
    along = [-1] + [1] * (x.ndim - 1 - axis)
    weighted = (
        term * torch.tensor(column).view(along)
        for term, column in zip(terms, factors.T, strict=True)
    )
    return sum(weighted, start=x.new_zeros(())).to(x.dtype)


def _resampling(name: str, rank: int) -> Callable[..., Tensor]:
    def decompose(x: Tensor, sizes: Sizes, *rest: Any) -> Tensor:
        aligns = [] if "nearest" in name else [rest[0]]
        scales = [*rest[len(aligns) :], *[None] * rank][:rank]
        if not x.is_floating_point() and aligns:
            raise Untranslatable("interpolates integers")
        factors = [new // old for old, new in zip(x.shape[2:], sizes, strict=True)]
        if not aligns and all(
            old * factor == new and scale in (None, factor)
            for old, new, factor, scale in zip(x.shape[2:], sizes, factors, scales, strict=True)
        ):
            return _repeat_pixels(x, factors)
        for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 2):
            x = _resample_axis(x, axis, _weights_of(name, rank, x.shape[axis], size, aligns, scale))
        return x

    return decompose


def _repeat_pixels(x: Tensor, factors: Sizes) -> Tensor:
    def lower(image: Value) -> Value:
        scales = constant([1, 1, *factors], torch.float32)
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op("Resize", image, None, scales, **modes)

    sizes = [size * factor for size, factor in zip(x.shape[2:], factors, strict=True)]
    return lowered(x.new_empty(*x.shape[:2], *sizes), lower, x)


def _weights_of(name: str, rank: int, old: int, new: int, aligns: list[bool], scale: Any) -> Any:
    """PyTorch's own kernel says how it resamples an axis, given each position alone."""
    with torch.utils._python_dispatch._disable_current_modes():
        rest = [1] * (rank - 1)
        impulses = torch.eye(old, dtype=torch.float32).view(1, old, *rest, old)
        resample = getattr(torch.ops.aten, name).default
        responses = resample(impulses, [*rest, new], *aligns, *[None] * (rank - 1), scale)
        return responses.reshape(old, new).T.numpy()


for _name in (
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
).split():
    _rank = int(_name.removesuffix("_aa")[-2])
    DECOMPOSITIONS[f"{_name}.default"] = _resampling(_name, _rank)
