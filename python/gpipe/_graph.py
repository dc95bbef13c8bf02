"""A graph of ONNX nodes, as capturing a module builds it."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from gpipe._errors import CompileError

ONNX_TYPES: dict[torch.dtype, int] = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.uint16: TensorProto.UINT16,
    torch.uint32: TensorProto.UINT32,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Place:
    """Where in the user's model something happens."""

    module: str = ""
    line: str = ""

    def __str__(self) -> str:
        return ", in ".join(filter(None, [self.line, self.module and f"module {self.module!r}"]))


PLACE: ContextVar[Place] = ContextVar("place")


class Refusal(CompileError):
    """The module does something that a compiled graph would not."""

    def __init__(self, cause: str, place: Place | None = None) -> None:
        self.place = place or PLACE.get(Place())
        super().__init__(f"{cause}\n  at {self.place}" if str(self.place) else cause)


class Untranslatable(Exception):
    """A form of an op has no translation, which matters only if its result is needed."""


class Trait(enum.Flag):
    """What a value inherits from those that it is computed from."""

    NONE = 0
    VARIES = enum.auto()
    """It follows from the data or from parameters, or is random."""
    LEARNS = enum.auto()
    """A gradient could flow from it to a parameter."""
    PACKED = enum.auto()
    """It stands for a packed sequence's data, and still has the padding."""
    BACKWARD = enum.auto()
    """It follows from a gradient."""


_numbers = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    """Beside ONNX's ops, `op` may be Input or Stored, with a `name`, or Refused, with a `cause`."""

    op: str
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    outputs: int = 1
    rounds: bool = True
    """Whether a Cast is the model's own, and not the end of a translation that widened."""
    place: Place = field(default_factory=lambda: PLACE.get(Place()))
    number: int = field(default_factory=lambda: next(_numbers))


@dataclass(eq=False, repr=False)
class Value:
    node: Node
    index: int
    dtype: torch.dtype
    traits: Trait
    shape: tuple[int, ...] = ()
    """Set only for the values of tensors, and not for those within a translation."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def like(self, dtype: torch.dtype, shape: Iterable[int]) -> Value:
        traits = self.traits if dtype.is_floating_point else self.traits & ~Trait.LEARNS
        return Value(self.node, self.index, dtype, traits, tuple(shape))


def ops(kind: str, *inputs: Value | None, outputs: int, **attributes: Any) -> list[Value]:
    """The results have the first input's type."""
    given = [value for value in inputs if value is not None]
    traits = Trait.NONE
    for value in given:
        traits |= value.traits
    node = Node(kind, inputs, attributes, outputs)
    dtype = given[0].dtype if given else torch.float32
    return [Value(node, index, dtype, traits) for index in range(outputs)]


def op(kind: str, *inputs: Value | None, **attributes: Any) -> Value:
    return ops(kind, *inputs, outputs=1, **attributes)[0]


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if dtype not in ONNX_TYPES:
        raise Untranslatable(f"gives {dtype}")
    source = value.node.inputs[0] if value.node.op == "Cast" else None
    if source and source.dtype == dtype and value.dtype in HALVES and not value.node.rounds:
        return source.like(dtype, value.shape)
    return op("Cast", value, to=ONNX_TYPES[dtype]).like(dtype, value.shape)


def constant(contents: Any, dtype: torch.dtype = torch.int64) -> Value:
    """Sizes go here, and never into attributes, so that they can follow the batch."""
    if dtype not in ONNX_TYPES:
        raise Untranslatable(f"takes {dtype}")
    # PyTorch does not round a scalar that it multiplies a 16-bit tensor by.
    stored = torch.float32 if dtype in HALVES else dtype
    with np.errstate(over="ignore"):
        array = np.asarray(contents).astype(str(stored).removeprefix("torch."), copy=False)
    return cast(op("Constant", value=array).like(stored, array.shape), dtype)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    return op("Reshape", value, constant(shape), allowzero=1).like(value.dtype, shape)


def permute(value: Value, axes: Sequence[int]) -> Value:
    if list(axes) == sorted(axes):
        return value
    shape = [value.shape[axis] for axis in axes]
    return op("Transpose", value, perm=list(axes)).like(value.dtype, shape)


def expand(value: Value, shape: Sequence[int]) -> Value:
    return op("Expand", value, constant(shape)).like(value.dtype, shape)


def full(shape: Sequence[int], fill: object, dtype: torch.dtype) -> Value:
    return expand(constant(fill, dtype), shape)


def arange(count: int) -> Value:
    return op("Range", constant(0), constant(count), constant(1)).like(torch.int64, [count])


def narrow(value: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    bounds = [constant([each]) for each in (start, start + count * step, axis, step)]
    shape = [*value.shape[:axis], count, *value.shape[axis + 1 :]]
    return op("Slice", value, *bounds).like(value.dtype, shape)


def flatten_from(value: Value, axis: int) -> Value:
    return reshape(value, [*value.shape[:axis], math.prod(value.shape[axis:])])


def stop_gradient(value: Value, proxy: Value | None = None) -> Value:
    """With a `proxy`, the gradient goes to that."""
    if proxy is not None and Trait.LEARNS in proxy.traits:
        return op("gpipe.StopGradient", value, proxy).like(value.dtype, value.shape)
    if Trait.LEARNS not in value.traits:
        return value
    stopped = op("gpipe.StopGradient", value).like(value.dtype, value.shape)
    stopped.traits &= ~Trait.LEARNS
    return stopped


def refused(cause: str) -> Value:
    """Stands for a result that cannot be computed, which is an error only if it is needed."""
    return Value(Node("Refused", (), {"cause": cause}), 0, torch.float32, Trait.VARIES)


def _are_equal(x: Any, y: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype == y.dtype and np.array_equal(x, y, equal_nan=x.dtype.kind == "f")
    return bool(x == y)


def have_same_op(x: Node, y: Node) -> bool:
    return (
        x.op == y.op
        and x.attributes.keys() == y.attributes.keys()
        and all(_are_equal(each, y.attributes[key]) for key, each in x.attributes.items())
    )


def are_alike(first: Value, second: Value) -> bool:
    """Whether the same ops compute both, and none of those draws."""
    pending: list[tuple[Value | None, Value | None]] = [(first, second)]
    seen = set()
    while pending:
        x, y = pending.pop()
        if not x or not y:
            if x is not y:
                return False
        elif x.index != y.index:
            return False
        elif x.node is not y.node and (x.node, y.node) not in seen:
            seen.add((x.node, y.node))
            draws = x.node.op.startswith(("Random", "Dropout"))
            if (
                draws
                or not have_same_op(x.node, y.node)
                or len(x.node.inputs) != len(y.node.inputs)
            ):
                return False
            pending += zip(x.node.inputs, y.node.inputs, strict=True)
    return True


def ancestors(values: Iterable[Value]) -> list[Node]:
    """The nodes that lead to `values`, in an order that depends on the graph's structure alone."""
    found: dict[Node, None] = {}
    pending = [value.node for value in values]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += [value.node for value in node.inputs if value is not None]
    return list(found)
