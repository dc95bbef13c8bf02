"""Captures backward passes that users write: `autograd.Function`s, hooks and checkpoints."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils.checkpoint import CheckpointFunction, checkpoint, set_checkpoint_early_stop

from gpipe._capture.recorder import Recorder
from gpipe._graph import Refusal, Trait, Value, op, ops, refused

_RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
_patching = threading.RLock()


def _learns(recorder: Recorder, x: object) -> bool:
    return isinstance(x, Tensor) and Trait.LEARNS in recorder.read(x).traits


def _seed_for(recorder: Recorder, value: Value, like: Tensor) -> tuple[Value, Tensor]:
    seed = op("gpipe.IncomingGradient", value)
    seed.traits = Trait.VARIES | Trait.BACKWARD
    return seed, recorder.tensor_for(seed, like.new_empty(like.shape))


def _with_gradients(
    values: Sequence[Value], seeds: Sequence[Value], gradients: Sequence[tuple[Value, Value]]
) -> list[Value]:
    inputs, formulas = zip(*gradients, strict=True) if gradients else ((), ())
    results = ops("gpipe.CustomGradient", *values, *seeds, *inputs, *formulas, outputs=len(values))
    for result, value in zip(results, values, strict=True):
        result.traits = value.traits | (Trait.LEARNS if gradients else Trait.NONE)
    return results


def add_hook(recorder: Recorder, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
    """One that only looks at the gradient is left out."""
    if not recorder.state.trains:
        return
    cell = recorder.cell(tensor)
    value = cell.read()
    seed, gradient = _seed_for(recorder, value, tensor)
    before = recorder.cell(gradient).read()
    with torch.no_grad():
        returned = hook(gradient)
        changed = recorder.cell(gradient if returned is None else returned).read()
    if changed is not before:
        (hooked,) = _with_gradients([value], [seed], [(value, changed)])
        cell.value = hooked.like(value.dtype, value.shape)


def add_parameter_hooks(recorder: Recorder, parameter: Tensor, fake: Tensor) -> None:
    if recorder.state.trains and parameter._post_accumulate_grad_hooks:
        raise Refusal("a parameter has a hook for after its gradient is summed; remove that")
    # The first to run wraps the others.
    for hook in reversed((parameter._backward_hooks or {}).values()):
        with recorder:
            add_hook(recorder, fake, hook)


def _checkpoint(recorder: Recorder, function: Callable[..., Any], _: bool, *arguments: Any) -> Any:
    """The reentrant kind passes no gradient, even to parameters, unless an argument has one."""
    learns = any(_learns(recorder, x) or getattr(x, "requires_grad", False) for x in arguments)
    with (
        torch.set_grad_enabled(learns and torch.is_grad_enabled()),
        set_checkpoint_early_stop(False),
    ):
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _apply(recorder: Recorder, cls: type, call: Callable[..., Any], arguments: list[Any]) -> Any:
    inputs = {n: recorder.read(x) for n, x in enumerate(arguments) if _learns(recorder, x)}
    if not inputs or not recorder.state.trains:
        return call(*arguments)
    is_needed = any(arguments[number].requires_grad for number in inputs)
    for number, value in inputs.items():
        if not arguments[number].requires_grad:  # It is frozen, but an adapter may lead to it.
            arguments[number] = recorder.tensor_for(value, arguments[number], learns=True).clone()
    returned = call(*arguments)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    learning = [x for x in outputs if isinstance(x, Tensor) and x.grad_fn is not None]
    if not learning:
        return returned

    with torch.no_grad():
        values = [recorder.read(output) for output in learning]
        seeds = {id(x): _seed_for(recorder, v, x) for x, v in zip(learning, values, strict=True)}
        incoming = [
            seeds[id(x)][1]
            if id(x) in seeds
            else torch.zeros_like(x)
            if isinstance(x, Tensor)
            else None
            for x in outputs
        ]
        gradients = []
        try:
            formulas = learning[0].grad_fn.apply(*incoming)
            formulas = formulas if isinstance(formulas, tuple) else (formulas,)
            for number, value in inputs.items():
                if formulas[number] is not None:
                    fitted = formulas[number].sum_to_size(value.shape).to(value.dtype)
                    gradients.append((value, recorder.read(fitted)))
        except Exception as error:
            cause = f"the backward pass of {cls.__name__} cannot be captured: {error}"
            gradients = [(value, refused(cause)) for value in inputs.values() if is_needed]
    results = _with_gradients(values, [seed for seed, _ in seeds.values()], gradients)
    for output, result in zip(learning, results, strict=True):
        if any(output is argument for argument in arguments):  # It was changed in place.
            recorder.write(output, result)
        else:
            recorder.bind(output, result)
    return returned


def _intercept(cls: type, *arguments: Any, **options: Any) -> Any:
    def call(*given: Any) -> Any:
        return super(_SingleLevelFunction, cls).apply(*given, **options)

    if (recorder := _RECORDER.get()) is None:
        return call(*arguments)
    if cls is BackwardHookFunction:  # The check with PyTorch refuses a hook that changes anything.
        return arguments
    with recorder.places.here():
        given = [recorder.stand_in(x) if isinstance(x, Tensor) else x for x in arguments]
        if issubclass(cls, CheckpointFunction):
            return _checkpoint(recorder, *given)
        return _apply(recorder, cls, call, given)


@contextmanager
def capturing_functions(recorder: Recorder) -> Iterator[None]:
    """No mode sees `Function.apply`, so this stands in for it. Other threads are not affected."""
    with _patching:
        token = _RECORDER.set(recorder)
        _SingleLevelFunction.apply = classmethod(_intercept)
        try:
            yield
        finally:
            del _SingleLevelFunction.apply
            _RECORDER.reset(token)
