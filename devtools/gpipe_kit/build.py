"""Builds the runtime once, and the programs that the run needs."""

from __future__ import annotations

import importlib.util
import shutil
from pathlib import Path

from gpipe_kit.host import CORES, Host, excerpt
from gpipe_kit.report import Failure, Report


def pip_packages() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return [package for root in roots for package in sorted(Path(root).iterdir())]


def pip_libraries() -> list[Path]:
    """PyTorch's own cuDNN and NCCL, so that both sides of a comparison use the same."""
    return [x for x in pip_packages() if x.name in ["cudnn", "nccl"] and (x / "include").is_dir()]


def toolkit() -> Path:
    return Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]


def nvidia_folders() -> list[Path]:
    """Where a binary from another host finds NVIDIA's libraries on this one."""
    folders = [x / "lib" for x in pip_packages()] + [toolkit() / "lib64", toolkit() / "lib"]
    return [folder for folder in folders if folder.is_dir()]


def prefer_pip_libraries(host: Host) -> None:
    """LD_LIBRARY_PATH outranks a program's own paths, and may name other versions."""
    folders = [str(folder / "lib") for folder in pip_libraries()]
    if folders and "LD_LIBRARY_PATH" in host.environment:
        host.environment["LD_LIBRARY_PATH"] = ":".join(
            [*folders, host.environment["LD_LIBRARY_PATH"]]
        )


def build(host: Host, report: Report, programs: list[str], architectures: list[int]) -> None:
    """Goes on after a program fails to build; the checks that need it then say so."""
    with report.check("build") as result:
        for name in programs:
            (host.work / name).unlink(missing_ok=True)
        settings = {
            "GPIPE_EMULATED": "ON" if host.emulated else "OFF",
            "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{number}-real" for number in architectures),
            "CMAKE_CUDA_FLAGS": "-lineinfo",
            "CMAKE_PREFIX_PATH": ";".join(map(str, pip_libraries())),
        }
        ninja = shutil.which("ninja")
        generator, keep_going = ("Ninja", "-k0") if ninja else ("Unix Makefiles", "-k")
        configure = ["cmake", "-S", host.kit, "-B", host.work, "-G", generator]
        configure += [f"-D{name}={value}" for name, value in settings.items()]
        make = [
            "cmake",
            "--build",
            host.work,
            "-j",
            CORES,
            "--target",
            *programs,
            "--",
            keep_going,
        ]
        with (report.folder / "build.log").open("a") as log:
            for command in [configure, make]:
                status, output = host.attempt(*command)
                log.write(output)
                if status != 0:
                    raise Failure(excerpt(output))
        target = "the emulator" if host.emulated else ", ".join(f"sm_{x}" for x in architectures)
        result.summary = f"{len(programs)} programs for {target}"
