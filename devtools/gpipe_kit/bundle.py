"""Runs a folder from `gpipe-compile --bundle`, which must load nothing but the host's own.

NVIDIA's libraries are too large to carry, so the kit has only their names, and takes this host's.
"""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path

from gpipe_kit.build import nvidia_folders
from gpipe_kit.checks import check_losses
from gpipe_kit.host import BuiltProgram
from gpipe_kit.kit import Kit
from gpipe_kit.report import Failure, Skip

NVIDIAS = re.compile(r"lib(cu|nccl|nv)")
# The C library and the driver.
HOSTS_OWN = re.compile(r"ld-linux|lib(c|dl|m|mvec|pthread|resolv|rt|util|cuda)\.so|lib(nvidia|nss)")


def restore_libraries(folder: Path) -> None:
    for name in json.loads((folder / "left-out.json").read_text()):
        # NVRTC's built-ins are named after the toolkit's minor version.
        patterns = [name, name.partition(".so")[0] + ".so.*"]
        found = [x for each in patterns for place in nvidia_folders() for x in place.glob(each)]
        if found:
            shutil.copy(found[0], folder / "lib")


def strangers_in(traces: Path, bundle: Path) -> list[str]:
    """The libraries from elsewhere that the loader has traced."""
    text = "".join(file.read_text() for file in traces.iterdir())
    loaded = {
        Path(path).resolve().parent / Path(path).name
        for path in re.findall(r"calling init: (/.*)", text)
    }
    if not any(path.is_relative_to(bundle) for path in loaded):
        raise Failure("the loader has traced no library of the bundle")
    others = [x for x in loaded if not x.is_relative_to(bundle) and not HOSTS_OWN.match(x.name)]
    return sorted(map(str, others))


def run(kit: Kit) -> None:
    host, name = kit.host, kit.contents["bundle_case"]
    with kit.report.check(f"{name} in bf16") as result:
        cases = [case for case in kit.cases if case.name == name]
        if not cases or not (host.carried / "bundle").exists():
            raise Skip("that case is not selected, or the kit was made without a CUDA toolkit")
        folder, traces = host.work / "bundle", host.work / "bundle" / "traces"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(host.carried / "bundle", folder)
        shutil.copy(kit.weights_of(cases[0]), folder / "program.weights")
        restore_libraries(folder)
        traces.mkdir()

        paths = host.environment.get("LD_LIBRARY_PATH", "").split(":")
        environment = {
            k: v for k, v in host.environment.items() if k.startswith(("CUDA_V", "GPIPE_"))
        }
        environment["LD_LIBRARY_PATH"] = ":".join(
            x for x in paths if Path(x, "libcuda.so.1").exists()
        )
        environment |= {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(traces / "trace")}
        program = BuiltProgram(folder / "program", host, environment=environment)
        check_losses(result, cases[0], program, is_exact=False)
        if strangers := strangers_in(traces, folder):
            raise Failure(f"it loads {', '.join(strangers)}")
        # Without NVRTC it would still run.
        if slow := re.search(r"attention takes .*", program.output):
            raise Failure(slow[0])
