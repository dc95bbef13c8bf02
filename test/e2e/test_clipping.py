"""`--clip-norm` scales the gradients by their norm over the whole model."""

import numpy as np
import pytest
import torch

from gpipe_reference.tools import Program, attempt, checkpoint_weights
from graphs import Graph, assert_close

SAMPLES, BATCH, TOKENS, WIDTH, LAYERS = 13, 8, 301, 32, 3
OPTIONS = {"epochs": 3, "lr": 0.5, "no_shuffle": True, "threads": 1}


@pytest.fixture
def tied(tmp_path):
    """The table is the head too, a bias is added twice, and two biases get the same gradient."""
    g = Graph()
    table, twice = g.weight(g.normal(TOKENS, WIDTH), "table"), g.weight(g.normal(WIDTH), "twice")
    x = g.op("Gather", table, g.batched(g.random.integers(TOKENS, size=SAMPLES), "tokens"))
    x = g.op("Add", g.op("Add", x, twice), twice)
    for layer in range(LAYERS):
        x = g.op("Tanh", g.op("MatMul", x, g.weight(g.normal(WIDTH, WIDTH) / 6, f"w{layer}")))
    x = g.op("Add", g.op("Add", x, g.weight(g.normal(WIDTH), "a")), g.weight(g.normal(WIDTH), "b"))
    g.output(g.op("MatMul", x, g.op("Transpose", table)))
    g.labels = g.random.integers(TOKENS, size=SAMPLES)
    model, g.data_path = g.save(tmp_path, labels=g.labels)

    def compile_it(name, **options):
        fixed = {"loss": "cross-entropy", "optimizer": "sgd", "batch": BATCH, "micro_batches": 4}
        return Program.compile(model, tmp_path / name, freeze="w1", **fixed, **options)

    g.compile = compile_it
    return g


def in_pytorch(g, limit):
    """The norms before clipping, and the trained weights."""
    w = {name: torch.tensor(array, requires_grad=name != "w1") for name, array in g.weights.items()}
    optimizer, norms = torch.optim.SGD(w.values(), lr=OPTIONS["lr"]), []
    for rows in [slice(0, BATCH), slice(BATCH, None)] * OPTIONS["epochs"]:
        x = w["table"][g.data["tokens"][rows]] + w["twice"] + w["twice"]
        for layer in range(LAYERS):
            x = torch.tanh(x @ w[f"w{layer}"])
        optimizer.zero_grad()
        logits = (x + w["a"] + w["b"]) @ w["table"].T
        torch.nn.functional.cross_entropy(logits, torch.tensor(g.labels[rows])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(w.values(), limit).item())
        optimizer.step()
    return norms, {name: tensor.detach().numpy() for name, tensor in w.items()}


def test_clipping_matches_pytorch_with_the_same_bits_in_every_plan(tied, target, tmp_path):
    norms, weights = in_pytorch(tied, 0.5)
    assert min(norms) > 0.5
    runs = []
    for stages, schedule in [(1, "1f1b"), (3, "zero-bubble"), (2, "interleaved")]:
        program = tied.compile(schedule, target=target, stages=stages, schedule=schedule)
        saved = tmp_path / f"saved-{stages}"
        log = program.train_log(tied.data_path, clip_norm=0.5, checkpoint=saved, **OPTIONS)
        runs.append(([line["grad_norm"] for line in log], checkpoint_weights(saved)))
        assert runs[-1][0] == runs[0][0]
        assert_close(runs[-1][1], runs[0][1], 0)
    np.testing.assert_allclose(runs[0][0], norms, rtol=1e-4)
    assert_close(runs[0][1], weights, 1e-5)

    # A limit that is never reached changes nothing, and without one nothing is measured.
    plain = program.train_log(tied.data_path, **OPTIONS)
    assert "grad_norm" not in plain[0]
    assert program.train(tied.data_path, clip_norm=1e9, **OPTIONS) == [x["loss"] for x in plain]


def test_the_loss_scale_is_divided_out_first(tied, target, tmp_path):
    norms, weights = in_pytorch(tied, 0.5)
    program = tied.compile("program", target=target, stages=3, precision="f16")
    options = {"clip_norm": 0.5, "checkpoint": tmp_path / "saved", **OPTIONS}
    log = program.train_log(tied.data_path, loss_scale=64, **options)
    np.testing.assert_allclose([line["grad_norm"] for line in log], norms, rtol=0.02)
    assert_close(checkpoint_weights(tmp_path / "saved"), weights, 0.002)

    overflowed = program.train_log(tied.data_path, loss_scale=2**40, overwrite=True, **options)
    assert all(line["skipped"] and line["grad_norm"] is None for line in overflowed)

    for limit in ("0", "-1", "nan"):
        result = attempt(program.path, "train", data=tied.data_path, steps=1, clip_norm=limit)
        assert (result.returncode, "--clip-norm" in result.stderr) == (2, True)
