"""What autograd knows of a module, and a graph of its forward pass would not show."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import gpipe
from eager import PLAN, SAMPLES, WIDTH, Net, check_module, rows


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Spike(torch.autograd.Function):
    """Its slope is made up, from what it saved."""

    @staticmethod
    def forward(context, x, threshold):
        context.save_for_backward(x - threshold)
        return (x > threshold).float()

    @staticmethod
    def backward(context, gradient):
        (excess,) = context.saved_tensors
        slope = gradient / (1 + 3 * excess.abs()).square()
        return slope, -slope.sum(0)


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.005, 0.005)


def stopped(net, h):
    with torch.no_grad():
        target = net.teacher(h)
        h[:, 0].mul_(2)
    rounded = h + (h.round() - h).detach()
    return h * h.detach() + target + rounded + h.data.sin()


def hooked(net, h):
    h = h.tanh()
    h.register_hook(lambda gradient: 3 * gradient)
    return h.square()


def fake_quantized(net, h):
    scales, zeros = torch.linspace(0.05, 0.3, WIDTH), torch.zeros(WIDTH, dtype=torch.int32)
    by_channel = torch.fake_quantize_per_channel_affine(h, scales, zeros, 1, -8, 7)
    return torch.fake_quantize_per_tensor_affine(h, 0.1, 2, 0, 10) + by_channel


def checkpointed(net, h):
    for is_reentrant in (True, False):
        h = checkpoint(lambda x: net.inner(x).tanh(), h, use_reentrant=is_reentrant)
    return h


def rotated(net, h):
    turned = torch.view_as_complex(h.unflatten(1, (-1, 2))) * net.turns
    return torch.view_as_real(turned).flatten(1) + turned.conj().abs().repeat(1, 2)


def picked(net, h):
    return torch.cat([h[:, net.keeps], h.repeat_interleave(net.keeps.long(), 1).sin()], 1)


IDIOMS = {
    "detach and no_grad": lambda: Net(stopped, teacher=nn.Linear(WIDTH, WIDTH)),
    "gradient reversal": lambda: Net(lambda net, h: Reverse.apply(h, 0.7)),
    "a surrogate gradient": lambda: Net(
        lambda net, h: Spike.apply(h, net.threshold), threshold=nn.Parameter(torch.randn(WIDTH) / 4)
    ),
    "vmap": lambda: Net(lambda net, h: torch.vmap(lambda row: row * row.detach().sum())(h)),
    "a learnt scale": lambda: Net(
        lambda net, h: torch._fake_quantize_learnable_per_tensor_affine(h, *net.levels, -8, 7, 0.1),
        levels=nn.ParameterList([torch.tensor([0.1]), torch.tensor([0.8])]),
    ),
    "a hook": lambda: Net(hooked),
    "fake quantisation": lambda: Net(fake_quantized),
    "checkpoints": lambda: Net(checkpointed, inner=nn.Linear(WIDTH, WIDTH)),
    "log-sigmoid far out": lambda: Net(lambda net, h: functional.logsigmoid(400 * h) / 400),
    "complex numbers": lambda: Net(rotated, turns=torch.polar(torch.ones(3), torch.rand(3))),
    "a mask that is a buffer": lambda: Net(picked, keeps=torch.arange(WIDTH) % 2 == 0),
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_trains_as_in_pytorch(idiom):
    check_module(IDIOMS[idiom], stages=2, micro_batches=2)


@pytest.mark.cuda
def test_own_gradients_on_the_cuda_target():
    def between(net, h):
        return Reverse.apply(Spike.apply(h, net.threshold) + h.detach() * h, 0.5)

    check_module(
        lambda: Net(between, threshold=nn.Parameter(torch.zeros(WIDTH))),
        target="cuda-emulated",
        stages=2,
        micro_batches=2,
    )


def test_a_backward_that_is_not_linear_sees_the_whole_batch_s_gradient():
    def make():
        return Net(lambda net, h: ClipGradient.apply(h))

    check_module(make)
    with pytest.raises(gpipe.CompileError, match=r"ClipGradient|gradient\.clamp"):
        check_module(make, micro_batches=2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("by_channel", [False, True])
def test_quantisation_aware_training(by_channel):
    def make():
        kind = "fused_per_channel_wt" if by_channel else "fused_act"
        quantizer = getattr(quantization.fake_quantize, f"default_{kind}_fake_quant")()
        if not by_channel:
            return Net(lambda net, h: net.quantizer(h), quantizer=quantizer)
        net = Net(lambda net, h: h @ net.quantizer(net.first.weight), quantizer=quantizer)
        net(rows())  # It sizes its buffers.
        return net

    check_module(make)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_s_padding_row_gets_no_gradient(kind):
    def make():
        table = kind(5, WIDTH, padding_idx=2)
        nn.init.normal_(table.weight)
        return nn.Sequential(table, nn.Linear(WIDTH, WIDTH))

    check_module(make, lambda: (torch.randint(5, (SAMPLES, 4)),), micro_batches=2)


def test_attention_rows_that_are_wholly_masked_give_zeros():
    def attend(net, h, mask):
        heads = h[:, None]
        return functional.scaled_dot_product_attention(heads, heads, heads, mask[:, None])[:, 0]

    def inputs():
        mask = torch.rand(SAMPLES, 4, 4) > 0.4
        mask[::2, 1] = False
        return rows(4), mask

    check_module(lambda: Net(attend), inputs, micro_batches=2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind):
    def run(net, h, lengths):
        packed = rnn.pack_padded_sequence(h, lengths.cpu(), batch_first=True, enforce_sorted=False)
        outputs, state = net.layer(packed)
        padded, _ = rnn.pad_packed_sequence(outputs, batch_first=True, total_length=h.shape[1])
        last = state[0] if kind is nn.LSTM else state
        return padded + torch.cat([last[-1], last[-2]], 1)[:, None]

    check_module(
        lambda: Net(run, layer=kind(WIDTH, WIDTH // 2, 2, batch_first=True, bidirectional=True)),
        lambda: (rows(4), torch.randint(1, 5, (SAMPLES,))),
        micro_batches=2,
    )


def drops_attention(net, h):
    return functional.scaled_dot_product_attention(h, h, h, dropout_p=0.5 * net.training)


DROPPING = {
    "attention": lambda: Net(drops_attention),
    "multi-head attention": lambda: Net(
        lambda net, h: net.layer(h, h, h, need_weights=False)[0],
        layer=nn.MultiheadAttention(WIDTH, 2, 0.5, batch_first=True),
    ),
    "recurrent layers": lambda: Net(
        lambda net, h: net.layer(h)[0], layer=nn.GRU(WIDTH, WIDTH, 2, batch_first=True, dropout=0.5)
    ),
}


@pytest.mark.parametrize("where", DROPPING)
def test_dropout_within_a_layer_has_pytorch_s_mean_and_spread(where):
    torch.manual_seed(0)
    module, x = DROPPING[where](), 3 * rows(3)
    y = module.eval()(x).detach()  # So the loss is all from what is dropped.
    with gpipe.compile(module.train(), x, loss="mse", **PLAN | {"lr": 0}) as model:
        losses = np.array([model.step(x, y) for _ in range(300)])
        assert model.evaluate(x, y).loss < 1e-10
    with torch.no_grad():
        expected = np.array([functional.mse_loss(module(x), y) for _ in range(300)])
    assert losses.mean() == pytest.approx(expected.mean(), abs=0.35 * expected.std())
    assert losses.std() == pytest.approx(expected.std(), rel=0.3)


def classes(output):
    return torch.randint(WIDTH, (SAMPLES,)).masked_fill(torch.arange(SAMPLES) < 3, 1)


def probabilities(output):
    return torch.rand_like(output).softmax(1)


WEIGHTS = torch.linspace(0.5, 2, WIDTH)
LOSSES = {
    "smoothed": (nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.2), classes),
    "soft targets": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), probabilities),
    "summed": (nn.HuberLoss("sum", delta=0.3), None),
    "weighted bce": (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=3 - WEIGHTS), probabilities),
    "divided by the batch": (
        lambda x, y: functional.kl_div(x.log_softmax(1), y, reduction="batchmean"),
        probabilities,
    ),
    "with an assertion": (lambda x, y: functional.gaussian_nll_loss(x, y, x.exp()), None),
    "two quotients and a sum": (
        lambda x, y: (
            functional.cross_entropy(x, y, ignore_index=1)
            + functional.cross_entropy(-x, y, ignore_index=2)
            + x.square().sum() / 50
        ),
        classes,
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_its_value_over_the_whole_batch(name):
    loss, labels = LOSSES[name]
    check_module(lambda: Net(lambda net, h: h.tanh()), None, labels, loss, micro_batches=3)
