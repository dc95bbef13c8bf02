"""The Python package trains a PyTorch module as PyTorch does, and gives the weights back."""

import copy
import functools

import onnx
import pytest
import torch

import gpipe
from helpers import blocks_of

pytestmark = pytest.mark.xdist_group("modules")
RATE = 0.05


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_training(module, model, step, loss_of):
    """Three steps of SGD give PyTorch's losses, and then its state."""
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    for _ in range(3):
        optimizer.zero_grad()
        loss = loss_of(reference)
        loss.backward()
        optimizer.step()
        assert step() == pytest.approx(loss.item(), rel=1e-4)
    model.copy_to(module)
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def compile_for_sgd(*arguments, **options):
    return gpipe.compile(*arguments, target="cpu", stages=2, optimizer="sgd", lr=RATE, **options)


def test_batch_normalisation_buffers_and_frozen_parameters():
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.randn(3, 1, 1))
            self.temperature = nn.Parameter(torch.tensor(2.0))
            self.body = nn.Sequential(
                *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
                *(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 5)),
            )

        def forward(self, image):
            return self.body(image - self.mean) / self.temperature

    module, x, y = Net(), torch.randn(8, 3, 6, 6), torch.randint(5, (8,))
    module.body[1].requires_grad_(False)
    before = copy.deepcopy(module.state_dict())
    model = compile_for_sgd(module, x, loss="cross-entropy", freeze="body.0.weight")
    module.body[0].weight.requires_grad_(False)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(each.training for each in module.modules())

    criterion = nn.CrossEntropyLoss()
    check_training(module, model, lambda: model.step(x, y), lambda net: criterion(net(x), y))
    torch.testing.assert_close(torch.from_numpy(model.infer(x)["output"]), module.eval()(x))


def test_a_hugging_face_model_with_tied_weights():
    from gpipe_reference.models import gpt2_of_size

    module = gpt2_of_size(width=16, layers=1, heads=2, vocabulary=50).eval()
    module.transformer.wpe.requires_grad_(False)
    mask = (torch.arange(10) < torch.tensor([[10], [4], [7], [9]])).long()
    batch = {"attention_mask": mask, "input_ids": torch.randint(50, (4, 10))}
    batch["labels"] = batch["input_ids"].masked_fill(mask == 0, -100)
    model = compile_for_sgd(module, batch, loss="causal-lm", micro_batches=2)
    assert list(model.outputs) == ["logits"]
    check_training(module, model, lambda: model.step(**batch), lambda net: net(**batch).loss)
    assert module.lm_head.weight is module.transformer.wte.weight


class BiasedAttention(torch.nn.Module):
    """As in Swin: PyTorch's choice of kernel depends on whether the bias needs a gradient."""

    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)
        self.bias = torch.nn.Parameter(torch.randn(1, 2, 5, 5))

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (2, 4)).transpose(1, 2)
        bias = self.bias.tanh()
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, bias)
        return mixed.transpose(1, 2).contiguous().view(-1, len(bias[0, 0]), 8)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.GRU(8, 8, batch_first=True)
        self.scale = torch.nn.Parameter(torch.tensor(0.7))
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x):
        return self.layer(x + self.shift)[0] * (2 * self.scale)


class PoolsChannelsLast(torch.nn.Module):
    """PyTorch spells this pooling's strides as a Loop."""

    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(4, 8)

    def forward(self, x):
        image = self.project(x.unflatten(-1, (2, 4))).permute(0, 3, 1, 2)
        return x * torch.nn.functional.adaptive_avg_pool2d(image, 1).flatten(1)[:, None]


@pytest.mark.parametrize("make", [BiasedAttention, Recurrent, PoolsChannelsLast])
def test_modules_on_which_pytorch_s_exporter_fails(make):
    module, x, y = make().eval(), torch.randn(4, 5, 8), torch.randn(4, 5, 8)
    model = compile_for_sgd(module, x, loss="mse", micro_batches=2)
    check_training(
        module, model, lambda: model.step(x, y), lambda net: (net(x) - y).square().mean()
    )


def test_a_function_as_the_loss_and_an_example_of_one_sample():
    module = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    x, y = torch.randn(6, 6), torch.randn(6, 2)

    def criterion(output, labels):
        return ((output - labels) ** 2).log1p().mean()

    model = compile_for_sgd(module, x[:1], y[:1], loss=criterion, batch=6, micro_batches=3)
    check_training(module, model, lambda: model.step(x, y), lambda net: criterion(net(x), y))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_weights_that_an_exporter_renamed_transposed_or_folded(tmp_path):
    nn, path = torch.nn, tmp_path / "model.onnx"
    export = functools.partial(torch.onnx.export, f=path, input_names=["x"], dynamo=False)
    module = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2)).eval()
    x, y = torch.randn(4, 3, 6), torch.randn(4, 3, 2)
    export(nn.Sequential(module).eval(), (x,))
    model = compile_for_sgd(path, loss="mse")
    assert sum(name.startswith("onnx::MatMul") for name in model.weights) == 2
    for _ in range(2):  # The second time, the module's values are no longer the file's.
        check_training(module, model, lambda: model.step(x, y), lambda n: nn.MSELoss()(n(x), y))

    module = nn.Sequential(nn.Conv1d(3, 3, 5), nn.BatchNorm1d(3)).eval()
    export(module, (x,))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(gpipe.ArgumentError, match="optimize=False"):
        gpipe.compile(path, loss="mse", target="cpu", stages=1).copy_to(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class Repeats(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 6)

    def forward(self, x):
        for _ in range(x.size(1)):
            x = x + self.layer(x).tanh()
        return x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_weights_that_a_loop_reads_train(tmp_path):
    module, x, y = Repeats(), torch.randn(4, 6), torch.randn(4, 6)
    path = tmp_path / "model.onnx"
    torch.onnx.export(torch.jit.script(module), (x,), path, dynamo=False)
    assert "Loop" in [node.op_type for node in onnx.load(path).graph.node]
    model = compile_for_sgd(path, loss="mse", micro_batches=2)
    check_training(module, model, lambda: model.step(x, y), lambda n: (n(x) - y).square().mean())


@pytest.mark.parametrize("is_in_example", [True, False])
def test_a_module_that_computes_its_own_loss(is_in_example):
    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return (super().forward(x).tanh() - labels).square().mean(1)

    module, x, y = Net(5, 3), torch.randn(8, 5), torch.randn(8, 3)
    model = compile_for_sgd(module, *([(x, y)] if is_in_example else [x, y]), loss="output:output")
    check_training(module, model, lambda: model.step(x, y), lambda net: net(x, y).mean())


def test_an_argument_with_the_name_of_a_weight_is_an_error():
    class Net(torch.nn.Linear):
        def forward(self, x, bias):
            return super().forward(x) * bias

    with pytest.raises(gpipe.CompileError, match="'bias' names an argument"):
        gpipe.compile(Net(5, 3), (torch.randn(8, 5), torch.randn(8, 3)))


def test_a_module_that_fails_on_its_example_is_an_error():
    with pytest.raises(gpipe.CompileError, match="Linear fails on the example"):
        gpipe.compile(torch.nn.Linear(3, 3), torch.randn(4, 5))
    with pytest.raises(gpipe.ArgumentError, match="needs an example"):
        gpipe.compile(torch.nn.Linear(3, 3))


def test_the_manual_s_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec("\n".join(blocks_of("python.md", "python")), scope)
    assert any(name.endswith(".lora_A") for name in scope["model"].trained_weights)


def test_the_check_leaves_alone_the_file_that_is_being_compiled(tmp_path):
    """With so many words, the check takes fewer, and so has tensors of its own to store."""
    from gpipe import _call, _export
    from gpipe_reference import uneven

    module = uneven.MODELS["llama"](vocab_size=32768, hidden_size=256)
    call = _call.Call.of(module, uneven.tokens([9, 3], 9), None, "causal-lm")
    data, seen = tmp_path / "model.onnx.data", []
    _export.export(
        call, "causal-lm", None, tmp_path / "model.onnx", lambda _: seen.append(data.stat())
    )
    assert (data.stat().st_mtime_ns, data.stat().st_size) == (seen[0].st_mtime_ns, seen[0].st_size)
    assert (tmp_path / "model.onnx.check.data").stat().st_size > 0
