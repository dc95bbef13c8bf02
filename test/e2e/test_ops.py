"""Each ONNX op gives ONNX Runtime's answers, and the gradients of finite differences.

A test puts many ops in one model, since most of its time goes to compiling.
"""

import re
from pathlib import Path

import numpy as np
import pytest

from gpipe_reference.tools import BIN, ROOT, Program, attempt, run
from graphs import Graph, assert_close, check_gradients, check_inference
from node_cases import NAMES, load_model
from op_families import DIFFERENTIABLE, discrete


@pytest.mark.parametrize("family", [*DIFFERENTIABLE, discrete])
def test_kernels(family, target, tmp_path):
    g = Graph()
    check_inference(g.output(*family(g, g.input)), tmp_path, target=target, stages=1)


@pytest.mark.parametrize("family", [*DIFFERENTIABLE, discrete])
def test_constant_folding(family, tmp_path):
    g = Graph()
    check_inference(g.output(*family(g, lambda array: array)), tmp_path, stages=1)


@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_gradients(family, target, tmp_path):
    g = Graph()
    results = [g.op("Reshape", result, [-1]) for result in family(g, g.weight)]
    check_gradients(g.output(g.op("Concat", *results, axis=0)), tmp_path, target=target, stages=2)


def test_old_opset_takes_attributes_and_flattens_softmax(tmp_path):
    g = Graph(opset=9)
    x = g.input(g.normal(2, 3, 4))
    g.output(
        g.op("Softmax", x),
        g.op("Clip", x, min=-0.3),
        g.op("Slice", x, starts=[1], ends=[3], axes=[2]),
        g.op("Pad", x, pads=[0, 1, 0, 0, 0, 2], value=2.0),
        g.op("Unsqueeze", g.op("ReduceSum", x, axes=[1], keepdims=0), axes=[0]),
        g.op("Hardmax", x),
        g.op("TopK", x, k=2, outputs=2)[1],
        g.op("Upsample", x, [1.0, 1.0, 2.5]),
        g.op("Upsample", x, [1.0, 2.0, 1.5], mode="linear"),
        g.op("Scatter", x, [[[2], [0]]], [[[7.0], [8.0]]], axis=2),
    )
    check_inference(g, tmp_path)


def test_rms_normalization(tmp_path):
    g = Graph(opset=23)
    result = g.op("RMSNormalization", g.weight(g.normal(3, 20)), g.weight(g.normal(20)))
    check_gradients(g.output(result), tmp_path)


def test_resize_of_opset_10_rounds_by_direction(tmp_path):
    g = Graph(opset=10)
    check_inference(g.output(g.op("Resize", g.input(g.normal(5, 7)), [1.7, 0.6])), tmp_path)


def test_group_normalization_of_opset_18_scales_groups(tmp_path):
    g = Graph(opset=18)
    operands = (g.input(g.normal(*shape)) for shape in [(2, 6, 5), (2,), (2,)])
    check_inference(g.output(g.op("GroupNormalization", *operands, num_groups=2)), tmp_path)


def test_recurrent_options(tmp_path):
    g = Graph()

    def layer(kind, gates, **attributes):
        shapes = [(5, 3, 4), (2, 3 * gates, 4), (2, 3 * gates, 3), (2, 6 * gates)]
        operands = [*(g.input(g.normal(*shape)) for shape in shapes), g.input(np.int32([5, 1, 3]))]
        both = {"direction": "bidirectional", "hidden_size": 3}
        return g.op(kind, *operands, outputs=2, **both, **attributes)

    g.output(
        *layer("GRU", 3, clip=0.8),
        *layer("LSTM", 4, input_forget=1, clip=0.8),
        *layer("GRU", 3, activations=["HardSigmoid", "Softsign", "Sigmoid", "Elu"],
               activation_alpha=[0.3, 0.7], activation_beta=[0.4]),
    )  # fmt: skip
    check_inference(g, tmp_path)


def infer(g, folder):
    model, data = g.save(folder)
    return Program.compile(model, folder / "program", stages=1).infer(data)


def test_composed_functions_keep_their_relative_accuracy(tmp_path):
    sizes = np.concatenate(
        [np.logspace(-30, 30, 241), np.linspace(0, 3, 301), [0.9999, 1.0001, 89]]
    )
    x = np.float32([*sizes, *-sizes, np.inf, -np.inf, np.nan])
    g = Graph()
    with np.errstate(all="ignore"):
        expected = {
            g.op(op, g.input(x)): getattr(np, op.lower().replace("a", "arc", op[0] == "A"))(x)
            for op in ["Atan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]
        }
    dividends = 1000 * g.normal(500)
    remainder = g.op("Mod", g.input(dividends), 0.1, fmod=1)
    actual = infer(g.output(*expected, remainder), tmp_path)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=2e-6, err_msg=name)
    np.testing.assert_array_equal(actual[remainder], np.fmod(dividends, np.float32(0.1)))


def test_pads_wider_than_their_axis(tmp_path):
    g = Graph()
    x = g.normal(1, 3)
    expected = {
        g.op("Pad", g.input(x), [2, 7, 1, 8], mode=mode): np.pad(x, [(2, 1), (7, 8)], mode)
        for mode in ["reflect", "wrap"]
    }
    assert_close(infer(g.output(*expected), tmp_path), expected, tolerance=0)


def test_empty_tensors(tmp_path):
    g = Graph()
    x, empty = g.input(g.normal(2, 3)), g.input(g.normal(2, 0))
    g.output(
        g.op("Concat", x, empty, axis=1),
        g.op("Softmax", empty),
        g.op("ReduceProd", empty, [1]),
        g.op("MatMul", empty, g.op("Transpose", empty)),
        g.op("TopK", x, [0], outputs=2)[0],
        g.op("Gather", x, np.zeros(0, np.int64), axis=1),
        g.op("ScatterElements", x, np.zeros((2, 0), np.int64), empty, axis=1),
    )
    check_inference(g, tmp_path)


def test_samples_stay_independent(tmp_path):
    g = Graph()
    x, image = g.batched(g.normal(4, 6)), g.batched(g.normal(4, 2, 4, 4))
    best, where = g.op("TopK", x, [2], outputs=2)
    steps = g.op("Transpose", g.op("Reshape", x, [0, 3, 2]), perm=[1, 0, 2])
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    g.output(
        g.op("ScatterElements", x, where, g.op("Neg", best), axis=1),
        g.op("ScatterElements", x, where, best, axis=1, reduction="mul"),
        g.op("Einsum", image, image, equation="bcij,bdjj->dbi"),
        *g.op("LSTM", steps, g.normal(1, 8, 2), g.normal(1, 8, 2), hidden_size=2, outputs=3),
        g.op("GridSample", image, g.batched(g.normal(4, 3, 3, 2))),
        g.op("MaxUnpool", *g.op("MaxPool", image, outputs=2, **window), **window),
        g.op("LRN", image, size=3),
        g.op("Det", image),
    )
    check_inference(g, tmp_path, batch=4, micro_batches=2, stages=1)


def test_a_scatter_across_samples_mixes_them(tmp_path):
    g = Graph()
    groups = g.batched(np.array([[0], [5], [5], [2]]))
    totals = g.op("ScatterND", g.normal(6, 2), groups, g.batched(g.normal(4, 2)), reduction="add")
    model, _ = g.output(g.op("GatherND", totals, groups)).save(tmp_path)
    result = attempt(BIN / "gpipe-compile", model, "-o", tmp_path / "program", micro_batches=2)
    assert "not independent at node 'ScatterND" in result.stderr


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.op("Einsum", x, equation="i.j"), "malformed"),
        (lambda g, x: g.op("Einsum", x, equation="i->ii"), "repeats a letter"),
        (
            lambda g, x: g.op("ScatterElements", x, g.op("Cast", x, to=7), x, reduction="max"),
            "pairs",
        ),
        (
            lambda g, x: g.op(
                "Resize", x, "", [1 / 7], coordinate_transformation_mode="align_corners"
            ),
            "give sizes",
        ),
    ],
)
def test_forms_beyond_the_limits_are_refused(build, message, tmp_path):
    g = Graph()
    model, _ = g.output(build(g, g.input(g.normal(9000)))).save(tmp_path)
    result = attempt(BIN / "gpipe-translate", "--import-onnx", model)
    assert result.returncode == 1
    assert message in result.stderr


def test_the_manual_lists_the_ops_that_import():
    table = run(BIN / "gpipe-translate", "--list-onnx-ops")
    assert (ROOT / "docs/reference/onnx-ops.md").read_text().endswith(table)


def test_each_op_that_imports_is_named_by_a_test_or_has_a_node_test():
    """Only `--all-node-tests` runs every node test."""

    def quoted_in(name):
        return set(re.findall(r'"([A-Z]\w+)"', Path(__file__).with_name(name).read_text()))

    g = Graph()
    for family in [*DIFFERENTIABLE, discrete]:
        list(family(g, g.input))
    named = {node.op_type for node in g.nodes}
    named |= {node.op_type for name in NAMES for node in load_model(name).graph.node}
    contributed = quoted_in("test_language_models.py") | quoted_in("test_quantized_files.py")
    contributed |= quoted_in("test_experts.py") | quoted_in("test_random_ops.py")
    named |= quoted_in("test_graph_structure.py") | contributed
    named |= {f"com.microsoft.{name}" for name in contributed}
    named |= {f"gpipe.{name}" for name in quoted_in("test_gpipe_domain.py")}
    table = run(BIN / "gpipe-translate", "--list-onnx-ops")
    assert {row.split()[1] for row in table.splitlines()[2:]} - named == set()
