"""Random ops. All follow from uniform and normal numbers, which the check can then fix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpipe._graph import Trait, Value, cast, constant, full, op, ops
from gpipe._translate.table import DECOMPOSITIONS, lowering

aten = torch.ops.aten

FIXED_DRAWS = {aten.rand: 0.7, aten.randn: 0.5}
"""What the check has both PyTorch and the graph draw."""


def _noise(kind: str) -> Callable[..., Value]:
    def lower(out: Tensor, *_: object, **__: object) -> Value:
        noise = op(kind, full(out.shape, 0, torch.float32))
        noise.traits |= Trait.VARIES
        return cast(noise.like(torch.float32, out.shape), out.dtype)

    return lower


lowering("rand")(_noise("RandomUniformLike"))
lowering("randn")(_noise("RandomNormalLike"))


@lowering("bernoulli.p")
def dropout_mask(out: Tensor, x: Value, p: float = 0.5, *, generator: object = None) -> Value:
    """As a Dropout, which attention recognises. That draws only in training."""
    ones, ratio = full(out.shape, 1, torch.float32), constant(1 - p, torch.float32)
    _, mask = ops("Dropout", ones, ratio, constant(1, torch.bool), outputs=2)
    mask.traits |= Trait.VARIES
    return cast(mask.like(torch.bool, out.shape), out.dtype)


def bernoulli(x: Tensor, p: Tensor | float | None = None, **_: object) -> Tensor:
    return (torch.rand(x.shape) < (x if p is None else p)).to(x.dtype)


def _uniform(x: Tensor, low: float = 0, high: float = 1, **options: Any) -> Tensor:
    low, high = options.get("from", low), options.get("to", high)
    return (torch.rand(x.shape) * (high - low) + low).to(x.dtype)


def _normal(
    mean: Tensor | float, std: Tensor | float = 1, size: Sequence[int] | None = None, **_: object
) -> Tensor:
    given = [x for x in (mean, std) if isinstance(x, Tensor)]
    noise = torch.randn(size or torch.broadcast_shapes(*(x.shape for x in given)))
    return (mean + std * noise).detach().to(given[0].dtype if given else noise.dtype)


def _normal_like(x: Tensor, mean: float = 0, std: float = 1, **_: object) -> Tensor:
    return _normal(mean, std, x.shape).to(x.dtype)


def _exponential(x: Tensor, lambd: float = 1, **_: object) -> Tensor:
    # Half a step keeps it above zero, as in PyTorch.
    return (-(torch.rand(x.shape) * (1 - 2**-23) + 2**-25).log() / lambd).to(x.dtype)


def _integers(size: Sequence[int], bounds: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    """From 48 bits, so that no range within those is favoured noticeably."""
    low, high = [0, *bounds][-2:]
    first, second = ((torch.rand(size) * 2**24).long() for _ in range(2))
    return ((first * 2**24 + second) % (high - low) + low).to(dtype or torch.int64)


def _multinomial(x: Tensor, count: int, replacement: bool = False, **_: object) -> Tensor:
    """Each class draws an exponential time, at the rate of its chance, and the earliest win."""
    chances = x.detach().float()
    if not replacement:
        return (_exponential(chances) / chances).sort(stable=True)[1][..., :count].clone()
    chances = chances.unsqueeze(-2).expand(*x.shape[:-1], count, -1)
    return (_exponential(chances) / chances).argmin(-1)


DRAWS: dict[str, Callable[..., Tensor]] = {
    "rand_like": lambda x, dtype=None, **_: torch.rand(x.shape, dtype=dtype or x.dtype),
    "randn_like": lambda x, dtype=None, **_: torch.randn(x.shape, dtype=dtype or x.dtype),
    "randint": lambda *rest, dtype=None, **_: _integers(rest[-1], rest[:-1], dtype),
    "randint_like": lambda x, *rest, dtype=None, **_: _integers(x.shape, rest, dtype or x.dtype),
    "randperm": lambda n, dtype=None, **_: (
        torch.rand(n).sort(stable=True)[1].to(dtype or torch.int64)
    ),
    "bernoulli.default": bernoulli,
    "bernoulli.Tensor": bernoulli,
    "normal": _normal,
    "multinomial": _multinomial,
}
"""By an op's name, as `look_up` takes it."""
DECOMPOSITIONS.update(DRAWS)

DRAWS_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "bernoulli_.Tensor": bernoulli,
    "uniform_": _uniform,
    "normal_": _normal_like,
    "exponential_": _exponential,
}
"""Each gives the tensor's new contents."""
