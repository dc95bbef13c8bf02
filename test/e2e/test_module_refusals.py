"""What a graph cannot hold is refused in a few lines, which name the user's own."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn

import gpipe
from eager import PLAN, WIDTH, Net, check_module, rows, seeded
from gpipe._translate import LOWERINGS


def branches(net, h):
    return h.sin() if h.sum() > 0 else h.cos()


def skips_at_random(net, h):
    return h if random.random() < 0.1 else h.tanh()


def skips_by_torch(net, h):
    return h if torch.rand(()) < 0.1 else h.tanh()


def scales_by_numpy(net, h):
    return h * np.random.beta(2, 2)


def picks(net, h):
    return h + h[h > 0].median()


def leaves_for_numpy(net, h):
    return h + torch.from_numpy(np.sin(h.detach().numpy()))


def warms_up(net, h):
    return h * min(1.0, vars(net).__setitem__("calls", net.calls + 1) or net.calls / 100)


def clamps_a_parameter(net, h):
    return h @ net.first.weight.data.clamp_(-0.1, 0.1)


def adds_noise(net, h):
    return h + torch.poisson(h.abs())


def decomposes(net, h):
    return h + torch.linalg.eigvalsh(h[:, :, None] * h[:, None])


@pytest.mark.parametrize(
    ("idiom", "cause"),
    [
        (branches, "takes a value from a tensor that changes"),
        (skips_at_random, "draws a random number in Python"),
        (skips_by_torch, "branches on a random number"),
        (scales_by_numpy, "draws a random number in Python"),
        (picks, "elements that a mask of the data has picked"),
        (leaves_for_numpy, "takes a value from a tensor that changes"),
        (warms_up, "changes its attribute 'calls'"),
        (clamps_a_parameter, "changes the parameter 'first.weight'"),
        (adds_noise, "draws random numbers"),
        (decomposes, "has no translation"),
    ],
)
def test_the_error_names_the_cause_and_the_line(idiom, cause, tmp_path):
    module = seeded(lambda: Net(idiom, calls=0))
    before = {name: x.clone() for name, x in module.state_dict().items()}
    with pytest.raises(gpipe.CompileError, match=cause) as refusal:
        gpipe.compile(module, rows(), loss="mse", output=tmp_path / "model.so", **PLAN)
    assert f"{__file__}:{inspect.getsourcelines(idiom)[1] + 1} " in str(refusal.value)
    assert len(str(refusal.value).splitlines()) <= 3
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert (module.calls, list(tmp_path.iterdir())) == (0, [])


def test_python_that_changes_nothing_is_no_reason_to_refuse():
    def looks_around(net, h):
        net.calls += 1
        net.last_norm = h.norm().item()
        assert h.isfinite().all()
        if random.random() < 0.0 or net.is_off:
            return h
        return h.tanh() + 0 * len([torch.linalg.svdvals(h)])

    check_module(lambda: Net(looks_around, calls=0, is_off=torch.tensor(False)), micro_batches=2)


def test_a_hook_that_changes_a_module_s_gradient_is_refused():
    module = Net(lambda net, h: h)
    module.last.register_full_backward_hook(lambda _, given, __: (2 * given[0],))
    with pytest.raises(gpipe.CompileError, match="backward hook"):
        gpipe.compile(module, rows(), loss="mse", **PLAN)


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


@pytest.mark.parametrize("width", [WIDTH, 1200])
def test_the_check_finds_a_wrong_translation(width, monkeypatch, tmp_path):
    """At the larger width it runs only one of the blocks."""
    monkeypatch.setitem(LOWERINGS, "tanh", LOWERINGS["sin"])
    module = seeded(lambda: nn.Sequential(*(Block(width, width) for _ in range(7))))
    with pytest.raises(gpipe.CompileError, match="'output' would differ from PyTorch's"):
        gpipe.compile(module, torch.randn(4, width), output=tmp_path / "model.so", target="cpu")
    assert not list(tmp_path.iterdir())


def test_the_check_finds_a_wrong_gradient(monkeypatch):
    monkeypatch.setattr("gpipe._capture.recorder.stop_gradient", lambda value, proxy=None: value)

    def frozen_square(net, h):
        with torch.no_grad():
            square = h * h
        return h + square

    with pytest.raises(gpipe.CompileError, match=r"gradient of 'first\..*would differ"):
        gpipe.compile(seeded(lambda: Net(frozen_square)), rows(), loss="mse", **PLAN)
