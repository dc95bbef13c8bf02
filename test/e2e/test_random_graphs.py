"""Seeded random graphs, through the whole compiler and against the planner's fast model."""

import math
import re
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest

from gpipe_reference.tools import BIN, run
from graphs import check_gradients
from random_graphs import RandomGraph

LOWERING = ["--canonicalize", "--cse", "--nn-attach-loss=loss=mse", "--nn-autodiff"]
LOWERING += ["--nn-apply-optimizer", "--nn-decompose", "--cse", "--nn-legalize-views", "--nn-fuse"]
PLANNED = ["--pipe-recompute", "--pipe-partition", "--pipe-replicate", "--pipe-schedule"]
PLANNED += ["--pipe-order-transfers", "--pipe-allocate", "--pipe-verify"]


def ranks_of(text):
    """The peak, the busy time and the buckets of each rank of `@train`, read off its IR."""
    program = text[text.index("pipe.program @train") :].split("\n  }\n")[0]
    times, buckets, exchanged = {}, Counter(), 0
    for types in re.findall(r"pipe.transfer .* : (tensor.*)", program):
        for sizes in re.findall(r"<([\dx]+)x", types):
            exchanged += 4 * math.prod(map(int, sizes.split("x")))
    for kind, rank, rest, body in re.findall(
        r"pipe.fragment (\w+) on (\d+)(.*)\n((?s:.*?))\n    }", program
    ):
        chunk = re.search(r"chunk (\d+)", rest)
        times[kind, rank, chunk and chunk[1]] = sum(
            map(float, re.findall(r"cost_us = (\S+)", body))
        )
        buckets[rank] += body.count("pipe.collective")
    for rank, sizes, body in re.findall(r"pipe.rank (\d+) (.*)\n((?s:.*?))\n    }", program):
        runs = re.findall(r"pipe.run (\w+)(?: chunk (\d+))?", body)
        weights, state = re.search(r"store_bytes = array<i64: (\d+), (\d+)", sizes).groups()
        transient = re.findall(r"(?:arena|workspace)_bytes = (\d+)", sizes)
        yield SimpleNamespace(
            peak=sum(map(int, [weights, state, *transient])),
            busy=sum(times[kind, rank, chunk or None] for kind, chunk in runs),
            buckets=buckets[rank],
            exchanged=exchanged,
        )


def test_random_graph(seed, target, tmp_path):
    graph = RandomGraph(seed).finish(steps=30)
    options = {"stages": 1 + seed % 3, "schedule": ["1f1b", "gpipe"][seed % 2]}
    check_gradients(graph, tmp_path, target=target, batch=5, micro_batches=1 + seed % 5, **options)


def test_random_graph_on_ranks_that_split_it(seed, tmp_path):
    graph = RandomGraph(100 + seed).finish(steps=30)
    options = {"tensor_parallel": 1 + seed % 3, "context_parallel": 1 + (seed + 1) // 2 % 3}
    options |= {"stages": 1 + seed % 2} | ({"shard_weights": True} if seed % 4 == 1 else {})
    check_gradients(graph, tmp_path, batch=5, micro_batches=5 - seed % 2 * 3, **options)


def test_the_planners_model_matches_the_real_passes(seed, tmp_path):
    graph = RandomGraph(seed)
    pick, model = graph.pick, graph.finish(steps=60).save(tmp_path)[0]
    imported = run(BIN / "gpipe-translate", "--import-onnx", model, micro_batch_size=512)
    lowered = subprocess.run(
        [BIN / "gpipe-opt", *LOWERING],
        input=imported,
        text=True,
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    for _ in range(6):
        stages, replicas = pick([1, 2, 3]), pick([1, 2, 4])
        options = f"stages={stages} replicas={replicas} batch={512 * replicas * pick([1, 3, 8])}"
        options += f" schedule={pick(['1f1b', 'gpipe', 'zero-bubble', 'v-half'])}"
        options += f" recompute={pick(['never', 'always', 'except-last'])}"
        options += pick(["", " reduce-precision=bf16", " offload-optimizer"])
        command = [BIN / "gpipe-opt", f"--pipe-plan=print-estimates {options}", *PLANNED]
        result = subprocess.run(command, input=lowered, capture_output=True, text=True, check=True)
        estimates = re.findall(
            r"remark: rank \d+: (\d+) bytes, ([\d.]+) us, (\d+) buckets", result.stderr
        )
        assert len(estimates) == stages
        for estimate, built in zip(estimates, ranks_of(result.stdout), strict=True):
            peak, busy, buckets = map(float, estimate)
            assert busy == pytest.approx(built.busy, 1e-5), options
            assert buckets == built.buckets or "bf16" in options, options
            # The model leaves out gaps in the arena, and transfers that are on their way.
            assert 0.95 * peak <= built.peak <= 1.15 * peak + 2 * built.exchanged, options
