"""Ops that make tensors, view them, or rearrange whole axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpipe._graph import (
    Untranslatable,
    Value,
    arange,
    cast,
    constant,
    expand,
    flatten_from,
    full,
    narrow,
    op,
    permute,
    reshape,
    stop_gradient,
)
from gpipe._translate.table import LOWERINGS, View, decomposition, lowering, view


def _then(first: View, second: View) -> View:
    return View(
        lambda x: second.read(first.read(x)),
        lambda x, new: first.write(x, second.write(first.read(x), new)),
    )


def _reshaped(shape: Sequence[int]) -> View:
    return View(lambda x: reshape(x, shape), lambda x, new: reshape(new, x.shape))


def _permuted(axes: Sequence[int]) -> View:
    return View(lambda x: permute(x, axes), lambda x, new: permute(new, np.argsort(axes).tolist()))


def _narrowed(axis: int, start: int, count: int, step: int) -> View:
    def write(x: Value, new: Value) -> Value:
        if step > 1:
            return _looked_up(axis, start + step * np.arange(count)).write(x, new)
        before, after = narrow(x, axis, 0, start), x.shape[axis] - start - count
        parts = [before, new, narrow(x, axis, start + count, after)]
        return op("Concat", *parts, axis=axis).like(x.dtype, x.shape)

    return View(lambda x: narrow(x, axis, start, count, step), write)


def _looked_up(axis: int, indices: np.ndarray[Any, Any]) -> View:
    """The last axes of the view replace `axis`, if `indices` has several."""

    def read(x: Value) -> Value:
        shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        return op("Gather", x, constant(indices), axis=axis).like(x.dtype, shape)

    def write(x: Value, new: Value) -> Value:
        if len(np.unique(indices)) < indices.size:
            raise Untranslatable("writes to a view whose elements overlap")
        sources = np.arange(x.shape[axis])
        sources[indices.ravel()] = x.shape[axis] + np.arange(indices.size)
        flat = reshape(new, [*x.shape[:axis], indices.size, *x.shape[axis + 1 :]])
        both = op("Concat", x, flat, axis=axis)
        return op("Gather", both, constant(sources), axis=axis).like(x.dtype, x.shape)

    return View(read, write)


def _moved_last(ndim: int, *axes: int) -> View:
    return _permuted([*(axis for axis in range(ndim) if axis not in axes), *axes])


@view("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def reshaped(out: Tensor, *_: object) -> View:
    return _reshaped(out.shape)


@view("alias")
def alias(*_: object) -> View:
    return View(lambda x: x, lambda x, new: new)


@view("detach")
def detach(*_: object) -> View:
    return View(stop_gradient, lambda x, new: stop_gradient(new, proxy=x))


@view("permute")
def permuted(out: Tensor, x: Tensor, dims: Sequence[int]) -> View:
    return _permuted([dim % x.ndim for dim in dims])


@view("t", "transpose")
def transposed(out: Tensor, x: Tensor, dim0: int = 0, dim1: int = -1) -> View:
    axes = list(range(x.ndim))
    if axes:
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return _permuted(axes)


@view("expand")
def expanded(out: Tensor, x: Tensor, *_: object, **__: object) -> View:
    def write(old: Value, new: Value) -> Value:
        if math.prod(new.shape) != math.prod(old.shape):
            raise Untranslatable("writes to an expanded tensor")
        return reshape(new, old.shape)

    shape = out.shape
    return View(lambda value: expand(value, shape), write)


@view("slice")
def sliced(
    out: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> View:
    if not start and step == 1 and (end is None or end >= 2**31):
        return alias()
    first = slice(start, end).indices(x.shape[dim])[0]
    return _narrowed(dim % x.ndim, first, out.shape[dim], step)


@view("select")
def selected(out: Tensor, x: Tensor, dim: int, index: int) -> View:
    return _then(_narrowed(dim % x.ndim, index % x.shape[dim], 1, 1), _reshaped(out.shape))


@view("diagonal")
def diagonal(out: Tensor, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    columns = x.shape[dim2]
    flat = _reshaped([*out.shape[:-1], x.shape[dim1] * columns])
    start = offset if offset >= 0 else -offset * columns
    line = _narrowed(out.ndim - 1, start, out.shape[-1], columns + 1)
    return _then(_then(_moved_last(x.ndim, dim1 % x.ndim, dim2 % x.ndim), flat), line)


@view("unfold")
def unfolded(out: Tensor, x: Tensor, dim: int, size: int, step: int) -> View:
    if x.ndim == 0:
        return _then(_reshaped([1]), _narrowed(0, 0, size, 1))
    axis = dim % x.ndim
    windows = step * np.arange(out.shape[axis])[:, None] + np.arange(size)
    return _then(_looked_up(axis, windows), _moved_last(out.ndim, axis + 1))


@view("as_strided")
def strided(out: Tensor, x: Tensor, *_: object, **__: object) -> View:
    def places(tensor: Tensor, first: int) -> Any:
        steps = zip(tensor.shape[first:], tensor.stride()[first:], strict=True)
        grids = np.ix_(*(np.arange(size) * stride for size, stride in steps))
        return np.asarray(sum(grids) + tensor.storage_offset())

    # Leading axes that stay as they are, such as the batch, take no part in the lookup.
    kept = 0
    while kept < min(x.ndim, out.ndim) and x.shape[kept] == out.shape[kept]:
        if x.shape[kept] > 1 and x.stride(kept) != out.stride(kept):
            break
        kept += 1
    # Pooling asks for this, at some sizes only, to change the strides of axes of one element.
    if kept == x.ndim == out.ndim and x.storage_offset() == out.storage_offset():
        return View(lambda x: x, lambda _, new: new)
    for first in (kept, 0):
        own, wanted = places(x, first).ravel(), places(out, first)
        if np.isin(wanted, own).all():
            order = np.argsort(own)
            indices = np.asarray(order[np.searchsorted(own, wanted, sorter=order)])
            return _then(_reshaped([*x.shape[:first], own.size]), _looked_up(first, indices))
    raise Untranslatable("reads memory outside its input")


@decomposition("split.Tensor", "unsafe_split.Tensor")
def split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    starts = range(0, length, size) if length else [0]
    return [x.narrow(dim, start, min(size, length - start)) for start in starts]


@decomposition("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts: list[int] = np.cumsum([0, *sizes]).tolist()
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@decomposition("unbind.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


def _scatter_into(take: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *arguments: object, **options: object) -> Tensor:
        result = x.clone()
        take(result, *arguments, **options).copy_(source)
        return result

    return scatter


for _name in ("slice", "select", "diagonal"):
    decomposition(f"{_name}_scatter")(_scatter_into(getattr(torch.ops.aten, _name)))


@lowering("clone", "_to_copy", "lift_fresh_copy")
def copied(out: Tensor, x: Value, *_: object, **__: object) -> Value:
    return cast(x, out.dtype)


@lowering("copy")
def copy(out: Tensor, x: Value, source: Value, *_: object, **__: object) -> Value:
    return expand(cast(source, out.dtype), out.shape)


def _filled(fill: int) -> Callable[..., Value]:
    return lambda out, *_, **__: full(out.shape, fill, out.dtype)


for _name, _fill in [("empty", 0), ("zeros", 0), ("ones", 1)]:
    LOWERINGS |= dict.fromkeys([_name, f"new_{_name}", f"{_name}_like"], _filled(_fill))
LOWERINGS |= dict.fromkeys(
    ["zero", "empty_strided", "new_empty_strided", "empty_permuted", "_efficientzerotensor"],
    _filled(0),
)


@lowering("full", "full_like", "new_full", "fill", "scalar_tensor")
def filled(out: Tensor, *arguments: Any, **_: object) -> Value:
    if isinstance(fill := arguments[-1], Value):
        return expand(cast(fill, out.dtype), out.shape)
    return full(out.shape, fill, out.dtype)


@lowering("arange")
def counted(out: Tensor, *bounds: float, **_: object) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = torch.int64 if isinstance(start + step, int) else torch.float32
    steps = op("Mul", cast(arange(len(out)), exact), constant(step, exact))
    return cast(op("Add", steps, constant(start, exact)), out.dtype)


@lowering("cat")
def cat(out: Tensor, parts: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector goes with any shape.
    parts = [cast(part, out.dtype) for part in parts if part.ndim == out.ndim]
    return op("Concat", *parts, axis=dim % out.ndim)


@decomposition("stack")
def stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@lowering("repeat")
def repeat(out: Tensor, x: Value, repeats: Sequence[int]) -> Value:
    return op("Tile", reshape(x, [1] * (out.ndim - x.ndim) + list(x.shape)), constant(repeats))


@lowering("flip")
def flip(out: Tensor, x: Value, dims: Sequence[int]) -> Value:
    if x.ndim == 0 or not dims:
        return x
    starts, ends = constant([-1] * len(dims)), constant([-(2**62)] * len(dims))
    return op("Slice", x, starts, ends, constant(dims), starts)


@decomposition("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims or x.ndim == 0:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        rest = -shift % x.shape[dim]
        x = torch.cat([x.narrow(dim, rest, x.shape[dim] - rest), x.narrow(dim, 0, rest)], dim)
    return x


def _triangle(upper: int) -> Callable[..., Value]:
    return lambda out, x, diagonal=0: op("Trilu", x, constant(diagonal), upper=upper)


LOWERINGS |= {"tril": _triangle(0), "triu": _triangle(1)}


def _padded(mode: str) -> Callable[..., Value]:
    def pad(out: Tensor, x: Value, pads: Sequence[int], value: float = 0) -> Value:
        axes = constant([x.ndim - 1 - number for number in range(len(pads) // 2)])
        amounts, fill = constant([*pads[::2], *pads[1::2]]), constant(value, x.dtype)
        return op("Pad", x, amounts, fill, axes, mode=mode) if pads else x

    return pad


LOWERINGS["constant_pad_nd"] = _padded("constant")
for _rank in (1, 2, 3):
    LOWERINGS[f"reflection_pad{_rank}d"] = _padded("reflect")
    LOWERINGS[f"replication_pad{_rank}d"] = _padded("edge")


@lowering("col2im")
def fold(
    out: Tensor, x: Value, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Value:
    columns = x if x.ndim == 3 else reshape(x, [1, *x.shape])
    window = {"dilations": list(dilation), "pads": [*padding, *padding], "strides": list(stride)}
    return reshape(op("Col2Im", columns, constant(size), constant(kernel), **window), out.shape)


@lowering("im2col")
def patches(out: Tensor, x: Value, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    image = _padded("constant")(out, x, [padding[1]] * 2 + [padding[0]] * 2)
    height, width = (size + 2 * pad for size, pad in zip(x.shape[-2:], padding, strict=True))
    rows, columns = (
        np.arange(taps)[:, None] * gap + np.arange(0, size - gap * (taps - 1), step)
        for size, taps, gap, step in zip((height, width), kernel, dilation, stride, strict=True)
    )
    sources = rows[:, None, :, None] * width + columns[None, :, None, :]
    planes = flatten_from(image.like(x.dtype, [*x.shape[:-2], height, width]), x.ndim - 2)
    return reshape(op("Gather", planes, constant(sources), axis=x.ndim - 2), out.shape)
