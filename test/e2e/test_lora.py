"""LoRA against the same adapters in PyTorch, and the merged file in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from gpipe_reference import tensors
from gpipe_reference.llama import SHAPES, Shape, write_llama
from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, run
from graphs import Graph, assert_close
from planner import write_plan

SCALE, RANK, ALPHA, STEPS = "gpipe.lora_scale", 2, 3, 4
MATRICES = ["table", "columns", "rows", "left", "packed", "filter"]


def every_use():
    """Reads a matrix in each way that a model can. The table is tied to the last layer."""
    g = Graph()

    def w(name, *shape):
        return g.weight(g.normal(*shape) / 2, name)

    table = w("table", 7, 6)
    x = g.op("Gather", table, g.batched(g.random.integers(7, size=(8, 3)), "ids"))
    x = g.op("Tanh", g.op("MatMul", x, w("columns", 6, 6), name="/block.0/mix/MatMul"))
    x = g.op("Flatten", g.op("Conv", x, w("filter", 4, 3, 3)))
    x = g.op("Tanh", g.op("Gemm", x, w("rows", 5, 16), w("bias", 5), transB=1))
    x = g.op("Transpose", g.op("Gemm", w("left", 6, 5), x, transB=1))
    gate, up = g.op("Split", w("packed", 6, 12), axis=1, num_outputs=2, outputs=2)
    x = g.op("Mul", g.op("Sigmoid", g.op("MatMul", x, gate)), g.op("MatMul", x, up))
    return g.output(g.op("MatMul", x, g.weight(g.weights["table"].T.copy(), "tied")))


def every_use_in_pytorch(w, ids):
    x = functional.conv1d(torch.tanh(w["table"][ids] @ w["columns"]), w["filter"]).flatten(1)
    x = torch.tanh(functional.linear(x, w["rows"], w["bias"])) @ w["left"].T
    gate, up = (x @ w["packed"]).chunk(2, 1)
    return (gate.sigmoid() * up) @ w["table"].T


def train_in_pytorch(g, initial, labels):
    """Returns the losses of SGD, and the tensors that it trained."""
    names = ["bias", *(f"{name}.lora_{factor}" for name in MATRICES for factor in "AB")]
    trained = {name: torch.tensor(initial[name], requires_grad=True) for name in names}
    optimizer, losses = torch.optim.SGD(trained.values(), lr=0.2), []
    for _ in range(STEPS):
        weights = {"bias": trained["bias"]}
        for name in MATRICES:
            weight = torch.tensor(g.weights[name])
            change = trained[f"{name}.lora_B"] @ trained[f"{name}.lora_A"]
            weights[name] = weight + ALPHA / RANK * change.reshape(weight.shape)
        optimizer.zero_grad()
        output = every_use_in_pytorch(weights, torch.tensor(g.data["ids"]))
        loss = functional.mse_loss(output, torch.tensor(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: tensor.detach().numpy() for name, tensor in trained.items()}


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-4), ("bf16", 5e-2), ("f16", 1e-2)])
def test_adapters_train_as_in_pytorch_and_merge_on_export(precision, tolerance, target, tmp_path):
    g = every_use()
    labels, saved = g.normal(8, 7), tmp_path / "saved"
    model, data = g.save(tmp_path, labels=labels)
    lora = {"lora": "*", "lora_rank": RANK, "lora_alpha": ALPHA, "unfreeze": "bias"}
    plan = {"target": target, "precision": precision, "stages": 2, "batch": 8, "micro_batches": 2}
    program = Program.compile(model, tmp_path / "p", loss="mse", optimizer="sgd", **lora, **plan)
    assert_close(program.infer(data), g.expected(), tolerance)

    losses, expected = train_in_pytorch(g, program.initial_weights(), labels)
    options = {"lr": 0.2, "no_shuffle": True, "checkpoint": saved}
    options |= {"loss_scale": 64} if precision == "f16" else {}  # Lest a step be skipped.
    program.train(data, steps=STEPS // 2, **options)
    np.testing.assert_allclose(
        program.train(data, steps=STEPS, resume=True, **options), losses, tolerance
    )
    assert_close(checkpoint_weights(saved), expected | {SCALE: np.float32(1.5)}, tolerance)

    run(BIN / "gpipe-export", model, saved, "-o", tmp_path / "tuned.onnx")
    (merged,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, g.data)
    assert_close(program.infer(data, weights=saved), {g.outputs[0].name: merged}, tolerance)


def test_adapters_are_refused_by_a_program_that_would_ignore_them(tmp_path):
    g = every_use()
    model, data = g.save(tmp_path, labels=g.normal(8, 7))
    saved, programs = tmp_path / "saved", {}
    for name, lora in {"own": ["rows", "left"], "fewer": "rows", "plain": []}.items():
        programs[name] = Program.compile(model, tmp_path / name, loss="mse", lora=lora, stages=1)
    programs["own"].train(data, steps=1, checkpoint=saved)
    for name, message in {"fewer": "'left.lora_A'", "plain": "holds LoRA adapters"}.items():
        result = attempt(programs[name].path, "eval", data=data, weights=saved)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("options", "adapted"),
    [
        ({"lora": "*/mix/*"}, ["columns"]),
        ({"lora": "block.0.mix.weight"}, ["columns"]),
        ({"lora": ["tied", "r*"]}, ["rows", "table"]),
        ({"lora": "*l*", "freeze": ["left", "table", "packed"]}, ["columns", "filter"]),
        ({"lora": "left", "freeze": "*"}, ["left"]),
    ],
)
def test_globs_name_weights_and_nodes(options, adapted, tmp_path):
    model, _ = every_use().save(tmp_path)
    trained = write_plan(model.with_suffix(".json"), model, loss="mse", **options)[0]["trained"]
    assert sorted(trained) == [f"{name}.lora_{factor}" for name in adapted for factor in "AB"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"lora": "q_proj"}, 1, "try 'model.layers.*.self_attn.q_proj.weight', 'model.embed"),
        ({"lora": ["*q_proj*", "*norm*"]}, 1, "'*norm*' matches no weight of a GEMM"),
        ({"lora": "*q_proj*", "unfreeze": "*"}, 2, "trains in full every weight"),
        ({"lora_rank": 4}, 2, "--lora-rank requires --lora"),
        ({"lora": "*", "lora_rank": 0}, 2, "--lora-rank"),
        ({"lora": "*", "lora_alpha": "nan"}, 2, "--lora-alpha must be a positive number"),
    ],
)
def test_mistaken_flags_are_explained(options, status, message, tmp_path):
    model = write_llama(tmp_path / "llama.onnx", Shape(2, 16, 2, 2, 24, vocabulary=9, length=4))
    result = attempt(BIN / "gpipe-plan", model, loss="causal-lm", **options)
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr


def test_the_factor_at_the_input_follows_the_seed_and_the_other_is_zero(tmp_path):
    model, _ = every_use().save(tmp_path)

    def initial(**options):
        run(BIN / "gpipe-compile", model, target="cpu", emit=tmp_path / "project", **options)
        return tensors.load(next((tmp_path / "project").glob("*.weights")))

    first, again, other = initial(lora="*"), initial(lora="rows"), initial(lora="*", lora_seed=1)
    for random, zero, inputs in [
        ("rows.lora_A", "rows.lora_B", 16),
        ("columns.lora_B", "columns.lora_A", 6),
    ]:
        assert not first[zero].any()
        assert -1 <= first[random].min() * inputs**0.5 < -0.8
        assert 0.8 < first[random].max() * inputs**0.5 <= 1
        assert (first[random] != other[random]).all()
    np.testing.assert_array_equal(first["rows.lora_A"], again["rows.lora_A"])


def test_a_13b_llama_fits_four_gpus_of_24_gb_with_each_weight_once_in_16_bits(tmp_path):
    model = write_llama(tmp_path / "llama.onnx", SHAPES["13B"])
    job = {"loss": "causal-lm", "precision": "bf16", "batch": 8, "micro_batches": 8}
    adapters = {"lora": "*_proj*", "lora_rank": 16}
    plan, _ = write_plan(model.with_suffix(".json"), model, devices="4xL4", **adapters, **job)
    assert len(plan["stages"]) == 4
    assert max(stage["peak_bytes"] for stage in plan["stages"]) < 24e9
    assert len(plan["trained"]) == 40 * 7 * 2
    # Llama 2 13B has 13,015,864,320 parameters, and these adapters have 62,586,880.
    # Five first factors of each layer are joined in each micro-batch, and have no copy in 16 bits.
    weights = sum(stage["weight_bytes"] for stage in plan["stages"])
    adapters = (4 + 2) * 62_586_880 - 2 * 40 * 5 * 16 * 5120
    assert weights == pytest.approx(2 * 13_015_864_320 + adapters, rel=1e-3)
