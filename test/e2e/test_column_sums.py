"""Sums of columns at the sizes from which CUDA kernels make them beside their other work."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import gpipe
from eager import SAMPLES, check_module

ELEMENTS = 1 << 20
EMULATED = {"target": "cuda-emulated", "micro_batches": 1}


def count_sums(dump):
    (fused,) = dump.glob("*-nn-fuse.mlir")
    kernels = re.split(r"pipe\.kernel", fused.read_text())
    return sorted(filter(None, (kernel.count("pipe.store sums") for kernel in kernels)))


@pytest.mark.cuda
@pytest.mark.parametrize("width", [24, 203, 776, 4100])
def test_a_norm_and_the_bias_before_it_share_a_kernel(width, tmp_path):
    """From several rows a warp, through odd rows and one block a row, to several steps of that."""
    shape = SAMPLES, ELEMENTS // SAMPLES // width + 1, 2
    check_module(
        lambda: nn.Sequential(nn.Linear(2, width), nn.LayerNorm(width)),
        lambda: (torch.randn(shape),),
        # It moves every weight by far more than the tolerance, and has no curvature to diverge on.
        loss=lambda output, wanted: 1e3 * (output * wanted).mean() + 100,
        dump_ir=tmp_path,
        **EMULATED,
    )
    assert count_sums(tmp_path) == [3]


@pytest.mark.cuda
def test_a_batch_norm_sweeps_its_input_twice_in_each_pass(tmp_path):
    def make():
        return nn.Sequential(
            nn.Conv2d(1, 32, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 1, 1)
        )

    check_module(make, lambda: (torch.randn(SAMPLES, 1, 64, 64),), dump_ir=tmp_path, **EMULATED)
    assert count_sums(tmp_path) == [2, 4]


@pytest.mark.parametrize("outlier", [0, 300])
def test_a_batch_norm_keeps_its_digits_far_from_zero(outlier):
    """Its moments are taken around a guess, which the first samples must not lead astray."""
    x = torch.randn(4096, 3) + 1000
    x[0] += outlier
    labels = torch.randn_like(x)
    exact = nn.BatchNorm1d(3, momentum=1.0).double()
    module = nn.BatchNorm1d(3, momentum=1.0)
    model = gpipe.compile(module, x, labels, loss="mse", target="cpu", stages=1, lr=0.0)
    expected = functional.mse_loss(exact(x.double()), labels.double()).item()
    assert model.step(x, labels) == pytest.approx(expected, rel=1e-5)
    model.copy_to(module)
    np.testing.assert_allclose(module.running_var, exact.running_var, rtol=1e-5)


@pytest.mark.cuda
def test_sums_leave_out_the_rows_that_are_not_live(tmp_path):
    class Tagger(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Embedding(9, 256), nn.LayerNorm(256), nn.Linear(256, 3))

    def labels(output):
        wanted = torch.randint(3, output.shape[:2])
        return wanted.masked_fill(torch.rand(wanted.shape) < torch.rand(()) / 2 + 0.4, -100)

    check_module(
        Tagger,
        lambda: (torch.randint(9, (SAMPLES, 512)),),
        labels,
        loss=lambda output, wanted: functional.cross_entropy(
            output.flatten(0, 1), wanted.flatten()
        ),
        dump_ir=tmp_path,
        **EMULATED,
    )
    (bound,) = tmp_path.glob("*-pipe-bound-rows.mlir")
    assert re.search(r"pipe.kernel @\w*partial_sums\w*_rows .*cut = row", bound.read_text())
