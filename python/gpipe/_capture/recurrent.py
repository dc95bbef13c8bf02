"""Recurrent layers, which become one node each, and packed sequences.

A packed sequence keeps its padding and the order of its samples, as if all had the full length. Its
true lengths go to the layers that read it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpipe._capture.recorder import Recorder
from gpipe._graph import Place, Refusal, Trait, Value, cast, ops

# The ONNX op, its gates in PyTorch's numbering, and its attributes.
_CELLS: dict[Any, tuple[str, list[int], dict[str, Any]]] = {
    torch.lstm: ("LSTM", [0, 3, 1, 2], {}),
    torch.gru: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    torch.rnn_tanh: ("RNN", [0], {}),
    torch.rnn_relu: ("RNN", [0], {"activations": ["Relu", "Relu"]}),
}
LAYERS = _CELLS.keys()


class Recurrences:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By the identity of a sequence's `batch_sizes`, and of the orders that change nothing.
        self._lengths: dict[int, tuple[Tensor, Tensor]] = {}
        self._orders: dict[int, Tensor] = {}
        self.unpadded_at: Place | None = None
        """Where a sequence was padded to its longest sample, and not to a given length."""

    def is_order(self, index: object) -> bool:
        return id(index) in self._orders

    def as_order(self, index: Tensor) -> Tensor:
        return self._orders.setdefault(id(index), index)

    def is_batch_sizes(self, tensor: object) -> bool:
        return id(tensor) in self._lengths

    def _marked(self, x: Tensor, packed: bool) -> Tensor:
        value = self._recorder.read(x).like(x.dtype, x.shape)
        value.traits = value.traits | Trait.PACKED if packed else value.traits & ~Trait.PACKED
        return self._result(value, x, x.requires_grad)

    def _result(self, value: Value, like: Tensor, learns: bool) -> Tensor:
        learns = learns and torch.is_grad_enabled()
        return self._recorder.tensor_for(value, like.new_empty(like.shape), learns).clone()

    def pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        steps = x.transpose(0, 1) if batch_first else x
        if lengths.shape != steps.shape[1:2]:
            raise ValueError("a packed sequence needs a length for each sample")
        batch_sizes = torch.full([len(steps)], steps.shape[1])
        self._lengths[id(batch_sizes)] = batch_sizes, lengths
        self._recorder.state.has_packed = True
        return self._marked(steps.flatten(0, 1), packed=True), batch_sizes

    def _unpack(self, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_batch_sizes(batch_sizes):
            raise Refusal("a packed sequence must come from pack_padded_sequence, within `forward`")
        lengths = self._lengths[id(batch_sizes)][1]
        return self._marked(data, packed=False).unflatten(0, (-1, len(lengths))), lengths

    def pad(
        self,
        data: Tensor,
        batch_sizes: Tensor,
        batch_first: bool,
        fill: float,
        total: int,
        *,
        is_given: bool,
    ) -> tuple[Tensor, Tensor]:
        steps, lengths = self._unpack(data, batch_sizes)
        if not is_given:
            self.unpadded_at = self._recorder.places.current()
        if total > len(steps):
            steps = torch.cat([steps, steps.new_zeros(total - len(steps), *steps.shape[1:])])
        is_padding = torch.arange(len(steps))[:, None] >= lengths
        padded = steps.masked_fill(
            is_padding.view(*is_padding.shape, *[1] * (steps.ndim - 2)), fill
        )
        return padded.transpose(0, 1) if batch_first else padded, lengths

    def run(self, func: Any, *arguments: Any) -> Any:
        """Takes the arguments of `torch.lstm` and its like."""
        if is_packed := not isinstance(arguments[3], bool):
            x, lengths = self._unpack(*arguments[:2])
            state, weights, has_biases, layers, dropout, training, both_ways = arguments[2:]
        else:
            x, state, weights, has_biases, layers, dropout, training, both_ways, swaps = arguments
            x, lengths = x.transpose(0, 1) if swaps else x, None
        states = list(state) if func is torch.lstm else [state]
        directions = 2 if both_ways else 1
        if len(weights) != layers * directions * (4 if has_biases else 2):  # It has projections.
            if is_packed:
                raise Refusal("an LSTM with projections cannot take a packed sequence")
            return func(*arguments)

        each, finals = len(weights) // layers, []
        for layer in range(layers):
            x = functional.dropout(x, dropout, training and layer > 0)
            own = [tensor[layer * directions : (layer + 1) * directions] for tensor in states]
            x, *last = self._layer(func, x, own, weights[layer * each :][:each], lengths)
            finals.append(last)
        if is_packed:
            x = self._marked(x.flatten(0, 1), packed=True)
        elif swaps:
            x = x.transpose(0, 1)
        return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))

    def _layer(
        self,
        func: Any,
        x: Tensor,
        states: list[Tensor],
        weights: Sequence[Tensor],
        lengths: Tensor | None,
    ) -> list[Tensor]:
        kind, gates, attributes = _CELLS[func]
        directions, _, hidden = states[0].shape
        ordered = [torch.cat([each.chunk(len(gates))[gate] for gate in gates]) for each in weights]
        count = len(weights) // directions
        forward, recurrent, *biases = (torch.stack(ordered[part::count]) for part in range(count))
        inputs = [x, forward, recurrent, torch.cat(biases, 1) if biases else None, lengths, *states]
        values = [each if each is None else self._recorder.read(each) for each in inputs]
        values[4] = values[4] and cast(values[4], torch.int32)
        settings = {
            key: names[:directions] if key == "activations" else names
            for key, names in attributes.items()
        }
        way = "bidirectional" if directions == 2 else "forward"
        results = ops(
            kind, *values, outputs=1 + len(states), hidden_size=hidden, direction=way, **settings
        )
        learns = any(each is not None and each.requires_grad for each in inputs)
        likes = [x.new_empty(len(x), *states[0].shape), *states]
        steps, *finals = (
            self._result(v, like, learns) for v, like in zip(results, likes, strict=True)
        )
        return [steps.transpose(1, 2).flatten(2), *finals]
