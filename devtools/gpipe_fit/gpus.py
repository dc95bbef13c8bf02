"""Fits the coefficients that suit any GPU, and then each measured GPU's own."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpipe_fit import model
from gpipe_fit.model import Array, Values
from gpipe_fit.solver import minimise
from gpipe_fit.timings import Series

# A convolution is predicted from products, so those come first.
GROUPS = ("kernel", "tensor", "plain", "tensor_convolution", "plain_convolution")

GEMM = {
    "efficiency": 0.9,
    "cache_cost": 0.3,
    "short_sum": 500.0,
    "fill_steps": 1.0,
    "ramp_us": 2.0,
    "result_cache_share": 0.4,
    "part_us": 0.1,
    "start_us": 2.0,
    "tile_us": 0.3,
    "step_us": 0.1,
    "store_cost": 2.0,
    "wave_loss": 0.7,
    "split_us": 2.0,
    "split_cost": 1.0,
    "memory_efficiency": 0.85,
    "cache_share": 0.4,
    "rereads": 0.5,
    "exposure": 0.3,
    "process_exponent": 0.7,
    "burst_us": 500.0,
    "sm_bytes_exponent": 0.3,
}
CONVOLUTION = {
    "forward_cost": 1.1,
    "input_gradient_cost": 1.2,
    "filter_gradient_cost": 1.2,
    "stride_cost": 0.2,
    "fused_winograd_cost": 1.3,
    "winograd_cost": 1.0,
    "transform_cost": 1.0,
    "filter_cost": 2.0,
    "least_tile": 4096.0,
}
# Round figures, from how GPUs are built, that every fit starts from.
GUESSES = {
    "kernel": {
        "launch_us": 1.5,
        "memory_efficiency": 0.85,
        "cache_share": 0.4,
        "cache_cost": 0.4,
        "rereads": 0.2,
        "long_row": 4096.0,
        "row_us": 0.03,
        "dual_issue": 1.5,
        "exposure": 0.3,
    },
    "tensor": GEMM | {"sm_bytes_per_us": 5e4, "tflops_per_watt": 0.7},
    "plain": GEMM | {"sm_bytes_per_us": 3e4, "tflops_per_watt": 0.08},
    "tensor_convolution": CONVOLUTION,
    "plain_convolution": CONVOLUTION,
}
START = {f"{group}/{name}": x for group, guesses in GUESSES.items() for name, x in guesses.items()}

CORRECTIONS = [f"corrections/{index}" for index in range(5**3)]
START |= dict.fromkeys(CORRECTIONS, 1.0)

# These only tell GPUs apart, so one GPU's measurements say nothing about them.
SHARED = ("sm_bytes_exponent", "process_exponent", "dual_issue")
# A harness that times single calls from the host cannot see these apart from its own overhead.
FLOORS = ("launch_us", "start_us")
HOST_TIMED = ("neusight", "deepbench")

SHARES = ("efficiency", "share", "wave_loss", "exposure", "cache_cost")

# No measured GPU streams faster, but a fit to small tensors would credit it with what L2 gives.
BEST_MEMORY_EFFICIENCY = 0.92

LOOSE, FIRM = 1e-4, 4e-4


def harness_key(series: Series) -> str:
    return f"{series.source}/{series.family}/{series.op.removesuffix(' of models')}"


def harness_of(series: Series) -> dict[str, float]:
    """Guesses for what belongs to a source's way of measuring, and so is fitted but never used."""
    key = harness_key(series)
    guesses = {}
    # aic replays CUDA graphs, as gpipe does, and vidur reads kernels' times from a profiler.
    if series.source in HOST_TIMED:
        guesses[f"{key}/overhead_us"] = 30.0 if series.source == "neusight" else 5.0
    elif series.op.endswith("norm"):
        guesses[f"{key}/overhead_us"] = 3.0
    if series.family == "kernel":
        guesses[f"{key}/operations"] = 20.0
    return guesses


def predict(series: Series, values: Values) -> Array:
    """What the source's harness would measure."""
    key = harness_key(series)
    table = series.table
    if series.family == "kernel":
        table = table * [1, 1, 1, 1, 1, values[f"{key}/operations"]]
    overhead = values.get(f"{key}/overhead_us", 0.0)
    return model.predict(series.gpu, values, series.family, table) + overhead


def fit_group(
    group: str, measured: Sequence[Series], start: Values, for_one_gpu: bool
) -> dict[str, float]:
    measured = [series for series in measured if series.group == group]
    if not measured:
        return dict(start)
    # Of the sources, aic has the newest libraries, and runs them as gpipe does.
    if for_one_gpu:
        measured = [series for series in measured if series.source == "aic"] or measured
    # Each source counts the same for each GPU, however many shapes and ops it measured.
    ops = Counter((series.source, series.gpu) for series in measured)
    most = 2500 if for_one_gpu else 400
    measured = [series.thinned(most // ops[series.source, series.gpu]) for series in measured]
    weights = [np.full(len(x.times), 1 / len(x.times) / ops[x.source, x.gpu]) for x in measured]

    harness = {name: x for series in measured for name, x in harness_of(series).items()}
    fixed = list(SHARED) if for_one_gpu else []
    if all(series.source in HOST_TIMED for series in measured):
        fixed += FLOORS
    free = [f"{group}/{name}" for name in GUESSES[group] if name not in fixed]
    stiffness = dict.fromkeys(free, FIRM) | dict.fromkeys(harness, LOOSE)

    def residuals(values: Values) -> Array:
        return np.concatenate([np.log(predict(x, values) / x.times) for x in measured])

    ceilings = {name: 1.0 for name in free if name.endswith(SHARES)}
    ceilings[f"{group}/memory_efficiency"] = BEST_MEMORY_EFFICIENCY
    return minimise(residuals, {**harness, **start}, stiffness, ceilings, np.concatenate(weights))


def fit_any_gpu(measured: Sequence[Series], groups: Sequence[str] = GROUPS) -> dict[str, float]:
    values = START
    for group in groups:
        values = fit_group(group, measured, values, for_one_gpu=False)
    return values


def fit_one_gpu(gpu: str, measured: Sequence[Series], any_gpu: Values) -> dict[str, float]:
    own = [series for series in measured if series.gpu == gpu]
    values = dict(any_gpu)
    for group in GROUPS:
        values = fit_group(group, own, values, for_one_gpu=True)
    # Only aic measured enough shapes to place the corrections.
    for series in own:
        if series.source == "aic" and series.group in GROUPS:
            values = fit_corrections(series, values)
    return values


def fit_corrections(series: Series, values: Values) -> dict[str, float]:
    # A prediction is linear in the corrections, so each one's part of it is asked for only once.
    zeros = {**values, **dict.fromkeys(CORRECTIONS, 0.0)}
    parts = np.array([predict(series, {**zeros, name: 1.0}) for name in CORRECTIONS])

    def residuals(values: Values) -> Array:
        return np.asarray(np.log([values[name] for name in CORRECTIONS] @ parts / series.times))

    return minimise(residuals, values, dict.fromkeys(CORRECTIONS, 2 * FIRM), most_steps=5)
