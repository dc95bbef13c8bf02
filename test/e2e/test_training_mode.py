"""Dropout and batch normalisation in training mode."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from gpipe_reference import models
from gpipe_reference.cases import train_in_pytorch
from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, run
from graphs import Graph, assert_close
from torch_models import export, small_resnet

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES, WIDTH, RATIO = 6, 512, 0.25


def dropout_model(folder, fixed=None):
    """Each sample reads its own row of each table, whose gradient then shows its mask."""
    g = Graph()
    ids = np.arange(SAMPLES)
    name = g.input(ids[:fixed], "ids") if fixed else g.batched(ids, "ids")
    dropped = []
    for table in ("first", "second"):
        rows = g.op("Gather", g.weight(np.ones((SAMPLES, 2, WIDTH // 2), "f"), table), name)
        rows = g.op("Dropout", g.op("Transpose", rows, perm=[1, 0, 2]), RATIO, True)
        dropped.append(g.op("Transpose", rows, perm=[1, 0, 2]))
    model, data = g.output(g.op("Concat", *dropped, axis=1)).save(folder)
    np.savez(data, ids=ids, labels=np.zeros((SAMPLES, 4, WIDTH // 2), "f"))
    return model, data


def compile_for_sgd(model, **options):
    options = {"loss": "mse", "optimizer": "sgd", **options}
    return Program.compile(model, model.with_name("program"), **options)


def test_every_plan_drops_the_same_elements(target, tmp_path):
    results = []
    for fixed, stages, micro_batches in [(None, 1, 1), (None, 2, 6), (1, 2, 2), (2, 1, 2)]:
        model, data = dropout_model(tmp_path, fixed)
        options = {"stages": stages, "micro_batches": micro_batches}
        program = compile_for_sgd(
            model, batch=SAMPLES, target=target if fixed == 1 else "cpu", **options
        )
        results.append(program.gradients(data))
    for result in results[1:]:
        assert_close(result, results[0], 1e-6)


def test_masks_are_random_and_only_in_training(tmp_path):
    model, data = dropout_model(tmp_path)
    program = compile_for_sgd(model, batch=SAMPLES)
    gradients = np.stack(list(program.gradients(data).values())).reshape(-1, WIDTH)
    kept = gradients != 0
    np.testing.assert_allclose(gradients[kept], 2 / (1 - RATIO) ** 2 / kept.size, rtol=1e-5)
    assert kept.mean() == pytest.approx(1 - RATIO, abs=4 * np.sqrt(RATIO * (1 - RATIO) / kept.size))
    # Between samples, between ops and between neighbours.
    rows = np.concatenate([kept, np.roll(kept, 1, axis=1)])
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / np.sqrt(WIDTH)

    def losses(**options):
        return program.train(data, steps=4, lr=0, no_shuffle=True, **options)

    assert losses()[0] == pytest.approx(kept.mean() / (1 - RATIO) ** 2, rel=1e-5)
    assert len(set(losses())) > 2
    assert losses(seed=1) == losses(seed=1) != losses(seed=2)
    assert json.loads(program.call("eval", data=data))["loss"] == 1
    assert (next(iter(program.infer(data).values())) == 1).all()


@pytest.mark.parametrize(
    ("ratio", "attributes", "message"), [(1.5, {}, "from 0 to 1"), (0.5, {"seed": 3}, "own seed")]
)
def test_dropout_that_cannot_be_inferred_is_refused(ratio, attributes, message, tmp_path):
    g = Graph()
    g.output(g.op("Dropout", g.batched(g.normal(2, 3)), ratio, True, name="it", **attributes))
    result = attempt(BIN / "gpipe-plan", g.save(tmp_path)[0])
    assert result.returncode == 1
    assert "node 'it'" in result.stderr
    assert message in result.stderr


def norm_model(samples):
    g = Graph()
    x = g.op("MatMul", g.batched(3 + g.normal(samples, 3, 5), "x"), g.weight(g.normal(5, 5), "w"))
    names = ["scale", "bias", "mean", "variance"]
    stored = [g.weight(1 + np.abs(g.normal(3)), name) for name in names]
    g.results = g.op("BatchNormalization", x, *stored, training_mode=1, momentum=0.75, outputs=3)
    return g


def test_without_a_loss_batch_norm_is_as_onnx_defines_it(tmp_path):
    g = norm_model(8)
    model, data = g.output(*g.results).save(tmp_path)
    expected = dict(zip(g.results, ReferenceEvaluator(g.model()).run(None, g.data), strict=True))
    assert_close(Program.compile(model, tmp_path / "program").infer(data), expected)


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_batch_norm_ignores_padding_and_updates_once(micro_batches, target, tmp_path):
    """Five samples fill one micro-batch of three, part of the next, and none of the last."""
    g = norm_model(5)
    labels = g.normal(5, 3, 5)
    model, data = g.output(g.op("Tanh", g.results[0])).save(tmp_path, labels=labels)
    options = {"batch": 9, "micro_batches": micro_batches, "stages": 2}
    printed = run(BIN / "gpipe-plan", model, loss="mse", **options)
    assert "Running statistics: 2 tensors" in printed
    assert ("Warning: batch normalisation" in printed) == (micro_batches > 1)

    t = {name: torch.tensor(array) for name, array in g.weights.items()}
    optimizer = torch.optim.SGD([t[name].requires_grad_() for name in ("w", "scale", "bias")], 0.5)

    def norm(x, *running, training=True):
        return torch.batch_norm(x, t["scale"], t["bias"], *running, training, 0.25, 1e-5, False)

    for _ in range(3):
        x = torch.tensor(g.data["x"]) @ t["w"]
        norm(x, t["mean"], t["variance"])
        y = torch.cat([norm(piece, None, None) for piece in x.split(9 // micro_batches)])
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(y.tanh(), torch.tensor(labels)).backward()
        optimizer.step()

    program, saved = compile_for_sgd(model, target=target, **options), tmp_path / "saved"
    for steps in (2, 3):
        program.train(data, steps=steps, lr=0.5, no_shuffle=True, checkpoint=saved, resume=True)
    assert_close(checkpoint_weights(saved), {name: x.detach().numpy() for name, x in t.items()})
    y = norm(torch.tensor(g.data["x"]) @ t["w"], t["mean"], t["variance"], training=False)
    (output,) = program.infer(data, weights=saved).values()
    np.testing.assert_allclose(output, y.tanh().detach(), atol=1e-5)


@pytest.mark.parametrize("dynamo", [False, True])
def test_resnet_in_training_mode_matches_pytorch(dynamo, tmp_path):
    """The newer exporter takes only layers without running statistics, and spells theirs out."""
    workload = models.build(lambda: small_resnet(running=not dynamo))
    workload.module.train()
    export(workload, tmp_path / "model.onnx", dynamo)
    workload.save_data(tmp_path / "data.npz")
    program = compile_for_sgd(tmp_path / "model.onnx", loss="cross-entropy", batch=8, stages=3)
    losses = program.train(tmp_path / "data.npz", steps=4, lr=0.1, checkpoint=tmp_path / "saved")

    np.testing.assert_allclose(losses, train_in_pytorch(workload, 4, 0.1), rtol=1e-4)
    state = workload.module.state_dict()
    expected = {name: x.numpy() for name, x in state.items() if x.is_floating_point()}
    assert_close(checkpoint_weights(tmp_path / "saved"), expected, 1e-3)
    (output,) = program.infer(tmp_path / "data.npz", weights=tmp_path / "saved").values()
    workload.module.eval()
    np.testing.assert_allclose(output, workload.output().detach(), atol=1e-4)


def test_batch_norm_that_was_folded_trains_as_convolutions(tmp_path):
    workload = models.build(lambda: small_resnet(running=True))
    export(workload, tmp_path / "model.onnx", dynamo=False)
    workload.save_data(tmp_path / "data.npz")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert "BatchNormalization" not in {node.op_type for node in graph.node}

    program = compile_for_sgd(tmp_path / "model.onnx", loss="cross-entropy", micro_batches=2)
    (loss,) = program.train(tmp_path / "data.npz", steps=1)
    assert loss == pytest.approx(workload.loss().item(), rel=1e-5)
    gradients = program.gradients(tmp_path / "data.npz")
    assert all(gradients[tensor.name].any() for tensor in graph.initializer)


@pytest.mark.parametrize("dynamo", [False, True])
def test_gpt2_with_dropout_has_pytorchs_spread_of_losses(dynamo, tmp_path):
    """PyTorch's masks cannot be had, so the losses are compared as samples of one distribution."""
    steps = 200
    workload = models.build(
        lambda: models.text_workload(models.gpt2_of_size(16, 1, 2, 23), length=8, masked=True)
    )
    for parameter in workload.module.parameters():  # Large enough for dropout to matter.
        parameter.data += torch.randn_like(parameter) / 2
    evaluated = workload.loss().item()
    workload.module.train()
    model, data = tmp_path / "model.onnx", tmp_path / "data.npz"
    export(workload, model, dynamo)
    workload.save_data(data)

    runs = []
    for stages, micro_batches in [(1, 1), (3, 3)]:
        options = {"batch": models.BATCH, "stages": stages, "micro_batches": micro_batches}
        program = compile_for_sgd(model, loss="cross-entropy", **options)
        runs.append(program.train(data, steps=steps, lr=0))
    np.testing.assert_allclose(*runs, rtol=1e-5)
    assert json.loads(program.call("eval", data=data))["loss"] == pytest.approx(evaluated, rel=1e-5)
    with torch.no_grad():
        expected = [workload.loss().item() for _ in range(steps)]
    spread = np.std(expected)
    assert np.mean(runs[0]) == pytest.approx(np.mean(expected), abs=4 * spread * np.sqrt(2 / steps))
    assert np.std(runs[0]) == pytest.approx(spread, rel=0.25)
