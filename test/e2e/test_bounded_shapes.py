"""Sizes and branches that depend on the data, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from onnx import helper

import gpipe
from gpipe_reference.tools import BIN, Program, attempt
from graphs import Graph, assert_close, check_gradients


def picked_rows(g):
    """The rows of `x` whose first element is positive. There is no batch."""
    x = g.op("Add", g.input(g.normal(12, 5), "x"), g.input(np.zeros(5, "f"), "shift"))
    return g.op("Compress", x, g.op("Greater", g.op("Gather", x, 0, axis=1), 0.0), axis=0)


def moved(g, rows):
    yield g.op("Concat", rows, "x", rows, axis=0)
    yield g.op("Reshape", g.op("Transpose", rows), [-1])
    yield g.op("Slice", rows, [1], [-1], [0], [2])
    yield g.op("Slice", rows, [-1], [-99], [0], [-1])
    yield g.op("Pad", rows, [1, 0, 2, 0], 7.0)
    yield g.op("Expand", g.op("Unsqueeze", rows, [0]), [2, 1, 1])
    count = g.op("Gather", g.op("Shape", rows), 0)
    yield g.op("Range", 0, count, 2)
    yield g.op("Gather", "x", g.op("Range", 0, count, 1))
    yield g.op("ConstantOfShape", g.op("Shape", rows))


def computed(g, rows):
    yield g.op("Exp", g.op("Gemm", rows, g.weight(g.normal(5, 3)), g.weight(g.normal(3))))
    yield g.op("MatMul", g.op("Transpose", g.op("Cos", rows)), g.op("Exp", rows))
    yield g.op("ReduceSum", g.op("Cos", rows), [0])
    yield g.op("ReduceMax", g.op("Neg", g.op("Exp", rows)), [0])
    yield g.op("Softmax", rows, axis=0)
    yield g.op("CumSum", g.op("Cos", rows), 0)
    yield from g.op("Unique", g.op("Round", rows), outputs=4)
    yield g.op("NonZero", g.op("Relu", rows))


def slid(g, rows):
    signal = g.op("Unsqueeze", g.op("Transpose", g.op("Cos", rows)), [0])
    filters, bias = g.weight(g.normal(5, 5, 3)), g.weight(g.normal(5))
    yield g.op("Conv", g.op("Conv", signal, filters, bias, pads=[2, 1]), filters, strides=[2])
    yield g.op("ConvTranspose", signal, filters, bias, strides=[2], pads=[1, 0])
    yield from g.op("TopK", g.op("Neg", g.op("Exp", rows)), [2], axis=0, outputs=2)
    yield g.op("ArgMax", g.op("Neg", g.op("Exp", rows)), axis=0)
    yield g.op("ReduceLogSumExp", rows, [0])
    yield g.op("Gather", rows, [-1, 0])
    boxes = g.op("Unsqueeze", g.op("Slice", rows, [1], [5], [1]), [0])
    yield g.op("NonMaxSuppression", boxes, g.op("Slice", signal, [0], [2], [1]), [4], [0.05])


@pytest.mark.parametrize("family", [moved, computed, slid])
def test_ops_on_a_bounded_axis(family, target, tmp_path):
    g = Graph()
    g.output(*family(g, picked_rows(g)))
    program = Program.compile(g.save(tmp_path)[0], tmp_path / "program", target=target, stages=2)
    for shift in [0, 9, -0.3]:
        g.data["shift"][0] = shift
        assert_close(program.infer(g.save(tmp_path)[1]), g.expected())


@pytest.mark.parametrize(
    "kind, operands",
    [("Resize", ["", "", [12, 5]]), ("Tile", [[2, 1]])],
)
def test_other_ops_along_that_axis_are_refused(kind, operands, tmp_path):
    """At the bound, the first would change nothing."""
    g = Graph()
    g.output(g.op(kind, picked_rows(g), *operands))
    refusal = attempt(BIN / "gpipe-plan", g.save(tmp_path)[0]).stderr
    assert kind in refusal
    assert "depends on the data" in refusal


def test_flat_indices_through_that_axis_are_refused(tmp_path):
    g = Graph()
    g.output(
        g.op("MaxPool", g.op("Expand", picked_rows(g), [2, 1, 1]), kernel_shape=[2], outputs=2)[1]
    )
    assert "depends on the data" in attempt(BIN / "gpipe-plan", g.save(tmp_path)[0]).stderr


def test_nothing_is_picked(tmp_path):
    g = Graph()
    rows = picked_rows(g)
    g.output(g.op("Exp", rows), g.op("ReduceSum", g.op("Cos", rows), [0]))
    g.data["shift"][0] = -9
    with gpipe.compile(g.save(tmp_path)[0], g.data, stages=1) as model:
        assert_close(model.infer(g.data), g.expected())


def test_gradients_pass_through_a_selection(tmp_path):
    g = Graph()
    x = g.batched(g.normal(8, 4))
    hidden = g.op("MatMul", x, g.weight(g.normal(4, 4)))
    rows = g.op("Compress", hidden, g.op("Greater", g.op("Gather", x, 0, axis=1), 0.0), axis=0)
    g.output(g.op("Mul", x, g.op("ReduceMean", g.op("Log", g.op("Abs", rows)), [0])))
    check_gradients(g, tmp_path, stages=1, batch=8)


def test_the_users_bound(tmp_path):
    g = Graph()
    length = g.op("ReduceSum", g.input(np.array([[2, 3]]), "parts"), keepdims=0)
    g.output(g.op("Unsqueeze", g.op("Range", 0, length, 1, name="/ramp"), [0]))
    model, data = g.save(tmp_path)
    assert "--bound" in attempt(BIN / "gpipe-plan", model).stderr
    assert "'/other'" in attempt(BIN / "gpipe-plan", model, "--bound", 9, bound="/other=9").stderr
    with gpipe.compile(model, g.data, stages=1, bound={"/ramp": 9}) as compiled:
        assert_close(compiled.infer(g.data), g.expected())
        with pytest.raises(gpipe.Error, match="/ramp.*bound"):
            compiled.infer({"parts": np.array([[5, 5]])})

    np.savez(data, parts=[[2, 3], [0, 1], [4, 5]])
    for batch in [1, 2]:
        program = Program.compile(model, tmp_path / "program", stages=1, bound=9, batch=batch)
        outputs, name = program.infer(data), g.outputs[0].name
        assert outputs[f"{name}.shape"].tolist() == [[1, 5], [1, 1], [1, 9]]
        np.testing.assert_array_equal(
            outputs[name], np.arange(9) * (np.arange(9) < [[5], [1], [9]])
        )


def test_an_output_that_joins_samples_takes_one_step(tmp_path):
    g = Graph()
    x = g.batched(g.normal(8, 3), "x")
    g.output(g.op("Compress", x, g.op("Greater", g.op("Gather", x, 0, axis=1), 0.0), axis=0))
    model, data = g.save(tmp_path)
    program = Program.compile(model, tmp_path / "program", stages=1, batch=8)
    assert_close(program.infer(data), g.expected())
    np.savez(data, x=g.normal(16, 3))
    result = attempt(program.path, "infer", data=data, output=tmp_path / "both.npz")
    assert result.returncode == 1
    assert g.outputs[0].name in result.stderr


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_on_the_data(sign, tmp_path):
    """The branch that is not taken gives NaN, which must reach no gradient."""
    g = Graph()
    x = g.input(sign * np.abs(g.normal(1, 4)))
    hidden = g.op("Mul", x, g.weight(np.abs(g.normal(4)) + 0.5))

    def branch(*kinds):
        names = [hidden, *(f"{'_'.join(kinds)}{n}" for n in range(len(kinds)))]
        nodes = [
            helper.make_node(k, [a], [b]) for k, a, b in zip(kinds, names, names[1:], strict=False)
        ]
        return helper.make_graph(nodes, names[-1], [], [onnx.ValueInfoProto(name=names[-1])])

    is_positive = g.op("Greater", g.op("ReduceSum", x, keepdims=0), 0.0)
    g.output(g.op("If", is_positive, then_branch=branch("Log"), else_branch=branch("Neg", "Sqrt")))
    check_gradients(g, tmp_path, stages=1)


@pytest.mark.filterwarnings("ignore")
def test_a_detector_with_its_post_processing(tmp_path):
    torch.manual_seed(0)
    detector = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, rpn_post_nms_top_n_test=40, box_score_thresh=0.34
    )
    images, path = torch.rand(2, 1, 3, 128, 160), tmp_path / "detector.onnx"
    # With fresh statistics the features would die out, and all scores tie.
    torch.optim.swa_utils.update_bn([torch.rand(4, 3, 320, 400) * 4 - 2], detector.backbone)
    names = {"input_names": ["image"], "output_names": ["boxes", "labels", "scores"]}
    torch.onnx.export(detector.eval(), (images[0],), path, dynamo=False, opset_version=17, **names)
    session = onnxruntime.InferenceSession(path)
    with gpipe.compile(path, {"image": images[0]}, stages=2) as model:
        for image in images.numpy():
            expected = dict(
                zip(names["output_names"], session.run(None, {"image": image}), strict=True)
            )
            assert 1 < len(expected["scores"]) < 80
            assert_close(model.infer({"image": image}), expected)
