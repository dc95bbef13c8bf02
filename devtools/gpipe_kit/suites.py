"""Runs the runtime's unit tests, which the kit carries as binaries."""

from __future__ import annotations

import re

from gpipe_kit.build import nvidia_folders
from gpipe_kit.host import Host, excerpt
from gpipe_kit.kit import Kit
from gpipe_kit.report import Failure, Skip

# Each suite's targets in gpipe's build.
SUITES = {
    "communicator": {"gpu": "communicator_gpu_tests", "emulated": "communicator_nccl_tests"},
    "attention": {"gpu": "attention_gpu_tests", "emulated": "attention_tests"},
    "routines": {"gpu": "routines_gpu_tests", "emulated": "routines_tests"},
}
# What only a GPU can settle has rows of its own, and starts first.
QUESTIONS = {
    "cuDNN with a bias at odd lengths": "*.CudnnTrainsWithABiasAtOddLengths",
    "cuDNN with an unaligned workspace": "*.TakesAWorkspaceOfAnOddSize",
}


def judge(status: int, output: str) -> str:
    failed = dict.fromkeys(re.findall(r"^\[  FAILED  \] (\S+\.[^\s,]+)", output, re.MULTILINE))
    if failed:
        raise Failure(f"{', '.join(failed)}\n{output[-4000:]}")
    passed = re.search(r"^\[  PASSED  \] (\d+)", output, re.MULTILINE)
    if status != 0 or not passed:
        raise Failure(f"exit status {status}: {excerpt(output)}")
    if passed[1] == "0":
        raise Failure(f"no test ran\n{excerpt(output)}")
    return f"{passed[1]} passed"


def run_suite(host: Host, suite: str, tests: str, *words: object) -> str:
    """`tests` is a filter of GoogleTest's."""
    binary = host.carried / suite
    if not binary.exists():
        raise Skip("the kit was made without a CUDA toolkit")
    folders = [host.carried / "lib", *nvidia_folders(), host.environment.get("LD_LIBRARY_PATH")]
    environment = host.environment | {"LD_LIBRARY_PATH": ":".join(map(str, filter(None, folders)))}
    return judge(*host.attempt(binary, f"--gtest_filter={tests}", *words, environment=environment))


def run(kit: Kit) -> None:
    def check(name: str, suite: str, tests: str) -> None:
        with kit.report.check(name) as result:
            result.summary = run_suite(kit.host, suite, tests)

    with kit.pool() as pool:
        for name, tests in QUESTIONS.items():
            pool.submit(check, name, "attention", tests)
        pool.submit(check, "attention's tests", "attention", "-" + ":".join(QUESTIONS.values()))
        pool.submit(check, "the other routines' tests", "routines", "*")
