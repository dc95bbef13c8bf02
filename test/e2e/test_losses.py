"""Each loss against PyTorch, on a batch in uneven pieces and on a short one."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, run
from graphs import Graph, assert_close

SAMPLES, BATCH, TOKENS, WORDS = 13, 8, 6, 11
PLAN = {"optimizer": "sgd", "batch": BATCH, "stages": 2, "micro_batches": 3}


def compile_graph(g, folder, **options):
    onnx.save(g.model(), folder / "model.onnx")
    return Program.compile(folder / "model.onnx", folder / "program", **PLAN | options)


def save_data(folder, arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def check_training(program, g, arrays, reference):
    """An epoch of SGD: its losses, and each weight's change. `reference` takes weights and data."""
    weights = {k: torch.tensor(v, requires_grad=True) for k, v in g.weights.items()}
    optimizer, expected = torch.optim.SGD(weights.values(), lr=0.5), []
    for start in range(0, len(next(iter(arrays.values()))), BATCH):
        optimizer.zero_grad()
        batch = {k: torch.tensor(v[start : start + BATCH]) for k, v in arrays.items()}
        loss = reference(weights, batch)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    data, saved = save_data(program.path.parent, arrays), program.path.with_name("saved")
    losses = program.train(
        data, epochs=1, lr=0.5, no_shuffle=True, checkpoint=saved, overwrite=True
    )
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    changes = {k: v - g.weights[k] for k, v in checkpoint_weights(saved).items()}
    assert_close(changes, {k: v.detach().numpy() - g.weights[k] for k, v in weights.items()})


def language_model(takes_mask=False):
    """With tied embeddings. If it takes a mask, every token sees the sum of those not hidden."""
    g = Graph()
    tokens = g.batched(g.random.integers(WORDS, size=(SAMPLES, TOKENS)), "input_ids")
    table = g.weight(g.normal(WORDS, 5), "table")
    x = g.op("Tanh", g.op("MatMul", g.op("Gather", table, tokens), g.weight(g.normal(5, 5), "mix")))
    g.mask = (np.arange(TOKENS) < g.random.integers(1, TOKENS + 1, (SAMPLES, 1))).astype(np.int64)
    if takes_mask:
        mask = g.op("Cast", g.batched(g.mask, "attention_mask"), to=onnx.TensorProto.FLOAT)
        x = g.op("Add", x, g.op("ReduceSum", g.op("Mul", x, g.op("Unsqueeze", mask, [2])), [1]))
    g.logits = g.op("MatMul", x, g.op("Transpose", table))
    return g


def next_token_loss(weights, batch, takes_mask=False):
    tokens = batch["input_ids"].long()
    mask = batch.get("attention_mask", torch.ones_like(tokens))
    x = torch.tanh(weights["table"][tokens] @ weights["mix"])
    if takes_mask:
        x = x + (x * mask[..., None]).sum(1, keepdim=True)
    labels = batch.get("labels", tokens.masked_fill(mask == 0, -100))
    return functional.cross_entropy((x @ weights["table"].T)[:, :-1].mT, labels[:, 1:])


def test_causal_lm_takes_labels_or_else_the_tokens_that_are_not_masked(tmp_path, target):
    g = language_model()
    program = compile_graph(g.output(g.logits), tmp_path, loss="causal-lm", target=target)
    tokens = g.data["input_ids"]
    without_prompts = np.where(np.arange(TOKENS) < 3, -100, tokens)
    for arrays in [
        {"input_ids": tokens},
        {"input_ids": tokens, "attention_mask": g.mask},
        {"input_ids": tokens.astype(np.int32), "attention_mask": g.mask[:, ::-1].astype(bool)},
        {"input_ids": tokens, "attention_mask": -g.mask.astype(np.float32)},
        {"input_ids": tokens, "attention_mask": g.mask, "labels": without_prompts},
    ]:
        check_training(program, g, arrays, next_token_loss)

    data = save_data(tmp_path, {"input_ids": tokens, "attention_mask": g.mask[:, 1:]})
    assert "'attention_mask' has [13, 5]" in attempt(program.path, "eval", data=data).stderr
    data = save_data(tmp_path, {"input_ids": tokens[:, 1:]})
    assert "takes [samples, 6]" in attempt(program.path, "eval", data=data).stderr


def test_short_sequences_are_padded_where_the_model_takes_a_mask(tmp_path):
    g = language_model(takes_mask=True)
    program = compile_graph(g.output(g.logits), tmp_path, loss="causal-lm")
    whole = g.expected()[g.logits]
    short = {name: array[:, :4] for name, array in g.data.items()}
    for arrays in [g.data, short, short | {"labels": short["input_ids"][::-1].copy()}]:
        check_training(program, g, arrays, lambda *x: next_token_loss(*x, takes_mask=True))

    fit = g.mask.sum(1) <= 4
    logits = program.infer(save_data(tmp_path, short))[g.logits]
    np.testing.assert_allclose(logits[fit, :4], whole[fit, :4], atol=1e-5)


CLASSES = 3


def segmenter(sides=(4, 5)):
    """Its logits are [samples, classes, height, width]."""
    g = Graph()
    x = g.batched(g.normal(SAMPLES, 2, *sides), "image")
    x = g.op("Tanh", g.op("Conv", x, g.weight(g.normal(4, 2, 3, 3) / 3, "first"), pads=[1] * 4))
    g.op("Conv", x, g.weight(g.normal(CLASSES, 4, 1, 1), "head"))
    g.nodes[-1].output[0] = "logits"
    g.classes = g.random.integers(CLASSES, size=(SAMPLES, *sides))
    g.masks = np.moveaxis(np.eye(CLASSES, dtype="f")[g.classes], -1, 1)
    # From none of a sample's labels to all of them are ignored.
    ignored = g.random.random(g.classes.shape) < np.linspace(0, 1, SAMPLES)[:, None, None]
    g.classes[ignored] = -100
    return g


def logits_of(weights, batch):
    x = torch.tanh(functional.conv2d(batch["image"], weights["first"], padding=1))
    return functional.conv2d(x, weights["head"])


def on_logits(loss):
    return lambda weights, batch: loss(logits_of(weights, batch), batch["labels"])


def test_bce_is_right_for_huge_logits_and_for_zero(tmp_path, target):
    g = segmenter().output("logits")
    g.weights["head"] *= np.array([1, 0, 200], "f")[:, None, None, None]
    program = compile_graph(g, tmp_path, loss="bce", target=target)
    arrays = g.data | {"labels": 0.9 * g.masks}
    check_training(program, g, arrays, on_logits(functional.binary_cross_entropy_with_logits))


@pytest.mark.parametrize(
    ("sides", "class_axis"), [((4, 5), None), ((CLASSES, 5), None), ((4, 5), -3)]
)
def test_classes_lie_on_the_axis_that_is_named_or_that_the_labels_lack(tmp_path, sides, class_axis):
    g = segmenter(sides).output("logits")
    arrays = g.data | {"labels": g.classes}
    flags = {"class_axis": class_axis} if class_axis else {"example": save_data(tmp_path, arrays)}
    program = compile_graph(g, tmp_path, loss="cross-entropy", **flags)
    check_training(program, g, arrays, on_logits(functional.cross_entropy))
    assert ("several axes" in program.call("info")) == (sides[0] == CLASSES)


def add_dice(g, logits, labels, axes=(1, 2, 3)):
    def total(x):
        return g.op("ReduceSum", x, list(axes), keepdims=0)

    p = g.op("Softmax", logits, axis=1)
    shared = g.op("Mul", total(g.op("Mul", p, labels)), 2.0)
    return g.op("Div", shared, g.op("Add", total(g.op("Add", p, labels)), 1.0))


def dice(logits, labels, axes=(1, 2, 3)):
    p = logits.softmax(1)
    return 1 - (2 * (p * labels).sum(axes) / ((p + labels).sum(axes) + 1)).mean()


def add_weighted_cross_entropy(g, logits, labels):
    # So small that a batch's weights add up to less than 1.
    weights = np.array([1e-3, 2e-3, 4e-3], "f")
    return g.op("SoftmaxCrossEntropyLoss", logits, labels, weights, ignore_index=-100)


OWN_LOSSES = {
    "for each sample": (lambda g, *x: g.op("Sub", 1.0, add_dice(g, *x)), dice, "masks"),
    "their mean": (
        lambda g, *x: g.op("Sub", 1.0, g.op("ReduceMean", add_dice(g, *x), keepdims=0)),
        dice,
        "masks",
    ),
    "over valid labels": (
        add_weighted_cross_entropy,
        lambda *x: functional.cross_entropy(*x, torch.tensor([1.0, 2, 4])),
        "classes",
    ),
}


def save_loss(folder, build, labels, samples="n"):
    g = Graph()
    logits = g.input(np.zeros(0, "f"), "logits", [samples, CLASSES, "height", "width"])
    dims = [samples, *labels.shape[1:-2], "height", "width"]
    onnx.save(
        g.output(build(g, logits, g.input(labels, "labels", dims))).model(), folder / "l.onnx"
    )
    return folder / "l.onnx"


@pytest.mark.parametrize("form", OWN_LOSSES)
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_loss_in_the_model_or_in_a_file_of_its_own(tmp_path, form, is_inside):
    build, reference, kind = OWN_LOSSES[form]
    g = segmenter().output("logits")
    labels, expected = getattr(g, kind), g.expected()
    if is_inside:
        g.output(build(g, "logits", g.batched(labels, "labels")))
    loss = f"output:{g.outputs[-1].name}" if is_inside else save_loss(tmp_path, build, labels)
    program, arrays = compile_graph(g, tmp_path, loss=loss), g.data | {"labels": labels}
    check_training(program, g, arrays, on_logits(reference))

    report = json.loads(program.call("eval", data=tmp_path / "data.npz"))
    whole = reference(torch.tensor(expected["logits"]), torch.tensor(labels))
    assert report["loss"] == pytest.approx(whole.item(), rel=1e-5)
    assert_close({"logits": program.infer(save_data(tmp_path, g.data))["logits"]}, expected)


def test_a_loss_that_was_exported_for_one_sample(tmp_path):
    g = segmenter().output("logits")
    loss = save_loss(tmp_path, OWN_LOSSES["their mean"][0], g.masks, samples=1)
    arrays = g.data | {"labels": g.masks}
    check_training(compile_graph(g, tmp_path, loss=loss), g, arrays, on_logits(dice))


def test_a_loss_whose_samples_affect_each_other_takes_whole_batches(tmp_path):
    g, axes = segmenter().output("logits"), (0, 1, 2, 3)
    loss = save_loss(tmp_path, lambda g, *x: g.op("Sub", 1.0, add_dice(g, *x, axes)), g.masks)
    with pytest.raises(RuntimeError, match=r"not independent at node .* of 'l.onnx'"):
        compile_graph(g, tmp_path, loss=loss)
    program = compile_graph(g, tmp_path, loss=loss, micro_batches=1)
    arrays = {"image": g.data["image"][:BATCH], "labels": g.masks[:BATCH]}
    check_training(program, g, arrays, on_logits(lambda *x: dice(*x, axes)))


def test_a_loss_that_does_not_suit_the_model_is_refused(tmp_path):
    g = segmenter().output("logits")
    model, _ = g.save(tmp_path)
    for name, dims in [("other", ["n"]), ("logits", ["n", 7, "h", "w"])]:
        loss = Graph()
        loss.output(loss.op("Abs", loss.input(np.zeros(0, "f"), name, dims)))
        onnx.save(loss.model(), tmp_path / f"{name}.onnx")
    for flags, status, phrase in [
        ({"loss": "hinge"}, 2, "not 'hinge'"),
        ({"loss": "output:cost"}, 1, "none of the model's outputs: 'logits'"),
        ({"loss": "mse", "class_axis": 1}, 2, "--class-axis needs"),
        ({"loss": "cross-entropy", "class_axis": 0}, 1, "where its samples are"),
        ({"loss": "cross-entropy", "class_axis": 4}, 1, "classes on axis 4"),
        ({"loss": tmp_path / "missing.onnx"}, 1, "missing.onnx"),
        ({"loss": tmp_path / "other.onnx"}, 1, "one of the model's outputs: 'logits'"),
        ({"loss": tmp_path / "logits.onnx"}, 1, "the model's has [samples, 3, 4, 5]"),
    ]:
        result = attempt(BIN / "gpipe-plan", model, **flags)
        assert (result.returncode, phrase in result.stderr) == (status, True), result.stderr


def test_a_plan_with_a_loss_of_its_own_file_comes_back(tmp_path):
    g = segmenter().output("logits")
    build, _, kind = next(iter(OWN_LOSSES.values()))
    loss, (model, _) = save_loss(tmp_path, build, getattr(g, kind)), g.save(tmp_path)
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    run(BIN / "gpipe-plan", model, loss=loss, stages=2, plan=first)
    run(BIN / "gpipe-plan", model, loss=loss, from_plan=first, plan=second)
    assert json.loads(second.read_text())["stages"] == json.loads(first.read_text())["stages"]


def add_total(g, x):
    return g.op("ReduceSum", g.op("Mul", x, x), keepdims=0)


def add_cross_entropy(g, logits, labels):
    return g.op("SoftmaxCrossEntropyLoss", logits, labels, ignore_index=-100)


WHOLE_BATCH_LOSSES = {
    "a sum": (
        lambda g, x, y: g.op("Mul", add_total(g, x), 1e-3),
        lambda x, y: x.square().sum() / 1000,
    ),
    "two quotients": (
        lambda g, x, y: g.op(
            "Add", add_cross_entropy(g, x, y), add_weighted_cross_entropy(g, g.op("Neg", x), y)
        ),
        lambda x, y: (
            functional.cross_entropy(x, y)
            + functional.cross_entropy(-x, y, torch.tensor([1.0, 2, 4]))
        ),
    ),
    "a quotient, a mean and a sum": (
        lambda g, x, y: g.op(
            "Sum",
            add_cross_entropy(g, x, y),
            g.op("ReduceMean", g.op("Abs", x), keepdims=0),
            g.op("Div", add_total(g, x), 2000.0),
        ),
        lambda x, y: functional.cross_entropy(x, y) + x.abs().mean() + x.square().sum() / 2000,
    ),
}


@pytest.mark.parametrize("form", WHOLE_BATCH_LOSSES)
@pytest.mark.parametrize("plan", [{}, {"replicas": 2, "micro_batches": 2, "stages": 1}])
def test_a_loss_has_its_own_value_over_the_whole_batch(tmp_path, form, plan):
    build, reference = WHOLE_BATCH_LOSSES[form]
    g = segmenter().output("logits")
    program = compile_graph(g, tmp_path, loss=save_loss(tmp_path, build, g.classes), **plan)
    check_training(program, g, g.data | {"labels": g.classes}, on_logits(reference))


@pytest.mark.parametrize(
    ("last", "loss", "reference", "kind"),
    [
        ("Softmax", "cross-entropy", functional.cross_entropy, "classes"),
        ("Sigmoid", "bce", functional.binary_cross_entropy_with_logits, "masks"),
    ],
)
def test_probabilities_are_not_squashed_twice(tmp_path, last, loss, reference, kind):
    g = segmenter()
    g.output(g.op(last, "logits", **{"axis": 1} if last == "Softmax" else {}))
    arrays = g.data | {"labels": getattr(g, kind)}
    program = compile_graph(g, tmp_path, loss=loss, example=save_data(tmp_path, arrays))
    check_training(program, g, arrays, on_logits(reference))
    assert_close(program.infer(save_data(tmp_path, g.data)), g.expected())

    other = {"loss": "bce"} if loss == "cross-entropy" else {"loss": "cross-entropy"}
    refusal = attempt(BIN / "gpipe-plan", tmp_path / "model.onnx", **other)
    assert (refusal.returncode, last.lower() in refusal.stderr.lower()) == (1, True)
