"""Elements that a mask of the data picks, as in `x[mask]`, `nonzero` and `masked_select`.

Such a tensor keeps a place for every element, picked or not, along one axis, and has zeros in the
places that are not. Nothing moves, so each sample stays by itself, and the batch can be split.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gpipe._graph import Node, Refusal, Value, are_alike, op
from gpipe._translate.table import lowered

if TYPE_CHECKING:
    from gpipe._capture.recorder import Recorder

aten = torch.ops.aten
UNHANDLED = object()

_MASKS = (torch.bool, torch.uint8)
# These treat the places alike and apart, unless a `dim` names their axis.
_APART = set(
    "_to_copy clone detach alias view _unsafe_view squeeze unsqueeze permute transpose t expand "
    "slice select split split_with_sizes unbind cat stack gather embedding native_layer_norm "
    "_softmax _log_softmax amax amin max min argmax argmin topk sort cumsum sum mean any all var "
    "logsumexp linalg_vector_norm masked_fill where zeros_like ones_like full_like empty_like "
    "gelu silu mish softplus leaky_relu elu hardtanh hardswish glu log_sigmoid_forward bernoulli "
    "rand_like randn_like fill copy floor_divide".split()
)
_ADDS_AXIS = {"unsqueeze", "stack"}
# Their translations use only ops that take selections, and never a size.
_COMPOSED = set(
    "addmm mse_loss smooth_l1_loss huber_loss nll_loss_forward binary_cross_entropy "
    "binary_cross_entropy_with_logits soft_margin_loss".split()
)
# A function that is made of several ops may divide by the number of places, unseen. These do not.
_REDUCE_RIGHTLY = set(
    "sum mean any all max min amax amin mm matmul __matmul__ __rmatmul__ mse_loss l1_loss "
    "smooth_l1_loss huber_loss nll_loss cross_entropy binary_cross_entropy kl_div soft_margin_loss "
    "binary_cross_entropy_with_logits cosine_embedding_loss".split()
)


@dataclass(frozen=True)
class Selection:
    axis: int
    flags: Tensor
    """A vector, with a boolean for each place."""
    mask: Tensor
    """As the module gave it."""


def _refuse(func: Any) -> Refusal:
    name = func if isinstance(func, str) else func.name()
    return Refusal(
        f"{name} cannot take elements that a mask of the data has picked, since their "
        "number varies; keep all elements, and choose among them with torch.where"
    )


def _along(flags: Tensor, axis: int, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.ndim - axis - 1))


class Selections:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known: dict[int, tuple[Tensor, Selection]] = {}
        self._is_active = True
        self.writes: dict[Node, tuple[Value, Value]] = {}
        """For each node that writes picked elements: the mask, and what it is without any."""
        self.function = ""
        """The name of the one that the module is calling."""
        self._rules: dict[str, Callable[..., Any]] = {
            "nonzero": self._nonzero,
            "masked_select": self._masked_select,
            "index": self._index,
            "index_select": lambda func, x, dim, at: self._index(
                func, x, [None] * (dim % x.ndim) + [at]
            ),
            "index_put": self._index_put,
            "_index_put_impl": self._index_put,
            "index_add": self._index_add,
            "mm": self._multiply,
        }

    def of(self, tensor: object) -> Selection | None:
        return self._known[id(tensor)][1] if id(tensor) in self._known else None

    def read_compacted(self, tensor: Tensor) -> Value:
        value = self._recorder.read(tensor)
        if not (own := self.of(tensor)):
            return value
        picked = op("Compress", value, self._recorder.read(own.flags), axis=own.axis)
        return picked.like(value.dtype, value.shape)

    def in_rows(self, picked: Tensor, lengths: Tensor) -> Tensor:
        """What a matrix's mask picked, at the start of each row. `lengths` must count that."""
        own = self.of(picked)
        assert own
        with self.ignored():
            counts = own.mask.sum(-1)
            if picked.ndim != 1 or own.mask.ndim != 2 or not self._are_alike(counts, lengths):
                raise Refusal(
                    "the lengths of targets that a mask has picked must be its rows' sums"
                )
            order = own.flags.view(own.mask.shape).sort(stable=True, descending=True)[1]
            return picked.view(own.mask.shape).gather(1, order)

    @contextmanager
    def ignored(self) -> Iterator[None]:
        """Ops then take every place for an element."""
        was_active, self._is_active = self._is_active, False
        try:
            with self._recorder:
                yield
        finally:
            self._is_active = was_active

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The op's result, or `UNHANDLED` if it neither makes nor reads a selection."""
        name = func.overloadpacket.__name__
        picks = name in ("nonzero", "masked_select") or (
            name == "index" and any(x is not None and x.dtype in _MASKS for x in args[1])
        )
        if not self._is_active or not (picks or self._known):
            return UNHANDLED
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not any(map(self.of, tensors)) and not (
            picks and self._recorder.varies(args[1 if args[1:] else 0])
        ):
            return UNHANDLED
        if name in _COMPOSED:
            return self._recorder.decompose_openly(func, args, kwargs)
        if name.startswith("new_") or name == "is_same_size":
            return UNHANDLED
        with self.ignored():
            rule: Callable[..., Any] = self._rules.get(name, self._keep_apart)
            return rule(func, *args, **kwargs)

    def _mark(self, tensor: Tensor, own: Selection, clears: bool = True) -> Tensor:
        if clears:
            tensor = tensor.masked_fill(~_along(own.flags, own.axis, tensor), 0)
        self._known[id(tensor)] = tensor, own
        return tensor

    def _shared_by(self, func: Any, tensors: Sequence[object]) -> Selection:
        first, *others = filter(None, map(self.of, tensors))
        if not all(
            self._are_alike(x.mask, first.mask) and len(x.flags) == len(first.flags) for x in others
        ):
            raise _refuse(func)
        return first

    def _are_alike(self, *tensors: Tensor) -> bool:
        return are_alike(*(self._recorder.cell(x).read() for x in tensors))

    def _selection_by(self, mask: Tensor, axis: int) -> Selection:
        # The module may go on to change its own.
        mask = self._recorder.tensor_for(self._recorder.cell(mask).read(), mask)
        return Selection(axis, (mask if mask.dtype == torch.bool else mask != 0).flatten(), mask)

    # Picking.

    def _nonzero(self, func: Any, mask: Tensor) -> Tensor:
        if self.of(mask) or mask.ndim == 0:
            raise _refuse(func)
        places = torch.meshgrid(*map(torch.arange, mask.shape), indexing="ij")
        points = torch.stack([x.flatten() for x in places], 1)
        return self._mark(points, self._selection_by(mask, 0), clears=False)

    def _masked_select(self, func: Any, x: Tensor, mask: Tensor) -> Tensor:
        if x.shape != mask.shape and (self.of(x) or self.of(mask)):
            raise _refuse(func)
        return self._index(
            func, *((x, [mask]) if x.shape == mask.shape else _in_one_shape(x, mask))
        )

    def _index(self, func: Any, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
        given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
        (axis, first), own = given[0], self.of(x)
        if first.dtype in _MASKS and len(given) == 1:
            if own and (
                first.ndim > 1 or own.axis != axis or self._shared_by(func, [x, first]) != own
            ):
                raise _refuse(func)
            if own:  # The places that were not picked before may have anything in the new mask.
                first = first.bool() & own.flags
            elif self.of(first):
                raise _refuse(func)
            if x.shape[axis : axis + first.ndim] != first.shape:
                raise IndexError(f"a mask of {list(first.shape)} does not fit {list(x.shape)}")
            return self._mark(
                x.flatten(axis, axis + first.ndim - 1), self._selection_by(first, axis)
            )
        if any(index.dtype in _MASKS or (own and own.axis == at) for at, index in given):
            raise _refuse(func)
        return self._keep_apart(aten.index.Tensor, x, indices, is_vouched=True)

    # Computing.

    def _axis_after(
        self, func: Any, args: Any, kwargs: Any, out: Any, size: int
    ) -> list[int | None]:
        """Of each result, by how its shape follows that of the selection."""

        def longer(x: Tensor) -> Tensor:
            shape = list(x.shape)
            if own := self.of(x):
                shape[own.axis] = 2 * size
            return torch.empty(shape, dtype=x.dtype, device="meta")

        try:
            with _disable_current_modes():
                more, options = tree_map_only(Tensor, longer, (args, kwargs))
                probed = func(*more, **{k: x for k, x in options.items() if k != "device"})
        except (RuntimeError, IndexError):
            raise _refuse(func) from None
        axes = [
            [axis for axis, n in enumerate(x.shape) if n != y.shape[axis]]
            for x, y in zip(tree_leaves(out), tree_leaves(probed), strict=True)
        ]
        if any(len(each) > 1 for each in axes):
            raise _refuse(func)
        return [each[0] if each else None for each in axes]

    def _keep_apart(self, func: Any, *args: Any, is_vouched: bool = False, **kwargs: Any) -> Any:
        name, tensors = func.overloadpacket.__name__, tree_leaves((args, kwargs))
        own = self._shared_by(func, tensors)
        if not (is_vouched or name in _APART or torch.Tag.pointwise in func.tags):
            raise _refuse(func)
        named = {x.name: x.default_value for x in func._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        source = next(filter(self.of, tensors))
        dims = tree_leaves(named.get("dim", [])) if name not in _ADDS_AXIS else []
        crosses = any(x is not None and x % source.ndim == own.axis for x in dims)
        out = func(*args, **kwargs)
        if name == "squeeze" or (name == "slice" and out.shape == source.shape):
            crosses = False
        axes = self._axis_after(func, args, kwargs, out, len(own.flags))
        if crosses or None in axes:
            return self._reduce(func, own, out, args, kwargs)
        results = []
        for x, axis in zip(tree_leaves(out), axes, strict=True):
            assert axis is not None
            times, outer = x.shape[axis] // len(own.flags), math.prod(x.shape[:axis])
            if "view" in name and outer != math.prod(source.shape[: own.axis]):
                raise _refuse(func)
            if x.shape[axis] != times * len(own.flags) or (times > 1 and "view" not in name):
                raise _refuse(func)
            flags = own.flags.repeat_interleave(times) if times > 1 else own.flags
            is_new = not func.is_view and name != "_unsafe_view"
            results.append(self._mark(x, replace(own, axis=axis, flags=flags), clears=is_new))
        return results[0] if isinstance(out, Tensor) else type(out)(results)

    def _check_function(self) -> None:
        if self.function not in _REDUCE_RIGHTLY:
            raise _refuse(self.function)

    def _reduce(self, func: Any, own: Selection, out: Any, args: Any, kwargs: Any) -> Any:
        """`out` took in the zeros."""
        name, x = func.overloadpacket.__name__, args[0]
        self._check_function()

        def x_of(fill: float) -> Tensor:
            return args[0].masked_fill(~_along(own.flags, own.axis, x), fill)

        if name == "sum":
            return func(x_of(0), *args[1:], **kwargs)
        if name == "mean":
            total = aten.sum(x_of(0), *args[1:], **kwargs)
            return total / (own.flags.sum() * (x.numel() // len(own.flags) // max(out.numel(), 1)))
        if name in ("any", "all"):
            return func(x_of(name == "all"), *args[1:], **kwargs)
        if name in ("amax", "amin", "max", "min") and isinstance(out, Tensor):
            limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
            return func(x_of(limits.min if "max" in name else limits.max), *args[1:], **kwargs)
        raise _refuse(func)

    def _multiply(self, func: Any, x: Tensor, y: Tensor) -> Any:
        own, other = self.of(x), self.of(y)
        if own and other and (own.axis, other.axis) == (1, 0):
            self._check_function()
            flags = self._shared_by(func, [x, y]).flags
            return x.masked_fill(~flags, 0) @ y.masked_fill(~flags.unsqueeze(1), 0)
        if not own or other or own.axis != 0 or not x.is_floating_point():
            return self._keep_apart(func, x, y, is_vouched=True)
        with self._recorder.translating(func):
            like = x.new_empty(len(x), y.shape[1])
            rows = lowered(like, lambda *values: op("gpipe.MatMulWhere", *values), x, y, own.flags)
        return self._mark(rows, own)

    # Writing.

    def _written(self, result: Tensor, before: Tensor, own: Selection) -> Tensor:
        values = [self._recorder.cell(x).read() for x in (result, own.mask, before)]
        self.writes[values[0].node] = values[1], values[2]
        return result

    def _index_add(
        self, func: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1
    ) -> Tensor:
        values = source if alpha == 1 else self._keep_apart(aten.mul.Scalar, source, alpha)
        return self._index_put(func, x, [None] * (dim % x.ndim) + [index], values, True)

    def _index_put(
        self,
        func: Any,
        x: Tensor,
        indices: Sequence[Tensor | None],
        values: Tensor,
        accumulate: bool = False,
        *_: object,
    ) -> Tensor:
        given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
        (axis, first), own = (
            given[0],
            self._shared_by(func, [*indices, values]) if not self.of(x) else None,
        )
        if own is None:
            raise _refuse(func)
        if first.dtype in _MASKS:
            if len(given) > 1 or self.of(first) or not self._are_alike(own.mask, first):
                raise _refuse(func)
            rest = x.ndim - axis - first.ndim
            spread = values.expand(x.flatten(axis, axis + first.ndim - 1).shape).reshape(x.shape)
            where = first.bool().view(*first.shape, *[1] * rest)
            new = torch.where(where, x + spread if accumulate else spread, x).to(x.dtype)
            return self._written(new, x, own)
        if not any(map(self.of, indices)):
            raise _refuse(func)
        hits = self._keep_apart(aten.index.Tensor, torch.ones_like(x), indices, is_vouched=True)
        sums = torch.where(hits.bool(), values, 0).to(x.dtype)
        if accumulate:
            return self._written(aten.index_put(x, indices, sums, True), x, own)
        # PyTorch leaves open which of several writes to one place counts.
        sums, counts = (aten.index_put(torch.zeros_like(x), indices, y, True) for y in (sums, hits))
        mode = None if x.is_floating_point() else "trunc"
        means = torch.div(sums, counts.clamp_min(1), rounding_mode=mode).to(x.dtype)
        return self._written(torch.where(counts > 0, means, x), x, own)


def _in_one_shape(x: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
    x, mask = torch.broadcast_tensors(x, mask)
    return x, [mask]
