"""More families of model than the cases cover, each against PyTorch's outputs and training."""

import numpy as np
import pytest

from gpipe_reference.tools import Program
from graphs import assert_close

SAMPLES = 4
TEXT = {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "pad_token_id": None}
SEQ2SEQ = {"vocab_size": 60, "d_model": 32, "use_cache": False}
for side in ["encoder", "decoder"]:
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 40}
TOKENS = dict.fromkeys(
    ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1
)

# A model's class, its configuration, and the shape of each input. Two axes mean tokens.
ARCHITECTURES = {
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "layer_scale_init_value": 0.5},
        {"pixel_values": (3, 32, 32)},
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
        | {"drop_path_rate": 0.0},
        {"pixel_values": (3, 32, 32)},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | TOKENS | {"num_mel_bins": 8, "max_source_positions": 10},
        {"input_features": (8, 20), "decoder_input_ids": (7,)},
    ),
    "bloom": (
        "BloomForCausalLM",
        {"vocab_size": 60, "hidden_size": 32, "n_layer": 2, "n_head": 4, "use_cache": False},
        {"input_ids": (9,)},
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        TEXT | {"head_dim": 8, "num_key_value_heads": 2, "sliding_window": 4, "use_cache": False},
        {"input_ids": (9,)},
    ),
    "deberta": (
        "DebertaV2ForTokenClassification",
        TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pad_token_id": 0},
        {"input_ids": (9,)},
    ),
}


def inputs_of(shapes):
    import torch

    return {
        name: torch.randn(SAMPLES, *shape)
        if len(shape) > 1
        else torch.randint(2, 60, (SAMPLES, *shape))
        for name, shape in shapes.items()
    }


def check(inner, shapes, folder, dynamo, **options):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, first, second=None):
            return self.inner(**dict(zip(shapes, [first, second], strict=False)))[0]

    inputs = inputs_of(shapes)
    module, path = Logits().eval(), folder / "model.onnx"
    batch = {"dynamic_shapes": [{0: "batch"}] * len(inputs), "optimize": False, "verbose": False}
    if not dynamo:
        batch = {
            "dynamic_axes": {name: {0: "batch"} for name in inputs},
            "do_constant_folding": False,
        }
    names = {"input_names": list(inputs), "output_names": ["output"]}
    torch.onnx.export(module, tuple(inputs.values()), path, dynamo=dynamo, **names, **batch)

    output = module(*inputs.values())
    labels = torch.randint(output.shape[-1], output.shape[:-1])
    np.savez(folder / "data.npz", labels=labels, **inputs)
    options |= {"loss": "cross-entropy", "optimizer": "sgd", "stages": 3, "batch": SAMPLES}
    program = Program.compile(path, folder / "program", **options)
    assert_close(program.infer(folder / "data.npz"), {"output": output.detach().numpy()})

    trained, losses = [p for p in module.parameters() if p.requires_grad], []
    for step in range(3):
        loss = torch.nn.functional.cross_entropy(
            module(*inputs.values()).flatten(end_dim=-2), labels.flatten()
        )
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        if step == 0:
            rate = 0.02 * loss.item() / sum(x.square().sum().item() for x in gradients)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.data -= rate * gradient
        losses.append(loss.item())
    np.testing.assert_allclose(program.train(folder / "data.npz", steps=3, lr=rate), losses, 2e-4)


def build(name):
    import torch
    import transformers

    kind, configuration, shapes = ARCHITECTURES[name]
    model_class = getattr(transformers, kind)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**configuration)), shapes


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_as_a_module_in_training_mode(name):
    """Compiling compares its gradients with PyTorch's, and must raise no false alarm."""
    import torch

    import gpipe

    model, shapes = build(name)
    inputs, is_half = inputs_of(shapes), name == "gemma2"
    expected = model.eval()(**inputs)[0].detach().numpy()
    model.train().to(torch.bfloat16 if is_half else torch.float32)
    options = {"loss": "cross-entropy", "target": "cpu", "stages": 2, "micro_batches": 2}
    with gpipe.compile(model, inputs, **options) as compiled:
        logits = {"logits": compiled.infer(inputs)["logits"]}
    assert_close(logits, {"logits": expected}, 3e-2 if is_half else 1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, tmp_path):
    import torch

    model, shapes = build(name)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 100  # Exporters merge equal ones.
        parameter.requires_grad_()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Embedding):
            layer.padding_idx = None  # ONNX cannot say that one row does not train.
    check(model, shapes, tmp_path, dynamo=name != "swin")  # The newer exporter fails on Swin.


def test_pretrained_dinov2(tmp_path):
    """Its table of positions is resized to the image, with cubic interpolation."""
    import torch
    import transformers

    try:
        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError as error:
        pytest.skip(f"huggingface.co does not serve the model: {error}")
    torch.manual_seed(0)
    check(model, {"pixel_values": (3, 42, 42)}, tmp_path, dynamo=False)
