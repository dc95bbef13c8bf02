"""Models exported with a fixed batch, at other batch sizes. ONNX Runtime runs them as exported."""

import numpy as np
import pytest

from gpipe_reference.tools import BIN, Program, attempt, run
from graphs import Graph, assert_close

SAMPLES = 12


def run_as_exported(g, data, fixed):
    """An output of a single sample that has no leading 1 gets an axis for the samples."""
    parts = []
    for first in range(0, SAMPLES, fixed):
        g.data = {name: array[first : first + fixed] for name, array in data.items()}
        parts.append(g.expected())
    return {
        name: (np.stack if fixed == 1 and array.shape[:1] != (1,) else np.concatenate)(
            [part[name] for part in parts]
        )
        for name, array in parts[0].items()
    }


def fixed_inputs(g, fixed, **data):
    return [g.input(array[:fixed], name) for name, array in data.items()]


def sequence_first_attention(g, x, batch):
    """Merges the batch with the heads, on an inner axis. `batch` is -1 where it is symbolic."""
    rows = g.op("MatMul", g.op("Transpose", x, perm=[1, 0, 2]), g.weight(g.normal(6, 6), "qkv"))
    heads = g.op("Reshape", rows, [4, max(2 * batch, -1), 3])
    heads = g.op("Transpose", heads, perm=[1, 0, 2])
    scores = g.op("Softmax", g.op("MatMul", heads, g.op("Transpose", heads, perm=[0, 2, 1])))
    mixed = g.op("Transpose", g.op("MatMul", scores, heads), perm=[1, 0, 2])
    mixed = g.op("Transpose", g.op("Reshape", mixed, [4, batch, 6]), perm=[1, 0, 2])
    return g.op("Add", mixed, g.weight(g.normal(6), "bias"))


def test_a_batch_of_one_gives_each_samples_own_results(tmp_path):
    g = Graph()
    data = {"x": g.normal(SAMPLES, 2, 4, 4), "at": g.random.integers(-4, 4, (SAMPLES, 3))}
    x, at = fixed_inputs(g, 1, **data)
    matrix, vector = g.op("Reshape", x, [8, 4]), g.op("Reshape", x, [-1])
    filters = g.op("Reshape", x, [4, 2, 2, 2])
    g.output(
        g.op("MaxPool", g.op("Conv", x, g.weight(g.normal(3, 2, 2, 2))), kernel_shape=[2, 2]),
        g.op("Conv", x, filters),
        g.op("Conv", g.weight(g.normal(2, 2, 3, 3)), filters),
        g.op("MatMul", matrix, g.weight(g.normal(4, 5))),
        g.op("MatMul", g.weight(g.normal(5, 8)), matrix),
        g.op("MatMul", g.op("Transpose", matrix), matrix),
        g.op("MatMul", g.weight(g.normal(2, 3, 4)), x),
        g.op("Gather", g.weight(g.normal(4, 2)), at),
        g.op("Gather", g.weight(g.normal(2, 4, 3)), at, axis=1),
        g.op("Gather", matrix, [7, 0, 7]),
        g.op("Gather", x, at, axis=2),
        g.op("Concat", g.op("Slice", matrix, [-1], [0], [0], [-3]), g.normal(1, 4), axis=0),
        g.op("Pad", matrix, [1, 0, 2, 1]),
        g.op("Expand", x, [3, 2, 4, 4]),
        g.op("Softmax", vector),
        g.op("LayerNormalization", vector, g.weight(g.normal(32))),
        g.op("Tanh", g.op("ReduceMax", x, keepdims=0)),
        g.op("Sub", matrix, g.op("ReduceMean", matrix, [0])),
        g.op("Neg", g.normal(1, 2)),
    )
    model, path = g.save(tmp_path)
    np.savez(path, **data)
    expected = run_as_exported(g, data, 1)
    for micro_batches in (1, 5):
        program = Program.compile(model, tmp_path / "program", batch=5, micro_batches=micro_batches)
        assert_close(program.infer(path), expected)


@pytest.mark.parametrize(("fixed", "micro_batches"), [(1, 3), (2, 1), (4, 4), (4, 12)])
def test_a_fixed_batch_trains_as_a_symbolic_one(fixed, micro_batches, tmp_path):
    """The sequence is as long as a batch of 4, and there are as many heads as a batch of 2."""
    results = []
    for batch in (-1, fixed):
        g = Graph()
        x, labels = g.normal(SAMPLES, 4, 6), g.normal(SAMPLES, 4, 6)
        name = g.batched(x, "x") if batch < 0 else g.input(x[:fixed], "x")
        g.output(sequence_first_attention(g, name, batch))
        model, path = g.save(tmp_path)
        np.savez(path, x=x, labels=labels)
        options = {"loss": "mse", "optimizer": "sgd", "stages": 2, "micro_batches": micro_batches}
        program = Program.compile(model, tmp_path / "program", batch=SAMPLES, **options)
        expected = g.expected() if batch < 0 else run_as_exported(g, {"x": x}, fixed)
        assert_close(program.infer(path), expected)
        results.append(program.gradients(path))
    assert_close(*results)


@pytest.mark.parametrize("length", [5, 1500])
def test_constants_and_lookups_along_the_batch_are_resized(length, tmp_path):
    """The longer ones are too large to fold."""
    g = Graph()
    data = {"x": g.normal(SAMPLES, length)}
    (x,) = fixed_inputs(g, 3, **data)
    points = np.stack(np.meshgrid(range(3), range(length)[::-1], indexing="ij"), axis=-1)
    tiled = np.tile(g.normal(1, length), (3, 1))
    token = g.op("Expand", g.weight(g.normal(1, 2)), [3, 2])
    g.output(g.op("Concat", token, g.op("Mul", g.op("GatherND", x, points), tiled), axis=1))
    model, path = g.save(tmp_path)
    np.savez(path, **data)
    program = Program.compile(model, tmp_path / "program", batch=10, micro_batches=2)
    assert_close(program.infer(path), run_as_exported(g, data, 3))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda g, x: g.op("Add", x, g.normal(4, 4), name="it"), "a part for each sample"),
        (lambda g, x: g.op("Add", x, g.weight(np.ones((4, 4), "f")), name="it"), "a part for each"),
        (lambda g, x: g.op("Gather", x, [1, 0, 2, 3], name="it"), "combines different samples"),
        (lambda g, x: g.op("Softmax", x, axis=0, name="it"), "combines different samples"),
    ],
)
def test_what_cannot_be_resized_is_refused_by_name(build, reason, tmp_path):
    g = Graph()
    g.output(build(g, g.op("Mul", g.input(g.normal(4, 4)), g.weight(g.normal(4)))))
    model, _ = g.save(tmp_path)
    result = attempt(BIN / "gpipe-plan", model, loss="mse", micro_batches=2)
    assert result.returncode == 1
    assert "node 'it'" in result.stderr
    assert reason in result.stderr


def test_what_cannot_be_resized_still_runs_at_its_own_size(tmp_path):
    g = Graph()
    data = {"x": g.normal(SAMPLES, 3)}
    g.output(g.op("Add", *fixed_inputs(g, 2, **data), g.normal(2, 3)))
    model, path = g.save(tmp_path)
    np.savez(path, **data)
    program = Program.compile(model, tmp_path / "program", batch=6)
    assert_close(program.infer(path), run_as_exported(g, data, 2))


def test_a_symbolic_batch_that_was_traced_at_one(tmp_path):
    g = Graph()
    data = {"x": g.normal(SAMPLES, 2, 3)}
    flat = g.op("Reshape", g.batched(data["x"], "x"), [1, -1])
    g.output(g.op("MatMul", flat, g.weight(g.normal(6, 4))))
    model, path = g.save(tmp_path)
    program = Program.compile(model, tmp_path / "program", batch=8, micro_batches=2)
    assert_close(program.infer(path), run_as_exported(g, data, 1))


def test_a_bad_index_cannot_reach_another_sample(tmp_path):
    g = Graph()
    x, at = fixed_inputs(g, 1, x=g.normal(1, 4), at=np.zeros(1, np.int64))
    model, path = g.output(g.op("Gather", x, at, axis=1)).save(tmp_path)
    np.savez(path, x=g.normal(2, 4), at=np.array([4, 0]))
    program = Program.compile(model, tmp_path / "program", batch=2, micro_batches=1)
    result = attempt(program.path, "infer", data=path, output=tmp_path / "out.npz")
    assert result.returncode == 1
    assert "out of range" in result.stderr


def test_translating_gives_a_fixed_batch_the_size_that_is_asked_for(tmp_path):
    g = Graph()
    model, _ = g.output(g.op("Mul", g.input(g.normal(2, 3)), g.weight(g.normal(3)))).save(tmp_path)
    assert "tensor<2x3xf32>" in run(BIN / "gpipe-translate", "--import-onnx", model)
    assert "tensor<5x3xf32>" in run(
        BIN / "gpipe-translate", "--import-onnx", model, micro_batch_size=5
    )
