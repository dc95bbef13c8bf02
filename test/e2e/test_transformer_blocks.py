"""What a transformer costs on CUDA, and that its fast paths really run."""

import json
import re

import numpy as np
import pytest

from gpipe_reference.tools import Program, configured

pytestmark = [pytest.mark.cuda, pytest.mark.xdist_group("blocks")]

LAYERS = 3


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def decoder(request, tmp_path_factory):
    """A Hugging Face model in bf16, with its data and PyTorch's loss in float32."""
    import transformers

    from gpipe_reference import models

    def make():
        if request.param == "gpt2":
            inner = models.gpt2_of_size(32, LAYERS, 2, 72)
        else:
            shape = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": LAYERS}
            heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
            config = transformers.LlamaConfig(**shape, **heads, vocab_size=72, use_cache=False)
            inner = transformers.LlamaForCausalLM(config)
        return models.text_workload(inner, length=16, masked=False)

    folder, workload = tmp_path_factory.mktemp(request.param), models.build(make)
    workload.export(folder / "model.onnx", optimize=False)
    workload.save_data(folder / "data.npz")
    options = {"target": "cuda-emulated", "loss": "cross-entropy", "precision": "bf16", "stages": 1}
    files = {"emit": folder / "project", "plan": folder / "plan.json"}
    program = Program.compile(folder / "model.onnx", folder / "program", **options, **files)
    return request.param, program, workload.loss().item()


def test_a_block_takes_at_most_40_launches_and_the_update_one(decoder):
    folder = decoder[1].path.parent
    host = (folder / "project" / "host.c").read_text()

    def launches(stage):
        body = re.search(rf"void train_{stage}_0\(.*?\n}}", host, re.DOTALL).group()
        return re.findall(r"gpipe_launch\(context, (\w+)", body)

    def period(names, landmark):
        """The most launches from one block's attention to the next one's."""
        places = [at for at, name in enumerate(names) if re.fullmatch(landmark, name)]
        assert len(places) == LAYERS
        return max(np.diff(places))

    forward, backward, update = map(launches, ["forward", "backward", "update"])
    assert (
        period(forward, r"attention_\d+(_rows\w*)?")
        + period(backward, r"attention_grad_\d+(_rows\w*)?")
        <= 40
    )
    assert len(update) == 1
    (stage,) = json.loads((folder / "plan.json").read_text())["stages"]
    assert stage["launches"] == len(forward + backward + update)
    assert ".biased = 1" not in host


@pytest.mark.parametrize("fault", ["", "no-attention-engine", "no-epilogue", "no-matmul-algorithm"])
def test_fast_paths_run_and_each_fallback_agrees(decoder, fault, monkeypatch, tmp_path):
    name, program, expected = decoder
    monkeypatch.setenv("GPIPE_EMULATOR_REPORT", str(tmp_path / "report.json"))
    monkeypatch.setenv("GPIPE_EMULATOR_FAULTS", fault)
    steps = 3
    losses = program.train(program.path.with_name("data.npz"), steps=steps, lr=0.003)
    assert losses[0] == pytest.approx(expected, rel=2e-3)
    assert losses[-1] < 0.97 * losses[0]

    counts = json.loads((tmp_path / "report.json").read_text())
    assert counts["graph-launch"] == 3 * steps
    if fault == "no-epilogue" or name == "llama":
        assert "matmul-epilogue" not in counts
    elif not fault:
        assert counts["matmul-epilogue"] >= 4 * LAYERS * steps
    if fault == "no-attention-engine":
        assert "cudnn-graph" not in counts
    elif not configured("GPIPE_CUDNN_FRONTEND_INCLUDE_DIR"):
        pytest.skip("gpipe was built without cudnn-frontend, so attention is not fused")
    else:
        assert counts["cudnn-graph"] >= 2 * LAYERS * steps
