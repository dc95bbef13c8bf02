"""Ops on complex tensors, each of which is held as two real ones, as rotary embeddings need."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpipe._graph import Untranslatable
from gpipe._translate.reductions import root

_LONGEST_TRANSFORM = 4096
# These do the same to both parts.
_LINEAR = set(
    "view _unsafe_view _reshape_alias squeeze unsqueeze permute transpose t expand slice select "
    "index index_select alias detach clone cat stack repeat flip neg sum mean".split()
)


@dataclass
class Complex:
    real: Tensor
    imag: Tensor


Number: TypeAlias = Complex | Tensor | complex


def _parts(x: Number) -> tuple[Any, Any]:
    return (x, 0) if isinstance(x, Tensor) else (x.real, x.imag)


def _multiply(x: Number, y: Number) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    return Complex(a * c - b * d, a * d + b * c)


def _divide(x: Number, y: Number) -> Complex:
    c, d = _parts(y)
    return _multiply(x, Complex(c / (c * c + d * d), -d / (c * c + d * d)))


def _add(x: Number, y: Number, alpha: float = 1) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)
    return Complex(a + alpha * c, b + alpha * d)


def _convert(
    x: Complex | Tensor, dtype: torch.dtype | None = None, **_: object
) -> Complex | Tensor:
    if isinstance(x, Tensor):
        return Complex(x, torch.zeros_like(x))
    return x if dtype is None or dtype.is_complex else x.real


def _transform(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Complex:
    length = x.shape[dims[0]]
    if len(dims) > 1 or length > _LONGEST_TRANSFORM:
        raise Untranslatable(f"has a translation only for one axis of up to {_LONGEST_TRANSFORM}")
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length)) % length
    waves = np.exp(-2j * math.pi * turns / length) / length ** (normalization / 2)
    rows = x.movedim(dims[0], -1)
    parts = (rows @ torch.tensor(part, dtype=x.dtype) for part in (waves.real, waves.imag))
    return Complex(*(part.movedim(-1, dims[0]) for part in parts))


_OPS: dict[str, Callable[..., Complex | Tensor]] = {
    "view_as_real": lambda x: torch.stack([x.real, x.imag], -1),
    "view_as_complex": lambda x: Complex(x[..., 0], x[..., 1]),
    "complex": Complex,
    "polar": lambda size, angle: Complex(size * angle.cos(), size * angle.sin()),
    "_conj": lambda x: Complex(x.real, -x.imag),
    "_conj_physical": lambda x: Complex(x.real, -x.imag),
    "abs": lambda x: root(x.real.square() + x.imag.square()),
    "angle": lambda x: torch.atan2(x.imag, x.real),
    "exp": lambda x: Complex(x.real.exp() * x.imag.cos(), x.real.exp() * x.imag.sin()),
    "mul": _multiply,
    "div": _divide,
    "add": _add,
    "sub": lambda x, y, alpha=1: _add(x, y, -alpha),
    "_to_copy": _convert,
    "_fft_r2c": _transform,
}


def translate(func: Any, args: Any, kwargs: dict[str, Any]) -> Complex | Tensor:
    """The arguments have a `Complex` for each complex tensor."""
    name = func.overloadpacket.__name__
    if name in _OPS:
        return _OPS[name](*args, **kwargs)
    if (
        name not in _LINEAR
        or kwargs.get("dtype")
        or (name in ("cat", "stack") and any(isinstance(x, Tensor) for x in args[0]))
    ):
        raise Untranslatable("has no translation for complex numbers")

    def on(part: Callable[[Complex], Tensor]) -> Tensor:
        own = tree_map_only(Complex, lambda x: part(x).contiguous(), args)
        return func(*own, **kwargs)

    return Complex(on(lambda x: x.real), on(lambda x: x.imag))
