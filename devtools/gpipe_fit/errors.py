"""Measures the model's errors on shapes, sizes and GPUs that the fit has not seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpipe_fit import gpus, links, timings
from gpipe_fit.model import Array, Values
from gpipe_fit.timings import Series


@dataclass(frozen=True)
class Outcome:
    title: str
    # The GPU or the system, over which errors are averaged.
    subject: str
    measured: Array
    predicted: Array
    roofline: Array


def percentage_error(predicted: Array, measured: Array) -> float:
    return float(100 * np.mean(np.abs(predicted / measured - 1)))


def format_table(outcomes: Sequence[Outcome]) -> str:
    """For each title, the mean over its subjects of their mean absolute percentage errors."""
    grouped: dict[str, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    for x in outcomes:
        grouped[x.title][x.subject].append(np.array([x.measured, x.predicted, x.roofline]))
    lines = ["| Test | Rows | Model | Roofline | Model, for each |", "|---|---|---|---|---|"]
    for title, subjects in sorted(grouped.items()):
        joined = {name: np.concatenate(parts, axis=1) for name, parts in subjects.items()}
        errors = {name: percentage_error(x[1], x[0]) for name, x in joined.items()}
        roofline = np.mean([percentage_error(x[2], x[0]) for x in joined.values()])
        rows = sum(x.shape[1] for x in joined.values())
        each = ", ".join(f"{name} {error:.1f}" for name, error in errors.items())
        mean = np.mean(list(errors.values()))
        lines.append(f"| {title} | {rows} | {mean:.1f}% | {roofline:.0f}% | {each} |")
    return "\n".join(lines)


def outcome_of(test: str, series: Series, values: Values) -> Outcome:
    what = f"{series.dtype} {series.family}"
    if series.family == "kernel" and series.op in timings.PASSES:
        what += " over rows"
    if series.family == "convolution" and series.op != "forward":
        what += " gradients"
    predicted = gpus.predict(series, values)
    title = f"{test}: {what} ({series.source})"
    return Outcome(title, series.gpu, series.times, predicted, series.roofline)


def on_unseen_shapes(measured: Sequence[Series]) -> Iterator[Outcome]:
    seen = [series.select(~series.held_out) for series in measured]
    any_gpu = gpus.fit_any_gpu(seen)
    for gpu in sorted({series.gpu for series in measured}):
        values = gpus.fit_one_gpu(gpu, seen, any_gpu)
        for series in (x.select(x.held_out) for x in measured if x.gpu == gpu):
            yield outcome_of("Shapes left out", series, values)
            if series.source == "aic":
                plain = values | dict.fromkeys(gpus.CORRECTIONS, 1.0)
                yield outcome_of("Shapes left out, without corrections", series, plain)


def on_unseen_gpus(measured: Sequence[Series]) -> Iterator[Outcome]:
    for gpu in sorted({series.gpu for series in measured}):
        own = [series for series in measured if series.gpu == gpu]
        others = [series for series in measured if series.gpu != gpu]
        # Convolutions build on the fit of kernels too.
        needed = {series.group for series in own}
        needed |= {"kernel"} if any(series.family == "convolution" for series in own) else set()
        needed |= {group.removesuffix("_convolution") for group in needed}
        values = gpus.fit_any_gpu(others, [group for group in gpus.GROUPS if group in needed])
        for series in own:
            outcome = outcome_of("GPU left out", series, values)
            yield outcome
            if series.family != "matmul":
                yield replace(outcome, title=f"GPU left out: every {series.family}")


def on_unseen_sizes(measured: Sequence[links.Messages]) -> Iterator[Outcome]:
    for x in measured:
        what = "transfers" if x.are_transfers else "collectives"
        where = "between hosts" if x.crosses_hosts else "within a host"
        predicted = links.predict_held_out(x)
        for title in (f"{what} {where} ({x.source})", "all of NCCL"):
            yield Outcome(f"Sizes left out: {title}", x.system, x.times, predicted, x.roofline())


def measure(folder: Path) -> list[Outcome]:
    measured = timings.read_series(folder)
    messages = links.read_messages(folder)
    return [*on_unseen_shapes(measured), *on_unseen_gpus(measured), *on_unseen_sizes(messages)]
