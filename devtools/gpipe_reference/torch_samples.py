"""Runs PyTorch's own OpInfo and ModuleInfo samples through `gpipe.compile`, forward and backward.

    ./dev python -m gpipe_reference.torch_samples [GLOB...]

A sample's float tensors become parameters of a module, and an op's samples share one, since
compiling takes far longer than they do. A module that is refused is halved until the cause stands
alone. The expected values come from eager PyTorch here, and not from the check in `compile`.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import itertools
import math
import multiprocessing
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gpipe
from gpipe._call import Call
from gpipe._capture.batching import capture_for_check
from gpipe._writer import check_is_computable

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
SAMPLES_IN_MODULE, RATE = 48, 2.0**30
# Their results are whatever the memory held.
UNDEFINED = ("empty*", "new_empty*")


class Sample(nn.Module):
    """Gives the results of a function, or of a module, on arguments that it holds."""

    def __init__(self, function: Callable[..., Any], arguments: Any, label: str) -> None:
        super().__init__()
        self.function, self.label, self.training = function, label, False
        self.leaves, self.structure = tree_flatten(arguments)
        for number, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor):
                own = leaf.detach().clone()
                if leaf.is_floating_point():  # What is computed from buffers alone may be folded.
                    self.register_parameter(
                        f"tensor{number}", nn.Parameter(own, leaf.requires_grad)
                    )
                else:
                    self.register_buffer(f"tensor{number}", own)
                self.leaves[number] = None

    def forward(self) -> list[Tensor]:
        leaves = [getattr(self, f"tensor{n}", leaf) for n, leaf in enumerate(self.leaves)]
        # Copies, since some ops work in place.
        leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        positional, named = tree_unflatten(leaves, self.structure)
        results = tree_leaves(self.function(*positional, **named))
        return [result for result in results if isinstance(result, Tensor)]


class Together(nn.Module):
    """Its first output is a loss, in which no two elements of the samples' results weigh alike."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = nn.ModuleList(samples)
        self.anchor = nn.Parameter(torch.ones(()))
        self.training = self.samples.training = False  # Only a sample's own module has modes.

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        loss, outputs = self.anchor * x, {}
        for number, sample in enumerate(self.samples):
            for index, result in enumerate(sample()):
                outputs[f"{number}.{index}"] = result
                if result.requires_grad:
                    weights = torch.tensor(np.cos(np.arange(result.numel()) + index), dtype=x.dtype)
                    flat = result.flatten().to(x.dtype)
                    loss = loss + flat.where(flat.abs() < math.inf, 0) @ weights
        return {"loss": loss} | outputs


@dataclass
class Verdict:
    label: str
    kind: str
    detail: str = ""


def _operator_samples(info: Any) -> Iterator[Sample]:
    learns = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    for number, each in enumerate(info.sample_inputs("cpu", torch.float32, requires_grad=learns)):
        yield Sample(
            info.op, ((each.input, *each.args), each.kwargs), f"{info.full_name} #{number}"
        )


def _module_samples(info: Any) -> Iterator[Sample]:
    for trains in (True, False) if info.train_and_eval_differ else (True,):
        inputs = info.module_inputs_func(info, "cpu", torch.float32, True, trains)
        for number, each in enumerate(inputs):
            if (call := each.forward_input) is not None:
                module = info.module_cls(
                    *each.constructor_input.args, **each.constructor_input.kwargs
                )
                label = f"{info.name} #{number}{'' if trains else ' in eval()'}"
                yield Sample(module.float().train(trains), (call.args, call.kwargs), label)


@functools.cache
def catalogue() -> dict[str, Callable[[], Iterator[Sample]]]:
    """By the names of the ops and of the modules."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    operators = {
        info.full_name: functools.partial(_operator_samples, info)
        for info in op_db
        if torch.float32 in info.supported_dtypes("cpu")
        and not any(fnmatchcase(info.full_name, glob) for glob in UNDEFINED)
    }
    return operators | {info.name: functools.partial(_module_samples, info) for info in module_db}


def _run_eagerly(samples: Sequence[Sample], in_float64: bool = False) -> dict[str, Tensor]:
    """The outputs in `eval()` mode, and then the gradients and buffers of a step."""
    module, one = copy.deepcopy(Together(samples)), torch.ones(())
    if in_float64:
        module, one = module.double(), one.double()
    results = copy.deepcopy(module).eval()(one)
    del results["loss"]
    module(one)["loss"].sum().backward()
    for name, parameter in module.named_parameters():
        results[name] = (
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        )
    return {name: x.detach() for name, x in (results | dict(module.named_buffers())).items()}


def _is_random(sample: Sample) -> bool:
    first, second = _run_eagerly([sample]), _run_eagerly([sample])
    return not all(
        torch.allclose(x, second[name], 0, 0, equal_nan=True) for name, x in first.items()
    )


def _run_compiled(samples: Sequence[Sample], steps: bool) -> dict[str, Tensor]:
    module, x = copy.deepcopy(Together(samples)), torch.ones(())
    options: gpipe.CompileOptions = {"target": "cpu", "stages": 1, "optimizer": "sgd", "lr": RATE}
    with gpipe.compile(module, x, loss="output:loss", **options) as model:
        results = {name: torch.from_numpy(array) for name, array in model.infer(x).items()}
        if steps:
            model.step(x)
            before = copy.deepcopy(dict(module.named_parameters()))
            model.copy_to(module)
            for name, after in module.named_parameters():
                results[name] = (before[name].double() - after.double()).nan_to_num(
                    0
                ).detach() / RATE
            results |= module.named_buffers()
    return results


def _differences(got: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[tuple[int, str]]:
    """Each with the number of its sample."""
    # PyTorch rounds the gradient of a bfloat16 result, and gpipe keeps it in float32.
    rounded = {name.partition(".")[0] for name, x in expected.items() if x.dtype == torch.bfloat16}
    for name, right in expected.items():
        if name in got and name != "anchor":
            value, right = got[name].double(), right.double()
            if name.startswith("samples.") and name.split(".")[1] in rounded:
                value = value.bfloat16().double()
            finite = right[right.isfinite()].abs()
            floor = 1e-5 + 1e-4 * (finite.max().item() if finite.numel() else 0)
            if value.shape != right.shape or not torch.allclose(value, right, 1e-3, floor, True):
                number = int(name.removeprefix("samples.").partition(".")[0])
                shown = f"{value.flatten()[:4].tolist()}, not {right.flatten()[:4].tolist()}"
                yield number, f"{name} is {shown}"


def _judge(samples: Sequence[Sample], steps: bool, compares: bool = True) -> Iterator[Verdict]:
    try:
        got = _run_compiled(samples, steps)
    except gpipe.Error as error:
        if len(samples) == 1:
            yield Verdict(samples[0].label, REFUSED, " ".join(str(error).split()))
            return
        for half in (samples[: len(samples) // 2], samples[len(samples) // 2 :]):
            yield from _judge(half, steps, compares)
        return
    faults = dict(_differences(got, _run_eagerly(samples))) if compares else {}
    if faults:  # Where terms cancel, PyTorch's own float32 result may be only its rounding.
        with contextlib.suppress(RuntimeError):
            still = dict(_differences(got, _run_eagerly(samples, in_float64=True)))
            faults = {number: fault for number, fault in faults.items() if number in still}
    for number, sample in enumerate(samples):
        yield Verdict(sample.label, WRONG if number in faults else RIGHT, faults.get(number, ""))


def _refusal_of(sample: Sample) -> str:
    """What capturing alone refuses, which saves compiling."""
    try:
        call = Call.of(Together([sample]), torch.ones(()), None, "output:loss")
        captured = capture_for_check(call, trains=True)
        check_is_computable(
            captured, [x for each in captured.traces.values() for x in each.results()]
        )
    except gpipe.Error as error:
        return " ".join(str(error).split())
    return ""


def run(name: str, most: int | None = None) -> list[Verdict]:
    """Of an op's or a module's samples, or of `most` that are spread over them."""
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    samples = list(catalogue()[name]())
    verdicts, groups = [], dict[tuple[bool, bool], list[Sample]]()
    for sample in samples[:: -(-len(samples) // most) if most and samples else 1]:
        try:
            expected, is_random = _run_eagerly([sample]), _is_random(sample)
        except (AssertionError, RuntimeError, TypeError, ValueError):
            continue  # PyTorch has no answer, or no gradient.
        if refusal := _refusal_of(sample):
            verdicts.append(Verdict(sample.label, REFUSED, refusal))
            continue
        # A step refuses gradients that are not finite. A random one is left to `compile`'s check.
        steps = all(x.isfinite().all() for key, x in expected.items() if key.startswith("samples."))
        groups.setdefault((bool(steps), not is_random), []).append(sample)
    for (steps, compares), group in groups.items():
        for batch in itertools.batched(group, SAMPLES_IN_MODULE):
            verdicts += _judge(batch, steps, compares)
    return verdicts


def _run_on_one_thread(name: str) -> list[Verdict]:
    torch.set_num_threads(1)
    return run(name)


def group_of(name: str) -> str:
    if name.startswith("nn.functional."):
        return "nn.functional"
    return "torch.nn" if name.startswith(("nn.", "ao.")) else "other ops"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("globs", nargs="*", default=["*"], help="the names of ops and modules")
    parser.add_argument("--refusals", action="store_true", help="list those too")
    arguments = parser.parse_args()
    names = [name for name in catalogue() if any(fnmatchcase(name, x) for x in arguments.globs)]
    counts = defaultdict[str, Counter[str]](Counter)
    # A process never unloads a model's library, so each takes only a few ops.
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=20) as pool:
        for name, verdicts in zip(names, pool.imap(_run_on_one_thread, names), strict=True):
            counts[group_of(name)].update(verdict.kind for verdict in verdicts)
            for each in verdicts:
                if each.kind == WRONG or (each.kind == REFUSED and arguments.refusals):
                    print(f"{each.label}: {each.kind}: {each.detail}", flush=True)
    for group, count in counts.items():
        print(f"{group}: " + ", ".join(f"{count[kind]} {kind}" for kind in (RIGHT, REFUSED, WRONG)))
    return int(any(count[WRONG] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
