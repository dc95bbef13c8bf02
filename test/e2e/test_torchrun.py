"""A Python job under torchrun gives what it gives on threads."""

import json
import sys

import pytest

from gpipe_reference.tools import attempt

JOB = """
import json, os, sys, torch, gpipe

ending, rank = sys.argv[1], int(os.environ.get("RANK", 0))
if "RANK" in os.environ:  # The script's own group comes and goes.
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
module = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(4)))
x, y = torch.randn(2, 16, 300)
results = []
for mesh in [{"stages": 2}, {"stages": 1, "replicas": 2, "shard_optimizer": True}]:
    model = gpipe.compile(module, x, loss="mse", micro_batches=2, threads=1, **mesh)
    if ending == "raises" and rank == 1:
        raise KeyError("the user's own")
    results += [model.step(x, y) for _ in range(3)] + model.infer(x)["output"][:, 0].tolist()
    results += model.get_weights()["3.bias"].tolist()
    if "RANK" in os.environ and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
with open(f"{ending}-{rank}.json", "w") as file:
    json.dump([model.world.size, results], file)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture
def job(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path / "job.py"


def test_processes_match_threads(job):
    for command in [[sys.executable, job, "threads"], [*TORCHRUN, job, "processes"]]:
        result = attempt(*command)
        assert result.returncode == 0, result.stderr
    alone, *ranks = (
        json.loads(job.with_name(f"{name}.json").read_text())
        for name in ["threads-0", "processes-0", "processes-1"]
    )
    assert alone[0] == 1
    assert ranks == 2 * [[2, alone[1]]]


def test_an_exception_in_one_process_ends_the_job(job):
    result = attempt(*TORCHRUN, job, "raises")
    assert result.returncode != 0
    assert "the user's own" in result.stderr
    assert not list(job.parent.glob("*.json"))
