"""The CPU's written kernels, at sizes that reach them, against PyTorch in double precision."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from gpipe_reference.tools import Program, attempt
from graphs import Graph, assert_close

FLAGS = Path("/proc/cpuinfo").read_text().split()
INSTRUCTIONS = [
    pytest.param(name, marks=pytest.mark.skipif(flag not in FLAGS, reason=f"needs {name}"))
    for name, flag in {"sse2": "sse2", "avx2": "avx2", "avx512": "avx512vl"}.items()
]


def check(g, reference, folder, method=None, **options):
    """`reference` takes the graph's weights, in order. Teams of any size must agree with it."""
    weights = [torch.tensor(array).double().requires_grad_() for array in g.weights.values()]
    output = reference(*weights)
    labels = g.normal(*output.shape)
    functional.mse_loss(output, torch.tensor(labels).double()).backward()
    model, data = g.save(folder, labels=labels)
    options |= {"loss": "mse", "optimizer": "sgd", "stages": 1}
    program = Program.compile(model, folder / "program", **options)

    def assert_near(actual, expected):
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item()
        )

    for threads in (1, 3):
        assert_near(*program.infer(data, threads=threads).values(), output.detach())
        gradients = program.gradients(data, threads=threads)
        for name, weight in zip(g.weights, weights, strict=True):
            assert_near(gradients[name], weight.grad)
    if method:
        result = attempt(program.path, "train", data=data, steps=1, verbose=True)
        assert (result.stdout + result.stderr).count(method) >= 3


@pytest.mark.parametrize("instructions", INSTRUCTIONS)
@pytest.mark.parametrize("mask", ["causal", "random", "padded", "ahead", "none"])
def test_attention_in_ragged_blocks(mask, instructions, tmp_path):
    g, length = Graph(), 211
    q, k, v = (g.weight(2 * g.normal(2, 3, length, depth)) for depth in (24, 24, 37))
    hidden = {
        "causal": np.triu(np.ones((length, length), bool), 1),
        "random": g.normal(3, length, length) > -0.5,
        "padded": np.arange(length) >= np.reshape([1, 130], (2, 1, 1, 1)),
        "ahead": np.triu(np.ones((length, length), bool), 30),
        "none": np.array(False),
    }[mask]
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2])), 0.2)
    g.output(g.op("MatMul", g.op("Softmax", g.op("Where", hidden, -np.inf, scores)), v))

    def reference(q, k, v):
        return torch.softmax((q @ k.mT * 0.2).masked_fill(torch.tensor(hidden), -np.inf), -1) @ v

    check(g, reference, tmp_path, instructions=instructions)


@pytest.mark.parametrize("instructions", INSTRUCTIONS)
@pytest.mark.parametrize(
    ("image", "outputs", "padding"),
    [
        ((2, 80, 23, 18), 144, (1, 1)),
        ((1, 16, 101, 75), 32, (2, 0)),
        ((3, 272, 9, 10), 208, (0, 1)),
    ],
)
def test_winograd(image, outputs, padding, instructions, tmp_path):
    g = Graph()
    x, w = g.weight(g.normal(*image)), g.weight(g.normal(outputs, image[1], 3, 3) / 30)
    g.output(g.op("Conv", x, w, pads=2 * padding))

    def reference(x, w):
        return functional.conv2d(x, w, padding=padding)

    check(g, reference, tmp_path, method="Winograd", instructions=instructions)


@pytest.mark.parametrize("instructions", INSTRUCTIONS[1:])
@pytest.mark.parametrize("sizes", [(401, 107, 531), (40, 700, 33), (770, 128, 64)])
def test_a_product_and_its_gradients(sizes, instructions, tmp_path, monkeypatch):
    if instructions == "avx2":  # Then all three take our own kernel, on any processor.
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    g, (rows, inputs, outputs) = Graph(), sizes
    g.output(g.op("MatMul", g.weight(g.normal(rows, inputs)), g.weight(g.normal(inputs, outputs))))
    check(g, torch.matmul, tmp_path, instructions=instructions)


@pytest.mark.parametrize("instructions", INSTRUCTIONS)
def test_max_pool_with_ties(instructions, tmp_path):
    g = Graph()
    x = g.weight(np.round(g.normal(2, 48, 13, 11)) + 0.5)
    g.output(g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    check(g, lambda x: functional.max_pool2d(x, 3, 2, 1), tmp_path, instructions=instructions)


@pytest.mark.parametrize("groups", [1, 3, 12])
def test_patches_and_a_group_norm_stay_channels_last(groups, tmp_path):
    g = Graph()
    shapes = [(2, 5, 8, 9), (12, 5, 2, 3), (12,), (12,), (12, 4, 3, 2)]
    x, down, scale, shift, up = (g.weight(g.normal(*shape) + 1) for shape in shapes)
    patches = g.op("Conv", x, down, strides=[2, 3])
    normalized = g.op("GroupNormalization", patches, scale, shift, num_groups=groups)
    g.output(g.op("ConvTranspose", normalized, up, strides=[3, 2]))

    def reference(x, down, scale, shift, up):
        normalized = functional.group_norm(
            functional.conv2d(x, down, stride=(2, 3)), groups, scale, shift
        )
        return functional.conv_transpose2d(normalized, up, stride=(3, 2))

    check(g, reference, tmp_path)


@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_a_pixel_that_is_not_finite_stays_out_of_winograds_tiles(odd, tmp_path):
    g = Graph()
    x = g.normal(2, 64, 32, 32)
    x[1, 5, 9, 18] = odd
    g.output(g.op("Conv", g.batched(x), g.weight(g.normal(64, 64, 3, 3)), pads=[1] * 4))
    model, data = g.save(tmp_path)
    program = Program.compile(model, tmp_path / "p", stages=1, batch=2)
    methods = attempt(program.path, "infer", data=data, output=tmp_path / "y.npz", verbose=True)
    assert "Winograd" in methods.stdout + methods.stderr
    assert_close(program.infer(data), g.expected())


def test_a_batch_norm_folds_into_the_filters(tmp_path):
    g = Graph()
    scale = g.normal(6)
    scale[2] = 0  # As residual blocks start; its gradient must not come from a division by it.
    arrays = g.normal(2, 5, 9, 8), g.normal(6, 5, 3, 3), g.normal(6), scale, g.normal(6)
    x, w, bias, scale, shift = map(g.weight, arrays)
    mean, variance = g.normal(6), 1 + g.normal(6) ** 2
    g.output(g.op("BatchNormalization", g.op("Conv", x, w, bias), scale, shift, mean, variance))

    def reference(x, w, bias, scale, shift):
        statistics = (torch.tensor(array).double() for array in (mean, variance))
        return functional.batch_norm(functional.conv2d(x, w, bias), *statistics, scale, shift)

    check(g, reference, tmp_path)


def test_a_layer_scale_folds_into_the_weights(tmp_path):
    g = Graph()
    x, w, bias, scale = (g.weight(g.normal(*shape)) for shape in [(2, 20, 7), (7, 5), (5,), (5,)])
    g.output(g.op("Add", g.op("Mul", scale, g.op("Sub", g.op("MatMul", x, w), bias)), bias))
    check(g, lambda x, w, bias, scale: scale * (x @ w - bias) + bias, tmp_path)


def test_openmp_settings_change_no_answer(tmp_path, monkeypatch):
    g = Graph()
    x, first, second = (g.normal(*shape) for shape in [(4, 300), (300, 400), (400, 200)])
    g.output(g.op("MatMul", g.op("MatMul", g.input(x), g.weight(first)), g.weight(second)))
    model, data = g.save(tmp_path)
    program, output = Program.compile(model, tmp_path / "program", stages=2), tmp_path / "y.npz"
    monkeypatch.setenv("OMP_THREAD_LIMIT", "2")
    monkeypatch.setenv("OMP_DYNAMIC", "true")
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    result = attempt(program.path, "infer", data=data, output=output, threads=4)
    assert result.returncode == 0
    assert "warning: OMP_PROC_BIND" in result.stderr
    with np.load(output) as outputs:
        np.testing.assert_allclose(*outputs.values(), x @ first @ second, rtol=0, atol=1e-2)


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs Valgrind, which lacks AVX-512")
def test_missing_instructions_are_named(tmp_path):
    g = Graph()
    g.output(g.op("Exp", g.input(g.normal(3, 50))))
    model, data = g.save(tmp_path)

    def infer(instructions):
        program = Program.compile(model, tmp_path / "program", instructions=instructions)
        command = ["valgrind", "--tool=none", "--quiet", program.path, "infer"]
        return attempt(*command, data=data, output=tmp_path / "output.npz")

    refusal = infer("avx512")
    assert refusal.returncode == 1
    assert "compiled for avx512 instructions, which this processor lacks" in refusal.stderr
    assert infer("sse4").returncode == 0
