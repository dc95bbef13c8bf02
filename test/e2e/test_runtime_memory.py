"""A program keeps to the memory that its plan names."""

import json
import sys

import numpy as np
import pytest
import safetensors.numpy

from gpipe_reference.limits import MB, peak_memory
from gpipe_reference.tools import ROOT, Program, attempt, checkpoint_weights
from graphs import Graph, assert_close


def memory_of(program, command, **options):
    """Each rank's allocation and planned peak, and the process's peak resident memory."""
    profile = program.path.with_name("profile.json")
    resident = peak_memory(program.path, command, profile=profile, **options)
    ranks = json.loads(profile.read_text())["memory"]
    return [(rank["allocated_bytes"], rank["peak_bytes"]) for rank in ranks], resident


def with_every_library_call():
    g = Graph()
    x = g.op("Gather", g.weight(g.normal(9, 8)), g.batched(g.random.integers(9, size=(4, 8, 32))))
    x = g.op("Conv", x, g.weight(g.normal(6, 8, 3, 3) / 8), pads=[2] * 4, dilations=[2, 2])
    x = g.op("MaxPool", x, kernel_shape=[2, 1], strides=[2, 1])
    x = g.op("Conv", x, g.weight(g.normal(2, 6, 1, 1)), g.weight(g.normal(2)))
    # Depthwise, and with a window that is larger than the image.
    x = g.op("Reshape", x, [0, 64, 2, 2])
    x = g.op("Conv", x, g.weight(g.normal(64, 1, 5, 5)), group=64, pads=[2] * 4)
    x = g.op("Reshape", x, [0, 2, 16, 8])
    q, k, v = (g.op("MatMul", x, g.weight(g.normal(8, 8) / 8)) for _ in range(3))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    return g.output(g.op("MatMul", g.op("Softmax", scores), v))


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_library_calls_keep_to_their_reserves(target, precision, tmp_path):
    g = with_every_library_call()
    model, data = g.save(tmp_path, labels=g.normal(4, 2, 16, 8))
    options = {"target": target, "precision": precision, "stages": 3, "loss": "mse", "batch": 4}
    program = Program.compile(model, tmp_path / "program", plan=tmp_path / "plan.json", **options)
    planned = [x["peak_bytes"] for x in json.loads((tmp_path / "plan.json").read_text())["stages"]]
    for threads in (1, 3) if target == "cpu" else (1,):
        ranks, _ = memory_of(program, "train", data=data, steps=1, threads=threads)
        assert [peak for _, peak in ranks] == planned
        assert all(0 < allocated <= peak for allocated, peak in ranks)

    # The reserves leave room for the first choice of every library.
    options = {"data": data, "steps": 1, "threads": 1, "verbose": True}
    methods = attempt(program.path, "train", **options).stderr
    assert "oneDNN" in methods or "cuDNN engine" in methods
    assert methods == attempt(program.path, "train", workspace="256MiB", **options).stderr


def test_more_threads_than_the_reserve_allows(tmp_path):
    g = Graph()
    x = g.op("Conv", g.batched(g.normal(2, 16, 48, 48)), g.weight(g.normal(16, 16, 1, 1)))
    x = g.op("Conv", x, g.weight(g.normal(32, 16, 1, 1)), strides=[2, 2])
    model, data = g.output(x).save(tmp_path, labels=g.normal(2, 32, 24, 24))
    options = {"loss": "mse", "optimizer": "sgd", "stages": 1, "batch": 2, "micro_batches": 1}
    program = Program.compile(model, tmp_path / "program", **options)
    options = {"data": data, "steps": 2, "lr": 1e-3}
    ((allocated, peak),), _ = memory_of(program, "train", threads=64, **options)
    assert allocated <= peak
    losses = program.train(threads=1, **options)
    np.testing.assert_allclose(program.train(threads=64, **options), losses, rtol=1e-5)

    # With leave to take more, no routine gives up threads, and any excess is named.
    lifted = attempt(program.path, "train", threads=64, workspace="1GB", verbose=True, **options)
    assert lifted.returncode == 0
    assert "of 64 threads" not in lifted.stderr
    ((allocated, peak),), _ = memory_of(program, "train", threads=64, workspace="1GB", **options)
    assert ("warning: with this --workspace" in lifted.stderr) == (allocated > peak)


@pytest.mark.parametrize("mesh", [{"stages": 2}, {"stages": 1, "tensor_parallel": 4}], ids=str)
def test_large_weights_are_loaded_and_saved_within_the_plan(mesh, tmp_path):
    """One is stored transposed, one is frozen, and each alone is more than the slack."""
    g, rows, width = Graph(), 32_003, 1024
    table, head = (g.random.random((rows, width), np.float32) - np.float32(0.5) for _ in range(2))
    tokens = g.random.integers(rows, size=4)
    x = g.op("Gather", g.weight(table, "table"), g.batched(tokens, "tokens"))
    g.output(g.op("MatMul", x, g.op("Transpose", g.weight(head, "head"))))
    model, data = g.save(tmp_path, labels=tokens)
    options = {"loss": "cross-entropy", "optimizer": "sgd", "freeze": "table"} | mesh
    program = Program.compile(model, tmp_path / "program", batch=4, **options)

    saved, output = tmp_path / "saved", tmp_path / "out.npz"
    for command, options in [
        ("train", {"steps": 1, "lr": 0, "checkpoint": saved}),
        ("infer", {"output": output, "weights": saved}),
    ]:
        ranks, resident = memory_of(program, command, data=data, **options)
        planned = sum(peak for _, peak in ranks) * mesh.get("tensor_parallel", 1)
        assert abs(resident - planned) <= 0.1 * planned + 100 * MB
    assert_close(checkpoint_weights(saved), g.weights, 0)
    assert_close(dict(np.load(output)), {g.outputs[0].name: table[tokens] @ head.T})


def test_a_library_keeps_one_copy_of_its_weights(tmp_path):
    g, width = Graph(), 4096
    x = g.batched(g.normal(4, width), "x")
    for _ in range(4):
        x = g.op("MatMul", x, g.weight(g.normal(width, width) / 64))
    model, data = g.output(x).save(tmp_path, labels=g.normal(4, width))
    options = {"loss": "mse", "optimizer": "sgd", "freeze": "*", "unfreeze": min(g.weights)}
    library = Program.compile(
        model, tmp_path / "model.so", library=True, stages=2, batch=4, **options
    )

    def peak_after(calls):
        script = (
            "import sys; sys.path.insert(0, sys.argv[1]); import gpipe, numpy;"
            "model, data = gpipe.load(sys.argv[2]), dict(numpy.load(sys.argv[3]));"
        )
        return peak_memory(
            sys.executable, "-c", script + calls, ROOT / "python", library.path, data
        )

    trained = peak_after("model.step(data)")
    used = peak_after("model.step(data); model.infer(data); model.evaluate(data); model.step(data)")
    assert used - trained < 0.1 * sum(weight.nbytes for weight in g.weights.values())


def test_weights_of_another_type_and_order_are_converted_in_slabs(tmp_path):
    g = Graph()
    weight = g.normal(50, 7, 4001).astype(np.float16)
    turned = g.op("Transpose", g.weight(weight.astype(np.float32), "w"), perm=[1, 0, 2])
    model, data = g.output(g.op("Add", turned, g.input(g.normal(4001)))).save(tmp_path)
    safetensors.numpy.save_file({"w": weight.astype(float)}, tmp_path / "wide.safetensors")
    program = Program.compile(model, tmp_path / "program", stages=1)
    assert_close(program.infer(data, weights=tmp_path / "wide.safetensors"), g.expected(), 0)


def test_data_outputs_and_traces_do_not_pile_up(tmp_path):
    g = Graph()
    x = g.op("MatMul", g.batched(g.normal(1, 1024), "x"), g.weight(g.normal(1024, 2)))
    model, _ = g.output(g.op("MatMul", x, g.weight(g.normal(2, 1024)))).save(tmp_path)
    options = {"loss": "mse", "stages": 2, "batch": 8, "micro_batches": 8, "schedule": "1f1b"}
    program = Program.compile(model, tmp_path / "program", cut="MatMul1_0", **options)

    def peaks(samples):
        zeros = np.zeros((samples, 1024), np.float32)
        np.savez(tmp_path / "data.npz", x=zeros, labels=zeros)
        options = {"data": tmp_path / "data.npz", "trace": tmp_path / "trace.json", "threads": 1}
        inference = peak_memory(program.path, "infer", output=tmp_path / "out.npz", **options)
        return np.array([inference, peak_memory(program.path, "train", epochs=1, **options)])

    few, many = peaks(8), peaks(32_000)
    assert (tmp_path / "trace.json").stat().st_size > 50 * MB
    assert (many - few < 40 * MB).all()
