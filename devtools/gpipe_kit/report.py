"""Collects what each part finds, and writes it as JSON and as a table."""

from __future__ import annotations

import json
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PASSED, FAILED, SKIPPED = "ok", "FAILED", "skipped"


class Failure(Exception):
    """Its message says all: a traceback would add nothing."""


class Skip(Exception):
    """Says why a check cannot run here."""


@dataclass
class Result:
    part: str
    name: str
    status: str = PASSED
    summary: str = ""
    seconds: float = 0
    figures: dict[str, Any] = field(default_factory=dict)

    def is_measurement(self) -> bool:
        return bool(self.figures.keys() & {"median_ms", "value"})

    def row(self) -> str:
        headline = self.summary.partition("\n")[0]
        return f"{self.part:9}  {self.name:52}  {self.status:7}  {headline}"


class Report:
    """Its files are rewritten after every result, so a run that is killed leaves what it found."""

    def __init__(self, folder: Path, emulated: bool, facts: dict[str, Any]) -> None:
        self.folder, self.emulated, self.facts = folder, emulated, facts
        self.results: list[Result] = []
        self.current_part = ""
        self.part_seconds: dict[str, float] = {}
        self.start, self.lock = time.monotonic(), threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Whatever fails in it, outside a check too, the next part runs."""
        self.current_part, start = name, time.monotonic()
        try:
            yield
        except Exception:
            with self.check("the part itself"):
                raise
        self.part_seconds[name] = round(time.monotonic() - start, 1)
        self.write()

    @contextmanager
    def check(self, name: str) -> Iterator[Result]:
        """Records how the block ends, and lets the run go on."""
        result, start = Result(self.current_part, name), time.monotonic()
        try:
            yield result
        except Skip as reason:
            result.status, result.summary = SKIPPED, str(reason)
        except Failure as reason:
            result.status, result.summary = FAILED, str(reason)
        except Exception as error:
            result.status, result.summary = FAILED, f"{error!r}\n{traceback.format_exc()}"
        result.seconds = round(time.monotonic() - start, 2)
        with self.lock:
            self.results.append(result)
            print(f"[{self.elapsed():3.0f} s] {result.row()}"[:200], flush=True)
            self.write()

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == FAILED]

    def totals(self) -> str:
        counts = Counter(result.status for result in self.results)
        where = " under emulation, whose times say nothing about a GPU" if self.emulated else ""
        return (
            f"{counts[PASSED]} passed, {counts[FAILED]} failed and {counts[SKIPPED]} were skipped "
            f"in {self.elapsed():.0f} s{where}."
        )

    def table(self, results: list[Result]) -> str:
        parts = list(dict.fromkeys(result.part for result in self.results))
        ordered = sorted(results, key=lambda result: (parts.index(result.part), result.name))
        return "\n".join(result.row() for result in ordered)

    def write(self) -> None:
        document = {
            "version": 2,
            **self.facts,
            "emulated": self.emulated,
            "seconds": round(self.elapsed(), 1),
            "part_seconds": self.part_seconds,
            "results": [asdict(result) for result in self.results],
        }
        (self.folder / "results.json").write_text(json.dumps(document, indent=1) + "\n")
        details = [f"== {x.part} {x.name}\n{x.summary}" for x in self.failures()]
        heading = ", ".join(f"{key} {value}" for key, value in self.facts.items())
        sections = [heading, self.table(self.results), *details, self.totals()]
        (self.folder / "results.txt").write_text("\n\n".join(sections) + "\n")
