"""Ranks that split ops, the vocabulary or weights compute what one device does."""

import itertools
import json

import numpy as np
import pytest
import torch

import gpipe
from gpipe_reference import uneven
from gpipe_reference.cases import read_facts
from gpipe_reference.launching import Launched, find_mpirun
from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights
from graphs import Graph, assert_close, assert_gradients_match, check_gradients
from helpers import assert_refused
from runs import assert_is_a_good_step, await_steps, running
from tied import STEPS, TOKENS, Tied, check_with_clipping, column

TENSOR, CONTEXT = {"tensor_parallel": 2}, {"context_parallel": 2}
WEIGHTS, VOCABULARY = {"replicas": 2, "shard_weights": True}, {"split_vocabulary": True}
ALL_AXES = {"stages": 2} | TENSOR | CONTEXT | WEIGHTS
# With micro-batches of one sample, the context axis has to split that.
MESHES = {
    "tensor": TENSOR,
    "tensor4": {"tensor_parallel": 4, "micro_batches": 2},
    "context": CONTEXT | {"micro_batches": None},
    "weights": WEIGHTS,
    "all": ALL_AXES,
}


def pytest_generate_tests(metafunc):
    if "mesh" in metafunc.fixturenames:
        sweeps = metafunc.config.getoption("cases") or metafunc.config.getoption("all_plans")
        every = list(itertools.product(["cpu", "cuda-emulated"], MESHES))
        some = [("cpu", "tensor4"), ("cpu", "context"), ("cpu", "all")]
        metafunc.parametrize(("target", "mesh"), every if sweeps else some)


@pytest.fixture
def tied(tmp_path):
    return Tied(tmp_path)


def test_real_models_match_pytorch(case, target, mesh, tmp_path):
    facts, data = read_facts(case), case / "data.npz"
    options = {"loss": facts["loss"], "batch": facts["batch"], "optimizer": "sgd", "stages": 1}
    options |= {"target": target, "micro_batches": 2} | MESHES[mesh]
    options["micro_batches"] = options["micro_batches"] or facts["batch"]
    program = Program.compile(case / "train.onnx", tmp_path / "program", **options)

    losses = program.train(data, steps=4, lr=facts["lr"])
    np.testing.assert_allclose(losses, facts["losses"], rtol=2e-4)
    assert json.loads(program.call("eval", data=data))["loss"] == pytest.approx(losses[0], rel=1e-5)
    assert_close(program.infer(data), dict(np.load(case / "expected.npz")))
    assert_gradients_match(program.gradients(data), dict(np.load(case / "gradients.npz")))


@pytest.mark.parametrize(
    ("target", "optimizer", "options"),
    [
        ("cpu", "lamb", {"tensor_parallel": 3, "replicas": 2, "shard_optimizer": True}),
        ("cpu", "lamb", TENSOR | WEIGHTS),
        ("cpu", "adamw", {"stages": 3, "schedule": "zb-v"} | VOCABULARY),
        ("cpu", "sgd-momentum", {"offload_optimizer": True} | VOCABULARY | ALL_AXES),
        ("cuda-emulated", "adamw", {"shard_optimizer": True} | VOCABULARY | TENSOR | CONTEXT),
        ("cuda-emulated", "lamb", WEIGHTS),
    ],
    ids=str,
)
def test_optimizers_and_clipping_match_pytorch(tied, target, optimizer, options, monkeypatch):
    check_with_clipping(tied, monkeypatch, target=target, optimizer=optimizer, **options)


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 0.01), ("bf16", 0.05)])
def test_16_bits_lose_only_their_rounding(tied, target, precision, tolerance):
    losses, _, changes = tied.in_pytorch("sgd")
    options = {"precision": precision, "reduce_precision": "bf16"} | TENSOR | WEIGHTS
    program = tied.compile(target=target, optimizer="sgd", **options)
    log, actual = tied.train(program, **({"loss_scale": 64} if precision == "f16" else {}))
    np.testing.assert_allclose(column(log, "loss"), losses, rtol=tolerance / 5)
    for name, change in changes.items():
        assert np.linalg.norm(actual[name] - change) < tolerance * np.linalg.norm(change), name
    if precision == "f16":
        log, actual = tied.train(program, "overflowed", loss_scale=2**40)
        assert all(column(log, "skipped")) and not any(x.any() for x in actual.values())


def test_equal_degrees_give_the_same_bits_in_every_plan(tied):
    saved = tied.folder / "plan.json"
    plans = [
        {"schedule": "gpipe", "recompute": "always"},
        {"schedule": "zero-bubble", "recompute": "except-last"},
        {"schedule": "v-half"},
        {"schedule": "interleaved", "plan": saved},
    ]
    runs = [tied.train(tied.compile(**TENSOR | WEIGHTS | VOCABULARY | plan)) for plan in plans]
    program = tied.compile(from_plan=saved)
    runs += [tied.train(program), tied.train(program, processes=True)]
    if find_mpirun():
        runs.append(tied.train(Launched(program.path, 8)))
    for log, changes in runs[1:]:
        assert column(log, "loss") == column(runs[0][0], "loss")
        assert_close(changes, runs[0][1], 0)


def test_a_schedule_from_a_file_takes_a_split_vocabulary(tied):
    schedule, saved = tied.folder / "schedule.csv", tied.folder / "plan.json"
    schedule.write_text("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n")
    losses, _, _ = tied.in_pytorch("sgd")
    for options in [{"schedule": schedule, "plan": saved} | VOCABULARY, {"from_plan": saved}]:
        log, _ = tied.train(tied.compile(optimizer="sgd", **options))
        np.testing.assert_allclose(column(log, "loss"), losses, rtol=2e-4)


def test_any_mesh_resumes_from_any_other(tied):
    losses, _, changes = tied.in_pytorch("adamw")
    plans = [ALL_AXES, {"stages": 1}, {"stages": 3} | VOCABULARY | TENSOR, {"tensor_parallel": 3}]
    for steps, plan in zip(range(1, STEPS + 1), plans, strict=True):
        flags = {"processes": True} if steps == 3 else {}
        log, actual = tied.train(
            tied.compile(**plan), steps=steps, resume=True, epsilon=1e-3, **flags
        )
    np.testing.assert_allclose(column(log, "loss"), losses, rtol=2e-4)
    assert_close(actual, changes, 1e-3)


def test_a_run_that_is_killed_while_its_ranks_save_resumes_with_the_same_bits(tied):
    program, saved = tied.compile(**TENSOR | WEIGHTS), tied.folder / "killed"
    program.options = {"data": tied.data, "threads": 1}
    for number in range(4):
        log = tied.folder / "log"
        with running(program, saved, log, resume=True, checkpoint_every=1) as process:
            await_steps(process, log, number)
    assert assert_is_a_good_step(program, saved) > 1


@pytest.mark.parametrize("size", [(25, 5), (32, 5)], ids=str)
@pytest.mark.parametrize("ranks", [2, 3])
def test_windows_get_their_halos(size, ranks, tmp_path):
    g = Graph()
    x = g.batched(g.normal(2, 1, *size))
    x = g.op("Conv", x, g.weight(g.normal(2, 1, 3, 3) / 4), pads=[2, 1, 2, 1], dilations=[2, 1])
    x = g.op("MaxPool", g.op("Tanh", x), kernel_shape=[3, 1], pads=[1, 0, 1, 0])
    x = g.op("Conv", x, g.weight(g.normal(2, 2, 3, 1) / 2), pads=[1, 0, 1, 0], strides=[2, 1])
    x = g.op("ConvTranspose", x, g.weight(g.normal(2, 2, 4, 1) / 2), strides=[2, 1])
    g.output(g.op("AveragePool", x, kernel_shape=[3, 1], pads=[1, 0, 1, 0]))
    options = {"context_parallel": ranks, "dump_ir": tmp_path / "ir"}
    check_gradients(g, tmp_path, stages=1, batch=2, micro_batches=2, **options)
    assert "kind = to_next" in next((tmp_path / "ir").glob("*split-ops*")).read_text()


def test_a_loss_of_each_sample_survives_a_sample_for_each_rank(tmp_path):
    class Dice(torch.nn.Linear):
        def forward(self, x, target):
            y = super().forward(x).sigmoid()
            return {"loss": (1 - (y * target).sum((1, 2)) / (y + target).sum((1, 2))).mean()}

    torch.manual_seed(0)
    module, batch = Dice(4, 5), {"x": torch.randn(3, 2, 4), "target": torch.rand(3, 2, 5)}
    options = {"target": "cpu", "stages": 1, "micro_batches": 1, "context_parallel": 3}
    with gpipe.compile(module, batch, loss="output:loss", **options) as model:
        assert model.step(batch) == pytest.approx(module(**batch)["loss"].item(), rel=1e-5)


def test_dropout_and_batch_norm_follow_the_samples_and_not_the_ranks(tmp_path):
    g = Graph()
    x = g.op("MatMul", g.batched(2 + g.normal(6, 3, 7, 40)), g.weight(g.normal(40, 40) / 6))
    stored = [g.weight(1 + np.abs(g.normal(3))) for _ in range(4)]
    x, _, _ = g.op("BatchNormalization", x, *stored, training_mode=1, outputs=3)
    g.output(g.op("Dropout", g.op("Tanh", x), 0.5, True))
    model, data = g.save(tmp_path, labels=g.normal(6, 3, 7, 40))

    results = []
    for plan in [{}, {"tensor_parallel": 3}, {"context_parallel": 4}]:
        program = Program.compile(model, tmp_path / "p", loss="mse", batch=6, stages=1, **plan)
        saved = tmp_path / f"saved{len(results)}"
        losses = program.train(data, steps=4, lr=0.01, checkpoint=saved)
        results.append({"losses": np.array(losses), **checkpoint_weights(saved)})
    for result in results[1:]:
        assert_close(result, results[0], 1e-4)


def test_adapters_and_attention_dropout_are_those_of_one_rank():
    batch = uneven.tokens(uneven.long_tail(4, 24), 24)
    results = []
    for plan in [{}, {"tensor_parallel": 4, "stages": 2} | VOCABULARY, CONTEXT | WEIGHTS]:
        torch.manual_seed(0)
        module = uneven.MODELS["llama"](attention_dropout=0.3).train()
        options = {"target": "cpu", "stages": 1, "loss": "output:loss", "lr": 0.01, "epsilon": 1e-4}
        options |= {"lora": ["*_proj", "*lm_head"], "micro_batches": 4 // plan.get("replicas", 1)}
        with gpipe.compile(module, batch, **options | plan) as model:
            results.append([model.step(batch) for _ in range(4)])
    assert results[0][-1] < results[0][0]
    np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-4)


@pytest.mark.parametrize("options", [TENSOR, VOCABULARY], ids=str)
@pytest.mark.parametrize("name", ["tokens", "labels"])
def test_a_word_beyond_a_split_vocabulary_is_an_error(tied, options, name):
    data = dict(np.load(tied.data))
    data[name][3] = TOKENS
    np.savez(tied.data, **data)
    result = attempt(tied.compile(**options).path, "train", data=tied.data, steps=2)
    assert result.returncode == 1 and f"'{name}'" in result.stderr


def test_what_cannot_be_split_is_refused(tied, tmp_path):
    command = [BIN / "gpipe-compile", "-o", tmp_path / "p", "--stages=2", "--split-vocabulary"]
    lamb = [*command, tied.model, "--loss=cross-entropy", "--optimizer=lamb"]
    assert_refused(tmp_path, lamb, "lamb needs each weight's norm on one stage", status=2)

    g = Graph()
    g.output(g.op("Tanh", g.op("MatMul", g.batched(g.normal(8, 4)), g.weight(g.normal(4, 1)))))
    model, _ = g.save(tmp_path)
    assert_refused(tmp_path, [*command, model], "needs an embedding or a head with at least 2")
