"""gpipe's own ONNX ops, in files that no module gave."""

import itertools

import numpy as np
import pytest

from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights
from graphs import Graph, assert_close


def own(g, kind, *operands, **attributes):
    return g.op(kind, *operands, domain="gpipe", **attributes)


def test_each_op_means_what_the_manual_says(tmp_path):
    g = Graph()
    x = g.batched(g.normal(8, 3), "x")
    first, second = (g.op("Mul", x, g.weight(g.normal(3), name)) for name in ("first", "second"))
    seed = own(g, "IncomingGradient", second)
    doubled = own(g, "CustomGradient", second, seed, second, g.op("Add", seed, seed))
    both = g.op("Add", own(g, "StopGradient", g.op("Neg", first), first), doubled)
    g.output(own(g, "ByMode", both, first), own(g, "Loss", g.op("ReduceSum", both, keepdims=0)))
    own(g, "Assign", g.weight(np.zeros(3, "f"), "last"), g.op("Neg", "second"))
    model, data = g.save(tmp_path)

    loss, x, weights = f"output:{g.outputs[1].name}", g.data["x"], g.weights
    options = {"loss": loss, "optimizer": "sgd", "stages": 2, "micro_batches": 2}
    program = Program.compile(model, tmp_path / "program", **options)
    assert_close(program.infer(data), {g.outputs[0].name: x * weights["first"]})
    (value,) = program.train(data, steps=1, lr=1, checkpoint=tmp_path / "saved")
    assert value == pytest.approx((x * (weights["second"] - weights["first"])).sum(), 1e-5)
    expected = {"first": weights["first"] - x.sum(0), "second": weights["second"] - 2 * x.sum(0)}
    assert_close(checkpoint_weights(tmp_path / "saved"), expected | {"last": -weights["second"]})


def test_flagged_rows_and_alignments(tmp_path):
    g = Graph()
    rows, matrix, flags = g.normal(4, 3), g.normal(3, 2), np.array([True, False, False, True])
    scores, frames = g.normal(4, 3, 5), np.array([3, 1, 2, 3])
    may_skip = g.random.random((4, 5)) < 0.5
    g.output(own(g, "MatMulWhere", g.batched(rows), g.weight(matrix), g.batched(flags)))
    sums = own(g, "SumAlignments", *map(g.batched, [scores, may_skip, frames]))
    g.output(g.op("Exp", sums))

    ends = np.zeros((4, 5), np.float32)
    for sample, count in enumerate(frames):
        for moves in itertools.product(range(3), repeat=count):
            path = np.cumsum(moves)
            if path[-1] < 5 and may_skip[sample, path[np.array(moves) == 2]].all():
                ends[sample, path[-1]] += np.exp(scores[sample, range(count), path].sum())
    model, data = g.save(tmp_path)
    expected = {g.outputs[0].name: rows @ matrix * flags[:, None], g.outputs[1].name: ends}
    assert_close(Program.compile(model, tmp_path / "program").infer(data), expected)


@pytest.mark.parametrize(
    ("kind", "operands", "phrase"),
    [
        ("Assign", ["x", "x"], "needs a stored tensor"),
        ("CustomGradient", ["x"], "a value and a seed"),
        ("CustomGradient", ["x", "x", "x", "x"], "no incoming gradient"),
        ("IncomingGradient", ["x"], "gradient"),
        ("StopGradient", [], "input"),
        ("BatchNormalization", ["x"], "input"),
    ],
)
def test_a_malformed_node_is_refused(kind, operands, phrase, tmp_path):
    g = Graph()
    g.batched(g.normal(8, 3), "x")
    g.output(g.op("Mul", own(g, kind, *operands), g.weight(g.normal(3))))
    result = attempt(BIN / "gpipe-plan", g.save(tmp_path)[0], loss="mse")
    assert (result.returncode, phrase in result.stderr) == (1, True), result.stderr
