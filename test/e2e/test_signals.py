"""Ops of speech and vision models: Fourier transforms, CTC, and sampling between pixels."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from eager import SAMPLES, WIDTH, Net, check_module, rows
from graphs import Graph, check_gradients, check_inference


@pytest.mark.parametrize("length", [30, 1024])
def test_fourier_transforms(length, tmp_path):
    g = Graph()
    signal = g.op("Mul", g.batched(g.normal(2, length, 1)), g.weight(g.normal(length, 1)))
    spectrum = g.op("DFT", signal)
    g.output(g.op("DFT", g.op("Mul", spectrum, g.weight(g.normal(length, 2))), inverse=1))
    g.output(g.op("DFT", signal, onesided=1), g.op("STFT", signal, 3, g.normal(10)))
    check_gradients(g, tmp_path, stages=1, batch=2)


@pytest.mark.parametrize(
    "between",
    [
        lambda _, x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.cos()), WIDTH),
        lambda _, x: torch.fft.irfft2(torch.fft.rfft2(x.mT, norm="ortho"), (WIDTH, 5)).mT,
        lambda _, x: torch.fft.ifft2(torch.fft.fft(x) * 2j).imag,
        lambda _, x: (
            torch.stft(x.flatten(1), 10, 3, window=torch.hann_window(10), return_complex=True)
            .abs()
            .mT
        ),
    ],
)
def test_pytorchs_fourier_transforms(between):
    check_module(lambda: Net(between), lambda: (rows(5),), micro_batches=2)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions(mode, tmp_path):
    g = Graph()
    image = g.op("Mul", g.input(g.normal(2, 3, 9, 11)), g.weight(g.normal(3, 9, 11)))
    boxes = g.input(np.array([[0, 0, 20, 16], [3.3, 1, 9, 7.7], [15, 9, 25, 19]], "f"))
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2}
    g.output(g.op("RoiAlign", image, boxes, g.input(np.array([1, 0, 1])), mode=mode, **sizes))
    check_gradients(g, tmp_path, stages=1)


@pytest.mark.parametrize("length", [7, 3000])
def test_sorts_and_scans(length, target, tmp_path):
    g = Graph()
    x = g.batched(g.normal(4, 2, length).round(1))
    g.output(*g.op("TopK", x, [length - 2], outputs=2), *g.op("TopK", x, [5], outputs=2, largest=0))
    g.output(g.op("CumSum", x, 2), g.op("CumSum", x, -1, exclusive=1, reverse=1))
    check_inference(g, tmp_path, target=target, stages=1, batch=4)


FRAMES, LONGEST = 12, 5


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc(reduction, target):
    """Labels are padded with the blank. Some repeat, and some cannot fit their frames."""

    def labels(_):
        kept = torch.arange(LONGEST) < torch.randint(LONGEST + 1, (SAMPLES, 1))
        frames = torch.randint(4, FRAMES + 1, (SAMPLES, 1))
        return torch.cat([frames, torch.randint(1, 3, (SAMPLES, LONGEST)) * kept], 1)

    def loss(output, labels):
        scores, targets = output.log_softmax(-1).transpose(0, 1), labels[:, 1:]
        lengths = labels[:, 0], (targets > 0).sum(1)
        return functional.ctc_loss(
            scores, targets, *lengths, reduction=reduction, zero_infinity=True
        )

    options = {"target": target, "stages": 2, "micro_batches": 2}
    check_module(
        lambda: Net(lambda _, x: x.tanh()), lambda: (rows(FRAMES),), labels, loss, **options
    )


def test_soft_labels():
    def labels(output):
        return torch.randn_like(output).softmax(1)

    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    check_module(lambda: Net(lambda _, x: x.tanh()), None, labels, loss, micro_batches=2)
