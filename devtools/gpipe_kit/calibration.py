"""Measures what the card can do at best, through PyTorch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from gpipe_kit.kit import Kit
from gpipe_kit.report import Skip

ROUNDS = 5


def seconds_per_call(work: Callable[[], object], calls: int, device: str) -> float:
    """The median of several rounds, after one that warms up."""
    rounds = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        getattr(torch, device).synchronize()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds[1:])


def gemm_tflops(dtype: torch.dtype, size: int, device: str) -> float:
    left, right, result = torch.randn(3, size, size, dtype=dtype, device=device)
    seconds = seconds_per_call(lambda: torch.mm(left, right, out=result), 5, device)
    return 2 * size**3 / seconds / 1e12


def copy_gigabytes(size: int, device: str, pinned: bool = False) -> float:
    target = torch.empty(size, dtype=torch.uint8, device=device)
    source = torch.ones(size, dtype=torch.uint8, device="cpu" if pinned else device)
    source = source.pin_memory() if pinned else source
    return size / seconds_per_call(lambda: target.copy_(source, non_blocking=True), 5, device) / 1e9


def launch_microseconds(device: str, graph: bool) -> float:
    launches, counter = 500, torch.zeros(1, device=device)
    if not graph:
        return 1e6 * seconds_per_call(counter.neg_, launches, device)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        for _ in range(launches):
            counter.neg_()
    return 1e6 * seconds_per_call(captured.replay, 5, device) / launches


def describe(emulated: bool) -> dict[str, object]:
    if emulated:
        return {"device": "emulated", "torch": torch.__version__}
    card = torch.cuda.get_device_properties(0)
    return {
        "device": card.name,
        "gpus": torch.cuda.device_count(),
        "multiprocessors": card.multi_processor_count,
        "memory_bytes": card.total_memory,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }


def run(kit: Kit) -> None:
    """A rehearsal takes the same steps on the CPU, at small sizes."""
    emulated = kit.host.emulated
    device, side, size = ("cpu", 64, 1 << 16) if emulated else ("cuda", 8192, 1 << 28)
    # The name and unit of each figure, whether it needs a GPU, and how to measure it.
    figures: list[tuple[str, str, bool, Callable[[], float]]] = [
        ("bf16 GEMM", "TFLOP/s", False, lambda: gemm_tflops(torch.bfloat16, side, device)),
        ("f32 GEMM", "TFLOP/s", False, lambda: gemm_tflops(torch.float32, side, device)),
        ("copy, read and written", "GB/s", False, lambda: 2 * copy_gigabytes(4 * size, device)),
        ("copy from pinned memory", "GB/s", True, lambda: copy_gigabytes(size, device, True)),
        ("launch from PyTorch", "us", False, lambda: launch_microseconds(device, False)),
        ("launch in a graph", "us", True, lambda: launch_microseconds(device, True)),
    ]
    for name, unit, needs_gpu, measure in figures:
        with kit.report.check(name) as result:
            if emulated and needs_gpu:
                raise Skip("it needs a GPU")
            value = measure()
            result.figures = {"value": value, "unit": unit}
            result.summary = f"{value:.4g} {unit}" + (" (emulated)" if emulated else "")
    torch.cuda.empty_cache()
