"""Plans a 70B-shaped Llama for 8 to 1,024 GPUs, and prints the predictions as a table.

All figures but the time to plan are simulated. Further arguments go to gpipe-plan."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from pathlib import Path

from gpipe_reference.llama import SHAPES, write_llama
from gpipe_reference.tools import BIN, attempt

DEVICE = "B200"
SEQUENCES_A_DEVICE = 4
OPTIONS = {"loss": "causal-lm", "precision": "bf16", "shard_optimizer": True}


def main() -> None:
    shape = SHAPES["70B"]
    print("| GPUs | Mesh | Schedule | Step | Tokens a second | A GPU | Planned in |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model, file = write_llama(Path(folder, "llama.onnx"), shape), Path(folder, "plan.json")
        for devices in (8 << doublings for doublings in range(8)):
            options = {"devices": f"{devices}x{DEVICE}", "batch": SEQUENCES_A_DEVICE * devices}
            start = time.perf_counter()
            result = attempt(
                BIN / "gpipe-plan", model, *sys.argv[1:], plan=file, **OPTIONS, **options
            )
            seconds = time.perf_counter() - start
            if result.returncode != 0:
                raise RuntimeError(result.stderr)
            plan = json.loads(file.read_text())
            tokens = plan["samples_per_second"] * shape.length
            print(
                f"| {devices:,} | {len(plan['stages'])}, {plan['replicas']}, "
                f"{plan['tensor_parallel']}, {plan['context_parallel']} "
                f"| `{plan['schedule']}` | {plan['step_us'] / 1e6:.1f} s | {tokens:,.0f} "
                f"| {tokens / devices:,.0f} | {seconds:.0f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
