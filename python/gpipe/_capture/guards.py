"""Branches in Python that one graph can stand for, although they change from step to step.

LayerDrop skips a layer at random, which a select on that layer's result does too. And a loop over
experts skips those that no token has picked, whose writes would change nothing. Each is a guess,
which holds only if the graph, with the skipped parts left out, is that of a trace that skips them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from gpipe._graph import Node, Place, Value, ancestors, are_alike, op

if TYPE_CHECKING:
    from gpipe._capture.recorder import Recorder

_KEEP_EMPTINESS = {"Cast", "Reshape", "Transpose", "Identity", "ReduceMax", "ReduceSum", "Not"}


def is_drawn(condition: Value) -> bool:
    """Whether it follows from random numbers and constants alone."""
    kinds = {node.op for node in ancestors([condition])}
    return any(kind.startswith("Random") for kind in kinds) and not kinds & {"Input", "Stored"}


def _without_views(mask: Value) -> Value:
    """A mask that is empty exactly if this one is."""
    while mask.node.op in _KEEP_EMPTINESS - {"Not"} or _tested_for_zero(mask.node) is False:
        source = mask.node.inputs[0]
        assert source
        if mask.node.op == "Cast" and source.dtype.is_floating_point:
            break
        mask = source
    return mask


def _tested_for_zero(node: Node) -> bool | None:
    """True for `x == 0`, and False for `x > 0`."""
    other = node.inputs[1] if node.op in ("Equal", "Greater") else None
    if not other or other.node.op != "Constant" or other.node.attributes["value"].any():
        return None
    first = node.inputs[0]
    counts = first and first.node.op in _KEEP_EMPTINESS and not first.dtype.is_floating_point
    return node.op == "Equal" if counts else None


def emptiness_of(condition: Value) -> tuple[Value, bool] | None:
    """For such as `mask.any()` and `mask.sum() == 0`: the mask, and the answer if it is empty."""
    answer, mask = False, _without_views(condition)
    while mask.node.op == "Not" or _tested_for_zero(mask.node):
        inner = mask.node.inputs[0]
        assert inner
        if not mask.shape or all(size == 1 for size in mask.shape):
            answer, mask = not answer, _without_views(inner)
        else:
            break
    return (mask, answer) if mask.dtype == torch.bool and mask.node is not condition.node else None


def _uncast(value: Value) -> Value:
    while value.node.op == "Cast" and (source := value.node.inputs[0]):
        value = source
    return value


def _integers(node: Node, *operands: int) -> list[Any]:
    sources = [x.node for number in operands if (x := node.inputs[number])]
    return [x.attributes["value"].tolist() if x.op == "Constant" else None for x in sources]


def _counts(value: Value) -> bool:
    """Whether it is made of masks, and so is never negative."""
    inner = _without_views(value)
    is_product = inner.node.op == "Mul" and all(x and _counts(x) for x in inner.node.inputs)
    return inner.dtype == torch.bool or is_product


def _is_part(mask: Value, hits: Value, number: int) -> bool:
    """Whether `mask` is `masks[number]`, where `hits` says which of those are not empty."""
    while hits.node.op in ("Cast", "Reshape") or _tested_for_zero(hits.node) is False:
        hits = hits.node.inputs[0] or hits
    part = _without_views(mask).node
    if part.op != "Slice" or hits.node.op not in ("ReduceSum", "ReduceMax"):
        return False
    cut, summed = part.inputs[0], hits.node.inputs[0]
    assert cut
    assert summed
    (axes,) = _integers(hits.node, 1)
    return (
        _integers(part, 1, 2, 3) == [[number], [number + 1], [0]]
        and axes == list(range(1, len(summed.shape)))
        and _counts(summed)
        and are_alike(_uncast(cut), _uncast(summed))
    )


@dataclass
class Question:
    """One time that the module's Python looked at a tensor."""

    line: Place
    answer: int
    condition: Value | None = None
    """None if it asked for the size of a selection."""
    mask: Value | None = None
    """If the answer says that this is empty."""
    element: int | None = None
    """If it asked only whether this element of the mask is set."""
    select: Node | None = None
    """Where the graph takes the layer's input for its result."""


@dataclass
class Guards:
    lines: frozenset[Place]
    """Those whose condition, as it is answered, has a layer run."""
    questions: list[Question] = field(default_factory=list)

    @contextmanager
    def selecting(self, recorder: Recorder) -> Iterator[None]:
        """The next module that is called after such a condition is its layer."""
        calls: list[Question | None] = []
        seen = 0

        def enter(module: nn.Module, arguments: Any) -> None:
            nonlocal seen
            asked, seen = self.questions[seen:], len(self.questions)
            calls.append(next((x for x in asked if x.line in self.lines), None))

        def leave(module: nn.Module, arguments: Any, options: Any, result: Any) -> Any:
            nonlocal seen
            question, seen = calls.pop(), len(self.questions)
            x = next((y for y in [*arguments, *options.values()] if isinstance(y, Tensor)), None)
            y, *rest = result if type(result) is tuple and result else [result]
            if not question or x is None or not isinstance(y, Tensor) or x.shape != y.shape:
                return None
            ways = [recorder.read(y), recorder.read(x)][:: 1 if question.answer else -1]
            value = op("Where", question.condition, *ways)
            question.select = value.node
            chosen = recorder.tensor_for(value, y, learns=False)
            return (chosen, *rest) if type(result) is tuple else chosen

        if not self.lines:
            yield
            return
        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, with_kwargs=True),
        ):
            yield


def bypasses_for(
    own: list[Question], other: list[Question], writes: Mapping[Node, tuple[Value, Value]]
) -> dict[Node, Value]:
    """What the nodes of one trace come to, with the answers that `other` gave to its questions."""
    found: dict[Node, Value] = {}
    empty = []
    skipped: list[tuple[Value, int]] = []
    for line in {x.line for x in own}:
        mine, theirs = ([x for x in each if x.line == line] for each in (own, other))
        for question, answered in zip(mine, theirs, strict=False):
            if question.select and (way := question.select.inputs[1 if answered.answer else 2]):
                found[question.select] = way
            elif question.mask and question.element is not None:
                skipped += [] if answered.answer else [(question.mask, question.element)]
            elif question.mask and answered.answer == 0 and not question.condition:
                empty.append(_without_views(question.mask))
            elif question.condition and (tested := emptiness_of(question.condition)):
                empty += [tested[0]] if tested[1] == bool(answered.answer) else []
    for node, (mask, before) in writes.items():
        is_skipped = any(_is_part(mask, *each) for each in skipped)
        if is_skipped or any(are_alike(_without_views(mask), each) for each in empty):
            found[node] = before
    return found


def rewired(roots: list[Value], bypasses: Mapping[Node, Value]) -> Callable[[Value], Value]:
    """Gives each value's counterpart in a copy of the graph that goes round those nodes."""
    copies: dict[Node, Node] = {}

    def counterpart(value: Value) -> Value:
        while value.node in bypasses:
            value = bypasses[value.node]
        return replace(value, node=copies[value.node])

    for node in sorted(ancestors([*roots, *bypasses.values()]), key=lambda each: each.number):
        copies[node] = replace(node, inputs=[x and counterpart(x) for x in node.inputs])
    return counterpart
