"""ONNX Runtime runs what gpipe-export writes, and no mistake costs the user a file."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from gpipe_reference import tensors
from gpipe_reference.tools import BIN, Program, attempt, run
from graphs import Graph, assert_close

EXPORT = BIN / "gpipe-export"


def answers_of(path, g):
    results = onnxruntime.InferenceSession(path).run(None, g.data)
    return {output.name: result for output, result in zip(g.outputs, results, strict=True)}


def tied_model_with_a_branch(dtype=np.float32):
    g = Graph()
    table = g.normal(7, 5).astype(dtype)
    x = g.op("Gather", g.weight(table, "table"), g.batched(g.random.integers(7, size=8), "ids"))
    x = g.op("MatMul", x, g.weight(table.T.copy(), "tied"))

    def branch(name):
        shift = numpy_helper.from_array(g.normal(400, 7).astype(dtype), f"{name}_shifts")
        nodes = [helper.make_node("Gather", [shift.name, "ids"], [name])]
        return helper.make_graph(nodes, name, [], [onnx.ValueInfoProto(name=name)], [shift])

    shift = g.op("If", np.array(True), then_branch=branch("then"), else_branch=branch("else"))
    return g.output(g.op("Add", x, shift))


def save_with_external_data(g, path, location="weights.bin"):
    onnx.save(g.model(), path, save_as_external_data=True, size_threshold=0, location=location)
    return path


def adapter(g, name="table", rows=7):
    factors = {f"{name}.lora_B": g.normal(rows, 2), f"{name}.lora_A": g.normal(2, 5)}
    return factors | {"gpipe.lora_scale": np.array(0.5, "f")}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("lora", [False, True])
def test_the_result_has_the_new_weights_and_needs_no_old_file(dtype, lora, tmp_path):
    g, old = tied_model_with_a_branch(dtype), tmp_path / "old"
    old.mkdir()
    weights = adapter(g)
    table = g.weights["table"] + 0.5 * weights["table.lora_B"] @ weights["table.lora_A"]
    tensors.save(weights if lora else {"table": table}, old / "tuned.safetensors")
    model = save_with_external_data(g, old / "model.onnx")
    run(EXPORT, model, old / "tuned.safetensors", "-o", tmp_path / "tuned.onnx")
    shutil.rmtree(old)
    expected = g.expected(table=table.astype(dtype), tied=table.T.astype(dtype))
    assert_close(answers_of(tmp_path / "tuned.onnx", g), expected, 10 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("weights", "output", "message"),
    [
        (lambda g: {"other": g.normal(2)}, "new.onnx", "has none of the tensors"),
        (lambda g: {"table": g.normal(5, 7)}, "new.onnx", "float32[7, 5] in the model"),
        (lambda g: adapter(g, rows=6), "new.onnx", "is [6, 2] by [2, 5]"),
        (lambda g: adapter(g) | adapter(g, "other"), "new.onnx", "lacks: 'other.lora_A' and 1"),
        (lambda g: {"table.lora_A": g.normal(2, 5)}, "new.onnx", "'table.lora_B'"),
        (adapter, "model.onnx", "would destroy an input"),
        (adapter, "tuned.safetensors", "would destroy an input"),
        (lambda g: {"table": g.normal(7, 5)}, "renamed.onnx", "would destroy an input"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(weights, output, message, tmp_path):
    g = tied_model_with_a_branch()
    model = save_with_external_data(g, tmp_path / "model.onnx", "renamed.onnx.data")
    tensors.save(weights(g), tmp_path / "tuned.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = attempt(EXPORT, model, tmp_path / "tuned.safetensors", "-o", tmp_path / output)
    assert result.returncode in (1, 2)
    assert message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_for_inference_computes_what_infer_does_with_statistics_that_lora_updates(tmp_path):
    g = Graph()
    x = g.op("MatMul", g.batched(g.normal(8, 3)), g.weight(g.normal(3, 4), "w"))
    norm = [g.weight(g.normal(4) ** 2, name) for name in ["scale", "shift", "mean", "variance"]]
    x = g.op("BatchNormalization", x, *norm, training_mode=1, outputs=3)[0]
    g.output(g.op("Dropout", x, 0.5, np.array(True)))
    g.inputs.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3, 4]))
    (model, data), saved = g.save(tmp_path, labels=g.normal(8, 4)), tmp_path / "saved"
    program = Program.compile(model, tmp_path / "p", loss="mse", lora="w", batch=8)
    program.train(data, steps=3, lr=0.1, checkpoint=saved)

    tuned = tmp_path / "tuned.onnx"
    result = attempt(EXPORT, model, saved, "-o", tuned)
    assert (result.returncode, "--for-inference" in result.stderr) == (0, True)
    result = attempt(EXPORT, model, saved, "-o", tuned, for_inference=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert_close(program.infer(data, weights=saved), answers_of(tuned, g))
    stored = {x.name: numpy_helper.to_array(x) for x in onnx.load(tuned).graph.initializer}
    changed = {name for name, array in stored.items() if (array != g.weights[name]).any()}
    assert changed == {"w", "mean", "variance"}
    assert [x.name for x in onnx.load(tuned).graph.input] == list(g.data)


@pytest.mark.parametrize("lora", [[], "table"])
def test_a_checkpoint_is_matched_to_its_model(lora, tmp_path):
    g = tied_model_with_a_branch()
    g.op("Add", g.outputs[0].name, g.weight(g.normal(7), "bias"))
    g.outputs[0].name = g.nodes[-1].name
    (model, data), saved = g.save(tmp_path, labels=g.normal(8, 7)), tmp_path / "saved"
    program = Program.compile(model, tmp_path / "p", loss="mse", lora=lora)
    program.train(data, steps=1, checkpoint=saved)

    def export(source, status):
        result = attempt(EXPORT, source, saved, "-o", tmp_path / f"{source.stem}-tuned.onnx")
        assert result.returncode == status
        return result.stderr

    assert export(model, 0) == ""
    g.op("Neg", g.outputs[0].name)
    onnx.save(g.model(), tmp_path / "other.onnx")
    assert "their ops differ" in export(tmp_path / "other.onnx", 0)
    if lora:
        assert "merged already" in export(tmp_path / "model-tuned.onnx", 1)
    else:
        del g.weights["bias"]
        onnx.save(g.model(), tmp_path / "smaller.onnx")
        assert "lacks: 'bias'" in export(tmp_path / "smaller.onnx", 1)
