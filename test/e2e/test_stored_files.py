"""What a release stored still opens, and a run goes on from it with that release's losses."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import gpipe
from gpipe_reference.tools import BIN, Program, run
from stored_files import FILES, MODULES, PLAN, RATE, STEPS

RELEASE = Path(__file__).parent / "data" / "43a7467"


@pytest.fixture
def stored(name, tmp_path):
    return Path(shutil.copytree(RELEASE / name, tmp_path / name))


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", MODULES)
def test_a_module_s_plan_weights_and_checkpoint(name, stored):
    make, batch, options = MODULES[name]
    options = options | {"target": "cpu", "from_plan": stored / "plan.json", "lr": RATE}
    with gpipe.compile(make(), batch()[0], output=stored / "model.so", **options) as model:
        first = model.evaluate(*batch()).loss
        model.restore(stored / "saved")
        assert model.steps_taken == STEPS
        losses = [model.step(*batch()) for _ in range(STEPS)]
        assert len(model.plan["stages"]) == PLAN["stages"]
    np.testing.assert_allclose(losses, read(stored / "losses.json"), 1e-4)
    with gpipe.load(stored / "model.so", weights=stored / "program.weights") as model:
        assert model.evaluate(*batch()).loss == first


@pytest.mark.parametrize("name", FILES)
def test_a_file_s_plan_weights_checkpoint_and_profile(name, stored):
    model, data, saved = stored / "model.onnx", stored / "data.npz", stored / "saved"
    options = FILES[name][1] | {"loss": "mse"}
    program = Program.compile(model, stored / "new", from_plan=stored / "plan.json", **options)
    np.testing.assert_equal(
        program.infer(data, weights=stored / "program.weights"), program.infer(data)
    )

    run(BIN / "gpipe-export", model, saved, "-o", stored / "tuned.onnx")
    session = onnxruntime.InferenceSession(stored / "tuned.onnx")
    (output,), arrays = session.run(None, {"x": np.load(data)["x"]}), np.load(data)
    expected = read(stored / "losses.json")
    assert np.square(output - arrays["labels"]).mean() == pytest.approx(expected[0], 1e-5)

    losses = program.train(data, steps=2 * STEPS, lr=RATE, checkpoint=saved, resume=True)
    # Weights that were merged then train apart.
    same = 1 if name.startswith("merged") else STEPS
    assert len(losses) == STEPS
    np.testing.assert_allclose(losses[:same], expected[:same], 1e-5)

    measured = {"profile": stored / "profile.json", "devices": RELEASE / "host.json"}
    assert "The profile measured" in run(BIN / "gpipe-plan", model, **options | measured)
