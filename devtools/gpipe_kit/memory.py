"""Sets what a program really takes of its GPU beside what its plan counts and leaves free."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from gpipe_kit.cases import LAYOUTS, ranks_of
from gpipe_kit.host import BuiltProgram
from gpipe_kit.kit import Kit
from gpipe_kit.nccl import layout_cases
from gpipe_kit.report import Failure
from gpipe_kit.timing import Models, Steps

MIB = 1 << 20


def peak_bytes(kit: Kit, program: BuiltProgram, train: Callable[[], object]) -> int:
    """On the GPU that it takes most of. Nothing else may be starting or ending there."""
    if kit.host.emulated:
        counts = kit.host.work / "counts.json"
        program.environment = kit.host.environment | {"GPIPE_EMULATOR_REPORT": str(counts)}
        train()
        return int(json.loads(counts.read_text())["peak-device-bytes"])
    before, peak = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(kit.gpus)], 0
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        while not training.done():
            for gpu, free in enumerate(before):
                peak = max(peak, free - torch.cuda.mem_get_info(gpu)[0])
            time.sleep(0.002)
        training.result()
    return peak


def compare(kit: Kit, name: str, program: BuiltProgram, train: Callable[[], object]) -> None:
    with kit.report.check(name) as result:
        plan, used = kit.plan_of(program.path.name), peak_bytes(kit, program, train)
        offered = 80 << 30 if kit.host.emulated else torch.cuda.mem_get_info()[1]
        # The planner leaves 2% of the nominal size, and CUDA never offers about half of that.
        room = offered // 100 + 768 * MIB + plan["nccl_bytes"]
        result.figures = {"value": used, "unit": "bytes", "room_bytes": room} | plan
        result.summary = (
            f"{used // MIB} MiB{' (emulated)' if kit.host.emulated else ''}; the plan counts "
            f"{plan['peak_bytes'] // MIB}, and leaves {room // MIB} free"
        )
        if used > plan["peak_bytes"] + room:
            raise Failure(result.summary)


def run(kit: Kit) -> None:
    models = Models(kit)
    models.prepare()
    for name in kit.models:
        program = models.program(name)
        compare(kit, name, program, partial(models.train, name, program))
    layouts = [layout for layout in LAYOUTS if ranks_of(layout) <= kit.gpus]
    runs = kit.programs([(case, x) for case in layout_cases(kit)[:1] for x in layouts])
    for case, layout, program in runs:
        train = partial(
            program.train, case.data, steps=Steps.of(kit, program.path.name).total, lr=0
        )
        compare(kit, f"{case.name} {layout}", program, train)
