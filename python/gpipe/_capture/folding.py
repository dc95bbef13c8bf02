"""Has PyTorch compute what is the same in every step, where an op has no translation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gpipe._graph import Trait

if TYPE_CHECKING:
    from gpipe._capture.recorder import Recorder

aten = torch.ops.aten


def _is_fixed(recorder: Recorder, tensor: Tensor) -> bool:
    return not tensor.is_complex() and Trait.VARIES not in recorder.cell(tensor).read().traits


def fold(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's results as constants, or None if they could change."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if (
        torch.Tag.nondeterministic_seeded in func.tags
        or func.namespace != "aten"
        or func.is_view
        or func._schema.is_mutable
        or not all(_is_fixed(recorder, each) for each in tensors)
    ):
        return None

    def real(tensor: Tensor) -> Tensor:
        return torch.tensor(recorder.scalars.read(recorder.cell(tensor).read())).to(tensor.dtype)

    with _disable_current_modes():
        real_args, real_kwargs = tree_map_only(Tensor, real, (args, kwargs))
        return tree_map_only(Tensor, recorder.fake, func(*real_args, **real_kwargs))


def without_fixed_masks(recorder: Recorder, func: Any, args: Any) -> tuple[Any, Any]:
    """A mask that never changes picks a known number of elements, as its indices do."""
    if func is aten.masked_select.default and _is_fixed(recorder, args[1]):
        with recorder:
            x, mask = torch.broadcast_tensors(*args)
        func, args = aten.index.Tensor, (x, [mask])
    if func not in (aten.index.Tensor, aten.index_put.default):
        return func, args
    indices = []
    for index in args[1]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8) and index.ndim > 0
        has_one_value = func is aten.index_put.default and args[2].numel() == 1
        if is_mask and not has_one_value and _is_fixed(recorder, index):
            with recorder:
                indices += index.nonzero().unbind(1)
        else:
            indices.append(index)
    return func, (args[0], indices, *args[2:])
