"""Buffers that `forward` updates, and modules that differ between `train()` and `eval()`."""

import pytest
import torch
from torch import nn

import gpipe
from eager import PLAN, WIDTH, Net, check_module, rows, seeded


def averaged(net, h):
    if net.training:
        net.mean.lerp_(h.detach().mean(0), 0.3)
        net.calls += 1
        net.peak = torch.maximum(net.peak, h.detach().abs().amax())
    return (h - net.mean) / net.peak * net.calls


def through(layer):
    return lambda: Net(lambda net, h: net.layer(h), layer=layer())


STATEFUL = {
    "moving averages": lambda: Net(
        averaged, mean=torch.zeros(WIDTH), calls=torch.tensor(1), peak=torch.tensor(0.1)
    ),
    "spectral norm": through(lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))),
    "its parametrization": through(
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    ),
    "batch norm": through(lambda: nn.BatchNorm1d(WIDTH)),
    "cumulative batch norm": through(lambda: nn.BatchNorm1d(WIDTH, momentum=None)),
    "instance norm": lambda: Net(
        lambda net, h: net.layer(h.unflatten(1, (2, 3))).flatten(1),
        layer=nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
    ),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_buffers_follow_pytorch_s(name):
    check_module(STATEFUL[name], stages=2, tolerance=1e-3)


@pytest.mark.parametrize("name", ["spectral norm", "its parametrization"])
def test_an_update_from_weights_alone_happens_once_in_a_step_of_many_micro_batches(name):
    check_module(STATEFUL[name], stages=2, micro_batches=4)


def test_buffers_are_in_checkpoints(tmp_path):
    x, y = seeded(rows), rows()
    with gpipe.compile(seeded(STATEFUL["moving averages"]), x, loss="mse", **PLAN) as model:
        model.step(x, y)
        model.save(tmp_path)
        expected = [model.step(x, y) for _ in range(2)]
        model.restore(tmp_path)
        assert [model.step(x, y) for _ in range(2)] == expected
        assert model.get_weights(["calls"])["calls"] == 4


def test_inference_and_evaluation_take_the_branch_of_eval():
    def make():
        return Net(lambda net, h: net.extra(h) if net.training else h.sin(), extra=nn.Tanh())

    model, x, y = check_module(make, micro_batches=2), rows(), rows()
    module = make()
    model.copy_to(module)
    expected = nn.functional.mse_loss(module.eval()(x), y).item()
    assert model.evaluate(x, y).loss == pytest.approx(expected, rel=1e-5)


class Merges(nn.Linear):
    """As loralib's layers do, it has `eval()` add its adapter to its frozen weight."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.adapter, self.is_merged = nn.Parameter(torch.randn(WIDTH, WIDTH)), False
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += (-1 if mode else 1) * self.adapter.data
        self.is_merged, self.gain = not mode, 1 if mode else 0.5
        return super().train(mode)

    def forward(self, x):
        return self.gain * (super().forward(x) + (0 if self.is_merged else x @ self.adapter.T))


def test_a_module_s_own_eval_is_heeded_and_undone():
    check_module(lambda: Merges().train(), micro_batches=2)


def test_an_example_of_one_sample_suits_a_batch_normalisation():
    module, x, y = seeded(STATEFUL["batch norm"]), rows(), rows()
    with gpipe.compile(module, x[:1], loss="mse", batch=len(x), **PLAN) as model:
        assert model.step(x, y) == pytest.approx((module(x) - y).square().mean().item(), rel=1e-5)
