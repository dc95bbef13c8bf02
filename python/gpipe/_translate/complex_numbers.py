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


def _waves(rows: int, columns: int, length: int, normalization: int) -> np.ndarray[Any, Any]:
    if length > _LONGEST_TRANSFORM:
        raise Untranslatable(f"has a translation only for lengths of up to {_LONGEST_TRANSFORM}")
    turns: np.ndarray[Any, Any] = np.outer(np.arange(rows), np.arange(columns)) % length
    waves: np.ndarray[Any, Any] = np.exp(-2j * math.pi * turns / length)
    waves /= length ** (normalization / 2)
    return waves


def _product(x: Tensor, dim: int, matrix: np.ndarray[Any, Any]) -> Tensor:
    return (x.movedim(dim, -1) @ torch.tensor(matrix, dtype=x.dtype)).movedim(-1, dim)


def _transform(x: Complex, dims: list[int], normalization: int, forward: bool = True) -> Complex:
    for dim in dims:
        length = x.real.shape[dim]
        waves = _waves(length, length, length, normalization)
        cosines, sines = waves.real, waves.imag if forward else -waves.imag
        x = Complex(
            _product(x.real, dim, cosines) - _product(x.imag, dim, sines),
            _product(x.real, dim, sines) + _product(x.imag, dim, cosines),
        )
    return x


def _transform_reals(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Complex:
    length = x.shape[dims[-1]]
    waves = _waves(length, length // 2 + 1 if onesided else length, length, normalization)
    first = Complex(_product(x, dims[-1], waves.real), _product(x, dims[-1], waves.imag))
    return _transform(first, dims[:-1], normalization)


def _transform_to_reals(x: Complex, dims: list[int], normalization: int, length: int) -> Tensor:
    x = _transform(x, dims[:-1], normalization, forward=False)
    waves = _waves(x.real.shape[dims[-1]], length, length, normalization)
    # Each of these frequencies stands for its mirror image too.
    waves[1 : (length + 1) // 2] *= 2
    waves[length // 2 + 1 :] = 0
    return _product(x.real, dims[-1], waves.real) + _product(x.imag, dims[-1], waves.imag)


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
    "_fft_r2c": _transform_reals,
    "_fft_c2c": _transform,
    "_fft_c2r": _transform_to_reals,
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
