"""Compiles a file or a module, and loads the result."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from gpipe._arrays import is_torch, save_arrays
from gpipe._errors import ArgumentError
from gpipe._files import folder_beside
from gpipe._model import Model, Plan
from gpipe._options import CompileOptions, RunOptions, StrPath, as_flags
from gpipe._quantized import matrices_of
from gpipe._sequences import padded
from gpipe._tool import run_compiler, run_tool

if TYPE_CHECKING:
    from torch import Tensor, nn

    from gpipe._export import Exported
    from gpipe._weights import Pairing

    Loss = StrPath | Callable[[Tensor, Tensor], Tensor] | None


def _example_file(example: object, labels: object, scratch: Path) -> object:
    if isinstance(example, Mapping):
        given = {} if labels is None else {"labels": labels}
        save_arrays({**example, **given}, scratch / "example.npz")
        return scratch / "example.npz"
    if not isinstance(example, str | os.PathLike | None):
        raise ArgumentError("the example for an ONNX file is a dict of arrays, or a data file")
    return example


def _compile_file(
    source: Path, example: object, labels: object, flags: dict[str, Any], scratch: Path
) -> None:
    run_compiler(source, flags | {"example": _example_file(example, labels, scratch)})


def _with_labels(example: object, labels: object) -> tuple[object, object]:
    if not isinstance(example, Mapping):
        return example, labels
    example = padded(example)
    return example, example.get("labels") if labels is None else labels


def _is_file(model: object, loss: object) -> bool:
    if is_torch(model, "Module"):
        return False
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(f"{type(model).__name__} is no path, and no torch.nn.Module")
    if callable(loss):
        raise ArgumentError("an ONNX file takes a loss by its name, or as a second file")
    return True


def _compile_module(
    module: nn.Module, example: object, labels: object, flags: dict[str, Any], scratch: Path
) -> Pairing:
    from gpipe import _call, _export, _old_plans, _weights  # Here, since they need PyTorch.

    source, output = scratch / "model.onnx", Path(flags["output"])

    def build(exported: Exported) -> None:
        own = {"loss": exported.loss, "batch": exported.batch, "output": built}
        if plan := flags.get("from_plan"):
            own["from_plan"] = _old_plans.migrate(
                Path(plan), exported.places, scratch / "plan.json"
            )
        _compile_file(source, exported.example, labels, flags | own, scratch)

    call = _call.Call.of(module, example, labels, flags["loss"])
    # The library takes its place only once the check has passed.
    with folder_beside(output) as pending:
        built = pending / output.name
        exported = _export.export(call, flags["loss"], flags.get("batch"), source, build)
        Path(f"{built}.weights").replace(f"{output}.weights")
        built.replace(output)
    return {name: _weights.Source(name) for name in exported.weights}


def _remove_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A fork that ends leaves it to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def export(
    module: nn.Module,
    example: object,
    path: StrPath,
    labels: object = None,
    *,
    loss: Loss = None,
    batch: int | None = None,
) -> None:
    """Writes a module as an ONNX file for `gpipe-compile`, with all that `compile` keeps of it.

    Args:
        module, example, labels: As for `compile`.
        path: The file. Large tensors go beside it, to its name with `.data` added.
        loss: A function becomes the output `loss`, for `--loss output:loss`.
        batch: The one that you will compile for, if the module's graph depends on that.
    """
    from gpipe import _call, _export  # Here, since they need PyTorch.

    example, labels = _with_labels(example, labels)
    call, path = _call.Call.of(module, example, labels, loss), Path(path)
    with folder_beside(path) as pending:
        written = pending / path.name
        _export.export(call, loss or "any", batch, written, lambda _: None)
        if (data := Path(f"{written}.data")).stat().st_size > 0:
            data.replace(f"{path}.data")
        written.replace(path)


def compile(
    model: StrPath | nn.Module,
    example: object = None,
    labels: object = None,
    *,
    loss: Loss = None,
    output: StrPath | None = None,
    **options: Unpack[CompileOptions],
) -> Model:
    """Compiles an ONNX file or a PyTorch module, and loads it.

    Args:
        model: A module is taken as it is now, with its weights, its mode and `requires_grad`.
        example: A batch, which fixes the shapes. For a module: its input, or a tuple or a dict of
            its arguments. For a file: a dict of arrays, a data file, or nothing.
        labels: The example's, if it does not hold them. They show the axis of classes.
        loss: As `--loss`, or for a module a function of its first output and the labels.
        output: Keeps the library in this file, for `load`.
        options: The flags of `gpipe-compile` and of the optimizer.
    """
    run = {name: value for name, value in options.items() if name in RunOptions.__annotations__}
    flags: dict[str, Any] = {name: value for name, value in options.items() if name not in run}
    flags["loss"] = loss
    example, labels = _with_labels(example, labels)

    with ExitStack() as kept, tempfile.TemporaryDirectory(prefix="gpipe-") as scratch:
        if output is None:
            output = Path(tempfile.mkdtemp(prefix="gpipe-"), "model.so")
            kept.callback(_remove_folder, output.parent, os.getpid())
        flags["output"] = output
        pairing = None
        if _is_file(model, loss):
            _compile_file(Path(cast(StrPath, model)), example, labels, flags, Path(scratch))
        else:
            pairing = _compile_module(
                cast("nn.Module", model), example, labels, flags, Path(scratch)
            )

        loaded = Model(Path(output), as_flags(run))
        if pairing is not None:
            held = loaded.weights.keys() | matrices_of(loaded).keys()
            loaded._pairing = {key: at for key, at in pairing.items() if key in held}
            loaded._module = weakref.ref(model)
        if "decoder_input_ids" in loaded.inputs:
            config = getattr(model, "config", None)
            loaded._start_token = getattr(config, "decoder_start_token_id", None)
        loaded._remove_files = weakref.finalize(loaded, kept.pop_all().close)

    for note in loaded.plan["notes"]:
        if note.startswith("Warning: "):
            warnings.warn(note.removeprefix("Warning: "), stacklevel=2)
    return loaded


def plan(
    model: StrPath | nn.Module,
    example: object = None,
    labels: object = None,
    *,
    loss: Loss = None,
    **options: Unpack[CompileOptions],
) -> Plan:
    """The plan that `compile` would make. A module may be on the meta device."""
    flags = {name: x for name, x in options.items() if name not in RunOptions.__annotations__}
    example, labels = _with_labels(example, labels)
    with tempfile.TemporaryDirectory(prefix="gpipe-") as scratch:
        source, flags["loss"] = Path(scratch, "model.onnx"), loss
        written = Path(options.get("plan") or Path(scratch, "plan.json"))

        def run(example: object) -> str:
            own = {"plan": written, "example": _example_file(example, labels, Path(scratch))}
            return run_tool("gpipe-plan", source, flags | own)

        if _is_file(model, loss):
            source = Path(cast(StrPath, model))
            return Plan(run(example), json.loads(written.read_bytes()))

        from gpipe import _call, _export  # Here, since they need PyTorch.

        call = _call.Call.of(cast("nn.Module", model), example, labels, loss)
        exported = _export.export_to_plan(call, loss, options.get("batch"), source)
        flags |= {"loss": exported.loss, "batch": exported.batch}
        with _export.naming_lines(exported.places):
            return Plan(run(exported.example), json.loads(written.read_bytes()))
