"""Sixteen-bit storage rounds as PyTorch does, and stays close to float32 where that matters."""

import json

import numpy as np
import pytest

from gpipe_reference.cases import read_facts
from gpipe_reference.tools import BIN, Program, checkpoint_weights, run
from graphs import Graph, assert_close


def rounded(array, precision):
    import torch

    narrow = torch.bfloat16 if precision == "bf16" else torch.float16
    return torch.from_numpy(array).to(narrow).float().numpy()


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_a_product_reads_operands_that_are_rounded_to_nearest_even(precision, target, tmp_path):
    g = Graph()
    x = g.normal(40, 8) * np.exp(3 * g.normal(40, 8)).clip(max=1e4)
    x[0, :4] = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    weight = g.normal(8, 8)
    identity = np.eye(8, dtype="f")
    g.output(g.op("MatMul", g.input(x), identity), g.op("MatMul", identity, g.weight(weight)))
    model, data = g.save(tmp_path)
    program = Program.compile(model, tmp_path / "p", target=target, stages=1, precision=precision)
    for actual, exact in zip(program.infer(data).values(), [x, weight], strict=True):
        np.testing.assert_array_equal(actual, rounded(exact, precision))


def test_angles_keep_all_their_bits(target, tmp_path):
    """Bfloat16 cannot tell position 257 from 256."""
    g = Graph()
    positions = g.input(np.arange(600, dtype="f").reshape(1, 600))
    g.output(g.op("Cos", g.op("MatMul", g.weight(np.array([[1], [0.3]], "f")), positions)))
    model, data = g.save(tmp_path)
    program = Program.compile(model, tmp_path / "p", target=target, stages=1, precision="bf16")
    assert_close(program.infer(data), g.expected())


@pytest.mark.parametrize("precision", ["tf32", "bf16", "f16"])
def test_steps_too_small_for_sixteen_bits_add_up_in_the_weights(precision, target, tmp_path):
    g = Graph()
    start = np.ones((8, 8), "f")
    g.output(g.op("MatMul", g.batched(np.eye(8, dtype="f")), g.weight(start, "w")))
    model, data = g.save(tmp_path, labels=0 * start)
    options = {"loss": "mse", "optimizer": "sgd", "stages": 1, "precision": precision}
    program = Program.compile(model, tmp_path / "p", target=target, **options)

    steps, rate = 200, 0.003
    losses = program.train(data, steps=steps, lr=rate, checkpoint=tmp_path / "tuned")
    expected = (1 - 2 * rate / start.size) ** steps
    np.testing.assert_allclose(checkpoint_weights(tmp_path / "tuned")["w"], expected, rtol=1e-4)
    assert losses[-1] == pytest.approx(expected**2, rel=0.01)


def test_bf16_trains_as_float32_does_with_the_same_bits_from_every_plan(case, target, tmp_path):
    facts = read_facts(case)
    options = {"loss": facts["loss"], "batch": facts["batch"], "optimizer": "sgd"}
    options |= {"target": target, "precision": "bf16", "micro_batches": 2}
    runs = [
        Program.compile(case / "train.onnx", tmp_path / "p", stages=stages, **options).train(
            case / "data.npz", steps=4, lr=facts["lr"], threads=1
        )
        for stages in (1, 4)
    ]
    assert runs[0] == runs[1]
    np.testing.assert_allclose(runs[0], facts["losses"], rtol=0.02)


def test_bf16_needs_less_memory_and_the_plan_shows_what_is_offloaded(tmp_path):
    g = Graph()
    x = g.batched(g.normal(8, 512, 64))
    for _ in range(8):
        x = g.op("Relu", g.op("MatMul", x, g.weight(g.normal(64, 64))))
    model, _ = g.output(x).save(tmp_path)

    def plan(**options):
        path = tmp_path / "plan.json"
        text = run(
            BIN / "gpipe-plan", model, target="cuda", stages=1, loss="mse", plan=path, **options
        )
        return json.loads(path.read_text())["stages"][0], text

    (plain, _), (narrow, _) = plan(), plan(precision="bf16")
    assert narrow["peak_bytes"] < 0.8 * plain["peak_bytes"]

    offloaded, text = plan(offload_optimizer=True)
    state = 2 * sum(weight.nbytes for weight in g.weights.values())
    assert (plain["host_bytes"], offloaded["host_bytes"]) == (0, state)
    assert offloaded["peak_bytes"] == plain["peak_bytes"] - state
    assert "Optimizer state in host memory: 256.0 KiB" in text
