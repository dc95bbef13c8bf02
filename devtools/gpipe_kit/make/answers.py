"""Exports the GPU kit's models, and stores its cases with their answers."""

from __future__ import annotations

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from gpipe_kit.answers import LOSS_TOLERANCE, Answers, compare_losses, sketch
from gpipe_kit.cases import Case
from gpipe_kit.report import Failure
from gpipe_reference import tensors
from gpipe_reference.cases import read_facts
from gpipe_reference.tensors import Arrays
from gpipe_reference.tools import ROOT, Program

# In a case that is too large, tensors of more elements are drawn from a seed.
MOST_STORED_ELEMENTS = 4096


class Exports:
    """Exporting takes far longer than compiling, so its results stay until their sources change."""

    def __init__(self, folder: Path) -> None:
        sources = [
            *(ROOT / "devtools").glob("gpipe_*/*models.py"),
            *(ROOT / "python").rglob("*.py"),
        ]
        sources += [
            ROOT / "devtools/gpipe_reference/cases.py",
            Path(__file__).with_name("timed.py"),
            ROOT / "devtools/gpipe_kit/generation.py",
        ]
        text = "".join(source.read_text() for source in sorted(sources)) + torch.__version__
        self.folder = folder / hashlib.sha256(text.encode()).hexdigest()[:16]

    def get(self, name: str, write: Callable[[Path], None]) -> Path:
        if not (self.folder / name).exists():
            print(f"Exporting {name}", flush=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as pending:
                write(Path(pending, name))
                Path(pending, name).rename(self.folder / name)
        return self.folder / name


def training_options(export: Path) -> dict[str, object]:
    facts = read_facts(export)
    return {"loss": facts["loss"], "batch": facts["batch"], "optimizer": "sgd"}


def pytorch_answers(export: Path, weights: Arrays) -> Answers:
    facts = read_facts(export)
    gradients = dict(np.load(export / "gradients.npz"))
    stored = {name: array for name, array in gradients.items() if name in weights}
    for name, array in gradients.items():
        # The file holds a tied weight under only one of its names.
        if name not in stored and not any(np.array_equal(array, x) for x in stored.values()):
            raise Failure(
                f"{export.name} has a gradient for {name}, and its program no such weight"
            )
    sketches = {name: sketch(array) for name, array in stored.items()}
    output = dict(np.load(export / "expected.npz"))
    return Answers("PyTorch", facts["lr"], facts["losses"], output, sketches)


def case_for(kit: Path, export: Path) -> Case:
    # The name becomes that of a CMake target.
    return Case(kit / "cases" / re.sub(r"[^A-Za-z0-9_.-]", "_", export.name))


def store_case(case: Case, export: Path, weights: Arrays) -> None:
    case.folder.mkdir(parents=True)
    shutil.copy(export / "data.npz", case.data)
    case.store_weights(weights, {})
    pytorch_answers(export, weights).save(case.folder)


def shrink(case: Case, export: Path) -> None:
    """Draws the large weights from a seed. An exported case has no module that PyTorch could run
    on them, so the CPU target answers, once it has matched PyTorch on the case's own weights."""
    print(f"Drawing the weights of {case.name} from a seed", flush=True)
    answers, weights = Answers.load(case.folder), case.weights()
    steps = len(answers.losses)
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "program")
        program = Program.compile(export / "train.onnx", path, stages=1, **training_options(export))
        answers.compare_output(program.infer(case.data))
        losses = program.train(case.data, steps=steps, lr=answers.lr)
        compare_losses(losses, answers.losses, LOSS_TOLERANCE)
        answers.compare_gradients(program.gradients(case.data))

        recipes = {
            name: {"shape": array.shape, "mean": float(array.mean()), "std": float(array.std())}
            for name, array in weights.items()
            if name in answers.sketches and array.size > MOST_STORED_ELEMENTS
        }
        case.store_weights({k: v for k, v in weights.items() if k not in recipes}, recipes)
        tensors.save(case.weights(), Path(f"{path}.weights"))
        gradients = program.gradients(case.data)
        sketches = {name: sketch(gradients[name]) for name in answers.sketches}
        # A step then lowers the loss by about 2%.
        (loss,) = program.train(case.data, steps=1, lr=0)
        rate = 0.02 * loss / sum(float(np.square(array).sum()) for array in gradients.values())
        losses = program.train(case.data, steps=steps, lr=rate)
        Answers("the CPU target", rate, losses, program.infer(case.data), sketches).save(
            case.folder
        )


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def fit_weights(cases: list[tuple[Case, Path]], budget: float) -> None:
    """Keeps the smallest cases as they are."""
    for case, export in sorted(cases, key=lambda pair: size_of(pair[0].folder)):
        budget -= size_of(case.folder / "weights.safetensors")
        if budget < 0:
            try:
                shrink(case, export)
            except Failure as failure:
                raise Failure(f"on {case.name}, the CPU target is not PyTorch: {failure}") from None
