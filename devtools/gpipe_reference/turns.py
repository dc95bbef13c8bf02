"""Times rivals in turns, so that a machine whose speed drifts affects all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Log = list[dict[str, Any]]
# PyTorch's and ONNX Runtime's threads spin for about this long after their last work.
SETTLING_SECONDS = 0.3


def timed(step: Callable[[], float | None], count: int) -> Log:
    """A log like a program's, of a step that returns its loss."""
    log = []
    for _ in range(count):
        start = time.perf_counter()
        loss = step()
        log.append({"loss": loss, "seconds": time.perf_counter() - start})
    time.sleep(SETTLING_SECONDS)
    return log


@dataclass
class Turns:
    """By rival: the log of each turn, and its median seconds a step."""

    logs: dict[str, list[Log]] = field(default_factory=dict)
    seconds: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def take(cls, rivals: Mapping[str, Callable[[], Log]], rounds: int, warm_up: int = 1) -> Turns:
        turns = cls()
        for _ in range(rounds):
            for name, turn in rivals.items():
                log = turn()
                turns.logs.setdefault(name, []).append(log)
                median = statistics.median(line["seconds"] for line in log[warm_up:])
                turns.seconds.setdefault(name, []).append(median)
        return turns

    def losses(self, name: str) -> list[list[float]]:
        """By turn and step."""
        return [[line["loss"] for line in log] for log in self.logs[name]]

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def speed_up(self, name: str, over: str) -> str:
        """The median of the rounds' ratios, and their range."""
        pairs = zip(self.seconds[name], self.seconds[over], strict=True)
        ratios = [theirs / ours for ours, theirs in pairs]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
