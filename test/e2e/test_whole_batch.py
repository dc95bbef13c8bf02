"""A model that uses its batch's size or a sample's position gives one answer under every plan."""

import onnx
import pytest

from gpipe_reference.tools import BIN, Program, attempt
from graphs import Graph, assert_close, check_gradients

SAMPLES = 8


def size_of(g, x):
    return g.op("Gather", g.op("Shape", x), 0)


def positions(g, x):
    return g.op("Range", 0, size_of(g, x), 1)


def as_float(g, x):
    return g.op("Cast", x, to=onnx.TensorProto.FLOAT)


def model_with(use):
    g = Graph()
    x = g.op("MatMul", g.batched(g.normal(SAMPLES, 4), "x"), g.weight(g.normal(4, 4)))
    return g.output(g.op("Tanh", use(g, x)))


@pytest.mark.parametrize("plan", [{"micro_batches": 4}, {"replicas": 2, "micro_batches": 2}])
def test_the_size_is_the_whole_batch_s(plan, tmp_path):
    g = model_with(lambda g, x: g.op("Div", x, g.op("Sqrt", as_float(g, size_of(g, x)))))
    check_gradients(g, tmp_path, batch=SAMPLES, **plan)

    g.data["x"] = g.data["x"][:5]
    assert_close(Program(tmp_path / "program").infer(g.save(tmp_path)[1]), g.expected())


def test_a_table_that_is_repeated_for_each_sample_does_not_depend_on_their_number(tmp_path):
    def add_table(g, x):
        shape = g.op("Concat", [3], g.op("Shape", x), axis=0)
        table = g.op("Reshape", g.op("Expand", g.normal(3, 1, 4), shape), [-1, 4])
        keys = g.op("Reshape", g.op("MatMul", table, g.weight(g.normal(4, 4))), shape)
        return g.op("ReduceSum", g.op("Mul", keys, x), [0], keepdims=0)

    check_gradients(model_with(add_table), tmp_path, batch=SAMPLES, micro_batches=2)


def next_sample(g, x):
    return g.op("Gather", x, g.op("Mod", g.op("Add", positions(g, x), 1), size_of(g, x)))


def chosen_sample(g, x):
    return g.op("Gather", x, g.batched(g.random.integers(SAMPLES, size=SAMPLES)))


def scattered(g, x):
    rows = g.batched(g.random.permutation(SAMPLES)[:, None])
    return g.op("ScatterND", x, rows, g.op("Neg", x))


def numbered(g, x):
    return g.op("Add", x, g.op("Unsqueeze", as_float(g, positions(g, x)), [1]))


def pooled_indices(g, x):
    _, indices = g.op("MaxPool", g.op("Unsqueeze", x, [1]), outputs=2, kernel_shape=[4])
    return g.op("Mul", x, g.op("Sin", as_float(g, g.op("Squeeze", indices, [1]))))


@pytest.mark.parametrize("use", [next_sample, chosen_sample, scattered, numbered, pooled_indices])
def test_a_batch_whose_positions_matter_stays_whole(use, tmp_path):
    check_gradients(model_with(use), tmp_path, batch=SAMPLES, stages=2)
    split = attempt(BIN / "gpipe-plan", tmp_path / "model.onnx", batch=SAMPLES, micro_batches=2)
    assert (split.returncode, "not independent at" in split.stderr) == (1, True)


def own_column(g, x):
    """As exporters spell `x[arange(len(x)), columns]`."""
    columns = g.batched(g.random.integers(4, size=SAMPLES), "columns")
    flat = g.op("Add", g.op("Mul", positions(g, x), 4), columns)
    return g.op("Unsqueeze", g.op("Gather", g.op("Reshape", x, [-1]), flat), [1])


def test_a_lookup_within_each_sample_is_split_and_may_not_leave_it(tmp_path):
    g = model_with(own_column)
    check_gradients(g, tmp_path, batch=SAMPLES, micro_batches=2)

    g.data["columns"][0] = 5
    data = g.save(tmp_path)[1]
    result = attempt(tmp_path / "program", "infer", data=data, output=tmp_path / "out.npz")
    assert (result.returncode, "out of range" in result.stderr) == (1, True)
