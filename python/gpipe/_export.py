"""Exports a PyTorch module so that the file's tensors are its own, under their own names."""

from __future__ import annotations

import glob
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpipe._arrays import to_numpy
from gpipe._errors import ArgumentError, CompileError
from gpipe._weights import tensors_of


def _flatten(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Names the tensors in a module's result, and leaves out all else, such as a cache."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}" if name else str(key), item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _flatten(f"{name or 'output'}_{index}", item)


@dataclass
class Call:
    """The arguments of a module's `forward`, of which the first few go by position."""

    arguments: dict[str, Any]
    positional: int

    @classmethod
    def of(cls, module: nn.Module, example: object, labels: object, takes_labels: bool) -> Call:
        parameters = inspect.signature(module.forward).parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        if isinstance(example, Mapping):
            takes_any = inspect.Parameter.VAR_KEYWORD in kinds
            arguments = {
                name: value
                for name, value in example.items()
                if (takes_any or name in parameters) and (takes_labels or name != "labels")
            }
            call = cls(arguments, 0)
        else:
            values = example if isinstance(example, tuple) else (example,)
            names = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
            names += [f"input_{index}" for index in range(len(names), len(values))]
            call = cls(dict(zip(names, values, strict=False)), len(values))
        if takes_labels and labels is not None and "labels" in parameters:
            call.arguments.setdefault("labels", labels)
        for name, value in call.arguments.items():
            if not isinstance(value, Tensor | bool | int | float | str | None):
                call.arguments[name] = torch.tensor(to_numpy(name, value))
        if "use_cache" in parameters:  # Hugging Face's; a step takes whole sequences.
            call.arguments.setdefault("use_cache", False)
        if not call.tensors:
            raise ArgumentError(f"the example has no tensor for forward({', '.join(parameters)})")
        return call

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    @property
    def batch(self) -> int | None:
        """The first size of the first tensor. Those that start with it have samples."""
        return next((len(tensor) for tensor in self.tensors.values() if tensor.ndim > 0), None)


class _Flat(nn.Module):
    """Takes and returns only tensors, which is all that exporters agree on."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        # In a closure, since an exporter undoes what `forward` does to attributes.
        outputs: dict[str, Tensor] = {}
        self.outputs: Callable[[], dict[str, Tensor]] = lambda: outputs
        self.call = call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = self.call.arguments | dict(zip(self.call.tensors, tensors, strict=True))
        items, count = list(given.items()), self.call.positional
        result = self.module(*(value for _, value in items[:count]), **dict(items[count:]))
        self.outputs().update(_flatten("", result))
        return tuple(self.outputs().values())


@contextmanager
def _leaving_alone(module: nn.Module) -> Iterator[None]:
    """Tracing runs the module, which would move its running statistics and the random state."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", ".*(training mode|num_batches_tracked|axis name)")
            warnings.filterwarnings("ignore", ".*(with a batch_size other than 1|_flat_weights)")
            yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)


def _rename(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    for value in [*graph.input, *graph.output, *graph.initializer, *graph.value_info]:
        value.name = new_name(value.name)
    for node in graph.node:
        node.input[:] = map(new_name, node.input)
        node.output[:] = map(new_name, node.output)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, new_name)


def _reset_buffers(graph: onnx.GraphProto, buffers: Mapping[str, Tensor]) -> None:
    """The older exporter writes them as its tracing left them."""
    for stored in graph.initializer:
        if stored.name in buffers:
            contents = buffers[stored.name].detach().cpu().flatten().contiguous().view(torch.uint8)
            stored.raw_data = contents.numpy().tobytes()
            stored.ClearField("external_data")
            stored.ClearField("data_location")


def _updates_statistics(module: nn.Module) -> bool:
    return any(m.training and getattr(m, "track_running_stats", False) for m in module.modules())


def _write(flat: _Flat, call: Call, path: Path, *, traces: bool) -> None:
    batched = [t.ndim > 0 and len(t) == call.batch for t in call.tensors.values()]
    # An exporter would take a batch of 1 for a constant.
    inputs = [
        torch.cat([tensor, tensor]) if has_samples and call.batch == 1 else tensor.clone()
        for tensor, has_samples in zip(call.tensors.values(), batched, strict=True)
    ]
    axes = [{0: "batch"} if has_samples else {} for has_samples in batched]
    options: dict[str, Any]
    if traces:
        options = {
            "dynamo": False,
            "dynamic_axes": dict(zip(call.tensors, axes, strict=True)),
            "training": torch.onnx.TrainingMode.PRESERVE,
            "do_constant_folding": False,
            "keep_initializers_as_inputs": True,
        }
    else:
        options = {"dynamo": True, "dynamic_shapes": (tuple(axes),), "optimize": False}
    torch.onnx.export(
        flat, tuple(inputs), str(path), input_names=list(call.tensors), verbose=False, **options
    )


def _write_by_any_means(flat: _Flat, call: Call, path: Path) -> bool:
    """Works around the faults of PyTorch's newer exporter. Returns whether the older one traced."""
    if _updates_statistics(flat):  # The newer one fails on these.
        _write(flat, call, path, traces=True)
        return True
    try:
        _write(flat, call, path, traces=False)
    except torch.onnx.OnnxExporterError:
        # Attention with a trained bias gets another kernel, with other strides, in each of its
        # passes. One is not forced from the start, since a module may rely on the usual strides.
        with suppress(Exception), sdpa_kernel(SDPBackend.MATH):
            _write(flat, call, path, traces=False)
            return False
        # It cannot translate `2 * parameter`, or a recurrent module of one layer. A trace will do,
        # unless the module turns a tensor into a Python value, which the example would then fix.
        with suppress(Exception), warnings.catch_warnings():
            warnings.filterwarnings(
                "error", category=torch.jit.TracerWarning, module=r"(?!torch\.)"
            )
            _write(flat, call, path, traces=True)
            return True
        raise
    return False


@dataclass
class Exported:
    weights: list[str]
    """The module's tensors that the file holds."""
    frozen: list[str]
    trained_scalars: list[str]
    """These two are globs, for what a file cannot say."""


def export(module: nn.Module, call: Call, path: Path) -> Exported:
    flat = _Flat(module, call)
    try:
        with _leaving_alone(module):
            traced = _write_by_any_means(flat, call, path)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CompileError(f"PyTorch cannot export {type(module).__name__}: {cause}") from error

    file = onnx.load(path, load_external_data=False)
    tensors = tensors_of(module)
    outputs = [f"{name}_output" if name in call.tensors else name for name in flat.outputs()]
    first_names = {id(tensor): key for key, tensor in reversed(tensors.items())}
    names = {f"module.{key}": first_names[id(tensor)] for key, tensor in tensors.items()}
    names |= {value.name: name for value, name in zip(file.graph.output, outputs, strict=True)}
    stored = {names[tensor.name] for tensor in file.graph.initializer if tensor.name in names}
    if both := stored & call.tensors.keys():
        raise CompileError(
            f"{min(both)!r} names an argument of forward and a tensor of the module; rename one"
        )
    taken = set(names.values()) - call.tensors.keys()
    _rename(file.graph, lambda name: names.get(name, f"{name}~" if name in taken else name))
    if traced:
        _reset_buffers(file.graph, dict(module.named_buffers()))
    path.write_bytes(file.SerializeToString())

    read = {name for node in file.graph.node for name in node.input}
    held = {t.name: tensors[t.name] for t in file.graph.initializer if t.name in tensors}
    floats = {glob.escape(n): t for n, t in held.items() if n in read and t.is_floating_point()}
    return Exported(
        list(held),
        [
            name
            for name, tensor in floats.items()
            if not tensor.requires_grad
            and (isinstance(tensor, nn.Parameter) or (tensor.ndim > 0 and traced))
        ],
        [name for name, tensor in floats.items() if tensor.requires_grad and tensor.ndim == 0],
    )


class _Loss(nn.Module):
    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": self.loss(output, labels)}


def export_loss(
    loss: Callable[[Tensor, Tensor], Tensor],
    module: nn.Module,
    call: Call,
    labels: object,
    path: Path,
) -> None:
    """Writes `loss(output, labels)`, for the module's first output."""
    flat = _Flat(module, call)
    with _leaving_alone(module), torch.no_grad():
        flat(*call.tensors.values())
    name, output = next(iter(flat.outputs().items()))
    arguments = {name: output, "labels": torch.tensor(to_numpy("labels", labels))}
    export(_Loss(loss), Call(arguments, 2), path)
