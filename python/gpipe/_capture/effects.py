"""Makes sure that one trace stands for every call, since Python does not run during a step.

A module may look at its data, draw numbers or count its calls, as long as the graph is the same
whatever comes of that.
"""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np

from gpipe._call import Call
from gpipe._capture.guards import emptiness_of, is_drawn
from gpipe._capture.places import is_users, line_of
from gpipe._capture.scalars import DEPENDS_ON_DATA
from gpipe._capture.trace import ModuleFailed, Setting, Trace, differences, trace
from gpipe._graph import Place, Refusal

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Far enough apart to pass any warm-up, and to meet the usual periods.
_LATER_CALLS = (10, 1000, 10**9)
_DRAWS = (
    "the module draws a random number in Python, which does not run during a step; draw it "
    "with torch.rand"
)
_BRANCHES_AT_RANDOM = (
    "the module's Python branches on a random number, and does more than skip a layer; compute "
    "both ways, and choose with torch.where"
)


def _first_difference(first: Trace, second: Trace) -> Place | None:
    return next((node.place for node, _ in differences(first, second)), None)


def _first_line_that(changes: Callable[[], object], run: Callable[[], object]) -> Place | None:
    """The line of the user's code during which what `changes` gives first differs."""
    before, lines = changes(), [""]
    found: list[Place] = []

    def follow(frame: FrameType, event: str, argument: object) -> Any:
        if not is_users(frame.f_code.co_filename) or found:
            return None
        if changes() != before:
            found.append(Place(line=lines[0]))
        lines[0] = line_of(frame.f_code.co_filename, frame.f_lineno)
        return follow

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        with suppress(Refusal):
            run()
    finally:
        sys.settrace(previous)
    return next(iter(found), None)


class _Randomness:
    """Python's and NumPy's generators, and those that modules hold."""

    def __init__(self, call: Call) -> None:
        held = [x for m in call.modules() for x in vars(m).values() if isinstance(x, _GENERATORS)]
        self._generators = [random._inst, np.random.mtrand._rand, *held]

    def states(self) -> list[bytes]:
        return [pickle.dumps(each) for each in self._generators]

    @staticmethod
    @contextmanager
    def fixed_at(draw: float) -> Iterator[None]:
        """For the usual ways to draw one number from 0 to 1."""

        def uniform(low: float = 0, high: float = 1) -> float:
            return low + draw * (high - low)

        with ExitStack() as stack:
            for owner, name in [(random, "random"), (np.random, "random"), (np.random, "rand")]:
                stack.enter_context(mock.patch.object(owner, name, lambda: draw))
            for owner in (random, np.random):
                stack.enter_context(mock.patch.object(owner, "uniform", uniform))
            yield


def _check_draws(call: Call, setting: Setting, first: Trace, randomness: _Randomness) -> None:
    """LayerDrop at a rate of 0 draws, and changes nothing."""
    before = randomness.states()
    for draw in (0.0, 1 - 2**-53):
        try:
            with randomness.fixed_at(draw):
                differs = _first_difference(first, trace(call, setting)) is not None
        except Refusal:
            differs = True
        if differs or randomness.states() != before:
            raise Refusal(_DRAWS, _first_line_that(randomness.states, lambda: trace(call, setting)))


def _answering(setting: Setting, line: Place, *turns: int) -> Setting:
    return replace(setting, answers={**setting.answers, line: turns})


def _with_guards(call: Call, setting: Setting, first: Trace) -> tuple[Trace, Setting]:
    """Answers each condition that may skip work so that the work is done."""
    settled: set[Place] = set(setting.answers)
    while question := next((x for x in first.questions if x.line not in settled), None):
        line, condition = question.line, question.condition
        settled.add(line)
        if condition and is_drawn(condition):
            with suppress(Refusal):
                if len(trace(call, _answering(setting, line, 1)).nodes()) > len(first.nodes()):
                    setting = _answering(setting, line, 1)
            setting = replace(setting, guarded=setting.guarded | {line})
        elif condition and (tested := emptiness_of(condition)) and not tested[1]:
            setting = _answering(setting, line, 1)
        else:
            continue
        with suppress(ModuleFailed):  # Then it is an assertion.
            first = trace(call, setting)
            continue
        setting = replace(setting, answers={k: x for k, x in setting.answers.items() if k != line})
    return first, setting


def _other_answers(setting: Setting, first: Trace, line: Place) -> list[tuple[int, ...]]:
    asked = [x for x in first.questions if x.line == line]
    if asked[0].element is not None:
        return [(0,), (0, 1), (1, 0)]
    if not asked[0].condition:
        return [(0,), (1,)]
    own = asked[0].answer
    mixes = len(asked) > 1 and (line in setting.guarded or first.writes)
    return [(1 - own,), (1 - own, own)] if mixes else [(1 - own,)]


def _check_conditions(call: Call, setting: Setting, first: Trace) -> None:
    for line in first.conditions:
        cause = _BRANCHES_AT_RANDOM if line in setting.guarded else DEPENDS_ON_DATA
        for turns in _other_answers(setting, first, line):
            answered = replace(_answering(setting, line, *turns), guarded=frozenset())
            try:
                other = trace(call, answered)
            except Refusal as error:
                if isinstance(error, ModuleFailed) and error.guarded:
                    continue  # It is an assertion.
                raise Refusal(cause, line) from None
            if new := [x for x in other.conditions if x not in first.conditions]:
                _check_conditions(call, answered, replace(other, conditions=new))
            if _first_difference(first.answered_as(other), other.answered_as(other)):
                raise Refusal(cause, line)


def _check_attributes(call: Call, setting: Setting, first: Trace) -> None:
    def refusal(names: list[str], place: Place | None) -> Refusal:
        return Refusal(
            f"the module changes its attribute {', '.join(map(repr, names))}, on which later calls "
            "depend; keep that in a buffer, and compute with the tensor",
            place,
        )

    if place := _first_difference(trace(call, setting, after_another=True), first):
        raise refusal(sorted({name for _, name in first.changed_attributes})[:3], place)
    counters = [(m, n) for m, n in first.changed_attributes if type(vars(m).get(n)) in (int, float)]
    for later in _LATER_CALLS if counters else ():
        for step in (later - 1, later):
            with ExitStack() as stack:
                for module, name in counters:
                    value = vars(module)[name]
                    stack.enter_context(mock.patch.dict(vars(module), {name: type(value)(step)}))
                with suppress(ModuleFailed):  # Then it is no counter, but a size that is cached.
                    if place := _first_difference(first, trace(call, setting)):
                        raise refusal([name for _, name in counters][:3], place)


def trace_past_assertions(call: Call, setting: Setting) -> tuple[Trace, Setting]:
    """Also returns the setting with the answers that the module's assertions need."""
    while True:
        try:
            return trace(call, setting), setting
        except ModuleFailed as error:
            if not error.guarded or error.guarded in setting.answers:
                raise
            setting = _answering(setting, error.guarded, 1)


def trace_for_all_calls(call: Call, setting: Setting) -> tuple[Trace, Setting]:
    """`trace_past_assertions`, but refuses a module whose other calls could differ."""
    randomness = _Randomness(call)
    before = randomness.states()
    first, setting = trace_past_assertions(call, setting)
    first, setting = _with_guards(call, setting, first)
    if randomness.states() != before:
        _check_draws(call, setting, first, randomness)
    _check_conditions(call, setting, first)
    if first.changed_attributes:
        _check_attributes(call, setting, first)
    return first, setting


def check_repeats(call: Call, setting: Setting, first: Trace) -> None:
    """For state that is kept outside the modules, which shows only in another trace."""
    if place := _first_difference(first, trace(call, setting)):
        raise Refusal(
            "the module computes something else each time that it is called, from state or random "
            "numbers in Python; keep that in a buffer, and compute with the tensor",
            place,
        )
