"""Whatever crosses a cut arrives: masks, skips and tied weights. Constants do not cross."""

import json

import numpy as np
import onnxruntime
import pytest

from gpipe_reference.llama import Shape, write_llama
from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, run
from gpipe_reference.unet import Shape as UNetShape
from gpipe_reference.unet import UNet
from graphs import assert_close


def train(model, data, folder, **options):
    program = Program.compile(model, folder / "program", batch=8, micro_batches=4, **options)
    losses = program.train(
        data, steps=2, threads=1, checkpoint=folder / "checkpoint", overwrite=True
    )
    return losses, {k: v.tobytes() for k, v in checkpoint_weights(folder / "checkpoint").items()}


@pytest.mark.xdist_group("gpt2")
def test_a_masked_transformer_with_tied_weights_is_cut_at_every_kernel(gpt2_case, tmp_path):
    model, data = gpt2_case / "train.onnx", gpt2_case / "data.npz"
    options = {"loss": "cross-entropy"}
    refusal = attempt(
        BIN / "gpipe-plan", model, stages=10**4, batch=8, micro_batches=4, target="cpu", **options
    )
    kernels = int(refusal.stderr.split("compiles to ")[1].split()[0])
    assert kernels > 30

    expected = train(model, data, tmp_path, stages=1, **options)
    assert train(model, data, tmp_path, stages=kernels, **options) == expected


@pytest.mark.parametrize("stages", range(2, 7))
def test_unet_on_two_to_six_stages(stages, tmp_path):
    net = UNet(UNetShape(channels=4, convolutions=2, levels=2, side=16), tmp_path / "unet.onnx")
    net.write_weights()
    image = np.random.default_rng(0).standard_normal((8, 3, 16, 16), np.float32)
    np.savez(data := tmp_path / "data.npz", image=image, labels=image[:, :1])

    expected = train(net.path, data, tmp_path, loss="mse", stages=1)
    assert train(net.path, data, tmp_path, loss="mse", stages=stages) == expected
    (mask,) = onnxruntime.InferenceSession(net.path).run(None, {"image": image})
    assert_close(Program(tmp_path / "program").infer(data), {"mask": mask})


def test_a_checkpoint_of_four_stages_resumes_on_three(tmp_path):
    net = UNet(UNetShape(channels=4, convolutions=1, levels=2, side=8), tmp_path / "unet.onnx")
    net.write_weights()
    image = np.random.default_rng(0).standard_normal((8, 3, 8, 8), np.float32)
    np.savez(data := tmp_path / "data.npz", image=image, labels=image[:, :1])
    losses, weights = train(net.path, data, tmp_path, loss="mse", stages=1)

    for steps, stages, schedule in [(1, 4, "v-half"), (2, 3, "gpipe")]:
        options = {"batch": 8, "micro_batches": 4, "stages": stages, "schedule": schedule}
        program = Program.compile(net.path, tmp_path / "moved", loss="mse", **options)
        folder = tmp_path / "resumed"
        resumed = program.train(data, steps=steps, threads=1, checkpoint=folder, resume=True)
    assert resumed == losses
    assert {k: v.tobytes() for k, v in checkpoint_weights(folder).items()} == weights


def test_rotary_tables_and_the_causal_mask_are_rebuilt_not_sent(tmp_path):
    shape = Shape(layers=3, width=64, heads=2, key_heads=2, hidden=128, vocabulary=99, length=256)
    cuts = [f"/model/layers.{layer}/self_attn/*" for layer in (1, 2)]
    options = {"target": "cpu", "batch": 1, "stages": 3, "plan": tmp_path / "plan.json"}
    run(BIN / "gpipe-plan", write_llama(tmp_path / "llama.onnx", shape), cut=cuts, **options)
    sent = [stage["sent_bytes"] for stage in json.loads(options["plan"].read_text())["stages"]]
    # The residual stream, and its norm.
    assert sent == [2 * 4 * shape.length * shape.width] * 2 + [0]
