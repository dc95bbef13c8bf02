"""The tables of translations, each by an op's name and optionally its overload.

An op is a view, or has a lowering to ONNX, or is decomposed into other ATen ops. Decompositions
that are not here are PyTorch's own. Ours replace those that lose digits, or have another gradient
than the op, as they often do at a tie or at zero.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from gpipe._graph import Value, stop_gradient

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class View:
    read: Callable[[Value], Value]
    write: Callable[[Value, Value], Value]
    """From the viewed value and the view's new one, the viewed one's."""


VIEWS: dict[str, Callable[..., View]] = {}
"""Each takes the op's result and its arguments, as tensors without contents."""
LOWERINGS: dict[str, Callable[..., Any]] = {}
"""Each takes that result, and then the arguments with values in place of tensors."""
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
"""Each takes the op's arguments. It may return NotImplemented, to leave a form to PyTorch's."""

LOWER: ContextVar[Callable[..., Any]] = ContextVar("lower")


def _registrar(table: dict[str, Any]) -> Callable[..., Callable[[Function], Function]]:
    def register(*names: str) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            table.update(dict.fromkeys(names, function))
            return function

        return add

    return register


view, lowering, decomposition = map(_registrar, (VIEWS, LOWERINGS, DECOMPOSITIONS))


def look_up(table: dict[str, Function], func: Any) -> Function | None:
    if func.namespace != "aten":
        return None
    return table.get(func.__name__) or table.get(func.overloadpacket.__name__)


def decomposition_of(func: Any) -> Callable[..., Any] | None:
    """PyTorch's own."""
    found: Callable[..., Any] | None = decomposition_table.get(func)
    return found or getattr(func, "impl_aten", None)


def lowered(like: Any, lower: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """Within a decomposition: tensors like those of `like`, for `lower` of these ones' values."""
    return LOWER.get()(like, lower, *tensors)


def with_gradient_of(value: Tensor, proxy: Tensor) -> Tensor:
    """`value`, whose gradient goes to `proxy` instead."""
    return lowered(value, stop_gradient, value, proxy.to(value.dtype).expand_as(value))


def with_slope(value: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """`value`, whose derivative by `x` is `slope`."""
    return with_gradient_of(value, x * slope.detach())


def floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())
