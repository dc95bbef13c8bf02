"""Writes a captured module as an ONNX file. The manual's page on ONNX describes gpipe's own ops."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from gpipe._call import Call
from gpipe._capture.batching import BATCH, Capture, Law, Polynomial
from gpipe._capture.state import stored_tensors
from gpipe._graph import ONNX_TYPES, Node, Place, Refusal, Value, ancestors, op

OPSET = 21
_LARGEST_CONSTANT = 4096
"""The compiler keeps larger ones out of the program's code."""
_PAGE = 4096
ABSENT = "weights-that-were-not-given"


class DataFile:
    """The external data of one or more ONNX files in its folder, with each tensor once."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._places: dict[tuple[str, torch.dtype, torch.Size], dict[str, str]] = {}

    def continued_in(self, file: IO[bytes]) -> DataFile:
        """Shares the tensors so far, and puts further ones into another file of the folder."""
        rest = DataFile(Path(file.name), file)
        rest._places = dict(self._places)
        return rest

    def store(self, name: str, tensor: Tensor, is_shared: bool) -> onnx.TensorProto:
        if tensor.dtype not in ONNX_TYPES:
            raise Refusal(f"the module's tensor {name!r} holds {tensor.dtype}")
        if tensor.is_meta:  # The graph can then only be planned.
            return external_tensor(name, tensor, {"location": ABSENT})
        key = name, tensor.dtype, tensor.shape
        place = self._places.get(key) if is_shared else None
        if place is None:
            contents = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            if contents.size < _PAGE:
                kind = ONNX_TYPES[tensor.dtype]
                return onnx.TensorProto(
                    name=name, dims=tensor.shape, data_type=kind, raw_data=contents.tobytes()
                )
            offset = self._file.seek(-(-self._file.tell() // _PAGE) * _PAGE)
            self._file.write(contents.data)
            self._file.flush()
            place = {
                "location": self._path.name,
                "offset": str(offset),
                "length": str(contents.size),
            }
            self._places[key] = place
        return external_tensor(name, tensor, place)


class WithoutParameters(DataFile):
    """For planning, which reads only buffers, such as masks."""

    def store(self, name: str, tensor: Tensor, is_shared: bool) -> onnx.TensorProto:
        is_absent = isinstance(tensor, nn.Parameter) and tensor.nbytes >= _PAGE
        return super().store(name, tensor.to("meta") if is_absent else tensor, is_shared)


def external_tensor(name: str, like: Tensor, place: Mapping[str, str]) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=name, dims=like.shape, data_type=ONNX_TYPES[like.dtype])
    proto.data_location = proto.EXTERNAL
    proto.external_data.extend(_entries(place))
    return proto


def _entries(metadata: Mapping[str, str]) -> list[onnx.StringStringEntryProto]:
    return [onnx.StringStringEntryProto(key=key, value=x) for key, x in metadata.items() if x]


def _graph_key(call: Call, capture: Capture) -> str:
    """It follows from the module alone, so it outlasts changes to how ops are translated."""
    kinds = [f"{path} {type(each).__name__}" for path, each in call.module.named_modules()]
    functions = sorted(capture.traces[min(capture.traces)].functions)
    return "module:" + hashlib.sha256("\n".join([*kinds, *functions]).encode()).hexdigest()[:16]


def check_is_computable(capture: Capture, outputs: Iterable[Value]) -> None:
    nodes = sorted(ancestors(outputs), key=lambda node: node.number)
    if refusal := next((node for node in nodes if node.op == "Refused"), None):
        raise Refusal(refusal.attributes["cause"], refusal.place)
    evaluation = capture.traces[min(capture.traces)]
    read = ancestors(evaluation.outputs.values())
    for update in [] if True in capture.traces else evaluation.updates:
        buffer = update.node.inputs[0]
        if buffer and buffer.node in read:
            raise Refusal(
                f"the module changes its buffer {buffer.node.attributes['name']!r} even in eval() "
                "mode, and inference keeps no state from call to call",
                update.node.place,
            )


class Writer:
    """`loss` is the output that the module gives its loss as, if any."""

    def __init__(
        self, call: Call, capture: Capture, data: DataFile, loss: str | None = None
    ) -> None:
        self._call, self._capture, self._data = call, capture, data
        self._tensors = stored_tensors(call.module)
        if both := self._tensors.keys() & call.inputs.keys():
            raise Refusal(
                f"{min(both)!r} names an argument of forward and a tensor of the module; rename one"
            )
        self._graph = onnx.GraphProto(name=type(call.module).__name__)
        self._taken = {*self._tensors, *call.inputs}
        self._names: dict[tuple[Node, int], str] = {}
        self._constants: dict[Any, str] = {}
        self.places: dict[str, Place] = {}
        """Of the nodes, by their names."""
        self.weights: list[str] = []
        """The module's tensors that the file holds."""
        self.loss = loss
        self._outputs = self._join_modes()

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _join_modes(self) -> dict[str, Value]:
        """The outputs of `eval()`, each with what takes its place in training."""
        traces = self._capture.traces
        evaluation, training = traces[min(traces)], traces[max(traces)]

        def join(trained: Value | None, evaluated: Value) -> Value:
            if training is evaluation:
                return evaluated
            return op("gpipe.ByMode", trained, evaluated).like(evaluated.dtype, evaluated.shape)

        outputs = {}
        for number, (name, value) in enumerate(evaluation.outputs.items()):
            # A loss by name takes the first, whatever it is called.
            takes_first = number == 0 and name not in training.outputs
            trained = (
                next(iter(training.outputs.values())) if takes_first else training.outputs.get(name)
            )
            outputs[self._fresh(name)] = join(trained, value)
        if training.loss and evaluation.loss:
            loss = join(training.loss, evaluation.loss)
        elif self.loss in training.outputs and self.loss not in evaluation.outputs:
            loss = training.outputs[self.loss]
        else:
            return outputs
        self.loss = self._fresh(self.loss or "loss")
        return outputs | {self.loss: op("gpipe.Loss", loss).like(loss.dtype, loss.shape)}

    def write(self, path: Path) -> None:
        training = self._capture.traces.get(True)
        roots = [*self._outputs.values(), *(training.updates if training else [])]
        check_is_computable(self._capture, roots)
        for name, example in self._call.inputs.items():
            if example.dtype not in ONNX_TYPES:
                raise Refusal(f"the argument {name!r} holds {example.dtype}")
            shape = enumerate(self._capture.shapes[name])
            sizes: Sequence[str | int] = self._capture.symbols.get(name) or [
                BATCH if axis == self._capture.axes[name] else size for axis, size in shape
            ]
            self._graph.input.append(
                helper.make_tensor_value_info(name, ONNX_TYPES[example.dtype], sizes)
            )
        for node in sorted(ancestors(roots), key=lambda each: each.number):
            self._add(node)
        for name, value in self._outputs.items():
            if self._names[value.node, value.index] != name:
                self._emit(
                    "Identity", [self._names[value.node, value.index]], [name], value.node.place
                )
            unknown = [None] * value.ndim
            self._graph.output.append(
                helper.make_tensor_value_info(name, ONNX_TYPES[value.dtype], unknown)
            )
        self._mark_optional()

        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("gpipe", 1)]
        model = helper.make_model(
            self._graph, opset_imports=opsets, producer_name="gpipe", ir_version=10
        )
        metadata = {
            "gpipe.graph": _graph_key(self._call, self._capture),
            "gpipe.whole_batch": self._capture.whole_batch,
            "gpipe.arguments": json.dumps(self._call.signature()),
        }
        model.metadata_props.extend(_entries(metadata))
        path.write_bytes(model.SerializeToString())

    def _emit(
        self,
        kind: str,
        inputs: list[str],
        outputs: list[str] | int = 1,
        place: Place | None = None,
        **attributes: Any,
    ) -> list[str]:
        domain, _, kind = kind.rpartition(".")
        name = f"{kind}_{len(self._graph.node)}"
        if isinstance(outputs, int):
            outputs = [self._fresh(f"{name}:{index}") for index in range(outputs)]
        while inputs and not inputs[-1]:
            inputs.pop()
        node = helper.make_node(kind, inputs, outputs, name, domain=domain, **attributes)
        if place:
            self.places[name] = place
            node.metadata_props.add(key="gpipe.module", value=f"module.{place.module}".rstrip("."))
        self._graph.node.append(node)
        return outputs

    def _add(self, node: Node) -> None:
        if node.op == "Input":
            names = [node.attributes["name"]]
        elif node.op == "Stored":
            names = [self._add_stored(node.attributes["name"])]
        elif node in self._capture.laws:
            names = [self._add_law(self._capture.laws[node], node.attributes["value"].dtype)]
        elif node.op == "Constant":
            names = [self._add_constant(node.attributes["value"])]
        else:
            inputs = [self._names[x.node, x.index] if x else "" for x in node.inputs]
            # The compiler drops an output for the purposes that its node has no value for.
            is_choice = node.op in ("gpipe.ByMode", "gpipe.Loss")
            named = [name for name, x in self._outputs.items() if is_choice and x.node is node]
            names = self._emit(
                node.op, inputs, named or node.outputs, node.place, **node.attributes
            )
        self._names |= {(node, index): name for index, name in enumerate(names)}

    def _add_stored(self, name: str) -> str:
        if name not in self.weights:
            self.weights.append(name)
            tensor = self._tensors[name]
            role = "frozen_parameter" if isinstance(tensor, nn.Parameter) else "buffer"
            self._graph.initializer.append(self._data.store(name, tensor, is_shared=True))
            role = "parameter" if tensor.requires_grad else role
            self._graph.initializer[-1].metadata_props.add(key="gpipe.role", value=role)
        return name

    def _add_constant(self, array: np.ndarray[Any, Any]) -> str:
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key in self._constants:
            return self._constants[key]
        if array.size <= _LARGEST_CONSTANT:
            (name,) = self._emit("Constant", [], value=numpy_helper.from_array(array))
        else:
            name = self._fresh(f"gpipe.constant_{key[2].hex()[:16]}")
            self._graph.initializer.append(
                self._data.store(name, torch.tensor(array), is_shared=False)
            )
            self._graph.initializer[-1].metadata_props.add(key="gpipe.role", value="buffer")
        return self._constants.setdefault(key, name)

    def _add_once(self, kind: str, *inputs: str, **attributes: Any) -> str:
        if (key := (kind, *inputs, *attributes.values())) not in self._constants:
            self._constants[key] = self._emit(kind, list(inputs), **attributes)[0]
        return self._constants[key]

    def _add_size(self, symbol: str, dtype: np.dtype[Any]) -> str:
        name, axis = next(
            (x.name, axis)
            for x in self._graph.input
            for axis, size in enumerate(x.type.tensor_type.shape.dim)
            if size.dim_param == symbol
        )
        shape = self._add_once("Shape", name)
        size = self._add_once("Gather", shape, self._add_constant(np.array(axis)))
        return self._add_once("Cast", size, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _add_law(self, law: Law | Polynomial, dtype: np.dtype[Any]) -> str:
        apply = self._add_once
        if isinstance(law, Polynomial):
            terms = [
                reduce(
                    partial(apply, "Mul"),
                    (self._add_size(x, dtype) for x in symbols),
                    self._add_constant(np.asarray(factor)),
                )
                for symbols, factor in law.terms.items()
            ]
            return reduce(partial(apply, "Add"), terms)
        batch = self._add_size(BATCH, dtype)
        factor, offset, power = (
            self._add_constant(np.asarray(each).astype(dtype))
            for each in (law.factor, law.offset, law.power)
        )
        scaled = apply("Mul", batch if law.power == 1 else apply("Pow", batch, power), factor)
        return apply("Add", scaled, offset) if law.offset.any() else scaled

    def _mark_optional(self) -> None:
        """Checkpoints of earlier releases hold only what the outputs of training read."""
        trace = self._capture.traces[max(self._capture.traces)]
        nodes = ancestors(trace.outputs.values())
        read = {node.attributes["name"] for node in nodes if node.op == "Stored"}
        for stored in self._graph.initializer:
            if stored.name not in read or not self._tensors[stored.name].is_floating_point():
                stored.metadata_props.add(key="gpipe.optional", value="1")
