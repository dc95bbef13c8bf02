"""Runs compiled programs under the toolchain's mpirun."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpipe_reference.tools import Program, configured, run


def find_mpirun() -> str | None:
    """None if gpipe was built without MPI."""
    return configured("MPIEXEC_EXECUTABLE") or None


def mpirun(*words: object, transports: str = "self,sm") -> list[str]:
    """A command that works as root and with more ranks than cores. By default it has no network."""
    fixed = ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl"]
    return [str(find_mpirun()), *fixed, transports, *map(str, words)]


@dataclass
class Launched(Program):
    """A program with a process for each rank."""

    processes: int
    launch_flags: Sequence[str] = ()

    def call(self, command: str, **options: object) -> str:
        return run(*mpirun("-n", self.processes, *self.launch_flags, self.path, command), **options)
