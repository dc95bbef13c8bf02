"""Generated CUDA kernels on the sizes at which they change how they spread over a grid."""

import pytest

from graphs import Graph, check_gradients, check_inference

pytestmark = pytest.mark.cuda

EMULATED = {"target": "cuda-emulated", "stages": 1}


def test_rows_of_every_length(tmp_path):
    """From a thread a row, through parts of a warp and cached rows, to the largest block."""
    g = Graph()
    for rows, length in [(7, 3), (3, 12), (16, 16), (9, 251), (5, 384), (3, 1028), (2, 8200)]:
        x = g.input(g.normal(rows, length))
        g.output(g.op("Softmax", g.op("LayerNormalization", x, g.normal(length))))
    check_inference(g, tmp_path, **EMULATED)


def test_columns_of_every_length(tmp_path):
    """From a thread a column to many blocks that meet, with columns that do not fill a block."""
    g = Graph()
    for rows, columns in [(5, 12), (40, 7), (300, 44), (3000, 4), (1500, 37), (2100, 64)]:
        x = g.input(g.normal(rows, columns))
        g.output(g.op("ReduceSum", x, [0]), g.op("ReduceMax", g.op("Neg", x), [0]))
        g.output(g.op("ReduceSum", g.op("Cast", g.op("Mul", x, 9.0), to=7), [0]))
    check_inference(g, tmp_path, **EMULATED)


def test_pads_on_and_off_the_edges_of_packs(tmp_path):
    g = Graph()
    for first, second in [(4, 8), (6, 2), (3, 9)]:
        parts = [g.input(g.normal(3, 5, size)) for size in (first, second)]
        g.output(g.op("Concat", g.op("Neg", parts[0]), parts[1], axis=2))
        g.output(g.op("Softmax", g.op("Pad", parts[1], [0, 1, first, 0, 0, 0])))
    check_inference(g, tmp_path, **EMULATED)


def test_bundled_sums_accumulate_over_micro_batches(tmp_path):
    g = Graph()
    x = g.batched(g.normal(4, 600, 8))
    for _ in range(2):
        x = g.op("LayerNormalization", g.op("Tanh", x), *(g.weight(g.normal(8)) for _ in "ab"))
    check_gradients(g.output(x), tmp_path, batch=4, micro_batches=2, **EMULATED)


def test_epilogues(tmp_path):
    g = Graph()
    x = g.input(g.normal(2, 5, 12))

    def linear():
        return g.op("Add", g.op("MatMul", x, g.weight(g.normal(12, 8))), g.weight(g.normal(8)))

    g.output(g.op("Relu", linear()), g.op("Gelu", linear(), approximate="tanh"))
    g.output(
        g.op("Gelu", linear()), g.op("Add", g.op("MatMul", x, g.normal(12, 5)), g.normal(5, 1))
    )
    check_inference(g, tmp_path, emit=tmp_path / "project", **EMULATED)

    lines = (tmp_path / "project" / "host.c").read_text().splitlines()
    gemms = [line for line in lines if "GPIPE_MATMUL" in line]
    biased = [line for line in gemms if ".bias = 1" in line]
    # A ReLU and an exact GELU stay apart, so one routine serves both their products.
    assert len(gemms) == 3
    assert sorted(".activation = 1" in line for line in biased) == [False, True]
