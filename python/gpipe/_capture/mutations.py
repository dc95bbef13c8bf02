"""Ops that work in place, or into an `out`: their pure form is recorded, and then written."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from gpipe._graph import Refusal, refused
from gpipe._translate import VIEWS
from gpipe._translate.draws import DRAWS_IN_PLACE
from gpipe._translate.table import look_up

if TYPE_CHECKING:
    from gpipe._capture.recorder import Recorder

aten = torch.ops.aten


def mutate(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result, or None if it has no pure form."""
    name = func.overloadpacket.__name__
    targets = [kwargs.pop(each.name) for each in func._schema.arguments if each.is_out]
    if not targets:
        if name.startswith("__i"):
            name = f"__{name[3:]}"
        elif name.endswith("_"):
            name = name[:-1]
        else:
            return None
        targets = [args[0]]
    if torch.Tag.inplace_view in func.tags or name.startswith("resize"):
        return _restride(recorder, func, name, args, kwargs)
    if any(target.is_complex() for target in tree_leaves(targets)):
        raise Refusal(f"{func.name()} changes a complex tensor in place")
    with recorder:
        if name == "bernoulli" and not any(isinstance(each, Tensor) for each in args[1:]):
            results = aten.bernoulli.p(args[0], args[1] if args[1:] else 0.5)
        elif draw := look_up(DRAWS_IN_PLACE, func):
            results = draw(*args, **kwargs)
        elif torch.Tag.nondeterministic_seeded in func.tags and func._schema.name.endswith("_"):
            results = recorder.tensor_for(
                refused(f"{func.name()} draws random numbers"), targets[0]
            )
        elif hasattr(aten, name):
            results = getattr(aten, name)(*args, **kwargs)
        else:
            raise Refusal(f"{func.name()} has no translation")
        for target, result in zip(tree_leaves(targets), tree_leaves(results), strict=True):
            _assign(recorder, target, result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _assign(recorder: Recorder, target: Tensor, result: Tensor) -> None:
    if recorder.selections.of(result) and not recorder.selections.of(target):
        raise Refusal("the module writes elements that a mask has picked over a whole tensor")
    if target.shape == result.shape:
        recorder.write(target, recorder.cell(result.to(target.dtype)).read())
    elif target.numel() == 0:  # An `out` that is yet to be sized.
        with _disable_current_modes(), recorder.fake_mode:
            target.resize_(result.shape)
        recorder.bind(target, recorder.read(result.to(target.dtype)))
    else:
        raise RuntimeError(f"a result of {result.shape} does not fit a tensor of {target.shape}")


def _restride(recorder: Recorder, func: Any, name: str, args: Any, kwargs: Any) -> Tensor:
    tensor: Tensor = args[0]
    if name.startswith("resize") and list(getattr(args[1], "shape", args[1])) == list(tensor.shape):
        return tensor
    if name not in VIEWS or recorder.state.owns(recorder.cell(tensor)):
        raise Refusal(
            f"{func.name()} changes a tensor's shape or memory in place; if the module does so "
            "only on its first call, call it once before compiling"
        )
    with recorder:
        view = getattr(aten, name)(*args, **kwargs)
    recorder.run(func, args, kwargs)
    recorder.identify(tensor, view)
    return tensor
