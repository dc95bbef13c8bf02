"""Sees PyTorch's functions as the module calls them, for what the ATen ops no longer show."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._ops import HigherOrderOperator
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from gpipe._capture import recurrent
from gpipe._capture.autograd import add_hook
from gpipe._capture.places import is_users
from gpipe._capture.recorder import Recorder
from gpipe._capture.scalars import DEPENDS_ON_DATA
from gpipe._graph import Refusal, ancestors, stop_gradient
from gpipe._translate.ctc import ctc_losses, padded_targets
from gpipe._translate.layers import scale_and_shift

_REPEATS_DRAWS = (
    "the module seeds or chooses the generator of its random numbers, and gpipe draws its own; "
    "keep fixed noise in a buffer, or pass it as an argument"
)
_ASK_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel, Tensor.__len__}


class _Numbers(list[Any]):
    """What `tolist` gives for a tensor whose contents are not known."""

    tensor: Tensor


def _caller() -> FrameType:
    """The frame that called the function which is being intercepted."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """PyTorch folds the batch into the channels of a batch normalisation, which hides it."""
    if not use_input_stats:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, False, 0, eps)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            variance, mean = torch.var_mean(input.flatten(2), 2)
            running_mean.lerp_(mean.mean(0), momentum)
            running_var.lerp_(variance.mean(0), momentum)
    rows = input.flatten(2)
    normalized = functional.layer_norm(rows, rows.shape[2:], eps=eps).view(input.shape)
    return scale_and_shift(normalized, weight, bias)


def _embedding_bag(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """PyTorch makes one list of all samples' bags, which hides the batch too."""
    is_plain = not options["max_norm"] and not options["scale_grad_by_freq"]
    if input.ndim != 2 or options["mode"] == "max" or not is_plain or input.numel() == 0:
        return functional.embedding_bag(input, weight, **options)
    padding, scales = options["padding_idx"], options["per_sample_weights"]
    counts = (input != (-1 if padding is None else padding % len(weight))).unsqueeze(2)
    rows = functional.embedding(input, weight) * (1 if scales is None else scales.unsqueeze(2))
    sums = rows.masked_fill(~counts, 0).sum(1)
    return sums / counts.sum(1).clamp_min(1) if options["mode"] == "mean" else sums


def _multilabel_margin_loss(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Without contents, PyTorch gives the loss of a lone sample an axis."""
    loss = functional.multilabel_margin_loss(input, target, **options)
    return loss.reshape(()) if input.ndim < 2 else loss


def _loss_of_picked(loss: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    """With soft targets, PyTorch would divide by the number of places."""
    if options["size_average"] is not None or options["reduce"] is not None:
        raise Refusal("a loss over elements that a mask has picked needs `reduction`")
    apart: dict[str, Any] = options | {"reduction": "none"}
    if loss is functional.kl_div and options["reduction"] == "batchmean":
        losses = loss(input, target, **apart)
        return (losses.sum(list(range(1, losses.ndim))) if losses.ndim > 1 else losses).mean()
    if (
        loss is functional.cross_entropy
        and target.is_floating_point()
        and options["reduction"] == "mean"
    ):
        return loss(input, target, **apart).mean()
    return loss(input, target, **options)


class Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.recurrences = recorder, recurrent.Recurrences(recorder)
        self.names: set[str] = set()
        """Of the functions that were called."""
        self._indices: dict[int, tuple[Tensor, int]] = {}
        """The vectors of one position that a loop over `nonzero()` was given."""
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.item: self._item,
            Tensor.tolist: self._tolist,
            Tensor.numpy: self._contents,
            Tensor.__array__: self._contents,
            Tensor.__float__: self._float,
            Tensor.__bool__: self._bool,
            Tensor.__format__: self._format,
            Tensor.register_hook: self._register_hook,
            Tensor.data.__set__: self._set_data,
            Tensor.detach_: self._detach,
            Tensor.cuda: lambda tensor, *_, **__: tensor,
            functional.instance_norm: _instance_norm,
            functional.embedding_bag: _embedding_bag,
            functional.multilabel_margin_loss: _multilabel_margin_loss,
            Tensor.shape.__get__: self._shape,
            Tensor.size: lambda x, dim=None: self._shape(x) if dim is None else self._size(x, dim),
            Tensor.numel: lambda tensor: self._shape(tensor).numel(),
            torch.numel: lambda tensor: self._shape(tensor).numel(),
            Tensor.__len__: lambda tensor: self._size(tensor, 0) if tensor.ndim else len(tensor),
            functional.ctc_loss: self._ctc_loss,
            torch._pack_padded_sequence: self.recurrences.pack,
            torch._pad_packed_sequence: self._pad_packed,
        }

    @contextmanager
    def refusing_seeds(self) -> Iterator[None]:
        def guarded(original: Callable[..., Any], *arguments: Any) -> Any:
            if is_users(_caller().f_code.co_filename):
                raise Refusal(_REPEATS_DRAWS, self.recorder.places.current())
            return original(*arguments)

        with ExitStack() as stack:
            for owner, name in product([torch, torch.random], ["manual_seed", "set_rng_state"]):
                stack.enter_context(
                    mock.patch.object(owner, name, partial(guarded, getattr(owner, name)))
                )
            yield

    def _substitute(self, argument: Any) -> Any:
        # Those that `vmap` wraps reach the recorder unwrapped.
        if isinstance(argument, Tensor) and not is_functorch_wrapped_tensor(argument):
            return self.recorder.stand_in(argument)
        if isinstance(argument, _Numbers):
            return argument.tensor
        if type(argument) in (list, tuple):
            return type(argument)(map(self._substitute, argument))
        return argument

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recorder.selections.function = getattr(func, "__name__", "")
        self.names.add(self.recorder.selections.function)
        args = self._substitute(tuple(args))
        kwargs = {key: self._substitute(each) for key, each in (kwargs or {}).items()}
        if func in _ASK_SIZES and not (
            self.recorder.selections.of(args[0])
            and (func is Tensor.__len__ or is_users(_caller().f_code.co_filename))
        ):
            return func(*args, **kwargs)
        if handler := self._handlers.get(func):
            with self.recorder.places.here():
                return handler(*args, **kwargs)
        if func is Tensor.unbind and self._is_called_by(Tensor.__iter__.__code__):
            with self.recorder.places.here():
                if (rows := self._picked_positions(args[0])) is not None:
                    return self._as_indices(rows)
        if func is Tensor.__getitem__ and id(args[1]) in self._indices:
            position = self._indices[id(args[1])][1]
            return args[0][position : position + 1]
        if func in (functional.cross_entropy, functional.kl_div) and self.recorder.selections.of(
            args[0]
        ):
            return _loss_of_picked(func, *args, **kwargs)
        if kwargs.get("generator") and not self.recorder.selections.function.startswith(
            "bernoulli"
        ):
            raise Refusal(_REPEATS_DRAWS, self.recorder.places.current())
        if isinstance(func, HigherOrderOperator):
            cause = f"torch's {func.name()} has no translation; use tensors, as in torch.where"
            raise Refusal(cause, self.recorder.places.current())
        if func in recurrent.LAYERS:
            with self.recorder.places.here():
                return self.recurrences.run(func, *args)
        if func is torch.sort and self._is_called_by(rnn.pack_padded_sequence.__code__):
            return args[0], self.recurrences.as_order(torch.arange(len(args[0])))
        if any(map(self.recurrences.is_order, args)):
            if func is Tensor.scatter_:  # It inverts the order.
                return self.recurrences.as_order(args[0].copy_(args[2]))
            if func in (Tensor.index_select, Tensor.__getitem__):
                return args[0]
        if any(map(self.recurrences.is_batch_sizes, args)) and is_users(
            _caller().f_code.co_filename
        ):
            raise Refusal(DEPENDS_ON_DATA, self.recorder.places.current())
        return func(*args, **kwargs)

    @staticmethod
    def _is_called_by(code: CodeType) -> bool:
        return _caller().f_code is code

    def _size(self, tensor: Tensor, axis: int) -> int:
        own = self.recorder.selections.of(tensor)
        if not own or axis % tensor.ndim != own.axis:
            return int(tensor.shape[axis])
        mask = self.recorder.cell(own.mask).read()
        return self.recorder.scalars.size_of(mask, tensor.shape[axis])

    def _shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size(self._size(tensor, axis) for axis in range(tensor.ndim))

    def _picked_positions(self, tensor: Tensor) -> list[Any] | None:
        """For a loop over `hits.nonzero()`, each of whose turns is a condition."""
        own = self.recorder.selections.of(tensor)
        if not own:
            return None
        if own.axis != 0 or own.mask.shape != tensor.shape[:1] or self.recorder.varies(tensor):
            raise Refusal(DEPENDS_ON_DATA)
        mask, rows = self.recorder.cell(own.mask).read(), self._contents(tensor).tolist()
        return [row for n, row in enumerate(rows) if self.recorder.scalars.picks(mask, n)]

    def _as_indices(self, rows: list[Any]) -> tuple[Tensor, ...]:
        tensors = tuple(self.recorder.stand_in(torch.tensor(row)) for row in rows)
        for tensor, row in zip(tensors, rows, strict=True):
            if tensor.shape == (1,):
                self._indices[id(tensor)] = tensor, row[0]
        return tensors

    def _format(self, tensor: Tensor, form: str) -> str:
        """A fixed integer may name a submodule. Other text is for people."""
        if tensor.ndim > 0 or tensor.dtype != torch.int64 or self.recorder.varies(tensor):
            return f"<a tensor of {list(tensor.shape)}>"
        sources = ancestors([self.recorder.cell(tensor).read()])
        is_stored = any(node.op == "Stored" for node in sources)
        return "<a buffer>" if is_stored else format(self._contents(tensor).item(), form)

    def _ctc_loss(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Any,
        target_lengths: Any,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> Tensor:
        """PyTorch's op takes the lengths as Python's numbers."""
        is_alone = log_probs.ndim == 2
        frames, lengths = (torch.as_tensor(x).flatten() for x in (input_lengths, target_lengths))
        if is_alone:
            log_probs, targets = log_probs.unsqueeze(1), targets.unsqueeze(0)
        if self.recorder.selections.of(targets):
            targets = self.recorder.selections.in_rows(targets, target_lengths)
        elif targets.ndim == 1:
            targets = padded_targets(targets, lengths, len(log_probs))
        losses = ctc_losses(log_probs, targets, frames, lengths, blank, zero_infinity)
        if reduction == "mean":
            return (losses / lengths.clamp_min(1)).mean()
        return losses.sum() if reduction == "sum" else losses[0] if is_alone else losses

    def _contents(self, tensor: Tensor, *_: object, **__: object) -> Any:
        if self.recorder.varies(tensor):
            raise Refusal(DEPENDS_ON_DATA)
        return self.recorder.scalars.read(self.recorder.cell(tensor).read())

    def _item(self, tensor: Tensor) -> Any:
        """A tensor without axes does nearly all that the number would."""
        if self.recorder.varies(tensor) or self.recorder.state.has_changed(
            self.recorder.cell(tensor)
        ):
            return tensor.detach().reshape(()).clone()
        return self._contents(tensor).item()

    def _tolist(self, tensor: Tensor) -> Any:
        if (rows := self._picked_positions(tensor)) is not None:
            return rows
        if not self.recorder.varies(tensor):
            return self._contents(tensor).tolist()
        if tensor.ndim == 0:
            return self._item(tensor)
        numbers = _Numbers(map(self._tolist, tensor))
        numbers.tensor = tensor.detach()
        return numbers

    def _bool(self, tensor: Tensor) -> bool:
        return bool(tensor if tensor.dtype == torch.bool else tensor != 0)

    def _float(self, tensor: Tensor) -> float:
        if self._is_called_by(_BatchNorm.forward.__code__):  # It has `momentum=None`.
            self.recorder.state.batch_count = tensor
            return 1.0
        return float(self._contents(tensor).item())

    def _register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
        with self:
            add_hook(self.recorder, tensor, hook)
        return tensor.register_hook(lambda _: None)

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        if data.shape != tensor.shape or data.dtype != tensor.dtype:
            raise Refusal("the module gives a tensor `.data` of another shape or type")
        with torch.no_grad():
            tensor.copy_(data)

    def _detach(self, tensor: Tensor) -> Tensor:
        cell = self.recorder.cell(tensor)
        if not self.recorder.state.owns(cell):
            cell.value = stop_gradient(cell.read())
        return tensor.detach_()

    def _pad_packed(self, *arguments: Any) -> Any:
        is_given = _caller().f_locals.get("total_length") is not None
        return self.recurrences.pad(*arguments, is_given=is_given)
