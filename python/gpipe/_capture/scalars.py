"""Answers Python when the module asks for the contents of a tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from gpipe._capture.guards import Question
from gpipe._graph import PLACE, Node, Place, Refusal, Trait, Value, ancestors

_MOST_QUESTIONS = 10_000

Answers = Mapping[Place, tuple[int, ...]]
"""A line takes its own in turn. Any other line's condition is false, and its selection full."""

DEPENDS_ON_DATA = (
    "the module's Python takes a value from a tensor that changes from step to step, and Python "
    "does not run during a step; compute with the tensor, as with torch.where"
)


def contents_of(tensor: Tensor) -> np.ndarray[Any, Any]:
    plain = tensor.detach().cpu()
    array: np.ndarray[Any, Any] = (
        plain.float() if plain.dtype == torch.bfloat16 else plain
    ).numpy()
    return array


def evaluate(value: Value, stored: Mapping[str, Tensor]) -> np.ndarray[Any, Any]:
    """`value` follows from constants and stored tensors alone."""
    from onnx.reference import ReferenceEvaluator  # Here, since it is slow and seldom needed.

    def name_of(node: Node, index: int) -> str:
        return f"{node.number}.{index}"

    nodes, tensors = [], []
    for node in sorted(ancestors([value]), key=lambda each: each.number):
        outputs = [name_of(node, index) for index in range(node.outputs)]
        if node.op in ("Constant", "Stored"):
            given = node.attributes
            array = given["value"] if "value" in given else contents_of(stored[given["name"]])
            tensors.append(numpy_helper.from_array(array, outputs[0]))
        else:
            inputs = [name_of(each.node, each.index) if each else "" for each in node.inputs]
            nodes.append(helper.make_node(node.op, inputs, outputs, **node.attributes))
    result = helper.make_empty_tensor_value_info(name_of(value.node, value.index))
    graph = helper.make_graph(nodes, "", [], [result], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    with np.errstate(all="ignore"):
        (array,) = ReferenceEvaluator(model).run(None, {})
    shaped: np.ndarray[Any, Any] = np.asarray(array).reshape(value.shape)
    return shaped


class Scalars:
    """What is fixed is computed. Any other condition gets the answer on trial for its line."""

    def __init__(
        self, stored: Mapping[str, Tensor], answers: Answers, questions: list[Question]
    ) -> None:
        self._stored, self._answers, self._questions = stored, answers, questions
        self.conditions: Counter[Place] = Counter()
        self.last_condition: Place | None = None
        self.has_just_answered = False
        """Whether no op has run since that condition."""
        self.buffers: dict[str, Place] = {}
        """Those whose contents were given away, which therefore must not change."""

    def read(self, value: Value) -> np.ndarray[Any, Any]:
        place = PLACE.get()
        if Trait.VARIES not in value.traits:
            for node in ancestors([value]):
                if node.op == "Stored":
                    self.buffers.setdefault(node.attributes["name"], place)
            with torch.utils._python_dispatch._disable_current_modes():
                return evaluate(value, self._stored)
        if value.dtype != torch.bool or np.prod(value.shape) != 1:
            raise Refusal(DEPENDS_ON_DATA)
        self.has_just_answered = True
        return np.full(value.shape, bool(self._answer(0, condition=value)))

    def size_of(self, mask: Value, room: int) -> int:
        """How many elements `mask` picks."""
        return self._answer(room, mask=mask)

    def picks(self, mask: Value, element: int) -> bool:
        return bool(self._answer(1, mask=mask, element=element))

    def _answer(self, usual: int, **subject: Any) -> int:
        line = self.last_condition = Place(line=PLACE.get().line)
        if self.conditions[line] > _MOST_QUESTIONS:
            raise Refusal(DEPENDS_ON_DATA)
        turns = self._answers.get(line, (usual,))
        answer = turns[self.conditions[line] % len(turns)]
        self.conditions[line] += 1
        self._questions.append(Question(line, answer, **subject))
        return answer
