"""Ops that read or write a tensor at given indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpipe._graph import Untranslatable, Value, op, reshape
from gpipe._translate.table import decomposition, lowered, lowering, with_gradient_of

Indices = Sequence[Tensor | None]
_MASKS = (torch.bool, torch.uint8)


@lowering("index_select")
def index_select(out: Tensor, x: Value, dim: int, index: Value) -> Value:
    rows = op("Gather", reshape(x, x.shape or [1]), reshape(index, [-1]), axis=dim)
    return reshape(rows, out.shape)


def _look_up(table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    like = table.new_empty([*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]])
    return lowered(like, lambda *values: op("Gather", *values, axis=axis), table, indices)


@decomposition("embedding")
def embedding(
    table: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    rows = _look_up(table, indices)
    if scale_grad_by_freq:
        flat = indices.flatten().long()
        counts = table.new_zeros(len(table)).index_add(0, flat, table.new_ones(len(flat)))
        rows = with_gradient_of(rows, rows / _look_up(counts, indices).unsqueeze(-1))
    if padding_idx >= 0:
        rows = with_gradient_of(rows, rows.masked_fill((indices == padding_idx).unsqueeze(-1), 0))
    return rows


@lowering("gather")
def gather(out: Tensor, x: Value, dim: int, index: Value, **_: object) -> Value:
    table, points = reshape(x, x.shape or [1]), reshape(index, index.shape or [1])
    return reshape(op("GatherElements", table, points, axis=dim), out.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduction: str) -> Tensor:
    if index.numel() == 0:
        return x
    table, index = torch.atleast_1d(x), torch.atleast_1d(index)
    if isinstance(source, Tensor):
        updates = torch.atleast_1d(source)[tuple(map(slice, index.shape))]
    else:
        updates = x.new_full(index.shape, source)

    def lower(*values: Value) -> Value:
        return op("ScatterElements", *values, axis=dim, reduction=reduction)

    result: Tensor = lowered(table, lower, table, index, updates)
    if reduction == "none" and isinstance(source, Tensor) and x.is_floating_point():
        # An update that a later one overwrites gets the gradient too.
        kept = _scatter(table, dim, index, 0, "none")
        result = with_gradient_of(result, _scatter(kept, dim, index, updates, "add"))
    return result.view(x.shape)


@decomposition("scatter")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "none") -> Tensor:
    return _scatter(x, dim, index, source, "mul" if reduce == "multiply" else reduce)


@decomposition("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, dim, index, source, "add")


@decomposition("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if not x.is_floating_point() and reduce in ("amax", "amin"):
        extremes = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    else:
        extremes = -math.inf, math.inf
    kind, neutral = {
        "sum": ("add", 0),
        "mean": ("add", 0),
        "prod": ("mul", 1),
        "amax": ("max", extremes[0]),
        "amin": ("min", extremes[1]),
    }[reduce]
    counts = _scatter(torch.zeros_like(x, dtype=torch.float32), dim, index, 1, "add")
    start = x if include_self else x.masked_fill(counts > 0, neutral)
    result = _scatter(start, dim, index, source, kind)
    if reduce == "mean":
        counts = (counts + include_self).clamp_min(1).to(x.dtype)
        return result / counts if x.is_floating_point() else result // counts
    if kind in ("max", "min") and x.is_floating_point() and index.numel() > 0 and x.ndim > 0:
        # All that tie share the gradient, and PyTorch counts `x` among them even if it is left out.
        source = source[tuple(map(slice, index.shape))]
        wins, stays = source == result.gather(dim, index), x == result
        ties = _scatter(stays.to(x.dtype), dim, index, wins.to(x.dtype), "add")
        own = x.masked_fill(~stays | ((counts > 0) & (not include_self)), 0)
        shares = _scatter(own, dim, index, source.masked_fill(~wins, 0), "add")
        return with_gradient_of(result, shares / ties)
    return result


def _spread(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index`, a vector along `dim`, for each element of `source`."""
    along = [-1 if axis == dim % x.ndim else 1 for axis in range(source.ndim)]
    return index.long().view(along).expand_as(source)


@decomposition("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any, **options: Any
) -> Tensor:
    return scatter_reduce(x, dim, _spread(x, dim, index, source), source, *rest, **options)


def _points(x: Tensor, indices: Indices) -> tuple[list[int], list[int], Tensor, int]:
    """The indexed axes, the others, the points along a last axis, and where PyTorch puts those."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in _MASKS for index in given.values()):
        raise Untranslatable("picks by a mask, so its shape depends on the data; use torch.where")
    axes = list(given)
    columns = torch.broadcast_tensors(*(index.long() for index in given.values()))
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return axes, [a for a in range(x.ndim) if a not in given], torch.stack(columns, -1), place


def _in_place_of(place: int, points: Tensor) -> tuple[list[int], list[int]]:
    count = points.ndim - 1
    return list(range(count)), list(range(place, place + count))


@decomposition("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    axes, others, points, place = _points(x, indices)
    if len(axes) == 1:
        return _look_up(x, indices[axes[0]], axes[0])
    like = x.new_empty([*points.shape[:-1], *(x.shape[axis] for axis in others)])
    found = lowered(like, lambda *values: op("GatherND", *values), x.permute(axes + others), points)
    return found.movedim(*_in_place_of(place, points))


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    rest = x.ndim - axis - mask.ndim
    if any(size != 1 for size in values.shape[: max(values.ndim - rest, 0)]):
        raise Untranslatable("writes a value for each place of a mask; use torch.where")
    values = values.reshape(values.shape[max(values.ndim - rest, 0) :])
    mask = mask.bool().view(*mask.shape, *[1] * rest)
    return torch.where(mask, x + values if accumulate else values, x).to(x.dtype)


@decomposition("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in _MASKS:
        return _put_by_mask(x, *given[0], values, accumulate)
    axes, others, points, place = _points(x, indices)
    shape = [x.shape[axis] for axis in others]
    shape[place:place] = points.shape[:-1]
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).to(x.dtype)
    updates = values.expand(shape).movedim(*reversed(_in_place_of(place, points)))
    table = x.permute(axes + others)

    def put(into: Tensor, new: Tensor, reduction: str) -> Tensor:
        return lowered(into, lambda *v: op("ScatterND", *v, reduction=reduction), into, points, new)

    result = put(table, updates, "add" if accumulate else "none")
    if not accumulate and x.is_floating_point():  # As for `scatter`.
        kept = put(table, torch.zeros_like(updates), "none")
        result = with_gradient_of(result, put(kept, updates, "add"))
    return result.permute([(axes + others).index(axis) for axis in range(x.ndim)])


@decomposition("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if source.numel() == 0:
        return x
    taken = (mask.flatten().cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, source.flatten()[taken].view(x.shape), x)


@decomposition("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).view(x.shape)


@decomposition("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *_: object) -> Tensor:
    first = x.ndim - len(size)
    planes = x.new_zeros([*x.shape[:first], math.prod(size)])
    return scatter(planes, -1, indices.flatten(first), x.flatten(first)).unflatten(-1, size)


@lowering("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(out: Tensor, x: Value, grid: Value, mode: int, padding: int, align: bool) -> Value:
    return op(
        "GridSample",
        x,
        grid,
        mode=["linear", "nearest", "cubic"][mode],
        padding_mode=["zeros", "border", "reflection"][padding],
        align_corners=int(align),
    )


@decomposition("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor]:
    if scale_grad_by_freq:
        raise Untranslatable("has scale_grad_by_freq")
    positions, bags = torch.arange(len(indices)), len(offsets) - include_last_offset
    owners = torch.bucketize(positions, offsets, right=True) - 1
    # What belongs to no bag goes to a further one.
    owners = owners.masked_fill(indices == padding_idx, bags)
    rows = _look_up(table, indices) * (1 if weights is None else weights.unsqueeze(1))
    sums, reduce = table.new_zeros(bags + 1, table.shape[1]), ["sum", "mean", "amax"][mode]
    return (index_reduce(sums, 0, owners, rows, reduce, include_self=False)[:bags],)
