"""Which arguments of `forward` hold samples, and those that a step may not change."""

import pytest
import torch
from torch import nn

import gpipe
from eager import PLAN, SAMPLES, WIDTH, Net, check_module, rows, seeded
from gpipe_kit.vision_models import convnext


def test_a_shared_argument_as_long_as_the_batch_is_not_split():
    check_module(
        lambda: Net(
            lambda net, h, keys: (h @ keys.T).softmax(1) @ keys + net.mix(keys.T).T.sum(0),
            mix=nn.Linear(SAMPLES, 2),
        ),
        lambda: (rows(), rows()),
        micro_batches=2,
    )


def test_a_mask_as_long_as_the_batch_is_not_split():
    check_module(
        lambda: Net(lambda net, h, mask: (h @ h.mT + mask).softmax(-1) @ h),
        lambda: (rows(SAMPLES), torch.randn(SAMPLES, SAMPLES)),
        micro_batches=2,
    )


def test_samples_on_a_second_axis_are_found():
    check_module(
        lambda: Net(
            lambda net, h, state: net.layer(h, state)[0],
            layer=nn.GRU(WIDTH, WIDTH, 2, batch_first=True),
        ),
        lambda: (rows(3), torch.randn(2, SAMPLES, WIDTH)),
        micro_batches=2,
    )


def test_the_batch_s_size_is_that_of_the_samples_in_the_step():
    def make():
        return Net(lambda net, h: h / len(h) ** 0.5 + h.shape[0])

    model, x, y = check_module(make, micro_batches=2), rows()[:5], rows()[:5]
    module = make()
    model.copy_to(module)
    assert model.step(x, y) == pytest.approx((module(x) - y).square().mean().item(), rel=1e-5)


class Optional(nn.Linear):
    def forward(self, x, scale=1.0, mask=None):
        return super().forward(x if mask is None else x * mask) * scale


def test_a_step_refuses_arguments_that_the_module_would_have_heeded(tmp_path):
    module, x, y = seeded(lambda: Optional(WIDTH, WIDTH)), rows(), rows()
    expected = (module(x, 2.0) - y).square().mean().item()
    gpipe.compile(module, (x, 2.0), loss="mse", output=tmp_path / "m.so", **PLAN).close()
    with gpipe.load(tmp_path / "m.so") as model:
        with pytest.raises(gpipe.ArgumentError, match=r"compiled with scale=2\.0"):
            model.step(x=x, scale=3.0, labels=y)
        with pytest.raises(gpipe.ArgumentError, match=r"'mask' is an argument .* example lacked"):
            model.infer(x=x, mask=y)
        loss = model.step(x=x, scale=2.0, mask=None, labels=y, index=torch.arange(SAMPLES))
        assert loss == pytest.approx(expected, rel=1e-5)


def test_an_output_may_be_named_like_an_input():
    class Denoiser(nn.Linear):
        def forward(self, sample):
            return {"sample": super().forward(sample)}

    module, x, y = seeded(lambda: Denoiser(WIDTH, WIDTH)), rows(), rows()
    with gpipe.compile(module, x, y, loss=nn.L1Loss(), **PLAN) as model:
        assert model.step(x, y) == pytest.approx((module(x)["sample"] - y).abs().mean().item())


def test_pooling_channels_last_images_leaves_a_large_batch_free_to_split():
    """PyTorch changes the pooled tensor's strides only at some sizes of the batch."""
    module = convnext(8, [1, 1], 10)
    plan = gpipe.plan(module, torch.randn(64, 3, 16, 16), loss="cross-entropy", micro_batches=4)
    assert plan["micro_batch_size"] == 16
