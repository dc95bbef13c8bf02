"""The ONNX package's node tests: each passes or is refused by name, and most pass.

A seeded sample runs by default, and `--all-node-tests` runs every one.
"""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

from node_cases import NAMES, Refused, run_case

# docs/onnx.md gives the number that pass. A sample's share of them varies by chance.
PASSING, SAMPLE, LEAST_OF_SAMPLE = 1403, 60, 48


def test_node_tests(pytestconfig, tmp_path, capsys):
    everything = pytestconfig.getoption("all_node_tests")
    names = NAMES if everything else random.Random(0).sample(NAMES, SAMPLE)
    refused, faults = {}, {}

    def judge(name):
        folder = tmp_path / name
        folder.mkdir()
        try:
            run_case(name, folder)
        except Refused as refusal:
            refused[name] = str(refusal)
        except (AssertionError, RuntimeError) as fault:
            faults[name] = str(fault)
            return
        shutil.rmtree(folder)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(judge, names))

    passed = len(names) - len(refused) - len(faults)
    if everything:
        with capsys.disabled():
            for name, message in sorted(refused.items()):
                print(name, *message.split())
            print(f"{passed} of {len(names)} pass, {len(refused)} are refused, {len(faults)} fail")
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in sorted(faults.items()))
    assert passed >= (PASSING if everything else LEAST_OF_SAMPLE), refused
