"""What the kit's parts work with: its contents, and the programs that are built from them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gpipe_kit.build import build
from gpipe_kit.cases import Case
from gpipe_kit.host import CORES, BuiltProgram, Host
from gpipe_kit.report import Report
from gpipe_reference import tensors

# What a small program may take of the GPU: a context, the libraries' code and their workspace.
BYTES_FOR_A_PROGRAM = 4 << 30


@dataclass
class Kit:
    """`contents` is `kit.json`, and the lists are what the flags have chosen from it."""

    host: Host
    report: Report
    contents: dict[str, Any]
    cases: list[Case]
    models: list[str]
    peers: list[str]
    built: set[str] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)
    learning_rates: dict[str, float] = field(default_factory=dict)
    """Of the models whose weights and batches have been written."""
    gemm_tflops: float = 0
    """What this GPU does at best in bf16, once that has been measured."""

    @property
    def gpus(self) -> int:
        if self.host.emulated:
            return int(self.host.environment["GPIPE_EMULATOR_GPUS"])
        return int(torch.cuda.device_count())

    def build(self, programs: list[str]) -> None:
        if missing := [name for name in dict.fromkeys(programs) if name not in self.built]:
            self.built.update(missing)
            gpus = range(0 if self.host.emulated else self.gpus)
            versions = map(torch.cuda.get_device_capability, gpus)
            build(self.host, self.report, missing, sorted({10 * x + y for x, y in versions}))

    def weights_of(self, case: Case) -> Path:
        path = self.host.work / f"check-{case.name}.safetensors"
        if path not in self.written:
            tensors.save(case.weights(), path)
            self.written.add(path)
        return path

    def programs(self, runs: list[tuple[Case, str]]) -> list[tuple[Case, str, BuiltProgram]]:
        """Builds each case's variant."""
        self.build([case.program_name(variant) for case, variant in runs])
        return [
            (case, variant, self.host.program(case.program_name(variant), self.weights_of(case)))
            for case, variant in runs
        ]

    def pool(self, processes_each: int = 1) -> ThreadPoolExecutor:
        """Many programs share the GPU, since each spends most of its time starting."""
        most = CORES
        if not self.host.emulated:
            memory = torch.cuda.get_device_properties(0).total_memory
            most = min(most, memory // BYTES_FOR_A_PROGRAM)
        return ThreadPoolExecutor(max(1, most // processes_each))

    def plan_of(self, program: str) -> dict[str, Any]:
        """Its `step_ms` and `peak_bytes`, as predicted for the kit's `device`."""
        plan: dict[str, Any] = self.contents["plans"][program]
        return plan
