"""The optimizers, their flags and the learning rate's schedules."""

import numpy as np
import pytest
import torch
from torch import optim

from gpipe_reference.tools import Program, attempt, checkpoint_weights
from graphs import Graph, assert_close
from torch_optimizers import OPTIMIZERS, Lamb

SAMPLES, BATCH, STEPS = 13, 8, 8
DECAY = {"weight_decay": 0.3}


@pytest.fixture
def model(tmp_path):
    """Its first layer is tied to its last. One weight starts at zero, and one is a scalar."""
    g = Graph()
    tied = g.weight(g.normal(6, 7) / 8, "tied")
    x = g.op("Tanh", g.op("MatMul", g.batched(g.normal(SAMPLES, 6), "x"), tied))
    x = g.op("MatMul", x, g.weight(g.normal(7, 7) / 8, "middle"))
    x = g.op("Tanh", g.op("Add", x, g.weight(np.zeros(7, "f"), "middle.bias")))
    x = g.op("Mul", x, g.weight(np.array(0.25, "f"), "gain"))
    g.output(g.op("MatMul", x, g.op("Transpose", tied)))
    g.labels = g.normal(SAMPLES, 6)
    g.path, g.data_path = g.save(tmp_path, labels=g.labels)
    return g


def compile_model(g, optimizer, **options):
    options = {"loss": "mse", "batch": BATCH, "stages": 2, "micro_batches": 3, **options}
    path = g.path.with_name("program")
    return Program.compile(g.path, path, optimizer=optimizer, unfreeze="*", **options)


def pytorch_changes(g, kind, exempt=(), schedule=None, **settings):
    w = {k: torch.tensor(v, dtype=torch.double, requires_grad=True) for k, v in g.weights.items()}
    groups = [{"params": [v]} | ({"weight_decay": 0} if k in exempt else {}) for k, v in w.items()]
    optimizer = kind(groups, **settings)
    scheduler = schedule(optimizer) if schedule else None
    for rows in [slice(0, BATCH), slice(BATCH, None)] * (STEPS // 2):
        optimizer.zero_grad()
        x = torch.tanh(torch.tensor(g.data["x"][rows]).double() @ w["tied"])
        x = torch.tanh(x @ w["middle"] + w["middle.bias"]) * w["gain"] @ w["tied"].T
        (x - torch.tensor(g.labels[rows])).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {k: v.detach().numpy() - g.weights[k] for k, v in w.items()}


def train(g, program, folder, steps=STEPS, **flags):
    folder = g.path.with_name(folder)
    flags |= {} if "resume" in flags else {"overwrite": True}
    program.train(g.data_path, steps=steps, no_shuffle=True, threads=1, checkpoint=folder, **flags)
    return checkpoint_weights(folder)


def assert_changes(g, weights, expected):
    """Within 0.01% of each weight's change, or the rounding of the weight itself in each step."""
    assert weights.keys() == expected.keys()
    for name, change in expected.items():
        rounding = STEPS * np.spacing(np.abs(weights[name]).max())
        error = np.abs(weights[name].astype(float) - g.weights[name] - change).max()
        assert error <= 1e-4 * np.abs(change).max() + rounding, name


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_follows_its_reference_by_default_and_with_flags(model, optimizer):
    kind, settings = OPTIMIZERS[optimizer]
    program = compile_model(model, optimizer)
    assert_changes(model, train(model, program, "default"), pytorch_changes(model, kind))

    settings = settings | DECAY | {"lr": 0.02}
    flags = {"epsilon" if k == "eps" else k: v for k, v in settings.items()}
    if "betas" in flags:
        flags["betas"] = "{},{}".format(*flags["betas"])
    flags["no_decay"] = ["*.bias", "gain"]
    straight = train(model, program, "straight", **flags)
    exempt = ["middle.bias", "gain"]
    assert_changes(model, straight, pytorch_changes(model, kind, exempt, **settings))

    train(model, program, "resumed", steps=3, **flags)
    assert_close(train(model, program, "resumed", resume=True, **flags), straight, 0)


def test_lambs_norms_keep_their_bits_under_any_plan(model, target):
    def weights(**plan):
        program = compile_model(model, "lamb", target=target, **plan)
        return train(model, program, "saved", lr=0.02)

    alone = weights(stages=1)
    assert_changes(model, alone, pytorch_changes(model, Lamb, lr=0.02))
    assert_close(weights(stages=3), alone, 0)
    assert_close(weights(stages=2, schedule="zb-v"), alone, 0)


def test_schedules_follow_pytorchs_and_survive_resuming(model):
    schedulers, program = optim.lr_scheduler, compile_model(model, "adamw")

    def after_warmup(decay):
        def schedule(optimizer):
            warmup = schedulers.LambdaLR(optimizer, lambda step: step / 2)
            return schedulers.SequentialLR(optimizer, [warmup, decay(optimizer)], [2])

        return schedule

    for flags, decay in [
        ({}, lambda x: schedulers.LambdaLR(x, lambda step: 1)),
        ({"lr_schedule": "linear"}, lambda x: schedulers.LinearLR(x, 1, 0, STEPS - 2)),
        (
            {"lr_schedule": "linear", "decay_steps": 5, "final_lr": 0.005},
            lambda x: schedulers.LinearLR(x, 1, 0.25, 3),
        ),
        (
            {"lr_schedule": "cosine", "decay_steps": STEPS, "final_lr": 0.005},
            lambda x: schedulers.CosineAnnealingLR(x, STEPS - 2, 0.005),
        ),
    ]:
        flags |= {"lr": 0.02, "warmup_steps": 2}
        straight = train(model, program, "straight", **flags)
        expected = pytorch_changes(model, optim.AdamW, schedule=after_warmup(decay), lr=0.02)
        assert_changes(model, straight, expected)

    train(model, program, "resumed", steps=3, **flags)
    assert_close(train(model, program, "resumed", resume=True, **flags), straight, 0)
    log = program.train_log(model.data_path, steps=3, **flags)
    assert [line["lr"] for line in log] == pytest.approx([0, 0.01, 0.02])


def test_plain_sgd_has_no_buffer_and_its_checkpoint_takes_up_momentum(model):
    program = compile_model(model, "sgd")
    straight = train(model, program, "straight", steps=4, lr=0.1)
    train(model, program, "resumed", steps=3, lr=0.1, momentum=0)
    for flags, phrase in [
        ({"momentum": 0.9}, "compile it with --optimizer sgd-momentum"),
        ({"betas": "0.9,0.99"}, "no use for --betas"),
        ({"betas": "0.9,1"}, "less than 1"),
        ({"betas": "0.9"}, "--betas"),
        ({"epsilon": 0}, "--epsilon must be a positive"),
        ({"weight_decay": "nan"}, "--weight-decay must be"),
        ({"no_decay": "norm*"}, "'norm*' matches no tensor"),
        ({"final_lr": 0}, "need --lr-schedule"),
        ({"lr_schedule": "cosine", "warmup_steps": 5, "decay_steps": 5}, "must exceed"),
    ]:
        result = attempt(program.path, "train", data=model.data_path, steps=1, **flags)
        assert (result.returncode, phrase in result.stderr) == (2, True), result.stderr

    # Momentum's first step is a plain one.
    program = compile_model(model, "sgd-momentum")
    assert_close(train(model, program, "resumed", steps=4, lr=0.1, resume=True), straight, 0)
