"""Real architectures infer and train as PyTorch does, on every plan and target."""

import json

import numpy as np
import pytest

from gpipe_reference.cases import read_facts
from gpipe_reference.tools import BIN, Program, checkpoint_weights, run
from graphs import assert_close, assert_gradients_match


def compile_for_training(case, path, **options):
    facts = read_facts(case)
    options = {"loss": facts["loss"], "batch": facts["batch"], "optimizer": "sgd", **options}
    return Program.compile(case / "train.onnx", path, **options), facts


@pytest.mark.parametrize(
    ("target", "stages"),
    [*(("cpu", stages) for stages in range(1, 5)), ("cuda-emulated", 1), ("cuda-emulated", 4)],
)
def test_matches_pytorch(case, target, stages, tmp_path, monkeypatch):
    data, expected = case / "data.npz", dict(np.load(case / "expected.npz"))
    program, facts = compile_for_training(case, tmp_path / "train", target=target, stages=stages)

    assert_close(program.infer(data), expected)
    losses = program.train(data, steps=4, lr=facts["lr"])
    np.testing.assert_allclose(losses, facts["losses"], rtol=2e-4)
    for order in ["1", "2"] if target == "cuda-emulated" else []:
        monkeypatch.setenv("GPIPE_EMULATOR_SEED", order)
        assert program.train(data, steps=2, lr=facts["lr"]) == losses[:2]
    assert_gradients_match(program.gradients(data), dict(np.load(case / "gradients.npz")))

    if (case / "model.onnx").exists():
        folded = Program.compile(
            case / "model.onnx", tmp_path / "infer", target=target, stages=stages
        )
        assert_close(folded.infer(data), expected)


def test_every_plan_gives_the_same_bits(case, tmp_path):
    results = []
    for stages, schedule in [(1, "1f1b"), (3, "gpipe"), (7, "1f1b")]:
        folder = tmp_path / f"checkpoint{stages}"
        program, _ = compile_for_training(
            case,
            tmp_path / "train",
            stages=stages,
            schedule=schedule,
            micro_batches=3,
            optimizer="adamw",
        )
        losses = program.train(case / "data.npz", steps=3, threads=1, checkpoint=folder)
        weights = {name: array.tobytes() for name, array in checkpoint_weights(folder).items()}
        results.append((losses, weights))
    assert results[0] == results[1] == results[2]


def test_plan_is_balanced_and_names_each_node_once(case, tmp_path):
    loss = read_facts(case)["loss"]
    run(
        BIN / "gpipe-plan",
        case / "train.onnx",
        loss=loss,
        stages=2,
        target="cpu",
        plan=tmp_path / "plan",
    )
    plan = json.loads((tmp_path / "plan").read_text())

    loads = [stage["forward_us"] + stage["backward_us"] for stage in plan["stages"]]
    assert plan["version"] == 1
    assert len(loads) == 2
    assert plan["lower_bound_us"] <= plan["bottleneck_us"]
    # The bound is of compute alone, and the bottleneck also has transfers.
    assert max(loads) <= 1.3 * plan["lower_bound_us"]
    assert plan["step_us"] >= plan["micro_batches"] * max(loads)
    nodes = [node for stage in plan["stages"] for node in stage["nodes"]]
    assert len(nodes) == len(set(nodes)) > 0
